"""Prints each signal that it gets, until the last real-time one. Its arguments name others."""

import os
import signal
import sys

heeded = {signal.Signals[name] for name in sys.argv[1:]} | {signal.SIGRTMAX}
signal.pthread_sigmask(signal.SIG_BLOCK, heeded)
print("ready", os.getpid(), flush=True)
while (number := signal.sigwait(heeded)) != signal.SIGRTMAX:
    print(signal.Signals(number).name, flush=True)
