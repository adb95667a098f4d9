"""The little that a run needs to know of those before it in the same file."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import events as ev

if TYPE_CHECKING:
    from .run import Run


class History:
    def __init__(self) -> None:
        self.interrupted_at: ev.StepFinished | None = None  # by a scheduler
        self.left_at: ev.StepFinished | None = None  # for any other reason
        self.last_save: ev.PhaseBegan | ev.PhaseEnded | None = None
        self.resumes_at_one_step: list[ev.Resumed] = []
        self.most_advances = 0  # that one of those runs made

    def then(self, run: Run) -> History:
        following = History()
        causes = {finding.cause.name for finding in run.findings}
        # After a time limit people also start afresh on purpose, so there it takes a save.
        if not run.finished and ("preempted" in causes or ("time-limit" in causes and run.saved)):
            following.interrupted_at = run.progress.last
            following.last_save = run.saved
        elif run.advances and not run.finished:
            following.last_save, following.left_at = run.saved, run.progress.last
        elif not run.alive and not run.resumed:
            following.interrupted_at, following.last_save = self.interrupted_at, self.last_save
        following.resumes_at_one_step = self.resumes_at_one_step
        following.most_advances = max(self.most_advances, run.advances if run.resumed else 0)
        if run.resumed and run.resumed.event.step:
            same = [old for old in self.resumes_at_one_step if old.step == run.resumed.event.step]
            following.resumes_at_one_step = [] if run.finished else [*same[-8:], run.resumed.event]
        return following
