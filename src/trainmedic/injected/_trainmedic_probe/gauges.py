"""Reads a few numbers of a tensor without ever waiting for a GPU.

From a GPU they are copied, asynchronously, into pinned memory, and a later call finds them there.
So such a reading is one call old or more. Other devices and tensor subclasses are not read.
"""

from __future__ import annotations

import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_NUMBERS = 64
# Queueing a copy costs about as much as launching a kernel.
_COPY_INTERVAL = 0.1


class Gauge:
    def __init__(self) -> None:
        self._buffer: Any = None
        self._in_flight = 0  # how many numbers
        self._copied_at = -_COPY_INTERVAL

    def read(self, tensor: Any) -> list[float] | None:
        """The first numbers of this tensor or, from a GPU, of an earlier one, if they are new."""
        torch = sys.modules["torch"]
        if tensor.is_cuda:
            due = time.monotonic() - self._copied_at >= _COPY_INTERVAL
            return self._exchange(torch, tensor) if due and _is_plain(torch, tensor) else None
        if not (tensor.is_cpu and _is_plain(torch, tensor)):
            return None
        return _head(tensor).tolist() if tensor.ndim else [tensor.tolist()]  # faster than item()

    def _exchange(self, torch: Any, tensor: Any) -> list[float] | None:
        if torch.cuda.is_current_stream_capturing():
            return None
        numbers: list[float] | None = None
        if self._in_flight:
            # Polling a CUDA event instead would break a capture on another thread.
            numbers = self._buffer.tolist()[: self._in_flight]
            if torch.finfo(self._buffer.dtype).min in numbers:
                return None
        head = _head(tensor)
        if self._buffer is None or self._buffer.dtype != head.dtype:
            self._buffer = torch.empty(
                _MOST_NUMBERS, dtype=head.dtype, device="cpu", pin_memory=True
            )
        self._buffer.fill_(torch.finfo(head.dtype).min)  # stands for "not here yet"
        self._buffer[: len(head)].copy_(head, non_blocking=True)
        self._in_flight, self._copied_at = len(head), time.monotonic()
        return numbers


def _is_plain(torch: Any, tensor: Any) -> bool:
    """A subclass or a dispatch mode would see the read, and might trace or count it."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and not tensor.is_sparse
        and tensor.dtype.is_floating_point
        and not torch._C._len_torch_dispatch_stack()
    )


def _head(tensor: Any) -> Any:
    """A view, in the order of memory."""
    whole = tensor.detach()
    return whole.as_strided([min(_MOST_NUMBERS, whole.numel())], [1])
