"""Gives the job each signal exactly once.

The job shares trainmedic's process group, so Ctrl-C, `kill -- -PGID` and a scheduler that signals
every process reach it directly. Only a signal sent to trainmedic alone must be passed on. A witness
process in the same group, with every signal blocked, tells the two apart.
"""

import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from ..events import SignalSent, signal_name
from .job import Helper

PASSED_ON = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2,
    signal.SIGALRM, signal.SIGXCPU, signal.SIGURG, signal.SIGPWR, signal.SIGVTALRM, signal.SIGPROF,
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}  # fmt: skip
_AWAITED = {*PASSED_ON, signal.SIGCHLD, signal.SIGWINCH}
# A sender that walks through a list of processes may reach the witness this much later.
_PATIENCE = 0.05


class Signals:
    """Create it before any thread: they inherit its mask, so that `wait` alone takes signals."""

    def __init__(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        self._witness = _new_witness()

    def wait(
        self, job: int, on_signal: Callable[[SignalSent], None], on_resize: Callable[[], bool]
    ) -> tuple[int, int]:
        """The job's wait status, and the peak size of the largest process that it waited for."""
        while not (ended := os.wait4(job, os.WNOHANG))[0]:
            received = signal.sigwaitinfo(_AWAITED)
            # Whatever fails here, the job must still be waited for.
            with suppress(OSError, psutil.Error):
                if received.si_signo == signal.SIGWINCH and on_resize():
                    os.kill(job, signal.SIGWINCH)
                elif received.si_signo in PASSED_ON and not _is_within(received.si_pid, job):
                    on_signal(_describe(received))
                    if not self._reached_the_job(received.si_signo, job):
                        os.kill(job, received.si_signo)
        # One sent to the whole group may have ended the job before we woke.
        while late := signal.sigtimedwait(PASSED_ON, 0):
            if late.si_pid != job:
                on_signal(_describe(late))
        return ended[1], ended[2].ru_maxrss * 1024

    def interrupted(self, seconds: float) -> bool:
        return (
            signal.sigtimedwait({signal.SIGINT, signal.SIGTERM, signal.SIGHUP}, seconds) is not None
        )

    def close(self) -> None:
        """Signals stay blocked, so that a second Ctrl-C does not cost the report."""
        with suppress(OSError):
            self._witness.end()

    def _reached_the_job(self, number: int, job: int) -> bool:
        deadline = time.monotonic() + _PATIENCE
        while not (witnessed := self._witnessed(number)) and time.monotonic() < deadline:
            time.sleep(0.005)
        if witnessed:
            # Pending signals cannot be cleared from outside, so the witness is replaced, unless
            # it holds another that we have yet to take.
            if not any(map(self._witnessed, signal.sigpending() & PASSED_ON - {number})):
                with suppress(OSError):
                    spent, self._witness = self._witness, _new_witness()
                    spent.end()
            # timeout(1) signals its child and then the group. That is one signal, not two.
            signal.sigtimedwait({number}, 0)
        return witnessed and os.getpgid(job) == os.getpgrp()

    def _witnessed(self, number: int) -> bool:
        pending = re.search(
            r"ShdPnd:\s*(\w+)", Path(f"/proc/{self._witness.pid}/status").read_text()
        )
        return bool(pending and int(pending[1], 16) >> (number - 1) & 1)


def _new_witness() -> Helper:
    return Helper(["cat"], {}, blocked=signal.valid_signals())


def _is_within(pid: int, job: int) -> bool:
    try:
        return pid == job or (
            pid > 0 and any(parent.pid == job for parent in psutil.Process(pid).parents())
        )
    except psutil.Error:
        return False


def _describe(received: signal.struct_siginfo) -> SignalSent:
    sender = "the terminal" if received.si_code > 0 else f"pid {received.si_pid}"
    if received.si_pid > 0:
        with suppress(psutil.Error):
            sender += f" ({psutil.Process(received.si_pid).name()})"
    text = f"{signal_name(received.si_signo)} from {sender}"
    return SignalSent(source="trainmedic", text=text, signal=received.si_signo, time=time.time())
