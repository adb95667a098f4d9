"""What the last lines of a log show by repeating: ranks that arrived, or a loop that only fails."""

import re
from collections import Counter, deque
from typing import NamedTuple

from ..events import Event, LineRepeated, RanksHeard
from .prefixes import is_warning, timestamp

_DIGITS = re.compile(r"\d+")
_RETRYING = re.compile(r"(?i)\bretry|\bretrying|try(?:ing)? again|\bkeep \w+ing")
_FAILING = re.compile(r"(?i)\berr(?:or|no)\b|\bfailed\b")
_REMEMBERED = 400
_LINES_A_CYCLE, _LEAST_CYCLES = 4, 10


class _Line(NamedTuple):
    number: int
    body: str
    rank: int | None

    @property
    def shape(self) -> str:
        return _DIGITS.sub("", self.body).strip("` ")


class Tail:
    def __init__(self) -> None:
        self._lines: deque[_Line] = deque(maxlen=_REMEMBERED)
        self._working = False

    def hear(self, number: int, body: str, rank: int | None) -> None:
        self._lines.append(_Line(number, body, rank))

    def moved(self) -> None:
        """A step, an evaluation or a save: every rank arrived, and nothing before was stuck."""
        self._lines.clear()
        self._working = True

    def end(self) -> Event | None:
        if not self._lines:
            return None
        return self._loop() if self._working else self._ranks_heard()

    def _ranks_heard(self) -> RanksHeard | None:
        last, counts = self._lines[-1], Counter(line.shape for line in self._lines)
        heard = counts[last.shape]
        ranks = {
            line.rank for line in self._lines if line.shape == last.shape and line.rank is not None
        }
        # One line that repeats may be a loop. Two that repeat equally often are ranks.
        if heard < 2 or (len(ranks) != heard and list(counts.values()).count(heard) < 2):
            return None
        return RanksHeard(heard=heard, ranks=sorted(ranks), line=last.number, text=last.body)

    def _loop(self) -> LineRepeated | None:
        cycle: dict[tuple[str, int | None], list[_Line]] = {}
        for line in reversed(self._lines):
            if len({shape for shape, _ in cycle} | {line.shape}) > _LINES_A_CYCLE:
                break
            cycle.setdefault((line.shape, line.rank), []).append(line)
        latest = {line.shape for line in list(self._lines)[-_LINES_A_CYCLE:]}
        for (shape, _), lines in cycle.items():
            last = lines[0]
            complains = _RETRYING.search(shape) or (
                _FAILING.search(shape) and not is_warning(last.body)
            )
            if (
                len(lines) >= _LEAST_CYCLES
                and shape in latest
                and complains
                and "wandb" not in shape
            ):
                start, end = timestamp(lines[-1].body), timestamp(last.body)
                seconds = end - start if start and end else None
                return LineRepeated(
                    times=len(lines), seconds=seconds, line=last.number, text=last.body
                )
        return None
