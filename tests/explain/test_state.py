"""The present state of a running job, by rank."""

import re
import time

from trainmedic import events as ev
from trainmedic.diagnosis import diagnose


def node(ranks, now):
    yield ev.SourceBegan()
    yield ev.JobStarted(command=["torchrun", "train.py"])
    yield ev.SharesSampled(
        shares=[ev.Share(rank + 1, "train.py", (2 << 30) + rank, 0, rank) for rank in ranks]
    )
    for rank in ranks:
        yield ev.Resumed(step=1000, rank=rank, pid=rank + 1)
    for second in range(1, 21):
        for rank in ranks:
            if rank != 77 or second <= 10:
                steps = 10 * second + rank % 2
                yield ev.StepsCounted(steps=steps, rank=rank, pid=rank + 1, time=now - 20 + second)
    if 0 in ranks:
        yield ev.PhaseBegan(phase="save", rank=0, pid=1)


def test_512_ranks_fit_on_a_screen_and_the_odd_ones_stand_out():
    now = time.time() + 1
    nodes = (node(range(first, first + 8), now) for first in range(0, 512, 8))
    report = diagnose((event for events in nodes for event in events), running=True)
    assert [state.rank for state in report.state] == list(range(512))
    rows = [re.split(r"  +", line.strip()) for line in str(report).splitlines()[-3:]]
    assert rows[0][:3] == ["0", "save", "1,200"]
    assert rows[1][:3] == ["1-76, 78-511", "train", "1,200 to 1,201"]
    assert (rows[2][:3], rows[2][4], rows[2][5][-2:]) == (["77", "train", "1,101"], "2 GiB", " s")
    assert "<td>1-76, 78-511</td>" in report.to_html()


def test_ranks_that_all_differ_still_fit():
    counts = (ev.StepsCounted(steps=rank + 1, rank=rank, pid=rank + 1) for rank in range(512))
    report = diagnose([ev.JobStarted(command=["train"]), *counts], running=True)
    assert len(str(report).splitlines()) < 20


def test_a_job_without_the_probe_shows_its_logged_step():
    now = time.time()
    steps = (ev.StepFinished(step=step, loss=1, time=now + step / 2) for step in range(1, 9))
    [state] = diagnose([ev.JobStarted(command=["train"]), *steps], running=True).state
    assert (state.rank, state.step, state.rate, state.phase) == (None, 8, 2, "train")
