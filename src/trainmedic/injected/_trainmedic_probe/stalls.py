"""What the training loop has done since an update last landed. The supervisor judges it.

Limits: it needs a torch.optim optimizer whose steps are seen. A loop that goes round without
calling backward, the optimizer's zero_grad or torch.save looks like an evaluation.
"""

from __future__ import annotations

import time

from .sites import LESSONS, PERIOD, Sites
from .weights import Weights

_LOOK_INTERVAL = 0.1
# Until then the weights are left alone, so that a job with short steps pays nothing.
_PATIENCE = 0.5
# A scale that is halved at each overflow shows in the loss that backward is given.
_A_HALVING = 0.6
_MOST_HALVINGS = 32
_MOST_PATHS = 64


class Calls:
    """Counts the training loop's calls of one function. Between looks they are only tallied."""

    def __init__(self) -> None:
        self.sites = Sites()
        self.count = self.unseen = 0
        self.doubtful = 0  # guessed to be an evaluation's, so they only raise `most`
        self.most = 0  # that one update has taken
        self.looked_at = 0.0
        self.from_training = True  # at the last look

    def clear(self) -> None:
        self.count = self.unseen = self.doubtful = 0
        self.from_training = True

    def total(self) -> int:
        return self.count + self.unseen + self.doubtful


class Stall:
    def __init__(self) -> None:
        self.weights = Weights()
        self._passes, self._clearings = Calls(), Calls()
        self._most_saves = 0
        self._begin()

    def _begin(self) -> None:
        self._since = self._latest = 0.0
        self._passes.clear()
        self._clearings.clear()
        self._found_clear = self._halvings = self._idle_saves = 0
        self._lowest_loss: float | None = None
        self._fingerprint: str | None = None
        self._saves: dict[str, int] = {}
        self._place = ""
        self._is_brief = True  # only calls have been tallied

    def on_update(self) -> None:
        passes, clearings = self._passes, self._clearings
        if passes.unseen <= passes.most and clearings.unseen <= clearings.most and self._is_brief:
            passes.unseen = clearings.unseen = 0  # as nearly every step is
            self._since, self._lowest_loss = 0.0, None
            return
        passes.most = max(passes.most, passes.total())
        clearings.most = max(clearings.most, clearings.total(), self._found_clear)
        if self._saves:
            self._most_saves = max(self._most_saves, *self._saves.values())
        self._begin()

    def on_backward(self, step: int) -> None:
        self._idle_saves = 0
        if self._count(self._passes, step) and self._passes.count > 1:
            self._found_clear += self.weights.gradients_are_clear()

    def on_zero_grad(self, step: int) -> bool:
        """Whether there is anything new to report."""
        return self._count(self._clearings, step)

    def on_save(self, path: str) -> None:
        if self.weights.have_optimizer():
            self._look()
            self._idle_saves += path in self._saves
            self._saves[path] = self._saves.pop(path, 0) + 1
            if len(self._saves) > _MOST_PATHS:
                del self._saves[next(iter(self._saves))]

    def saves_again(self, path: str) -> bool:
        return self._saves.get(path, 0) > 1

    def on_loss(self, loss: float) -> None:
        """A framework's own search for a loss scale is no stall, so each halving starts anew."""
        lowest, size = self._lowest_loss, abs(loss)
        if lowest is None:
            self._lowest_loss = size
        elif size <= _A_HALVING * lowest and size and self._halvings < _MOST_HALVINGS:
            self._lowest_loss, self._halvings = size, self._halvings + 1
            self._since, self._saves, self._is_brief = time.monotonic(), {}, False
            self._found_clear = self._clearings.count = 0

    def state(self) -> dict[str, object] | None:
        saves = dict(self._saves)  # the probe's own thread may be the caller
        if not (self._place or saves):
            return None
        path = max(saves, key=saves.__getitem__, default="")
        return {
            "seconds": round(max(0, self._latest - self._since), 1),
            "place": self._place,
            "passes": self._passes.count,
            "most_passes": self._passes.most,
            "discards": max(self._clearings.count, self._found_clear),
            "most_discards": self._clearings.most,
            "saves": saves.get(path, 0),
            "idle_saves": self._idle_saves,
            "most_saves": self._most_saves,
            "path": path[-200:],
        }

    def _count(self, calls: Calls, step: int) -> bool:
        if step % PERIOD < LESSONS:
            calls.sites.learn(step)
        calls.unseen += 1
        now = time.monotonic()
        self._since = self._since or now
        if now - self._since < _PATIENCE or now - calls.looked_at < _LOOK_INTERVAL:
            return False
        self._is_brief = False
        unseen, calls.unseen, calls.looked_at = calls.unseen, 0, now
        place = self.weights.have_optimizer() and calls.sites.training_place()
        throughout, calls.from_training = calls.from_training, bool(place)
        if not place:
            calls.doubtful += unseen if calls.sites.is_guessing() else 0
            return False
        calls.count += unseen if throughout else 1
        self._place = place if calls is self._passes else self._place or place
        self._look()
        return True

    def _look(self) -> None:
        """Weights may be updated by hand, behind the optimizer's back."""
        fingerprint = self.weights.fingerprint()
        if self._fingerprint not in (None, fingerprint):
            self.on_update()
        self._fingerprint, self._latest = fingerprint, time.monotonic()
        self._since, self._is_brief = self._since or self._latest, False
