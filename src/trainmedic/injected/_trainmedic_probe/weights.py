"""Peeks at the optimizers' parameters: whether they move, and whether they have gradients."""

from __future__ import annotations

import sys

from .gauges import Gauge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SAMPLED = 4
# Set by Megatron, FSDP and DeepSpeed, which free a parameter or keep its gradient elsewhere.
_MANAGED = {"main_grad", "_fsdp_flattened", "ds_id", "_hp_mapping"}


class Weights:
    def __init__(self) -> None:
        self._optimizers: Any = None
        self._values = [Gauge() for _ in range(_SAMPLED)]
        self._known: dict[Gauge, list[float]] = {}
        self._gradients = [Gauge() for _ in range(_SAMPLED)]

    def adopt(self, optimizer: object) -> None:
        if self._optimizers is None:
            self._optimizers = sys.modules["weakref"].WeakSet()
        self._optimizers.add(optimizer)

    def have_optimizer(self) -> bool:
        return bool(self._optimizers)

    def fingerprint(self) -> str:
        """The latest values that are known, as text, in which NaN equals NaN."""
        for gauge, weight in zip(self._values, _spread(self._parameters())):
            if numbers := gauge.read(weight):
                self._known[gauge] = numbers
        return repr(list(self._known.values()))

    def gradients_are_clear(self) -> bool:
        parameters = self._parameters()
        sample = _spread([weight.grad for weight in parameters if weight.grad is not None])
        readings = [gauge.read(gradient) for gauge, gradient in zip(self._gradients, sample)]
        return bool(parameters) and all(numbers and not any(numbers) for numbers in readings)

    def _parameters(self) -> list[Any]:
        plain = sys.modules["torch"].nn.Parameter
        return [
            weight
            for optimizer in self._optimizers
            for group in optimizer.__dict__.get("param_groups", ())
            for weight in group["params"]
            if type(weight) is plain
            and weight.requires_grad
            and _MANAGED.isdisjoint(weight.__dict__)
        ]


def _spread(tensors: list[Any]) -> list[Any]:
    """A few from end to end. FSDP leaves a tensor its shape when it frees the storage."""
    chosen = tensors[:: -max(1, len(tensors) // _SAMPLED)][:_SAMPLED]
    return [
        tensor
        for tensor in chosen
        if not tensor.is_sparse and tensor.numel() and tensor.untyped_storage().nbytes()
    ]
