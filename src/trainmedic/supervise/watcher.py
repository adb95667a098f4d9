"""Gathers events from every source while the job runs, stores them, and keeps a verdict."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec

from ..diagnosis import WATCHED, Diagnoser, diagnose
from ..events import ErrorRaised, Event, JobEnded, JobStarted, Noticed
from ..logs import BLOCK, LogReader
from ..record import Record
from ..redaction import Redactor
from ..report import Report
from .memory import MemoryWatch
from .pacing import Pace
from .probe import Probe
from .processes import Tree
from .streams import Stream

_LONGEST_TEXT = 2000


class Watcher:
    """Runs in a thread of its own, so that neither its pace nor its faults touch the job."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        record: Record,
        probe: Probe,
        streams: Sequence[Stream],
        on_verdict: Callable[[Report], None],
    ) -> None:
        self._command, self._record, self._probe, self._on_verdict = (
            command,
            record,
            probe,
            on_verdict,
        )
        self._redactor = Redactor(command, environment)
        self._streams = streams
        self._readers: dict[str, LogReader] = {}
        self._memory = MemoryWatch(environment)
        self._memory.follow([os.getpid()])
        self._diagnoser = Diagnoser()
        self._verdict: object = None
        self._posted: deque[Event] = deque()
        self._faults: dict[str, None] = {}
        self._stop = threading.Event()
        self._sampling = Pace(share=0.004, shortest=0.05, longest=1)
        self._scanning = Pace(share=0.003, shortest=0.1, longest=5)
        self._sharing = Pace(share=0.002, shortest=0.05, longest=60)
        self._reading = Pace(share=0.01, shortest=0.1, longest=0.5)
        self._judging = Pace(share=0.002, shortest=0.5, longest=2)
        self._unjudged = False

    def start(self, job: int) -> None:
        self._tree = Tree(job)
        self._thread = threading.Thread(target=self._watch, name="watcher", daemon=True)
        self._thread.start()

    def post(self, event: Event) -> None:
        self._posted.append(event)

    def finish(self, end: JobEnded) -> Report:
        self._stop.set()
        self._thread.join()
        self._attempt(lambda: self._store(self._memory.sample(self._tree, final=True)))
        self._attempt(lambda: self._read(final=True))
        self._store([*self._limitations(), end])
        if failure := self._record.failure:
            self._store([Noticed(text=f"The run's record is incomplete: {failure.strerror}.")])
        # From the stored events, so that `explain` gives this same report later.
        return diagnose(self._record.events)

    def _watch(self) -> None:
        self._probe.inspect(self._command, None)
        started = JobStarted(command=self._redactor.command(self._command), time=time.time())
        self._attempt(lambda: self._store([started]))
        chores = [
            (self._scanning, self._scan),
            (self._sharing, self._tree.measure_sharing),
            (self._sampling, lambda: self._store(self._memory.sample(self._tree))),
            (self._reading, self._read),
            (self._judging, self._judge),
        ]
        while True:
            for pace, chore in chores:
                if pace.due:
                    with pace.doing(urgent=pace is self._sampling and self._memory.tight):
                        self._attempt(chore)
            if self._stop.wait(min(self._sampling.wait, self._reading.wait)):
                return

    def _attempt(self, chore: Callable[[], object]) -> None:
        try:
            chore()
        except Exception as error:  # the other chores, and the job, go on
            if len(self._faults) < 3:
                self._faults[
                    f"trainmedic itself hit a fault, and may have missed something: {error!r}"
                ] = None

    def _scan(self) -> None:
        for process in self._tree.scan():
            self._probe.inspect(process.command, process.environment)
        self._memory.follow(
            [pid for pid, member in self._tree.members.items() if not member.worker]
        )

    def _read(self, final: bool = False) -> None:
        # The probe comes last, so that what it sent before some output is never a turn behind it.
        events = [event for stream in self._streams for event in self._output(stream, final)]
        for event in self._probe.read():
            if event.pid and event.rank is not None and event.source != "launcher":
                self._tree.name_rank(event.pid, event.rank)
            events.append(event)
        while self._posted:
            events.append(self._posted.popleft())
        self._store(sorted(events, key=lambda event: event.time or 0))

    def _output(self, stream: Stream, final: bool) -> Iterator[Event]:
        parts = stream.take()
        reader = self._readers.get(stream.name)
        if not reader:
            if not parts:
                return
            reader = self._readers[stream.name] = LogReader(stream.name, WATCHED)
        for moment, events in _in_blocks(reader, parts, final):
            for event in events:
                event.time = moment
                yield event

    def _store(self, events: Iterable[Event]) -> None:
        safe = [_clipped(self._redactor.value(event)) for event in events]
        if safe:
            self._record.append(safe)
            self._unjudged = True
        for event in safe:
            self._diagnoser.feed(event)

    def _judge(self) -> None:
        if self._unjudged:
            self._unjudged = False
            report = self._diagnoser.report(running=True)
            if (verdict := (report.cause, report.confidence, report.ranks)) != self._verdict:
                self._verdict = verdict
                self._on_verdict(report)

    def _limitations(self) -> Iterator[Event]:
        if loss := self._probe.loss(self._command):
            yield loss
        for stream in self._streams:
            if stream.failure:
                yield Noticed(
                    text=f"Some of the job's {stream.name} could not be written: "
                    f"{stream.failure.strerror}."
                )
            if stream.skipped:
                yield Noticed(
                    text=f"The job's {stream.name} came too fast to read: {stream.skipped >> 20} "
                    "MiB passed unread."
                )
        for fault in self._faults:
            yield Noticed(text=fault)


def _in_blocks(
    reader: LogReader, parts: list[tuple[float, bytes]], final: bool
) -> Iterator[tuple[float, Iterable[Event]]]:
    """Small amounts are read part by part, each at its own time, and floods in bulk."""
    if len(parts) > 64 or sum(len(data) for _, data in parts) > BLOCK // 16:
        whole = b"".join(data for _, data in parts)
        parts = [
            (parts[-1][0], whole[start : start + BLOCK]) for start in range(0, len(whole), BLOCK)
        ]
    for moment, data in parts:
        yield moment, reader.feed(reader.decode(data))
    now = parts[-1][0] if parts else time.time()
    if final:
        yield now, reader.feed(reader.decode(b"", final=True), final=True)
    elif not parts:
        yield now, reader.flush()


def _clipped(event: Event) -> Event:
    if len(event.text) > _LONGEST_TEXT:
        event.text = f"{event.text[: _LONGEST_TEXT // 2]} ... {event.text[-_LONGEST_TEXT // 2 :]}"
    if isinstance(event, ErrorRaised):
        return msgspec.structs.replace(event, message=event.message[: 4 * _LONGEST_TEXT])
    return event
