"""The job is alive and does nothing: some rank is stuck, and the others wait for it."""

from msgspec.structs import replace

from ...events import RanksHeard
from ...report import Fix
from ..cause import Advice, Cause, Finding, Sign, Weight
from ..run import Run
from ..wording import name_ranks


def _detect_hang(run: Run) -> Finding | None:
    first, event = run.attendance.heard, run.attendance.count()
    if not (first and event) or run.running or run.alive or run.returned_zero:
        return None
    if any(other.fatal and not other.cause.from_outside and other.error for other in run.findings):
        return None
    event = replace(event, expected=event.expected or run.settings.world_size)
    heard, expected = event.heard, event.expected or 0
    # Half of them may simply be one node's, in that node's own log.
    enough = event.waiting or (event.ranks is not None and heard > expected / 2)
    if not (enough and 0 < heard < expected):
        return None
    absent = set(range(expected)) - set(event.ranks or ())
    ranks = absent if len(absent) == expected - heard else set()
    return Finding(HANG, event, first.order, Weight.WAIT, likely=True, phase="startup", ranks=ranks)


def _advise_on_hang(finding: Finding, run: Run) -> Advice:
    if finding.sign:
        return Advice(finding.says("the job stopped making progress."), fixes=finding.sign_fixes())
    assert isinstance(finding.event, RanksHeard)
    heard, expected = finding.event.heard, finding.event.expected or 0
    absent = name_ranks(
        finding.ranks, "the missing rank" if expected - heard == 1 else "the missing ranks"
    )
    return Advice(
        f"only {heard} of {expected} ranks got this far, and they wait for {absent}.",
        "Ranks that wait in a collective show 100% use. The idle GPU is the one to look at.",
        [
            Fix(
                f"See where {absent} stopped: py-spy dump --pid PID, on the process whose GPU is "
                "idle."
            ),
            Fix(
                f"If there is no such process, check that the launcher starts {expected} and that "
                "each GPU works alone."
            ),
        ],
        ["A longer timeout or NCCL settings: the others are only waiting."],
    )


HANG = Cause(
    "hang",
    _advise_on_hang,
    signs=[
        Sign(
            r"^KeyboardInterrupt",
            "the job was waiting for the lock of an extension's build when it was interrupted.",
            "Delete the stale `lock` file under ~/.cache/torch_extensions.",
            likely=True,
            within=r"file_baton\.py wait",
        ),
        Sign(
            r"^KeyboardInterrupt",
            "the job was waiting for its other ranks when it was interrupted.",
            "Check that every rank was started, with the same MASTER_ADDR, MASTER_PORT and world "
            "size.",
            likely=True,
            within=r"(?:_create_c10d_store|_store_based_barrier|_env_rendezvous_handler) .*$",
        ),
        Sign(
            r"^Timeout \(\d+:\d\d:\d\d\)!$",
            "the job's own timer found it stuck, and printed its stacks.",
            "Read the main thread's stack after this line: its first frame is where the job waits.",
            Weight.WAIT,
            likely=True,
        ),
        Sign(
            r"watchdog got stuck for \d+ seconds",
            "a CUDA call or the GIL blocked a rank for minutes.",
            "Take stacks of every rank with py-spy dump while it is stuck.",
            Weight.WAIT,
        ),
        Sign(
            r"DataLoader timed out after",
            "a DataLoader worker delivered nothing in time.",
            "Run with no workers to see which sample or read blocks.",
        ),
        Sign(
            r"Killing job for not making progress",
            "a rank made no progress until its watchdog ended it.",
            "Take stacks of every rank with py-spy dump while it is stuck.",
            Weight.DEATH,
        ),
    ],
    detect=_detect_hang,
    retryable=True,
)
CAUSES = [HANG]
