"""Keeps a recurring chore to a share of one core, however large the job makes it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Pace:
    def __init__(self, share: float, shortest: float, longest: float) -> None:
        self._share, self._shortest, self._longest = share, shortest, longest
        self._next = 0.0

    @property
    def wait(self) -> float:
        return max(0.0, self._next - time.monotonic())

    @property
    def due(self) -> bool:
        return not self.wait

    def bring_forward(self, seconds: float) -> None:
        self._next = min(self._next, time.monotonic() + seconds)

    @contextmanager
    def doing(self) -> Iterator[None]:
        start = time.thread_time()
        try:
            yield
        finally:
            rest = (time.thread_time() - start) / self._share
            self._next = time.monotonic() + min(max(rest, self._shortest), self._longest)
