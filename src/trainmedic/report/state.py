"""The ranks' present state as a short table, in which ranks that are alike share a row."""

from collections.abc import Callable, Iterable, Sequence

from ..units import format_duration, format_ranges, format_size
from .model import RankState

_MOST_ROWS = 10
# Ranks report a moment apart, so steps within this many seconds of each other are the same.
_SAME_MOMENT = 1.0
_SAME_SIZE = 0.25
_QUIET = 5.0


def table(states: Sequence[RankState]) -> list[list[str]]:
    """The headings, then the rows. A column that is empty is left out."""
    rows = [["rank", "phase", "step", "steps/s", "host memory", "GPU memory", "no step for"]]
    rows += map(_row, _grouped(states))
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def _grouped(states: Sequence[RankState]) -> list[list[RankState]]:
    groups: list[list[RankState]] = []
    for state in states:
        if group := next((group for group in groups if _alike(group[0], state)), None):
            group.append(state)
        else:
            groups.append([state])
    if len(groups) > _MOST_ROWS:
        # The odd ones out are what the reader looks for.
        groups.sort(key=lambda group: (len(group), group[0].step or 0))
        groups[_MOST_ROWS - 1 :] = [[one for group in groups[_MOST_ROWS - 1 :] for one in group]]
    return sorted(groups, key=lambda group: min(state.rank or 0 for state in group))


def _alike(one: RankState, other: RankState) -> bool:
    sizes = (one.host, other.host), (one.gpu_allocated, other.gpu_allocated)
    return (
        one.phase == other.phase
        and abs((one.step or 0) - (other.step or 0)) <= _SAME_MOMENT * (one.rate or 0)
        and all(max(pair) - min(pair) <= _SAME_SIZE * max(pair) for pair in sizes)
    )


def _row(group: list[RankState]) -> list[str]:
    quiet = (state.since_step for state in group if (state.since_step or 0) >= _QUIET)
    return [
        format_ranges([state.rank for state in group if state.rank is not None]),
        ", ".join(sorted({state.phase for state in group})),
        _span((state.step for state in group), "{:,}".format),
        _span((state.rate for state in group), _rate),
        _span((state.host or None for state in group), format_size),
        _span((state.gpu_allocated or None for state in group), format_size),
        _span(quiet, format_duration),
    ]


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def _span(values: Iterable[float | None], show: Callable[[float], str]) -> str:
    known = sorted(value for value in values if value is not None)
    return " to ".join(dict.fromkeys(map(show, known[:1] + known[-1:])))
