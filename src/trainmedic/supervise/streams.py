"""Passes the job's output through unchanged, and keeps a copy for the log reader.

Where trainmedic writes to a terminal the job gets a pseudo-terminal, and otherwise a pipe. If both
streams go to one place they share one channel, which keeps their order. Standard input is the
job's own. A program that sets terminal modes through its output sets the pseudo-terminal's.
"""

import fcntl
import os
import select
import termios
import threading
import time
from collections import deque
from contextlib import suppress

from .job import Helper

_READ = 1 << 20
_MOST_UNREAD = 32 << 20
# Takes over if trainmedic dies, or when the job leaves a process behind that still writes.
_STAND_IN = ["/bin/sh", "-c", "trap '' HUP INT QUIT TERM USR1 USR2 ALRM; read _ <&3; exec cat 3<&-"]


class Stream:
    def __init__(self, name: str, descriptors: list[int]) -> None:
        self.name, self.descriptors = name, descriptors
        self.failure: OSError | None = None
        self.skipped = 0  # bytes that were passed on but came too fast to read
        self._target = descriptors[0]
        self._is_terminal = os.isatty(self._target)
        self._source, self.inlet = self._terminal() if self._is_terminal else _pipe()
        self._unread: deque[tuple[float, bytes]] = deque()
        self._unread_size = 0
        self._lock = threading.Lock()
        self._job_ended = os.eventfd(0)
        self._stand_in = Helper(_STAND_IN, {0: self._source, 1: self._target})
        self.thread = threading.Thread(target=self._relay, name=name, daemon=True)

    def start(self) -> None:
        os.close(self.inlet)
        self.thread.start()

    def finish(self) -> None:
        os.eventfd_write(self._job_ended, 1)

    def take(self) -> list[tuple[float, bytes]]:
        """What has passed through since the last call, with the time of each part."""
        with self._lock:
            parts = list(self._unread)
            self._unread.clear()
            self._unread_size = 0
        return parts

    def resize(self) -> bool:
        if self._is_terminal:
            with suppress(OSError):
                fcntl.ioctl(
                    self._source,
                    termios.TIOCSWINSZ,
                    fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8)),
                )
        return self._is_terminal

    def _terminal(self) -> tuple[int, int]:
        self._source, inlet = os.openpty()
        modes = termios.tcgetattr(self._target)
        modes[1] &= ~termios.OPOST  # the real terminal turns \n into \r\n, once
        termios.tcsetattr(inlet, termios.TCSANOW, modes)
        self.resize()
        return self._source, inlet

    def _relay(self) -> None:
        poll = select.poll()
        poll.register(self._source, select.POLLIN)
        poll.register(self._job_ended, select.POLLIN)
        is_open = True
        while is_open and self._job_ended not in dict(poll.poll()):
            is_open = self._copy()
        # Whoever still holds the stream may never stop writing, so only what is there is copied.
        poll.unregister(self._job_ended)
        copied = self._passed = 0
        while is_open and copied < _READ and (ready := dict(poll.poll(20))):
            is_open = self._copy()
            copied = (
                0
                if ready[self._source] & select.POLLHUP
                else copied + max(self._passed, _READ // 64)
            )
        if is_open:
            self._stand_in.release()
        else:
            self._stand_in.end()
        os.close(self._source)

    def _copy(self) -> bool:
        try:
            data = os.read(self._source, _READ)
        except OSError:  # a pseudo-terminal's end of file
            return False
        self._passed = len(data)
        self._keep(data)
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(self._target, view) :]
            except BlockingIOError:
                select.select([], [self._target], [])
            except BrokenPipeError:
                return False  # closing our end gives the job the same SIGPIPE
            except OSError as error:
                self.failure = error
                break
        return bool(data)

    def _keep(self, data: bytes) -> None:
        with self._lock:
            self._unread.append((time.time(), data))
            self._unread_size += len(data)
            while self._unread_size > _MOST_UNREAD:
                dropped = len(self._unread.popleft()[1])
                self._unread_size -= dropped
                self.skipped += dropped


def _pipe() -> tuple[int, int]:
    source, inlet = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(source, fcntl.F_SETPIPE_SZ, _READ)
    return source, inlet


def open_streams() -> list[Stream]:
    """One for each of standard output and error that is open, or one for both."""
    places = {}
    for descriptor in (1, 2):
        # One that was closed at start-up may since have been reused for a file of our own.
        with suppress(OSError):
            if os.get_inheritable(descriptor):
                places[descriptor] = os.fstat(descriptor)
    if len(places) == 2 and os.path.samestat(places[1], places[2]):
        return [Stream("output", [1, 2])]
    return [
        Stream("stdout" if descriptor == 1 else "stderr", [descriptor]) for descriptor in places
    ]
