"""Takes memory until the kernel kills it.

Given `load`, rank 1 does so inside torch.load while rank 0 waits. Given a path, it first moves to
that cgroup.
"""

import os
import sys
import time


def hoard():
    held = []
    while True:
        held.append(b"x" * (8 << 20))


class Enormous:
    def __reduce__(self):
        return hoard, ()


def load(rank):
    import torch

    if rank == 1:
        torch.save(Enormous(), "last.pt")
        torch.load("last.pt", weights_only=False)
    time.sleep(600)


if sys.argv[1:] == ["load"]:
    import torch.multiprocessing

    # Forked ranks share one import of torch, which takes half a minute in an emulator.
    torch.multiprocessing.start_processes(load, nprocs=2, start_method="fork")
else:
    for cgroup in sys.argv[1:]:
        with open(f"{cgroup}/cgroup.procs", "w") as members:
            members.write(str(os.getpid()))
    hoard()
