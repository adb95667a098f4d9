"""A notebook's cells. Their exceptions end no process, so one counts only until it is put right."""

from copy import copy

from .. import events as ev
from .clues import classify
from .findings import Findings
from .run import Run
from .wording import shorten


class Cells:
    def __init__(self) -> None:
        self.error: ev.ErrorRaised | None = None
        self.warnings: list[str] = []
        self._trained = False  # in this cell
        self._stopped_training = False  # the error is no mere slip in some other cell

    def feed(self, event: ev.Event) -> None:
        match event:
            case ev.CellBegan():
                self._trained = False
            case ev.StepsCounted():
                self._trained = True
                self._retire()
            case ev.CellEnded(error=ev.ErrorRaised() as error):
                serious = self._trained or any("/torch/" in frame.file for frame in error.frames)
                if serious or not self._stopped_training:
                    self.error, self._stopped_training = error, serious
            case ev.CellEnded() if not self._stopped_training:
                self._retire()

    def as_failure(self, run: Run) -> Run:
        """The run as it would be if the error had ended it."""
        failed = copy(run)
        failed.findings = Findings()
        if self.error and (finding := classify(self.error, failed)):
            failed.file(finding)
        return failed

    def _retire(self) -> None:
        if self.error and self._stopped_training:
            self.warnings = [f"An earlier cell failed: {shorten(self.error.text, 200)}"]
        self.error, self._stopped_training = None, False
