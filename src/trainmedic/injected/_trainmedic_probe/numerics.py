"""Follows the loss that backward is given, and GradScaler's scale."""

from __future__ import annotations

from .gauges import Gauge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_INFINITY = float("inf")
# A scale that backs off by less than this will not reach a usable value soon.
_A_BACKOFF = 0.95


class Numbers:
    def __init__(self) -> None:
        self._loss, self._scale, self._overflow = Gauge(), Gauge(), Gauge()
        self.nonfinite_in_a_row = self.most_nonfinite = self.nonfinite_from = 0
        self.loss_scale: float | None = None
        self.scale_falls = False
        self._overflows_in_a_row = 0

    def on_loss(self, tensor: Any, step: int) -> float | None:
        reading = self._loss.read(tensor)
        if not reading:
            return None
        if abs(reading[0]) < _INFINITY:
            if self.nonfinite_in_a_row:
                self.most_nonfinite = max(self.most_nonfinite, self.nonfinite_in_a_row)
                self.nonfinite_in_a_row = 0
            return reading[0]
        if not self.nonfinite_in_a_row:
            self.nonfinite_from = step
        self.nonfinite_in_a_row += 1
        # A scaled loss that is kept in 16 bits overflows until the scale has come down.
        return _INFINITY if abs(reading[0]) == _INFINITY and tensor.element_size() == 2 else None

    def wants_scale(self) -> bool:
        """While steps pass, the scale matters only until it is known to be sound."""
        return self.loss_scale is None or self.loss_scale < 1

    def on_scale(self, tensor: Any) -> None:
        reading = self._scale.read(tensor)
        if reading and reading[0] < _INFINITY:
            self.scale_falls = self.loss_scale is None or reading[0] < _A_BACKOFF * self.loss_scale
            self.loss_scale = reading[0]

    def overflowed(self, found_inf: Any) -> bool:
        reading = self._overflow.read(found_inf)
        if not reading:  # between a GPU's answers: a lone overflow is routine, and a row goes on
            return self._overflows_in_a_row > 1
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if reading[0] else 0
        return bool(reading[0])

    def state(self) -> dict[str, object]:
        fields: dict[str, object] = {}
        if self.nonfinite_in_a_row:
            fields["nonfinite_in_a_row"] = self.nonfinite_in_a_row
            fields["nonfinite_from"] = self.nonfinite_from
            fields["most_nonfinite"] = self.most_nonfinite
        if self.loss_scale is not None:
            fields.update(loss_scale=self.loss_scale, scale_falls=self.scale_falls)
        return fields
