"""Tells the training loop's calls from an evaluation's, which may run backward passes too."""

from __future__ import annotations

import sys

from .calls import callers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_DEPTH = 40
_MOST_SITES = 64
# Taking a stack is too slow for every step, so only this many steps of each period teach.
LESSONS, PERIOD = 4, 250
_EVALUATION = ("eval", "valid", "predict", "infer", "attack", "saliency", "calibrat")


class Sites:
    """A stack belongs to training if it began two successive steps."""

    def __init__(self) -> None:
        self._known: set[int] = set()
        self._last: int | None = None
        self._last_step = -1

    def learn(self, step: int) -> None:
        if step != self._last_step:
            site = _site(_stack())
            if site == self._last and len(self._known) < _MOST_SITES:
                self._known.add(site)
            self._last, self._last_step = site, step

    def is_guessing(self) -> bool:
        return not self._known

    def training_place(self) -> str | None:
        """The caller's file and line, if it is the training loop."""
        stack = _stack()
        if not stack or not (_site(stack) in self._known if self._known else _may_train(stack)):
            return None
        return f"{stack[0].f_code.co_filename[-200:]}:{stack[0].f_lineno}"


def _stack() -> list[FrameType]:
    return [
        frame
        for frame in callers(_DEPTH)
        if not frame.f_globals.get("__name__", "").startswith("torch.")
    ]


def _site(stack: list[FrameType]) -> int:
    return hash(tuple((id(frame.f_code), frame.f_lineno) for frame in stack))


def _may_train(stack: list[FrameType]) -> bool:
    """With no steps to learn from, the names in the code and the models' mode must do."""
    # An outer function may well be called train_and_evaluate.
    names = [frame.f_code.co_name.lower() for frame in stack]
    if any(word in name for name in names if "train" not in name for word in _EVALUATION):
        return False
    if not ("step" in stack[0].f_code.co_names or any("train" in name for name in names)):
        return False
    module = sys.modules["torch"].nn.Module
    modes = [
        value.training
        for value in list(stack[0].f_locals.values())
        if issubclass(type(value), module)
        and any(weight.requires_grad for weight in value.parameters())
    ]
    return any(modes) or not modes
