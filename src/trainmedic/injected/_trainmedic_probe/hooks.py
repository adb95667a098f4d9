"""Hooks into torch, each on a small function that torch calls and returns from at once.

Wrapping torch.load or backward() themselves would put the probe in the job's tracebacks and move
its warnings. A hook that a version of torch has no place for is left out.

Limits: steps inside a compiled optimizer, and steps on torch 1.x, are not counted, though their
backward passes are. A step that a fused optimizer skips on a GPU counts as taken, because finding
out would make the GPU wait. Only torch.load and torch.save are seen as loads and saves.
"""

from __future__ import annotations

import os
import sys
import time

from . import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

_REPORT_INTERVAL = 0.1
# A dataset may call torch.load for each sample. Past this many, only large or rare ones count.
_FILES_IN_FULL, _LARGE_FILE = 50, 16 << 20
_BUDGETS = {
    "transformers.trainer": ("state", "max_steps"),
    "fairseq.trainer": ("cfg", "optimization", "max_update"),
}


class _Counts:
    def __init__(self) -> None:
        self.steps = self.skipped = self.skipped_in_a_row = self.backwards = 0
        self.steps_at_update = 0
        self.unreported = self.restored = False
        self.reported_at = self.stepped_at = 0.0
        self.files, self.file_at = 0, 0.0


_counts = _Counts()


def _not_compiling() -> bool:
    return False


_is_compiling: Callable[[], bool] = _not_compiling


def forget_parent() -> None:
    global _counts
    _counts = _Counts()


def report_counts() -> None:
    counts = _counts
    if counts.unreported:
        counts.unreported, counts.reported_at = False, time.time()
        text = f"{counts.steps:,} optimizer steps taken, {counts.skipped:,} skipped"
        channel.send(
            "StepsCounted",
            text=text,
            time=counts.stepped_at,
            steps=counts.steps,
            skipped=counts.skipped,
            skipped_in_a_row=counts.skipped_in_a_row,
            backwards=counts.backwards,
        )


def _counted(at_once: bool) -> None:
    counts = _counts
    counts.unreported, counts.stepped_at = True, time.time()
    if at_once or not 0 <= counts.stepped_at - counts.reported_at < _REPORT_INTERVAL:
        report_counts()


def _on_backward(*_: object) -> None:
    _counts.backwards += 1
    _counted(at_once=_counts.backwards == 1)


def _on_step(optimizer: Any) -> None:
    counts = _counts
    overflow = optimizer.__dict__.get("found_inf")
    if overflow is not None and getattr(overflow, "is_cpu", False) and overflow.item():
        return
    if counts.restored:
        counts.restored = False
        _report_budget()
    counts.steps += 1
    counts.skipped_in_a_row = 0
    _counted(at_once=counts.steps <= 2)


def _on_scaler_call(scaler: object, caller: str = "") -> None:
    counts = _counts
    if caller == "update":
        if counts.steps == counts.steps_at_update and _steps_are_visible():
            counts.skipped += 1
            counts.skipped_in_a_row += 1
            _counted(at_once=False)
        counts.steps_at_update = counts.steps


def _steps_are_visible() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    compiled = "stats" in counters and counters["stats"].get("unique_graphs")
    return bool(_counts.steps) or not compiled


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _report_budget() -> None:
    """These frameworks take one more step when they resume at their budget, and may log nothing."""
    for frame in _callers():
        path = _BUDGETS.get(frame.f_globals.get("__name__", ""))
        if path and "self" in frame.f_locals:
            value = frame.f_locals["self"]
            for name in path:
                value = getattr(value, name, None)
            if isinstance(value, int) and value > 0:
                channel.send(
                    "Fact", name="budget_steps", value=str(value), text=f"{path[-1]} is {value:,}"
                )
                return


def _on_optimizer_state(optimizer: object, state: dict[str, Any]) -> None:
    names = [frame.f_code.co_name for frame, _ in zip(_callers(), range(12))]
    if "load_state_dict" not in names:
        return  # unpickled or copied
    # Accelerate's wrapper reloads a new optimizer's empty state, to move it to the device.
    caller = names[len(names) - names[::-1].index("load_state_dict") :]
    if not state.get("state") and "__init__" in caller[:3]:
        return
    first = next(iter(state.get("state", {}).values()), None)
    step = first.get("step") if isinstance(first, dict) else None
    step = int(step) if step is not None and getattr(step, "is_cpu", True) else None
    report_counts()
    forget_parent()
    _counts.restored = True
    channel.send(
        "Resumed", step=step, text="restored an optimizer" + (f" at step {step:,}" if step else "")
    )


class _Transfer:
    """Lives on the object that holds a checkpoint open, and so exactly as long."""

    def __init__(self, phase: str) -> None:
        self.phase = phase

    def __del__(self) -> None:
        guarded(lambda: channel.send("PhaseEnded", phase=self.phase))


def _on_open(opener: Any, *_: object) -> None:
    worker = sys.modules.get("torch.utils.data._utils.worker")
    if "reader" in type(opener).__name__ or getattr(worker, "_worker_info", None):
        return
    frames = (
        frame
        for frame, _ in zip(_callers(), range(10))
        if frame.f_globals.get("__name__") == "torch.serialization"
    )
    frame = next((frame for frame in frames if frame.f_code.co_name in ("load", "save")), None)
    file = frame.f_locals.get("f") if frame else None
    name = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if not (frame and isinstance(name, (str, os.PathLike))):
        return  # a buffer: tensors are pickled this way too
    phase, path, counts = frame.f_code.co_name, os.fsdecode(name), _counts
    size = os.path.getsize(path) if phase == "load" else None
    counts.files += 1
    if (
        counts.files > _FILES_IN_FULL
        and (size or 0) < _LARGE_FILE
        and time.time() - counts.file_at < 1
    ):
        return
    counts.file_at = time.time()
    report_counts()
    path = path.encode(errors="replace").decode()[-1000:]
    channel.send("PhaseBegan", phase=phase, path=path, size=size, text=f"torch.{phase}({path!r})")
    opener._trainmedic = _Transfer(phase)


def guarded(action: Callable[..., object], *args: object) -> None:
    try:
        action(*args)
    except Exception:  # a fault here must never reach the job
        return


def _before(owner: object, name: str, action: Callable[..., None]) -> None:
    original = getattr(owner, name)

    def hooked(*args: object, **kwargs: object) -> object:
        if not _is_compiling():
            guarded(action, *args)
        return original(*args, **kwargs)

    setattr(owner, name, sys.modules["functools"].wraps(original)(hooked))


def _hook_optimizer(module: Any) -> None:
    _before(module.Optimizer, "__setstate__", _on_optimizer_state)
    global _is_compiling
    _is_compiling = getattr(sys.modules["torch._utils"], "is_compiling", _not_compiling)

    def after_step(optimizer: object, args: object, kwargs: object) -> None:
        if not _is_compiling():
            guarded(_on_step, optimizer)

    channel.send("ProbeAttached", torch=True)
    module.register_optimizer_step_post_hook(after_step)


def _hook_compiler(module: Any) -> None:
    global _is_compiling
    _is_compiling = module.is_compiling


def _hook_scaler(module: Any) -> None:
    if hasattr(sys.modules["torch.optim.optimizer"], "register_optimizer_step_post_hook"):
        _before(module.GradScaler, "_check_scale_growth_tracker", _on_scaler_call)


class Watcher:
    """An import finder that finds nothing. Each import is its chance to hook what has loaded."""

    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[Any], None]] = {
            "torch.serialization": lambda module: _before(module._opener, "__init__", _on_open),
            "torch.autograd": lambda module: _before(
                module, "_tensor_or_tensors_to_tuple", _on_backward
            ),
            "torch.optim.optimizer": _hook_optimizer,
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
                if name == "torch.optim.optimizer":
                    amp = "torch.amp.grad_scaler"
                    self._waiting[amp if amp in sys.modules else "torch.cuda.amp.grad_scaler"] = (
                        _hook_scaler
                    )
                    self._waiting["torch.compiler"] = _hook_compiler
