"""PyTorch itself: process groups, mp.spawn, and launchers that raise CalledProcessError."""

from ..events import Fact, ProcessEnded, RanksHeard
from .base import Framework, Line

FRAMEWORK = Framework(
    "pytorch",
    marks=[r"torch[/\\](?:nn|optim|autograd|utils)[/\\]"],
    lines=[
        Line(
            r"process (?P<rank>\d{1,6}) terminated with signal (?P<signal>\w{1,9})",
            ProcessEnded,
            first=True,
        ),
        Line(
            r"process (?P<rank>\d{1,6}) terminated with exit code (?P<status>\d{1,3})\b",
            ProcessEnded,
            first=True,
        ),
        Line(r"died with <Signals\.(?P<signal>SIG\w+)", ProcessEnded),
        Line(r"returned non-zero exit status (?P<status>\d{1,3})\.?$", ProcessEnded),
        Line(
            r"Waiting in store based barrier .{0,60}rank: (?P<rank>\d{1,6}).{0,80}"
            r"world_size=(?P<expected>\d{1,6}), (?:worker_count|num_workers_joined)="
            r"(?P<heard>\d{1,6})",
            RanksHeard,
            waiting=True,
        ),
        # The same, where a logger has wrapped it.
        Line(
            r"^ *store_based_barrier_key:\d+ \(world_size=(?P<expected>\d{1,6}), \w+="
            r"(?P<heard>\d{1,6})",
            RanksHeard,
            waiting=True,
        ),
        Line(r"Completed store-based barrier .{0,60} with (?P<heard>\d{1,6}) nodes", RanksHeard),
        Line(r"NCCL INFO comm .{0,40} n[rR]anks (?P<value>\d{1,6}) ", Fact, name="world_size"),
    ],
    packages=["torch", "torchvision", "triton"],
)
