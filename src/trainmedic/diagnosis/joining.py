"""One view of several runs that are really one: a job's files, or the pieces of one file."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from .cause import Weight
from .ranking import survived
from .run import Run

_UNITED = ("ranks_seen", "ranks_waiting", "last_words", "ended_by_launcher", "failed", "closed")
_FIRST_KNOWN = (
    "phase_event", "loaded", "saved", "evaluated", "resumed", "missing", "finished", "heard",
    "first_failure", "signal", "end", "alarm",
)  # fmt: skip


def join_files(runs: Sequence[Run]) -> Run:
    """Files have no order, so the clock says which failed first."""
    return join_pieces(sorted(runs, key=_failed_at))


def join_pieces(runs: Sequence[Run]) -> Run:
    if len(runs) == 1:
        return runs[0]
    busiest = max(runs, key=lambda run: (run.progress.nonfinite.length > 0, run.advances))
    joined = copy(busiest)
    joined.settings = copy(busiest.settings)
    joined.findings, joined.timeouts = {}, {}
    joined.opened_by, joined.started_up = runs[0].opened_by, runs[0].started_up
    for name in _FIRST_KNOWN:
        setattr(
            joined, name, next(filter(None, (getattr(run, name) for run in (busiest, *runs))), None)
        )
    for run in runs:
        joined.settings.absorb(run.settings)
        joined.timeouts = run.timeouts | joined.timeouts
        for name in _UNITED:
            setattr(joined, name, getattr(joined, name) | getattr(run, name))

    # The busiest one's events keep their numbers, since its progress refers to them.
    offset = -sum(run.order for run in runs[: runs.index(busiest)])
    for run in runs:
        # A file of standard error shows no steps, so it cannot show that an error was survived.
        outlived_elsewhere = busiest.alive and not run.alive and not joined.failed
        for key, finding in run.findings.items():
            requeued = finding.cause.name == "preempted" and joined.finished and not run.finished
            if survived(finding, run) or (finding.doubtful and outlived_elsewhere) or requeued:
                continue
            known = joined.findings.get(key) or replace(
                finding,
                order=finding.order + offset,
                advances=joined.advances,
                signs_of_life=joined.signs_of_life,
                saves=joined.saves,
            )
            joined.findings[key] = replace(
                known, ranks=known.ranks | finding.ranks, fatal=known.fatal or finding.fatal
            )
        offset += run.order
    joined.order = offset
    return joined


def _failed_at(run: Run) -> tuple[bool, float]:
    errors = [finding for finding in run.findings.values() if finding.weight >= Weight.WAIT]
    only_stopped = bool(errors) and all(finding.cause.from_outside for finding in errors)
    times = filter(None, (finding.event.time for finding in errors))
    return only_stopped, min(times, default=float("inf"))
