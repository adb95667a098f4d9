"""Who is at fault in a standstill, and who merely waits."""

from collections import Counter
from typing import Literal, NamedTuple

from ..events import Stand, Standstill


class Blame(NamedTuple):
    culprits: list[Stand]
    why: Literal["stuck", "behind", "odd", "ahead", "unknown"]


def blame(standstill: Standstill) -> Blame:
    stands = standstill.stands
    workers = [stand for stand in stands if stand.worker]
    stuck = [stand for stand in stands if stand.stance != "waiting" and not stand.worker]
    # A rank that waits for its DataLoader is only as stuck as the worker.
    if workers and all(map(waits_for_data, stuck)):
        return Blame(workers, "stuck")
    if stuck:
        halted = [stand for stand in stuck if stand.stance == "stopped"]
        return Blame(halted or stuck, "stuck")

    numbers = {
        stand.collective.number
        for stand in stands
        if stand.collective and stand.collective.operation
    }
    groups = {stand.collective.group for stand in stands if stand.collective}
    if len(numbers) > 1 and len(groups) == 1:
        return Blame(
            [
                stand
                for stand in stands
                if stand.collective and stand.collective.number == min(numbers)
            ],
            "behind",
        )
    if odd := _odd_ones(stands):
        return Blame(odd, "odd")
    # With no more collectives behind it than the others, a rank with more steps skipped some.
    most = max((stand.steps for stand in stands), default=0)
    ahead = [stand for stand in stands if stand.steps == most]
    return Blame(ahead, "ahead") if len(ahead) < len(stands) else Blame([], "unknown")


def waits_for_data(stand: Stand) -> bool:
    return any(frame.file.endswith("dataloader.py") for frame in stand.frames)


def operation(stand: Stand) -> str:
    """The collective that it waits in, by the flight recorder or else by its stack."""
    names = [frame.function for frame in stand.frames]
    if any(
        frame.file.endswith("parallel/distributed.py") and frame.function == "__init__"
        for frame in stand.frames
    ):
        return "the DistributedDataParallel constructor"
    if "init_process_group" in names:
        return "init_process_group"
    in_backward = "_engine_run_backward" in names or "backward" in names
    if stand.collective and stand.collective.operation:
        return stand.collective.operation + (" under backward" if in_backward else "")
    return "backward" if in_backward else names[-1] if names else "a collective"


def _odd_ones(stands: list[Stand]) -> list[Stand]:
    """Those in the operation that fewest are in or, of equally few, that the job has run least."""

    def kind(stand: Stand) -> object:
        return operation(stand), stand.collective and stand.collective.sizes

    ranks: Counter[object] = Counter()
    for stand in stands:
        ranks[kind(stand)] += len(stand.ranks)

    def rarity(stand: Stand) -> tuple[int, int, int]:
        before = stand.collective.times_before if stand.collective else 0
        # With no recorder, a barrier or a broadcast is the likelier one to have been reached alone.
        return (
            ranks[kind(stand)],
            before,
            "reduce" in operation(stand) or "backward" in operation(stand),
        )

    rarest = min(map(rarity, stands), default=None)
    odd = [stand for stand in stands if rarity(stand) == rarest]
    return odd if len(ranks) > 1 and len(odd) < len(stands) else []
