"""Counts how many ranks printed the last start-up line, to notice the one that fell silent."""

import re
from collections import Counter, deque

from ..events import RanksHeard
from .prefixes import CLOCK

_DIGITS = re.compile(r"\d+")
_REMEMBERED = 400


class Chorus:
    def __init__(self) -> None:
        self._lines: deque[tuple[int, str, int | None]] = deque(maxlen=_REMEMBERED)
        self._listening = True

    def hear(self, line: int, body: str, rank: int | None, pasted: bool) -> None:
        if self._listening and body and (not pasted or CLOCK.search(body)):
            self._lines.append((line, body, rank))

    def close(self) -> None:
        """Training has begun, so every rank arrived."""
        self._lines.clear()
        self._listening = False

    def stop(self) -> RanksHeard | None:
        lines = [
            (_DIGITS.sub("", body).strip("` "), line, body, rank)
            for line, body, rank in self._lines
        ]
        self.close()
        if not lines:
            return None
        counts = Counter(shape for shape, *_ in lines)
        shape, line, body, _ = lines[-1]
        heard = counts[shape]
        ranks = {rank for other, _, _, rank in lines if other == shape and rank is not None}
        # One line that repeats may be a loop. Two that repeat equally often are ranks.
        if heard < 2 or (len(ranks) != heard and list(counts.values()).count(heard) < 2):
            return None
        return RanksHeard(heard=heard, ranks=sorted(ranks), line=line, text=body)
