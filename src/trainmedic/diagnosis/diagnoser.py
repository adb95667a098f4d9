"""Consumes a job's events one at a time, and tells its runs apart."""

from collections import deque
from collections.abc import Iterable
from copy import copy

from .. import events as ev
from ..redaction import Redactor
from ..report import Report
from .cause import Finding, Weight
from .clues import classify
from .ranking import decide, standing, survived
from .reporting import build_report, in_brief
from .run import Run

_RUNS_KEPT = 24
_MOST_NOTICES = 8


def diagnose(events: Iterable[ev.Event], running: bool = False) -> Report:
    diagnoser = Diagnoser()
    for event in events:
        diagnoser.feed(event)
    return diagnoser.report(running)


class Diagnoser:
    def __init__(self) -> None:
        self._source = _Source(pasted=False)
        self._others: list[Run] = []  # the last run of each source before this one
        self._warnings: dict[str, None] = {}

    def feed(self, event: ev.Event) -> None:
        if isinstance(event, ev.SourceBegan):
            if self._source.runs[-1].order:
                self._others = [_join([*self._others, self._source.verdict_run()])]
            self._source = _Source(event.pasted)
        elif isinstance(event, ev.Noticed):
            if len(self._warnings) < _MOST_NOTICES:
                self._warnings[event.text] = None
        else:
            self._source.feed(event)

    def report(self, running: bool = False) -> Report:
        """The verdict so far. While `running`, silence and handled errors prove nothing."""
        run = copy(_join([*self._others, self._source.verdict_run()]))
        run.running = running
        warnings = [*self._warnings, *self._source.other_failures()]
        return Redactor.shared().value(build_report(run, warnings))


class _Source:
    """One file, or one supervised command: a sequence of runs."""

    def __init__(self, pasted: bool) -> None:
        self.pasted = pasted
        self.runs: deque[Run] = deque([Run()], maxlen=None if pasted else _RUNS_KEPT)
        self._summary: Run | None = None
        self._last_error: dict[int | None, tuple[object, Finding]] = {}

    def feed(self, event: ev.Event) -> None:
        run = self.runs[-1]
        if isinstance(event, ev.Launched) and event.sign == "summary":
            self._summary = run
            self.runs.clear()
        if not self.runs or _starts_run(event, run, self.pasted):
            run = Run(run, opened_by=event)
            self.runs.append(run)
            self._last_error.clear()
        run.feed(event)
        if classified := classify(event, run):
            self._file(run, *classified)

    def _file(self, run: Run, finding: Finding, key: object) -> None:
        error = finding.error
        finding = run.add(finding, key)
        run.failed |= finding.fatal
        if error is None:
            run.close(finding.event.rank)
        if not (error and error.kind):
            return
        previous_key, previous = self._last_error.get(error.rank, (None, None))
        if error.chained and previous and previous is not finding:
            # The links of a chain share one fate, and an unexplained link gives way to the next.
            previous.fatal = finding.fatal = previous.fatal or finding.fatal
            if (
                not previous.sign
                and finding.weight >= Weight.DEATH
                and not finding.cause.from_outside
            ):
                run.findings.pop(previous_key, None)
                finding.before = [*previous.before, previous.event][:1]
                finding.phase = previous.phase if finding.phase == "unknown" else finding.phase
        self._last_error[error.rank] = (key, finding)

    def verdict_run(self) -> Run:
        if self.pasted:
            failures = (run for run in self.runs if _names_a_cause(run))
            return next(failures, None) or next(
                (run for run in self.runs if run.findings), self.runs[0]
            )
        runs = list(self.runs)
        run = runs.pop()
        while runs and _continues(runs[-1], run):
            run = _join([runs.pop(), run], in_order=True)
        return _join([run, self._summary], in_order=True) if self._summary else run

    def other_failures(self) -> list[str]:
        verdict = self.verdict_run()
        if self.pasted:
            later = list(self.runs)[list(self.runs).index(verdict) + 1 :]
            return [
                brief for run in later if (brief := in_brief(run, "Later in the thread", fix=True))
            ]
        earlier = [
            run
            for run in self.runs
            if run.failed and not run.findings.keys() & verdict.findings.keys()
        ]
        return [
            brief for run in earlier[-2:] if (brief := in_brief(run, "An earlier run", fix=False))
        ]


def _starts_run(event: ev.Event, run: Run, pasted: bool) -> bool:
    if isinstance(event, ev.Launched):
        over = run.troubled or bool(run.finished)
        if pasted:  # a title, which may name the error, belongs with the post below it
            return event.sign == "post" and (
                run.failed or run.alive or bool(run.resumed or run.heard)
            )
        return over or (event.sign == "banner" and run.alive)
    if pasted:
        return False
    if isinstance(event, ev.Resumed):
        return run.failed or (
            event.stated and run.advances > 1 and not (run.finished and event.pid is None)
        )
    if isinstance(event, ev.StepFinished) and (run.failed or run.finished) and not run.end:
        if event.bar is not None and event.loss is None and not run.failed:
            return False
        if run.closed and not run.progress.advances:
            return bool(event.step or event.bar is None)
        return run.progress.goes_back(event) and not (run.progress.restarts and event.epoch is None)
    if isinstance(event, ev.ErrorRaised) and event.fate == "uncaught" and event.frames:
        return run.failed and not (event.chained or run.distributed or run.probed)
    return False


def _continues(earlier: Run, run: Run) -> bool:
    """Whether `run` is only the tail of `earlier`, cut off at a line that looked like a start."""
    finding = decide(standing(run))
    if finding is None:
        return not run.alive or (not run.advances and not earlier.troubled and not run.resumed)
    if run.advances or not earlier.troubled:
        return (
            finding.weight == Weight.ECHO
            and isinstance(finding.event, ev.JobEnded)
            and not run.advances
        )
    if finding.weight == Weight.ECHO or isinstance(finding.event, ev.JobEnded):
        return not (earlier.closed and run.first_failure)
    cut_at_an_error = isinstance(run.opened_by, ev.ErrorRaised)
    fallout = finding.weight <= Weight.WAIT or (
        not finding.error and finding.weight <= Weight.DEATH and cut_at_an_error
    )
    return not earlier.closed and (fallout or (cut_at_an_error and run.distributed))


def _names_a_cause(run: Run) -> bool:
    finding = decide(standing(run))
    return finding is not None and finding.cause.name != "unknown"


def _join(runs: list[Run], in_order: bool = False) -> Run:
    """One view of several. Its progress is that of the one that shows a fault, or the most."""
    if len(runs) == 1:
        return runs[0]
    busiest = max(runs, key=lambda run: (run.progress.nonfinite.length > 0, run.advances))
    joined = copy(busiest)
    joined.findings, joined.order = {}, 0
    joined.settings, joined.timeouts = copy(busiest.settings), copy(busiest.timeouts)
    joined.timeouts.clear()
    for run in runs if in_order else sorted(runs, key=_failed_at):
        part = copy(run)
        # Whether an error was survived shows only in its own file.
        part.findings = {
            key: finding.rebased(joined.advances, joined.signs_of_life)
            for key, finding in run.findings.items()
            if not survived(finding, run)
            and not (
                finding.doubtful
                and busiest.alive
                and not run.alive
                and not any(other.failed for other in runs)
            )
        }
        joined.absorb(part)
    return joined


def _failed_at(run: Run) -> float:
    times = [
        finding.event.time for finding in run.findings.values() if finding.weight >= Weight.WAIT
    ]
    return min(filter(None, times), default=float("inf"))
