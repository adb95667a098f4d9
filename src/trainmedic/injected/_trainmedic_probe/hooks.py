"""Hooks into torch, each on a small function that torch calls and returns from at once.

Wrapping torch.load or backward() themselves would put the probe in the job's tracebacks and move
its warnings. A hook that a version of torch has no place for is left out.
"""

from __future__ import annotations

import sys

from . import channel, ending, training, transfers
from .calls import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _not_compiling() -> bool:
    return False


_is_compiling: Callable[[], bool] = _not_compiling


def _unless_traced(action: Callable[..., None], args: tuple[object, ...]) -> None:
    if not _is_compiling():
        guarded(action, *args)


def _after_step(optimizer: object, args: object, kwargs: object) -> None:
    if _is_compiling():
        training.on_step_compiled()
    else:
        guarded(training.on_step, optimizer)


def _before(owner: object, name: str, action: Callable[..., None]) -> None:
    original = getattr(owner, name)

    def hooked(*args: object, **kwargs: object) -> object:
        _unless_traced(action, args)
        try:
            return original(*args, **kwargs)
        except Exception as error:
            # From Python 3.11, this takes our frame out of the traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    guarded(_never_compile, hooked, False)
    setattr(owner, name, sys.modules["functools"].wraps(original)(hooked))


def _never_compile(function: Callable[..., object], nor_its_callees: bool) -> None:
    """After a graph break, dynamo would compile each frame of ours as if it were the job's."""
    dynamo = sys.modules["torch._C"]._dynamo.eval_frame
    if hasattr(dynamo, "set_code_exec_strategy"):
        skip = dynamo._FrameAction.SKIP
        callees = skip if nor_its_callees else dynamo._FrameAction.DEFAULT
        dynamo.set_code_exec_strategy(function.__code__, dynamo._FrameExecStrategy(skip, callees))
    else:
        dynamo.skip_code(function.__code__)


def _hook_torch(module: Any) -> None:
    global _is_compiling
    if _is_compiling is _not_compiling:  # torch.compiler has its own from 2.3
        _is_compiling = getattr(sys.modules["torch._utils"], "is_compiling", _not_compiling)
    channel.send("ProbeAttached", torch=True)
    # mp.spawn catches a rank's exception, and formats it for the parent.
    _before(__import__("traceback"), "format_exc", ending.on_format)
    # Threads and exit handlers can take so long that the launcher kills the rank first.
    guarded(lambda: sys.modules["threading"]._register_atexit(ending.report))
    entries = (_unless_traced, _after_step, transfers.Transfer.__del__, guarded)
    for function in (*entries, training.on_step, training.on_backward, training.on_scaler_call):
        _never_compile(function, True)


def _hook_compiler(module: Any) -> None:
    global _is_compiling
    _is_compiling = module.is_compiling


def _hook_optimizer(module: Any) -> None:
    _before(module.Optimizer, "__setstate__", training.on_optimizer_state)
    module.register_optimizer_step_post_hook(_after_step)
    # Without the step hook, every step would look skipped.
    scalers = sys.modules.get("torch.amp.grad_scaler") or sys.modules["torch.cuda.amp.grad_scaler"]
    _before(scalers.GradScaler, "_check_scale_growth_tracker", training.on_scaler_call)


class Watcher:
    """An import finder that finds nothing. Each import is its chance to hook what has loaded."""

    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[Any], None]] = {
            "torch.serialization": lambda module: _before(
                module._opener, "__init__", transfers.on_open
            ),
            "torch.autograd": lambda module: _before(
                module, "_tensor_or_tensors_to_tuple", training.on_backward
            ),
            "torch.optim.optimizer": _hook_optimizer,
            "torch.optim": _hook_torch,
            "torch.compiler": _hook_compiler,
        }

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._waiting and "torch" in sys.modules:
            guarded(self._hook_loaded)

    def invalidate_caches(self) -> None:
        pass

    def _hook_loaded(self) -> None:
        for name in list(self._waiting):
            module = sys.modules.get(name)
            if module and not getattr(module.__spec__, "_initializing", False):
                guarded(self._waiting.pop(name), module)
