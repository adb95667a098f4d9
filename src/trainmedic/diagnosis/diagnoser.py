"""Consumes a job's events one at a time, and gives its verdict on demand."""

from collections.abc import Iterable
from copy import copy

from ..events import Event, Noticed, SourceBegan
from ..redaction import Redactor
from ..report import Report
from .attempts import Attempts
from .joining import join_files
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

    def feed(self, event: Event) -> None:
        if isinstance(event, SourceBegan):
            if self._source.runs[-1].order:
                run, briefs = self._conclude(running=False)
                self._others = [join_files([*self._others, run])]
                self._notices |= dict.fromkeys(briefs[: _MOST_NOTICES - len(self._notices)])
            self._source = Attempts(event.pasted)
        elif not isinstance(event, Noticed):
            self._source.feed(event)
        elif len(self._notices) < _MOST_NOTICES:
            self._notices[event.text] = None

    def report(self, running: bool = False) -> Report:
        """The verdict so far. While `running`, silence and handled errors prove nothing."""
        run, briefs = self._conclude(running)
        run = copy(join_files([*self._others, run]))
        run.running = running
        return Redactor.shared().value(build_report(run, [*self._notices, *briefs]))

    def _conclude(self, running: bool) -> tuple[Run, list[str]]:
        """The current source's verdict, and a line on each of its other failures."""
        run, others = self._source.verdict(running)
        if self._source.pasted:
            briefs = [in_brief(other, "Later in the thread", fix=True) for other in others]
        else:
            failed = [other for other in others if other.troubled][-2:]
            briefs = [in_brief(other, "An earlier run", fix=False) for other in failed]
        return run, [*filter(None, briefs)]
