"""Samples what a job can run out of: each process's heap, /dev/shm, descriptors and the disk."""

import os
import re
import resource
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ..events import Event, ResourceSampled, Share, SharesSampled
from .pacing import Pace
from .processes import Process, Tree
from .saves import Saves

_MOST_SHARES = 64
# Changes smaller than these are not recorded.
_BYTES, _DESCRIPTORS = 1 << 20, 4


class ResourceWatch:
    """`sample` may block on a network file system, so give it a thread that nothing waits for."""

    def __init__(self) -> None:
        self.saves = Saves()
        self._copies = _Copies()
        self._shares: dict[int, Share] = {}
        self._reported: dict[str, ResourceSampled] = {}
        self._shm_at_start: int | None = None

    def sample(self, tree: Tree) -> Iterator[Event]:
        members = [member for member in list(tree.members.values()) if member.name]
        if not members:
            return
        self._copies.measure([member for member in members if member.worker])
        shares = self._divide(members)
        if shares.keys() != self._shares.keys() or any(
            _differ(share, self._shares[pid]) for pid, share in shares.items()
        ):
            self._shares = shares
            yield SharesSampled(shares=list(shares.values()), time=time.time())
        for sample in (self._shm(members), _descriptors(members), self.saves.room()):
            if sample and _is_news(sample, self._reported.get(sample.name)):
                self._reported[sample.name], sample.time = sample, time.time()
                yield sample

    def _divide(self, members: list[Process]) -> dict[int, Share]:
        shares: dict[Hashable, Share] = {}
        for member in sorted(members, key=lambda member: -member.resident):
            pid = member.handle.pid
            share = shares.setdefault(
                (member.rank, member.name) if member.worker else pid,
                Share(pid, member.name, 0, 0, member.rank, member.worker),
            )
            share.held += member.memory().held
            share.heap += member.resident - member.from_files + self._copies.of(pid)
        return {share.pid: share for share in list(shares.values())[:_MOST_SHARES]}

    def _shm(self, members: list[Process]) -> ResourceSampled | None:
        """Only for a job that may use it: what neighbours left there harms no other."""
        try:
            space = os.statvfs(f"/proc/{members[-1].handle.pid}/root/dev/shm")
        except OSError:
            return None
        used = (space.f_blocks - space.f_bavail) * space.f_frsize
        self._shm_at_start = used if self._shm_at_start is None else self._shm_at_start
        in_use = used != self._shm_at_start or any(member.worker for member in members)
        if not (space.f_blocks and in_use):
            return None
        return ResourceSampled(name="shm", used=used, limit=space.f_blocks * space.f_frsize)


class _Copies:
    """What forked workers have copied of their parent's pages, which no resident size shows."""

    def __init__(self) -> None:
        self._shared: dict[int, tuple[int, int]] = {}  # at first, and now
        self._pace = Pace(share=0.001, shortest=1, longest=60)

    def of(self, pid: int) -> int:
        first, now = self._shared.get(pid, (0, 0))
        return max(0, first - now)

    def measure(self, workers: list[Process]) -> None:
        if not self._pace.due:
            return
        before, self._shared = self._shared, {}
        with self._pace.doing():
            for pid in (worker.handle.pid for worker in workers):
                with suppress(OSError):
                    text = Path(f"/proc/{pid}/smaps_rollup").read_bytes()
                    if found := re.search(rb"Shared_Dirty: +(\d+)", text):
                        now = int(found[1]) << 10
                        self._shared[pid] = before.get(pid, (now, now))[0], now


def _descriptors(members: list[Process]) -> ResourceSampled | None:
    """Of the process that is nearest to its limit."""
    samples = []
    for member in members:
        pid = member.handle.pid
        with suppress(OSError, psutil.Error):
            # From Linux 6.2 the folder's size is the count.
            used = os.stat(f"/proc/{pid}/fd").st_size or member.handle.num_fds()
            limit = resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]
            who = "a worker" if member.worker else member.name
            samples.append(
                ResourceSampled(
                    name="descriptors", used=used, limit=limit, text=who, rank=member.rank, pid=pid
                )
            )
    return max(samples, key=lambda sample: sample.used / max(sample.limit, 1), default=None)


def _differ(one: Share, other: Share) -> bool:
    change = max(abs(one.heap - other.heap), abs(one.held - other.held))
    return change > max(_BYTES, other.held // 500) or one.rank != other.rank


def _is_news(sample: ResourceSampled, before: ResourceSampled | None) -> bool:
    if not before:
        return True
    if sample.name == "disk":
        return _fits(sample) != _fits(before)
    least = _DESCRIPTORS if sample.name == "descriptors" else _BYTES
    return sample.limit != before.limit or abs(sample.used - before.used) >= least


def _fits(sample: ResourceSampled) -> bool:
    return sample.limit - sample.used >= sample.needed
