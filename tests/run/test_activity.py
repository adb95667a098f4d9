"""What a rank is doing, from readings that cannot be had here: NCCL's waits spin."""

import pytest

from trainmedic.events import Collective, Frame, Pulse
from trainmedic.supervise.activity import Rates, of_stack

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
