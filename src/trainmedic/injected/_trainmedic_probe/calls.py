"""What every hook needs: to fail in silence, and to see who called it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType


def guarded(action: Callable[..., object], *args: object) -> None:
    try:
        action(*args)
    except Exception:  # a fault here must never reach the job
        return


def callers(most: int) -> Iterator[FrameType]:
    """Innermost first, without the probe's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and most:
        if frame.f_globals.get("__package__") != __package__:
            most -= 1
            yield frame
        frame = frame.f_back
