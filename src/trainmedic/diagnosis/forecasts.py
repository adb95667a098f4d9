"""Warns of what will end a job that is still healthy: memory, descriptors or disk running out."""

from collections.abc import Hashable, Iterator

from .. import events as ev
from ..units import format_duration, format_size
from .trend import Trend
from .wording import name_ranks

_SECONDS, _STEPS = 2.5, 5  # the finest stretches: a trend takes six
_LEAST_BYTES, _LEAST_DESCRIPTORS = 16 << 20, 32
_HORIZON = 2 * 24 * 3600
_NEARLY_FULL = 0.8
_MOST_TRENDS = 256
_ADVICE = {
    "shm": "DataLoader workers pass batches through it: use fewer, keep no batches, or enlarge it "
    "(docker --shm-size).",
    "descriptors": "Close what is opened in the loop, clone any batch that is kept from a "
    "DataLoader, or raise ulimit -n.",
}


class Forecasts:
    """Of one node. Growth counts only while steps are taken, since start-up always grows."""

    def __init__(self) -> None:
        self.warnings: dict[ev.Topic, str] = {}
        self._stored: set[ev.Topic] = set()
        self._memory: ev.MemorySampled | None = None
        self._shares: dict[Hashable, ev.Share] = {}
        self._heaps: dict[Hashable, Trend] = {}
        self._gpus: dict[int | None, tuple[ev.StepsCounted, Trend]] = {}
        self._resources: dict[ev.Topic, ev.ResourceSampled] = {}
        self._filling: dict[ev.Topic, Trend] = {
            "shm": Trend(_SECONDS, _LEAST_BYTES),
            "descriptors": Trend(_SECONDS, _LEAST_DESCRIPTORS),
        }
        self._looked_at = 0.0

    def feed(self, event: ev.Event) -> None:
        match event:
            case ev.StepsCounted() | ev.StepFinished() if ev.shows_training(event):
                self._train(event.time or 0)
                if isinstance(event, ev.StepsCounted) and event.gpu_allocated:
                    self._follow_gpu(event, event.gpu_allocated)
            case ev.MemorySampled():
                self._memory = event
            case ev.SharesSampled():
                # Workers are absent between epochs. If they stay away, their trend levels off.
                workers = {key: one for key, one in self._shares.items() if one.worker}
                self._shares = workers | {_holder(share): share for share in event.shares}
                self._heaps = {key: one for key, one in self._heaps.items() if key in self._shares}
            case ev.ResourceSampled(name="disk"):
                self._judge_disk(event)
            case ev.ResourceSampled():
                self._resources[event.name] = event
                self._judge_resource(event)
            case ev.Forewarned() if event.text:
                self.warnings.setdefault(event.name, event.text)
            case ev.Forewarned():
                self.warnings.pop(event.name, None)

    def changes(self) -> Iterator[ev.Forewarned]:
        """Since the last call. A long record keeps these when their samples are thinned out."""
        changed, self._stored = self._stored ^ set(self.warnings), set(self.warnings)
        for topic in sorted(changed):
            yield ev.Forewarned(name=topic, text=self.warnings.get(topic, ""))

    def _train(self, time: float) -> None:
        if time < self._looked_at + _SECONDS / 5:
            return
        self._looked_at = time
        for key, share in self._shares.items():
            if key not in self._heaps:
                self._heaps[key] = Trend(_SECONDS, _LEAST_BYTES)
            self._heaps[key].add(time, share.heap)
        self._judge_host()
        for topic, sample in self._resources.items():
            self._filling[topic].add(time, sample.used)
            self._judge_resource(sample)

    def _judge_host(self) -> None:
        rates = {key: trend.growth.rate for key, trend in self._heaps.items() if trend.growth}
        if not rates and any(trend.levelled_off for trend in self._heaps.values()):
            self.warnings.pop("host", None)
        if not (rates and self._memory):
            return
        rate, free = sum(rates.values()), max(0, self._memory.limit - self._memory.used)
        if free / rate > _HORIZON:
            return
        fastest = max(rates, key=rates.__getitem__)
        first = self._shares[fastest]
        alike = [self._shares[key] for key in rates if rates[key] >= rates[fastest] / 2]
        ranks = {one.rank for one in alike if one.rank is not None and one.worker == first.worker}
        advice = (
            "A worker copies each Python object that it reads, and keeps what the dataset caches."
            if first.worker
            else "Look for tensors or losses that are kept from step to step."
        )
        self.warnings["host"] = (
            f"Host memory grows by {format_size(60 * rate)} a minute, in {_name(first, ranks)}. "
            f"At that rate the {format_size(free)} that is free runs out in about "
            f"{format_duration(free / rate)}. {advice}"
        )

    def _follow_gpu(self, count: ev.StepsCounted, allocated: int) -> None:
        before, trend = self._gpus.get(count.rank, (None, None))
        if not before and len(self._gpus) >= _MOST_TRENDS:
            return
        if not (before and trend and before.pid == count.pid and before.steps <= count.steps):
            trend = Trend(_STEPS, _LEAST_BYTES)
        self._gpus[count.rank] = count, trend
        known = trend.growth
        trend.add(count.steps or count.backwards, allocated)
        if trend.growth is known:
            return
        rates = {rank: one.growth.rate for rank, (_, one) in self._gpus.items() if one.growth}
        if not rates:
            self.warnings.pop("gpu", None)
            return
        fastest = max(rates, key=rates.__getitem__)
        who = name_ranks([rank for rank in rates if rank is not None], f"pid {count.pid}")
        self.warnings["gpu"] = (
            f"GPU memory grows by {format_size(rates[fastest])} a step in {who}, and has reached "
            f"{format_size(self._gpus[fastest][0].gpu_allocated or 0)}. Look for tensors that are "
            "kept from step to step: store loss.item() or output.detach().cpu()."
        )

    def _judge_resource(self, sample: ev.ResourceSampled) -> None:
        growth, free = self._filling[sample.name].growth, max(0, sample.limit - sample.used)
        soon = ""
        if growth and free / growth.rate <= _HORIZON:
            soon = f", and the rest will be gone in about {format_duration(free / growth.rate)}"
        elif sample.used < _NEARLY_FULL * sample.limit:
            if self._filling[sample.name].levelled_off:
                self.warnings.pop(sample.name, None)
            return
        if sample.name == "shm":
            state = (
                f"/dev/shm is running out: {format_size(sample.used)} of its "
                f"{format_size(sample.limit)} is in use"
            )
        else:
            who = sample.text if sample.rank is None else f"{sample.text} of rank {sample.rank}"
            state = (
                f"File descriptors are running out: {who} (pid {sample.pid}) has {sample.used:,} "
                f"open files of the {sample.limit:,} allowed"
            )
        self.warnings[sample.name] = f"{state}{soon}. {_ADVICE[sample.name]}"

    def _judge_disk(self, sample: ev.ResourceSampled) -> None:
        free = sample.limit - sample.used
        if free >= sample.needed:
            self.warnings.pop("disk", None)
            return
        self.warnings["disk"] = (
            f"The disk has no space for the next checkpoint: the last took "
            f"{format_size(sample.needed)}, and {sample.text} has {format_size(free)} free. "
            "Delete old checkpoints, or save to another disk."
        )


def _holder(share: ev.Share) -> Hashable:
    """Workers are replaced every epoch, so they are known by whom they work for."""
    return (share.rank, share.name) if share.worker else share.pid


def _name(share: ev.Share, ranks: set[int]) -> str:
    owner = name_ranks(ranks, share.name)
    if share.worker:
        return f"the workers of {owner} (the largest is pid {share.pid})"
    return owner if len(ranks) > 1 else f"{owner} (pid {share.pid})"
