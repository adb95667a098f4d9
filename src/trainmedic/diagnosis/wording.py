"""Phrases that many causes share."""

from collections.abc import Collection

from ..events import Phase
from ..units import format_ranges

_DURING: dict[Phase, str] = {
    "startup": " during start-up",
    "load": " while loading a checkpoint",
    "train": " during training",
    "eval": " during evaluation",
    "save": " while saving a checkpoint",
    "exit": " after training had finished",
    "unknown": "",
}


def during(phase: Phase) -> str:
    return _DURING[phase]


def name_ranks(ranks: Collection[int], otherwise: str = "a process") -> str:
    """`rank 1`, or `ranks 0-3, 5`."""
    if not ranks:
        return otherwise
    return f"rank{'s' if len(ranks) > 1 else ''} {format_ranges(ranks)}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def shorten(text: str, width: int, around: int = 0) -> str:
    """At most about `width` characters, whole words only, that include the offset `around`."""
    if len(text) <= width:
        return text
    start = 0 if around < width // 2 else text.rfind(" ", 0, around - width // 8) + 1
    if around - start > width // 2:
        start = around
    end = text.rfind(" ", start + width // 2, start + width)
    end = len(text) if len(text) - start <= width else end if end > 0 else start + width
    return ("... " if start else "") + text[start:end] + (" ..." if end < len(text) else "")
