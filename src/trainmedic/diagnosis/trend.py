"""Tells steady growth from a warm-up, a jump or a sawtooth, at any pace, in bounded memory.

The axis, seconds or steps, is cut into stretches at many scales, and only the lowest value of each
is kept, which leaves out spikes. A value grows if that floor rose in each of the latest stretches.
"""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

_STRETCHES = 6
_SCALES = 16
# Of the mean rise, which each stretch must reach. One jump does not, and samples come unevenly.
_EVENNESS = 1 / 3
# Of the first two rises, which the last two must reach. A curve that levels off does not.
_STAMINA = 0.6
_LEAST_SHARE = 0.03


class Growth(NamedTuple):
    rate: float
    span: float  # over which it was seen
    at: float
    floor: int  # at the end of that span


class _Scale:
    def __init__(self, width: float) -> None:
        self.width = width
        self.floors: deque[int] = deque(maxlen=_STRETCHES)
        self._index, self._lowest = -2, 0

    def add(self, at: float, value: int) -> bool:
        """Whether this completes a stretch."""
        passed = int(at // self.width) - self._index
        self._index += passed
        if passed == 1:
            self.floors.append(self._lowest)
        elif passed:
            self.floors.clear()
        self._lowest = value if passed else min(self._lowest, value)
        return passed == 1

    def rate(self, least_rise: int) -> float | None:
        rises = [after - before for before, after in pairwise(self.floors)]
        total = sum(rises)
        if len(self.floors) < _STRETCHES or total < max(least_rise, _LEAST_SHARE * self.floors[0]):
            return None
        mean = total / len(rises)
        steady = min(rises) >= _EVENNESS * mean and sum(rises[-2:]) >= _STAMINA * sum(rises[:2])
        return mean / self.width if steady else None


class Trend:
    """`growth` is set after six stretches of `finest`, and until the value has levelled off."""

    def __init__(self, finest: float, least_rise: int) -> None:
        self.growth: Growth | None = None
        self.levelled_off = False
        self._scales = [_Scale(finest * 2**power) for power in range(_SCALES)]
        self._least_rise = least_rise
        self._origin: float | None = None

    def add(self, at: float, value: int) -> None:
        self._origin = at if self._origin is None else self._origin
        at -= self._origin
        for scale in self._scales:
            if scale.add(at, value) and (rate := scale.rate(self._least_rise)):
                self.growth = Growth(rate, _STRETCHES * scale.width, at, scale.floors[-1])
                self.levelled_off = False
        growth = self.growth
        if growth and at - growth.at >= growth.span:
            if value - growth.floor >= _EVENNESS * growth.rate * (at - growth.at):
                self.growth = growth._replace(at=at, floor=value)
            else:
                # A cache that filled, or an epoch's sawtooth. Only longer growth counts now.
                self.growth, self.levelled_off = None, True
                longer = [one for one in self._scales if _STRETCHES * one.width > growth.span]
                self._scales = longer or self._scales[-1:]
