"""One attempt at training: everything that rules ask about, kept in bounded memory."""

from __future__ import annotations

from collections.abc import Hashable

from .. import events as ev
from ..events import Phase
from .cause import Finding, Weight
from .frames import phase_of
from .progress import Progress, Seen
from .settings import Settings
from .usage import Usage

_MOST_FINDINGS = 256
_MOST_RANKS = 1 << 16
_LAUNCHERS = {"torchrun", "deepspeed", "accelerate"}


class Run:
    def __init__(self, previous: Run | None = None, opened_by: ev.Event | None = None) -> None:
        self.opened_by = opened_by
        self.settings: Settings = Settings(previous.settings if previous else None)
        self.usage: Usage = previous.usage if previous else Usage()
        self.supervised: bool = previous.supervised if previous else False
        self.probed: bool = previous.probed if previous else False
        self.torch_pids: set[int | None] = previous.torch_pids if previous else set()
        self.running = False
        self.history: History = previous.history.then(previous) if previous else History()
        self.order = 0
        self.progress = Progress()
        self.findings: dict[Hashable, Finding] = {}
        self.timeouts: dict[int | None, ev.ErrorRaised] = {}  # the first of each rank
        self._last_exception: dict[int | None, Finding] = {}

        self.phase_event: ev.Event | None = None
        self._phase: Phase = "unknown"
        self._phase_of_rank: dict[int | None, ev.PhaseBegan] = {}
        self.loaded: ev.PhaseBegan | None = None
        self.saved: ev.PhaseBegan | ev.PhaseEnded | None = None
        self.evaluated: ev.PhaseBegan | None = None
        self.signs_of_life = 0
        self.started_up = False  # it loaded a model or began to train
        self.resumed: Seen[ev.Resumed] | None = None
        self.missing: Seen[ev.CheckpointMissing] | None = None
        self.finished: ev.TrainingFinished | None = None
        # Whether a first line has come again with no step since. False once that proved routine.
        self.reopened: bool | None = None
        self.saves = 0
        self.alarm: ev.EndsBadly | None = None
        self.repeated: ev.LineRepeated | None = None
        self.counts: dict[int | None, Seen[ev.StepsCounted]] = {}  # by process
        self.counted_advances = 0

        self.heard: Seen[ev.RanksHeard] | None = None
        self.last_words: dict[int, ev.RanksHeard] = {}  # of ranks that have a file each
        self.ranks_waiting: set[int] = set()
        self.ranks_seen: set[int] = set()
        self.first_failure: ev.ProcessEnded | None = None
        self.ended_by_launcher: set[int] = set()  # process ids
        self.signal: ev.SignalSent | None = None
        self.signal_order = 0
        self.failed = False  # a process is known to be dead
        self.closed = False  # and a launcher, shell or scheduler has said so
        self.end: ev.JobEnded | None = None

    @property
    def phase(self) -> Phase:
        if self._phase != "unknown":
            return self._phase
        starting = (
            self.supervised
            or self.ranks_waiting
            or self.settings.options
            or "parameters" in self.settings.facts
        )
        return "startup" if starting else "unknown"

    def phase_event_of(self, rank: int | None) -> ev.PhaseBegan | None:
        """The load or save that the probe saw this rank, or failing that any rank, inside."""
        inside = self._phase_of_rank
        return (
            inside.get(rank)
            if rank is not None and None not in inside
            else next(iter(inside.values()), None)
        )

    @property
    def advances(self) -> int:
        return self.progress.advances + self.counted_advances

    @property
    def distributed(self) -> bool:
        launched = self.settings.frameworks & _LAUNCHERS or self.first_failure or self.heard
        return bool(launched or len(self.ranks_seen) > 1 or (self.settings.world_size or 1) > 1)

    @property
    def troubled(self) -> bool:
        """Whether it has failed, or has printed an error and not moved since."""
        return self.failed or any(
            finding.advances == self.advances for finding in self.findings.values()
        )

    @property
    def alive(self) -> bool:
        """Whether it did any work at all."""
        return bool(self.advances or self.signs_of_life or self.progress.skipped)

    def feed(self, event: ev.Event) -> None:
        self.order += 1
        if event.rank is not None and len(self.ranks_seen) < _MOST_RANKS:
            self.ranks_seen.add(event.rank)
        match event:
            case ev.StepFinished():
                self._step(event)
            case ev.StepsCounted():
                self._count(event)
            case ev.StepSkipped():
                self.progress.skip(event, self.order)
                self._enter("train", event)
            case ev.PhaseBegan():
                self._begin_phase(event)
            case ev.PhaseEnded():
                self._end_phase(event)
            case ev.Fact():
                self.settings.add_fact(event)
            case ev.OptionSet():
                self.settings.add_option(event)
            case ev.Resumed():
                self._resume(event)
            case ev.CheckpointMissing() if not self.advances:
                if event.path or not self.missing:
                    self.missing = Seen(self.order, event)
                self._enter("startup", event)
            case ev.TrainingFinished():
                self.finished = event
                self.signs_of_life += 1
                self._enter("exit", event)
            case ev.RanksHeard():
                self._hear(event)
            case ev.Launched(sign="repeat") if self.advances and self.reopened is None:
                self.reopened = True
            case ev.EndsBadly():
                self.alarm = event
            case ev.LineRepeated():
                self.repeated = event
            case ev.MemorySampled():
                inside = self.phase_event_of(None)
                self.usage.sample(event, inside.phase if inside else self.phase)
            case ev.GpuMemoryPeaked():
                self.usage.gpu(event)
            case ev.OomKillCounted():
                self.usage.kills.append(event)
                self.usage.advances_at_kill = self.advances
            case ev.SignalSent():
                self._signal(event)
            case ev.ProcessEnded() if event.first:
                same = (
                    self.first_failure
                    and self.first_failure.pid == event.pid
                    and event.rank is not None
                )
                self.first_failure = event if same else self.first_failure or event
            case ev.JobStarted():
                self.supervised = True
                self.settings.set_command(event.command)
            case ev.ProbeAttached():
                self.probed = True
                if event.torch and len(self.torch_pids) < _MOST_RANKS:
                    self.torch_pids.add(event.pid)
            case ev.JobEnded():
                self.end = event

    def file(self, finding: Finding) -> None:
        """Adds what the last event amounts to."""
        error = finding.error
        self._locate(finding)
        if error and "Watchdog caught" in error.message and len(self.timeouts) < _MOST_RANKS:
            self.timeouts.setdefault(error.rank, error)
        finding = self._merge(finding)
        self.failed |= finding.fatal
        if not error:
            self._close(finding.event.rank)
        elif error.kind:
            previous = self._last_exception.get(error.rank)
            if error.chained and previous and previous is not finding:
                self._chain(previous, finding)
            self._last_exception[error.rank] = finding

    def _merge(self, finding: Finding) -> Finding:
        """With an equal finding from another rank or an earlier step."""
        known = self.findings.get(finding.key)
        if known and self.advances - known.advances <= 1:
            if finding.event.pid and finding.event.pid == known.event.pid:
                known.ranks.clear()  # torchrun gives a local rank first, then the global one
            if _detail(finding.event) > _detail(known.event):
                known.event, known.match, known.phase = finding.event, finding.match, finding.phase
                known.outlived = False
            known.ranks |= finding.ranks
            known.fatal |= finding.fatal
            known.likely &= finding.likely
            known.signs_of_life, known.saves = self.signs_of_life, self.saves
            return known
        # A bare line may be only the warning that comes before the error itself.
        earlier = self.findings.pop(finding.key, None)
        finding.outlived = earlier is not None and _detail(earlier.event) >= _detail(finding.event)
        if len(self.findings) >= _MOST_FINDINGS:
            del self.findings[min(reversed(self.findings.values()), key=_worth).key]
        self.findings[finding.key] = finding
        return finding

    def _chain(self, earlier: Finding, later: Finding) -> None:
        """The links of a chain share one fate, and an unexplained link gives way to the next."""
        earlier.fatal = later.fatal = earlier.fatal or later.fatal
        if not earlier.sign and later.weight >= Weight.DEATH and not later.cause.from_outside:
            self.findings.pop(earlier.key, None)
            later.before = earlier.before or [earlier.event]
            later.phase = earlier.phase if later.phase == "unknown" else later.phase

    def _close(self, rank: int | None) -> None:
        """A process is reported dead, so the traceback that it printed last was its end."""
        self.closed = True
        if any(finding.error and finding.error.pid for finding in self.findings.values()):
            return  # the probe has said which error that was
        for finding in self._last_exception.values():
            its_own = (finding.error and finding.error.fate == "uncaught") or rank in finding.ranks
            if its_own and not finding.fatal and finding.advances == self.advances:
                finding.fatal, finding.likely = True, bool(finding.sign and finding.sign.likely)

    def _locate(self, finding: Finding) -> None:
        finding.order, finding.saves = self.order, self.saves
        finding.advances, finding.signs_of_life = self.advances, self.signs_of_life
        inside = self.phase_event_of(finding.event.rank)
        finding.phase = inside.phase if inside else self._phase
        if finding.error and (phase := phase_of(finding.error.frames)):
            finding.phase = "train" if phase == "startup" and self.advances else phase
        context = inside or self.phase_event
        if context and context.text and finding.weight > Weight.ECHO:
            finding.context = context

    def _enter(self, phase: Phase, event: ev.Event) -> None:
        self._phase, self.phase_event = phase, event
        if phase != "startup":
            self.heard = None

    def _step(self, event: ev.StepFinished) -> None:
        before = self.progress.advances
        self.progress.step(event, self.order)
        self.reopened = self.reopened and False
        if self.progress.advances > before and self.finished and event.bar is None and event.step:
            self.finished = None
        if not self.finished:
            self._enter("train", event)

    def _count(self, event: ev.StepsCounted) -> None:
        known = self.counts.get(event.pid)
        if not known and len(self.counts) >= _MOST_RANKS:
            return
        most = max((seen.event.steps for seen in self.counts.values()), default=0)
        gained = max(0, event.steps - most)
        self.counted_advances += gained
        # Counts are sent late, so these steps may have come before an error that we already have.
        for finding in self.findings.values():
            if (finding.event.time or 0) >= (event.time or 0):
                finding.advances += gained
        self.counts[event.pid] = Seen(self.order, event)
        moved = not known or (event.steps, event.backwards) != (
            known.event.steps,
            known.event.backwards,
        )
        if moved and (event.steps or event.backwards) and not self.finished:
            self._enter("train", event)

    def _begin_phase(self, event: ev.PhaseBegan) -> None:
        self.started_up |= event.phase in ("load", "train") and event.pid is None
        if event.phase == "load":
            self.loaded = event if event.path or not self.loaded else self.loaded
        elif event.phase in ("save", "eval"):
            self.progress.pause(event, self.order)
            self.signs_of_life += 1
            if event.phase == "eval":
                self.evaluated = event
            else:
                self.saves += 1
                self.saved = event if event.path or not self.saved else self.saved
        if event.pid is not None:
            self._phase_of_rank[event.rank] = event
        elif event.phase != "startup" or not self.advances:
            self._enter(event.phase, event)

    def _end_phase(self, event: ev.PhaseEnded) -> None:
        if event.phase == "save" and event.pid is None:
            self.progress.pause(event, self.order)
            self.signs_of_life += 1
            self.saves += 1
            self.saved = event if event.path or not self.saved else self.saved
        if event.pid is not None:
            self._phase_of_rank.pop(event.rank, None)
        elif self._phase == event.phase:
            self._enter("exit" if self.finished else "train" if self.advances else "startup", event)

    def _resume(self, event: ev.Resumed) -> None:
        if event.pid is not None:
            self.counts.pop(event.pid, None)
        elif self.advances or self.finished:
            return
        known = self.resumed
        if known:
            event = ev.Resumed(
                source=event.source,
                line=event.line,
                text=event.text,
                pid=event.pid or known.event.pid,
                step=known.event.step if event.step is None else event.step,
                epoch=known.event.epoch if event.epoch is None else event.epoch,
                tokens=event.tokens or known.event.tokens,
                path=event.path or known.event.path,
                stated=event.stated or known.event.stated,
            )
        if event.step == 0 and not event.epoch and event.pid is None:
            return  # how some say that they found nothing
        self.resumed, self.missing = Seen(self.order, event), None
        if event.pid is None:
            self._enter("load", event)

    def _hear(self, event: ev.RanksHeard) -> None:
        if event.waiting and event.rank is not None and len(self.ranks_waiting) < _MOST_RANKS:
            self.ranks_waiting.add(event.rank)
        counted_from_repeats = not event.waiting and event.ranks is not None
        if event.heard == 1 and event.ranks:
            self.last_words = {event.ranks[0]: event}
        if not (counted_from_repeats and self.heard and self.heard.event.waiting):
            self.heard = Seen(
                self.heard.order if self.heard and event.waiting else self.order, event
            )
        if not event.waiting and not counted_from_repeats:
            self.ranks_waiting.clear()

    def _signal(self, event: ev.SignalSent) -> None:
        if event.pid is None:
            self.signal, self.signal_order = event, self.order
        elif len(self.ended_by_launcher) < _MOST_RANKS:
            self.ended_by_launcher.add(event.pid)


def _detail(event: ev.Event) -> int:
    """A traceback or a launcher's word beats a bare line. The probe's traceback beats all."""
    frames = getattr(event, "frames", None)
    return bool(frames or getattr(event, "first", False)) + bool(frames and event.pid)


def _worth(finding: Finding) -> tuple[bool, Weight, int]:
    return finding.fatal, finding.weight, finding.advances


class History:
    """The little that a run needs to know of those before it in the same file."""

    def __init__(self) -> None:
        self.interrupted_at: ev.StepFinished | None = None  # by a scheduler
        self.left_at: ev.StepFinished | None = None  # for any other reason
        self.last_save: ev.PhaseBegan | ev.PhaseEnded | None = None
        self.resumes_at_one_step: list[ev.Resumed] = []
        self.most_advances = 0  # that one of those runs made

    def then(self, run: Run) -> History:
        following = History()
        causes = {finding.cause.name for finding in run.findings.values()}
        # After a time limit people also start afresh on purpose, so there it takes a save.
        if not run.finished and ("preempted" in causes or ("time-limit" in causes and run.saved)):
            following.interrupted_at = run.progress.last
            following.last_save = run.saved
        elif run.advances and not run.finished:
            following.last_save, following.left_at = run.saved, run.progress.last
        elif not run.alive and not run.resumed:
            following.interrupted_at, following.last_save = self.interrupted_at, self.last_save
        following.resumes_at_one_step = self.resumes_at_one_step
        following.most_advances = max(self.most_advances, run.advances if run.resumed else 0)
        if run.resumed and run.resumed.event.step:
            same = [old for old in self.resumes_at_one_step if old.step == run.resumed.event.step]
            following.resumes_at_one_step = [] if run.finished else [*same[-8:], run.resumed.event]
        return following
