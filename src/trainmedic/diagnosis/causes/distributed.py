"""Ranks failed to meet, to agree or to reach each other."""

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ...events import ErrorRaised
from ...report import Fix
from ..cause import Advice, Cause, Finding, Sign, Weight, from_sign
from ..run import Run
from ..wording import capitalised, during, name_ranks

_WORK = r"SeqNum=(\d{1,12}), OpType=(\w+)(?:, NumelIn=(\d+))?"
# Sizes may differ between ranks in these.
_UNEVEN = ("ALLTOALL", "SEND", "RECV", "COALESCED", "GATHER", "SCATTER")
SAME_PATH = (
    "Make every rank take the same path: look for a collective (a save, a metric, a log with "
    "sync) under `if rank == 0`, and for ranks with different numbers of batches."
)
_INTERFACE = (
    "Name the interface that reaches the other nodes (see `ip -br addr`) in NCCL_SOCKET_IFNAME "
    "and GLOO_SOCKET_IFNAME."
)


class _Waiting(NamedTuple):
    number: int
    operation: str
    size: str | None
    error: ErrorRaised


def _waiting(run: Run) -> dict[int, _Waiting]:
    """The first collective that each rank gave up on."""
    return {
        rank: _Waiting(int(work[1]), work[2], work[3], error)
        for rank, error in run.findings.timeouts.items()
        if rank is not None and (work := re.search(_WORK, error.message))
    }


def _review_timeout(finding: Finding, run: Run) -> Finding:
    waiting = _waiting(run)
    first: dict[int, _Waiting] = {}
    for work in waiting.values():
        other = first.setdefault(work.number, work)
        sizes_differ = other.size != work.size and not work.operation.startswith(_UNEVEN)
        if other.operation != work.operation or sizes_differ:
            kinds = {
                rank: (one.operation, one.size)
                for rank, one in waiting.items()
                if one.number == work.number
            }
            (usual, times), *_ = Counter(kinds.values()).most_common()
            odd = {rank for rank, kind in kinds.items() if kind != usual} if times > 1 else set()
            return replace(
                finding,
                cause=COLLECTIVE_MISMATCH,
                event=work.error,
                before=[other.error],
                ranks=odd,
                sign=_DISAGREED,
                match=None,
            )
    if named := finding.group("late"):
        finding.ranks = {int(rank) for rank in re.findall(r"\d+", named)}
    elif len(first) > 1:
        finding.ranks = {rank for rank, work in waiting.items() if work.number == min(first)}
    elif waiting:
        world = run.settings.world_size or max(waiting) + 1
        silent = set(range(min(world, 1 << 16))) - waiting.keys()
        # The launcher ends the rest at the first timeout, so many silent ranks say nothing.
        finding.ranks = silent if len(silent) == 1 else set()
    return finding


def _advise_on_timeout(finding: Finding, run: Run) -> Advice:
    waiting = _waiting(run)
    limit = re.search(r"Timeout\(ms\)=(\d{1,12})|(\d{1,12}) ?ms", finding.message)
    seconds = int(limit[1] or limit[2]) // 1000 if limit else None
    operation = re.search(r"OpType=_?(\w+)", finding.message)
    late = name_ranks(finding.ranks, "another rank")
    advice = Advice(
        f"{name_ranks(waiting.keys() - finding.ranks, 'a rank')} "
        f"waited{f' {seconds} s' if seconds else ''} in "
        f"{operation[1].lower() if operation else 'a collective'} for "
        f"{late}{during(finding.phase)}.",
        "A rank that reports a timeout is usually one that waited, not the one at fault.",
    )
    context = finding.context.text.lower() if finding.context else ""
    if (
        finding.phase in ("startup", "save", "eval", "load")
        and finding.context
        and not re.search("loaded|saved", context)
    ):
        advice.fixes.append(
            run.settings.fix(
                "If one rank does that work alone, do it beforehand or on all ranks, or allow it "
                "more time",
                {"timeout": max(4 * (seconds or 0), 7200)},
            )
        )
    else:
        advice.no_help.append(
            "A longer timeout, unless a rank is truly busy, or more NCCL settings."
        )
    advice.fixes += [
        Fix(
            f"{capitalised(late)} never arrived: read its own last lines, or take its stack with "
            "py-spy dump while the others wait."
        ),
        Fix(SAME_PATH),
    ]
    return advice


def _advise_on_rendezvous(finding: Finding, run: Run) -> Advice:
    if not re.search("in use|EADDRINUSE|failed to listen|utilizing it", finding.message):
        advice = from_sign(
            "the ranks never all met at start-up.",
            "Check that every node was started, with the same MASTER_ADDR, MASTER_PORT and number "
            "of nodes, and a node rank of its own.",
            "From another node, check that the address resolves and the port is open: nc -vz "
            "MASTER_ADDR MASTER_PORT.",
        )(finding, run)
        if joined := re.search(
            r"(\d+)/(\d+) clients joined|world_size=(?P<of>\d+), \w+=(?P<in>\d+)", finding.message
        ):
            came, expected = int(joined[1] or joined["in"]), int(joined[2] or joined["of"])
            advice.summary = (
                f"only {came} of {expected} ranks or nodes arrived at start-up."
                if came < expected
                else f"{came} ranks arrived at start-up, not {expected}: two jobs, or a stale "
                "file, share the meeting place."
            )
        return advice
    named = re.search(r"(?:\]:|\d:|port: )(\d{4,5})\b", finding.message)
    port = int(named[1]) if named else None
    advice = Advice(
        f"{f'port {port}' if port else 'the port'}, where the ranks meet, is already in use."
    )
    if "slurm" in run.settings.frameworks:
        advice.fixes.append(
            Fix(
                "If srun starts the launcher, start one on each node (--ntasks-per-node=1). With "
                "one for each task, no port is free."
            )
        )
    advice.fixes.append(
        run.settings.fix(
            "End the earlier job that holds it, or choose another MASTER_PORT",
            {"port": (port or 29500) + 1},
        )
    )
    advice.confirm = f"ss -ltnp 'sport = :{port}'" if port else None
    return advice


def _advise_on_unused(finding: Finding, run: Run) -> Advice:
    if "only once" in finding.message or "ready twice" in finding.message:
        return Advice(
            "DDP saw a parameter's gradient twice in one step.",
            fixes=[
                Fix("With gradient checkpointing, pass use_reentrant=False."),
                Fix(
                    "Otherwise pass static_graph=True to DistributedDataParallel, or use the "
                    "parameter in one forward call only."
                ),
            ],
            no_help=["find_unused_parameters=True: with checkpointing, it is what causes this."],
        )
    names = re.search(
        r"Parameters which did not receive grad for rank \d+: (.{1,200})", finding.message
    )
    return Advice(
        "some parameters got no gradient, and DDP waits for all of them.",
        f"They are: {names[1]}" if names else "",
        [
            Fix(
                "Freeze or remove them before the model is wrapped."
                + ("" if names else " TORCH_DISTRIBUTED_DEBUG=DETAIL lists their names.")
            ),
            run.settings.fix(
                "If they are used only on some steps, let DDP look for them "
                "(find_unused_parameters=True)",
                {"find_unused": "true"}
                if "trainer" in run.settings.frameworks
                else {"find_unused": ""},
            ),
        ],
    )


_DISAGREED = Sign("", "ranks ran different operations or sizes as the same collective.", SAME_PATH)
COLLECTIVE_MISMATCH = Cause(
    "collective-mismatch",
    from_sign(
        "ranks ran different collectives at the same point.",
        SAME_PATH,
        no_help="A longer timeout: these ranks will never agree.",
    ),
    signs=[
        Sign(r"Detected mismatch between collectives on ranks|Mismatched collective detected"),
        Sign(
            r"DDP expects same model across all ranks, but "
            r"(?P<how>.{1,120}?params, while.{1,60}?params)",
            "the ranks built different models: {how}.",
            "Build the same model on every rank. A count of 0 means instead that ranks were out "
            "of step, or on one GPU, before DDP.",
        ),
        Sign(
            r"appears not to match \w+ of the same param in process 0",
            "the ranks built parameters of different shapes.",
            "Build the same model on every rank.",
        ),
        Sign(
            r"Message truncated : received|op\.preamble\.length <= op\.nbytes"
            r"|disagreement between rank0 and rank"
        ),
        Sign(
            r"Collective mismatch|Unable to unpickle data from other workers"
            r"|Received data size doesn't match",
            weight=Weight.WAIT,
            likely=True,
        ),
    ],
)
CAUSES = [
    COLLECTIVE_MISMATCH,
    Cause(
        "ddp-unused-params",
        _advise_on_unused,
        phase="train",
        signs=[
            Sign(
                r"Expected to have finished reduction in the prior"
                r"|Expected to mark a variable ready only once"
            ),
            Sign(
                r"your LightningModule has parameters that were not used"
                r"|has been marked as ready twice"
            ),
        ],
    ),
    Cause(
        "rendezvous",
        _advise_on_rendezvous,
        phase="startup",
        signs=[
            Sign(r"failed to listen on any local network address|EADDRINUSE"),
            Sign(r"Address already in use", within="rendezvous|init_process_group|TCPStore"),
            Sign(r"^RuntimeError: Address already in use|but another process is utilizing it"),
            Sign(
                r"environment variable (?P<name>\w+) expected, but not set",
                "the script expects a launcher, and {name} is not set.",
                "Start it with torchrun.",
            ),
            Sign(
                r"waiting for clients\. \d+/\d+ clients joined"
                r"|Timed out initializing process group",
                weight=Weight.WAIT,
            ),
            Sign(
                r"client socket has timed out after"
                r"|client socket has failed to connect to any network address",
                weight=Weight.WAIT,
            ),
            Sign(r"RendezvousTimeoutError|connect\(\) timed out", weight=Weight.WAIT),
            Sign(
                r"Socket Timeout|wait timeout after|Connection (?:refused|reset)"
                r"|Name or service not known|No route to host",
                weight=Weight.WAIT,
                within=r"rendezvous\.py|init_process_group|next_rendezvous|_rendezvous ",
            ),
            Sign(
                r"connection to the C10d store has failed",
                weight=Weight.WAIT,
                within="create_backend|_create_tcp_store",
            ),
            Sign(
                r"retrieving ncclUniqueId from \[0\].{0,200}(?:Timeout|timeout)",
                "rank 0 did not reach its first collective in time.",
                "See what rank 0 was doing alone (a download, preprocessing), and do that "
                "beforehand.",
                Weight.WAIT,
                likely=True,
            ),
            Sign(
                r"Rendezvous(?:Connection|Closed)Error",
                weight=Weight.SYMPTOM,
                likely=True,
                often_handled=True,
            ),
        ],
        retryable=True,
    ),
    Cause(
        "collective-timeout",
        _advise_on_timeout,
        signs=[
            Sign(
                r"[Rr]anks? \[?(?P<late>[\d, ]+)\]? "
                r"(?:failed to pass monitoredBarrier|are the lagging)",
                weight=Weight.WAIT,
            ),
            Sign(
                r"Watchdog caught collective operation timeout|milliseconds before timing out",
                weight=Weight.WAIT,
            ),
            Sign(
                r"Timed out waiting \d+ms for (?:recv|send) operation|due to a collective timeout",
                weight=Weight.WAIT,
            ),
        ],
        review=_review_timeout,
        retryable=True,
    ),
    Cause(
        "network",
        from_sign(
            "the ranks lost their connection to each other.",
            "Run it again. If the same node is named again, exclude it and report it.",
            "If it never got past start-up: " + _INTERFACE[0].lower() + _INTERFACE[1:],
        ),
        signs=[
            Sign(
                r"no socket interface found|Unable to find address for: ",
                "the ranks found no usable network interface.",
                _INTERFACE,
            ),
            Sign(
                r"Got completion (?:from peer (?P<peer>[\w.:-]+)\S* )?with (?:error|status)",
                "an InfiniBand transfer failed.",
                "Run it again, and have the links of this node and its peer checked (ibstat). If "
                "the peer died first, its log has the cause.",
                Weight.DEATH,
            ),
            Sign(
                r"NET/IB.{0,60}(?:async fatal event|Got async event : (?:port error"
                r"|.{0,20}catastrophic))",
                weight=Weight.DEATH,
            ),
            Sign(
                r"Call to ibv_\w+ failed|ERROR ibv_\w+\(.{0,120} failed",
                "InfiniBand could not be set up.",
                "Allow locked memory (ulimit -l unlimited), or try without it: NCCL_IB_DISABLE=1.",
            ),
            Sign(
                r"[Cc]onnect to \S+ failed ?:|socketPollConnect|Gloo connectFullMesh failed",
                "a rank could not connect to another.",
                _INTERFACE,
                Weight.WAIT,
            ),
            Sign(
                r"(?:NCCL|nccl|gloo).{0,300}(?:No route to host|Network is unreachable"
                r"|Connection timed out)",
                "a rank could not reach another.",
                _INTERFACE,
                Weight.WAIT,
            ),
            Sign(
                r"ncclSystemError|NCCL error.{0,200}unhandled system error",
                weight=Weight.SYMPTOM,
                likely=True,
            ),
        ],
        retryable=True,
        noise_at_exit=True,
    ),
]
