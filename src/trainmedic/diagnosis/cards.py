"""What is known of the job's GPUs: who else is on them, and what held their memory."""

from collections.abc import Iterator

from ..events import GpuMemoryHeld, GpusSampled, GpuState
from ..units import format_size

_MOST_RANKS = 1 << 16
# Less than this share of a card is a display server, or a stray context.
_A_REAL_SHARE = 0.05


class Cards:
    def __init__(self) -> None:
        self.latest: dict[int, GpuState] = {}
        self.holdings: dict[int | None, GpuMemoryHeld] = {}  # at each rank's last failure

    def sample(self, event: GpusSampled) -> None:
        self.latest |= {state.index: state for state in event.gpus}

    def hold(self, event: GpuMemoryHeld) -> None:
        if len(self.holdings) < _MOST_RANKS:
            self.holdings[event.rank] = event

    @property
    def most_shared(self) -> GpuState | None:
        shared = (
            state
            for state in self.latest.values()
            if sum(state.others.values()) > _A_REAL_SHARE * state.capacity
        )
        return max(shared, key=lambda state: sum(state.others.values()), default=None)

    def warnings(self) -> Iterator[str]:
        if state := self.most_shared:
            yield f"{describe_others(state)}."


def describe_others(state: GpuState) -> str:
    pids = ", ".join(map(str, state.others))
    return (
        f"Other processes (pid {pids}) hold {format_size(sum(state.others.values()))} of the "
        f"{format_size(state.capacity)} on GPU {state.index}"
    )
