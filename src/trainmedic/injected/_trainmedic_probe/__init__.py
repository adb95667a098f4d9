"""The probe: reports a process's steps, loads, saves and uncaught exception to its supervisor.

It holds no descriptor, prints nothing, and never waits for the supervisor. None
of its frames is on the stack while the job's code runs, so tracebacks and warnings are unchanged.
"""

import atexit
import os
import sys

from . import channel, ending, hooks, training


def install() -> None:
    if not channel.PIPE or any(isinstance(finder, hooks.Watcher) for finder in sys.meta_path):
        return
    channel.announce()
    sys.meta_path.insert(0, hooks.Watcher())
    atexit.register(ending.report)
    os.register_at_fork(after_in_child=training.start_afresh)


def attach(pipe: str, supervisor: int) -> None:
    """To a process that is already running, and may have imported torch."""
    if channel.PIPE:  # it is under `run`, which goes on hearing everything
        channel.COPIES.append(pipe)
        channel.announce()
        return
    channel.PIPE, channel.SUPERVISOR = pipe, str(supervisor)
    install()
    sys.meta_path[0].find_spec("torch", None)
