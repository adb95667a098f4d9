"""The probe: reports a process's steps, loads, saves and uncaught exception to its supervisor.

It starts no thread, holds no descriptor, prints nothing, and never waits for the supervisor. None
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
