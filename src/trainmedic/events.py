"""The vocabulary that every source speaks and every rule reads.

Run records store these events, so a field may be added but never renamed or given a new meaning.
"""

from typing import Literal

import msgspec

Phase = Literal["startup", "load", "train", "eval", "save", "exit", "unknown"]
SkipReason = Literal["overflow", "nonfinite", "oom"]
StopReason = Literal["time-limit", "preempted", "cancelled", "node-failure", "oom", "disk"]
Fate = Literal[
    "uncaught",  # it ended its process
    "caught",  # a traceback that the process may have survived
    "logged",  # a line that reads like an error, with no traceback
    "ignored",  # printed as a warning, or by a destructor
]
FactName = Literal[
    "framework",
    "world_size",
    "parameters",
    "model_name",
    "budget_steps",
    "budget_epochs",
    "dataset_tokens",
    "host_memory",
    "slurm_job",
    "visible_devices",
]

# Linux's numbers, whichever system reads the log.
SIGNALS = {
    "SIGHUP": 1, "SIGINT": 2, "SIGQUIT": 3, "SIGILL": 4, "SIGTRAP": 5, "SIGABRT": 6, "SIGBUS": 7,
    "SIGFPE": 8, "SIGKILL": 9, "SIGUSR1": 10, "SIGSEGV": 11, "SIGUSR2": 12, "SIGPIPE": 13,
    "SIGALRM": 14, "SIGTERM": 15, "SIGXCPU": 24, "SIGXFSZ": 25,
}  # fmt: skip


def signal_name(number: int) -> str:
    return next((name for name, known in SIGNALS.items() if known == number), f"signal {number}")


class Event(msgspec.Struct, tag=True, kw_only=True, omit_defaults=True):
    """Something seen, with the place and the words that prove it."""

    source: str = ""
    line: int | None = None
    text: str = ""
    rank: int | None = None
    pid: int | None = None
    time: float | None = None  # seconds: since the epoch, or in a log on its own clock


class SourceBegan(Event):
    """What follows comes from another file of the same job."""

    pasted: bool = False  # people's prose around excerpts of logs


class Launched(Event):
    """A new run may start here."""

    sign: Literal[
        "post",  # someone's next post in a thread
        "banner",  # what a framework prints at its start, though a slow rank prints it late
        "repeat",  # one of the file's first lines again
        "warning",  # the same, but one that each new worker process may print too
        "summary",  # the scheduler's account of the ending came first, and the output follows
    ] = "banner"


class Fact(Event, kw_only=True):
    name: FactName
    value: str


class OptionSet(Event, kw_only=True):
    name: str  # as the job spells it, dashes included
    value: str = ""


class PhaseBegan(Event, kw_only=True):
    phase: Phase
    path: str | None = None
    step: int | None = None
    size: int | None = None  # of the checkpoint, in bytes
    nonfinite: bool = False  # an evaluation's loss


class PhaseEnded(Event, kw_only=True):
    phase: Phase
    path: str | None = None
    step: int | None = None


class Resumed(Event):
    """The job restored a training state, or says that it is about to."""

    step: int | None = None
    epoch: int | None = None
    tokens: int | None = None
    path: str | None = None
    stated: bool = True  # false where it speaks only of loading, as fine-tuning does too


class CheckpointMissing(Event):
    path: str | None = None
    expected: bool = False  # the job was told to resume, and did not merely look


class StepFinished(Event):
    """A step line. `step` and `total` count from the start of training or of the epoch."""

    step: int | None = None
    total: int | None = None
    epoch: float | None = None
    epochs: int | None = None
    loss: float | None = None  # finite, since JSON has no NaN
    nonfinite: bool = False
    norm: Literal["finite", "nonfinite"] | None = None
    loss_scale: float | None = None
    bar: str | None = None  # the label, if the count is a progress bar's


class StepSkipped(Event, kw_only=True):
    reason: SkipReason
    loss_scale: float | None = None


class StepsCounted(Event):
    """A process's own counts, since it started or last restored an optimizer."""

    steps: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    backwards: int = 0


class TrainingFinished(Event):
    pass


class Frame(msgspec.Struct, omit_defaults=True):
    file: str
    line: int | None = None
    function: str = ""
    code: str = ""
    log_line: int | None = None


class ErrorRaised(Event, kw_only=True):
    message: str
    fate: Fate
    kind: str = ""  # the exception's class
    frames: list[Frame] = []  # outermost first
    chained: bool = False  # raised while the previous one was being handled


class ProcessEnded(Event):
    """One process of the job failed, by `signal` or with `status`."""

    status: int | None = None
    signal: int | None = None
    first: bool = False  # a launcher saw it fail before any other


class JobStopped(Event, kw_only=True):
    """A scheduler or the kernel says why it ended the job."""

    reason: StopReason


class RanksHeard(Event, kw_only=True):
    """How many ranks reached a point that all must reach."""

    heard: int
    expected: int | None = None
    ranks: list[int] | None = None  # set where the count comes from a line that each one printed
    waiting: bool = False  # they say that they wait for the others


class LineRepeated(Event, kw_only=True):
    """The log ends with this complaint, over and over, and no step between."""

    times: int
    seconds: float | None = None


class EndsBadly(Event):
    """Near its end, after the last step, the log has this line that reads like a failure."""


class JobStarted(Event, kw_only=True):
    command: list[str]


class ProbeAttached(Event):
    torch: bool = False  # sent again once the process has imported it


class SignalSent(Event, kw_only=True):
    """To the job from outside or, where `pid` is set, to that process by its launcher."""

    signal: int


class ProcessMemory(msgspec.Struct, omit_defaults=True):
    pid: int
    name: str
    held: int  # shared pages are divided among their users
    rank: int | None = None
    worker: bool = False  # a child of that rank


class MemorySampled(Event, kw_only=True):
    """Host memory in bytes, against the limit that is nearest to being hit."""

    held: int
    limit: int
    used: int  # under that limit, by neighbours too
    limited_by: Literal["cgroup", "machine", "slurm"]
    processes: list[ProcessMemory] = []  # the largest few
    growth: int = 0  # since the sample before


class GpuMemoryPeaked(Event, kw_only=True):
    allocated: int
    reserved: int


class OomKillCounted(Event, kw_only=True):
    """The kernel's count of out-of-memory kills went up."""

    counter: Literal["cgroup", "machine"]
    vanished: list[ProcessMemory] = []  # the job's processes that ended just then
    confirmed: bool = False  # the kernel's log, or a cgroup of the job's own, shows whose it was


class Noticed(Event):
    """Something that limits what trainmedic could see. `text` becomes a warning."""


class JobEnded(Event):
    """The supervised command returned. With neither field set, its supervisor died first."""

    status: int | None = None
    signal: int | None = None
    largest_process: int = 0  # the highest resident size that one process reached


AnyEvent = (
    SourceBegan
    | Launched
    | Fact
    | OptionSet
    | PhaseBegan
    | PhaseEnded
    | Resumed
    | CheckpointMissing
    | StepFinished
    | StepSkipped
    | StepsCounted
    | TrainingFinished
    | ErrorRaised
    | ProcessEnded
    | JobStopped
    | RanksHeard
    | JobStarted
    | ProbeAttached
    | SignalSent | EndsBadly | LineRepeated
    | MemorySampled
    | GpuMemoryPeaked
    | OomKillCounted
    | Noticed
    | JobEnded
)
