"""What a rank is doing, from its source and from readings that take a GPU to get."""

import pytest

from trainmedic.events import Collective, Frame, Pulse
from trainmedic.supervise.activity import Rates, of_stack
from trainmedic.supervise.loops import enclosing_loop

FLAT_OUT = Rates("R", main_cpu=1, other_cpu=1, main_io=0, other_io=0, wakeups=0, faults=0)
ITEM, OTHER = Frame("train.py", 40, "main"), Frame("train.py", 41, "main")


def pulse(begun, operation="all_reduce", places=(ITEM,)):
    return Pulse(
        frames=[ITEM], places=list(places), released=1, collective=Collective(begun, operation)
    )


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        (pulse(9), pulse(9), "waiting"),
        (pulse(8), pulse(9), "working"),
        (pulse(9, ""), pulse(9, ""), "working"),
        (pulse(9), pulse(9, places=[ITEM, OTHER]), "working"),
    ],
    ids=["behind one collective", "through many", "behind a long kernel", "on several lines"],
)
def test_a_rank_at_full_load(before, now, expected):
    assert of_stack(now, before, FLAT_OUT, among_ranks=True) == expected


@pytest.mark.parametrize(
    ("loop", "endless"),
    [
        ("while True:\n    n += 1", True),
        ("while not ready():\n    time.sleep(1)", True),
        ("while turns >= 0:\n    turns += 1", True),
        ("for _ in itertools.count():\n    pass", True),
        ("while i < n:\n    i += 1", False),
        ("while not done:\n    state, done = env.step(action)", False),
        ("while pending:\n    pending.pop()", False),
        ("while True:\n    n += 1\n    if n > limit: break", False),
        ("while True:\n    batch = next(batches)", False),
        ("while chunk := response.read():\n    data += chunk", False),
        ("for row in rows:\n    total += row", False),
    ],
)
def test_whether_a_loop_nears_its_end(loop, endless, tmp_path):
    (tmp_path / "job.py").write_text(loop)
    assert enclosing_loop([Frame(str(tmp_path / "job.py"), 2)]).endless == endless
