"""Consumes a job's events one at a time, and gives its verdict on demand."""

import time
from collections.abc import Iterable
from copy import copy

from ..events import Event, Forewarned, JobEndedByUs, JobStarted, Noticed, SourceBegan
from ..redaction import Redactor
from ..report import Report
from .attempts import Attempts
from .cells import Cells
from .forecasts import Forecasts
from .joining import join_files
from .present import Present
from .reporting import build_report, in_brief
from .run import Run

_MOST_NOTICES = 8


def diagnose(events: Iterable[Event], running: bool = False) -> Report:
    diagnoser = Diagnoser()
    for event in events:
        diagnoser.feed(event)
    return diagnoser.report(running)


class Diagnoser:
    def __init__(self) -> None:
        self._source = Attempts(pasted=False)
        self._others: list[Run] = []  # the sources before this one, joined
        self._notices: dict[str, None] = {}
        self._forecasts: list[Forecasts] = []  # one for each record
        self._present, self._cells = Present(), Cells()
        self._final: Report | None = None

    def feed(self, event: Event) -> None:
        if isinstance(event, JobEndedByUs):
            self._notices = {event.text: None, **self._notices}
            self._final = self._final or self.report(running=True)
            self._final.state = []
        elif isinstance(event, SourceBegan):
            if self._source.runs[-1].order:
                run, briefs = self._conclude(running=False)
                self._others = [join_files([*self._others, run])]
                self._notices |= dict.fromkeys(briefs[: _MOST_NOTICES - len(self._notices)])
            self._source = Attempts(event.pasted)
        elif not isinstance(event, Noticed):
            self._source.feed(event)
            self._follow(event)
        elif len(self._notices) < _MOST_NOTICES:
            self._notices[event.text] = None

    def report(self, running: bool = False) -> Report:
        """The verdict so far. While `running`, silence and handled errors prove nothing."""
        if self._final:
            return self._final
        run, briefs = self._conclude(running)
        run = copy(join_files([*self._others, run]))
        run.running = running
        forecasts = [text for node in self._forecasts for text in node.warnings.values()]
        warnings = [*self._notices, *forecasts, *briefs, *self._cells.warnings]
        report = build_report(run, warnings)
        if report.healthy and self._cells.error:
            report = build_report(self._cells.as_failure(run), warnings)
        if running:
            report.state = self._present.states(run.phase, time.time())
        return Redactor.shared().value(report)

    def forewarnings(self) -> list[Forewarned]:
        """Those that were given or withdrawn since the last call."""
        return [change for node in self._forecasts for change in node.changes()]

    def _follow(self, event: Event) -> None:
        """What only a record can tell."""
        if isinstance(event, JobStarted):
            self._forecasts.append(Forecasts())
        elif self._source.runs[-1].supervised:
            self._forecasts[-1].feed(event)
            self._present.feed(event)
            self._cells.feed(event)

    def _conclude(self, running: bool) -> tuple[Run, list[str]]:
        """The current source's verdict, and a line on each of its other failures."""
        run, others = self._source.verdict(running)
        if self._source.pasted:
            briefs = [in_brief(other, "Later in the thread", fix=True) for other in others]
        else:
            # The same failure again adds nothing, and may be another rank's.
            failed = [
                other
                for other in others
                if other.troubled and not any(finding in run.findings for finding in other.findings)
            ][-2:]
            briefs = [in_brief(other, "An earlier run", fix=False) for other in failed]
        return run, [*filter(None, briefs)]
