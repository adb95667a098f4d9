"""Sends events to the supervisor's named pipe, one JSON line each.

The pipe is opened for each event, because a job may close a descriptor that it does not know of
and reuse its number. If the pipe is full or the supervisor is gone, the event is dropped.
"""

from __future__ import annotations

import os
import sys
import time

PIPE = os.environ.get("TRAINMEDIC_PIPE", "")
# POSIX keeps writes of up to this size whole, however many ranks write at once.
ATOMIC = 4096

_rank: int | None = None


def announce() -> None:
    # Written by hand: importing json would slow the start of every Python that the job runs.
    _write(b'{"type":"ProbeAttached","pid":%d}\n' % os.getpid())


def encode(event: str, **fields: object) -> bytes:
    import json

    known = rank()
    source = "probe" if known is None else f"rank {known}"
    header = {
        "type": event,
        "source": source,
        "rank": known,
        "pid": os.getpid(),
        "time": time.time(),
    }
    return json.dumps({**header, **fields}, separators=(",", ":")).encode() + b"\n"


def send(event: str, **fields: object) -> None:
    _write(encode(event, **fields))


def assume_rank(index: int) -> None:
    global _rank
    if rank() is None:
        _rank = index


def rank() -> int | None:
    """The last that was known: a process group may be destroyed before the process exits."""
    global _rank
    distributed = sys.modules.get("torch.distributed")
    if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        _rank = distributed.get_rank()
    elif _rank is None and os.environ.get("RANK", "").isdecimal():
        return int(os.environ["RANK"])
    return _rank


def _write(line: bytes) -> None:
    if len(line) > ATOMIC:
        return
    try:
        pipe = os.open(PIPE, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, line)
        finally:
            os.close(pipe)
    except OSError:
        pass
