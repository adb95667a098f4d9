"""A thread that says, once a second, whether this process trains and, if not, where it stands.

It only looks: it takes no lock of the job's, touches no tensor, and receives no signal. It is not
in threading.enumerate(). A process that holds the GIL or is stopped sends nothing, which is a sign.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

from . import channel, collectives, training
from .calls import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_LOOKS_A_BEAT, _LOOKS_IN_A_WORKER = 10, 2
_MOST_FRAMES, _MOST_PLACES, _MOST_THREADS = 16, 8, 4
_PR_SET_PTRACER = 0x59616D61

_batches = 0
_stop = _thread.allocate_lock()  # held until the process exits
_stopped = _thread.allocate_lock()


def start() -> None:
    """From the thread that trains."""
    _begin()
    atexit.register(_end)
    os.register_at_fork(after_in_child=lambda: guarded(_begin))


def on_batch(*_: object) -> None:
    global _batches
    _batches += 1


def _begin() -> None:
    global _stop, _stopped
    _stop, _stopped = _thread.allocate_lock(), _thread.allocate_lock()
    _stop.acquire()
    guarded(_allow_stack_reader)
    _thread.start_new_thread(_live, (sys.modules["threading"].main_thread().ident,))


def _end() -> None:
    # A thread that is inside torch while the interpreter is torn down would abort the process.
    _stop.release()
    _stopped.acquire(timeout=1)


def _allow_stack_reader() -> None:
    """Under Yama, only a process that we name may read our stack, as py-spy does."""
    ctypes = sys.modules["ctypes"]
    supervisor = int(channel.SUPERVISOR)
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(supervisor), 0, 0, 0)


def _live(main: int) -> None:
    with _stopped:
        signals = sys.modules["_signal"]
        guarded(signals.pthread_sigmask, signals.SIG_BLOCK, signals.valid_signals())
        heart = _Heart(main)
        while heart.beating:
            guarded(heart.beat)


class _Heart:
    def __init__(self, main: int) -> None:
        self.beating = True
        self._main = main
        self._counts: object = None

    def beat(self) -> None:
        worker = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)
        looks = _LOOKS_IN_A_WORKER if worker else _LOOKS_A_BEAT
        places: dict[tuple[str, int, str], None] = {}
        released = waiting = 0
        for _ in range(looks):
            due = time.monotonic() + 1 / looks
            if _stop.acquire(timeout=1 / looks):
                self.beating = False
                return
            # Python code gives up the GIL only after the switch interval. Native work does at once.
            released += time.monotonic() - due < sys.getswitchinterval() / 2
            place = _place(sys._current_frames()[self._main])
            places[place] = None
            waiting += collectives.is_waiting(place[0], place[2])

        counts = training._counts.steps, training._counts.backwards, _batches
        moved, self._counts = counts != self._counts, counts
        training.report_counts()
        fields: dict[str, Any] = {"thread": _thread.get_native_id(), "worker": bool(worker)}
        if moved:
            channel.send("Pulse", moved=True, waiting=waiting / looks, steps=counts[0], **fields)
            return
        stack = _stack(sys._current_frames()[self._main])
        if worker and not any(frame["function"] == "fetch" for frame in stack):
            return  # it has nothing to do
        fields.update(frames=stack, released=released / looks, steps=counts[0])
        fields["places"] = [_frame(*place) for place in list(places)[:_MOST_PLACES]]
        fields["threads"] = self._other_threads()
        exiting = any(frame["function"] == "_shutdown" for frame in stack)
        fields["crashed"] = exiting and hasattr(sys, "last_value")
        fields["collective"] = collectives.pending()
        while len(channel.encode("Pulse", **fields)) > channel.ATOMIC and len(stack) > 1:
            del stack[0]
            del fields["places"][3:], fields["threads"][1:]
        channel.send("Pulse", **fields)

    def _other_threads(self) -> list[dict[str, object]]:
        """Where they are, unless that is just waiting for a lock or for work."""
        ours = (self._main, _thread.get_ident())
        places = [
            _place(frame) for ident, frame in sys._current_frames().items() if ident not in ours
        ]
        busy = [
            place
            for place in places
            if not place[0].endswith(("threading.py", "futures/thread.py"))
        ]
        return [_frame(*place) for place in busy[:_MOST_THREADS]]


def _place(frame: FrameType) -> tuple[str, int, str]:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def _frame(file: str, line: int, function: str) -> dict[str, object]:
    return {"file": file[-300:], "line": line, "function": function[:80]}


def _stack(frame: FrameType | None) -> list[dict[str, object]]:
    """Outermost first. Past the innermost few, libraries give way to the job's own frames."""
    frames: list[dict[str, object]] = []
    while frame and len(frames) < _MOST_FRAMES:
        if len(frames) < _MOST_FRAMES // 2 or "-packages" not in frame.f_code.co_filename:
            frames.append(_frame(*_place(frame)))
        frame = frame.f_back
    return frames[::-1]
