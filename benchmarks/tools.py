"""trainmedic and its peers, behind one interface. docs/benchmarks.md says how to install them."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# Each finding of a peer counts for every cause that it could be read as, which flatters the peer.
RUNMEDIC = {
    "log:cuda_oom": {"gpu-oom"},
    "log:nccl_timeout": {"collective-timeout", "collective-mismatch", "network", "hang"},
    "log:dataloader_killed": {"host-oom", "shm-exhausted", "native-crash"},
    "log:unused_params": {"ddp-unused-params"},
    "log:amp_overflow": {"loss-scale-collapse"},
    "log:anomaly_nan": {"nonfinite-loss"},
    "non_finite": {"nonfinite-loss"},
    "log:device_mismatch": {"user-exception"},
    "log:backward_twice": {"user-exception"},
    "log:inplace_grad": {"user-exception"},
}
NVRX = {
    "cuda_oom": {"gpu-oom"},
    "observed_distributed_operation_timeout": {"collective-timeout", "collective-mismatch", "hang"},
    "peer_gpu_memory_access_failure": {"gpu-hardware"},
    "framework_crash": {"native-crash"},
    "nan_or_inf": {"nonfinite-loss"},
    "infra_policy_event": {"preempted"},
    "time_limit": {"time-limit"},
    # It quotes a line and names no cause, which is all that these two labels ask for.
    "observed_exception": {"unknown", "user-exception"},
}


class Answer(NamedTuple):
    causes: set[str]
    output: str
    seconds: float
    peak_bytes: int


class Tool(NamedTuple):
    name: str
    command: Callable[[str], list[str]]
    causes: Callable[[str], set[str]]
    environment: dict[str, str]

    def ask(self, log: Path) -> Answer:
        environment = os.environ | self.environment
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # as installed, with compiled modules
        start = time.perf_counter()
        with subprocess.Popen(
            self.command(str(log)),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            text=True,
        ) as process:
            output = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
        causes = self.causes(output) if output else {"unknown"}
        return Answer(causes, output, seconds, usage.ru_maxrss << 10)


def _runmedic(output: str) -> set[str]:
    checks = [finding["check"] for finding in json.loads(output)[0]["findings"]]
    return set().union(*(RUNMEDIC.get(check, ()) for check in checks)) or {"healthy"}


def _nvrx(output: str) -> set[str]:
    failure = json.loads(output)["primary_failure"]
    return NVRX.get(failure["failure_class"], {"unknown"}) if failure else {"healthy"}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peers", type=Path, help="a virtual environment with runmedic and httpx")
    parser.add_argument("--nvrx", type=Path, help="NVRx's wheel, unpacked")


def chosen(options: argparse.Namespace) -> list[Tool]:
    tools = [
        Tool(
            "trainmedic",
            lambda log: [sys.executable, "-m", "trainmedic", "explain", log, "--json", "-"],
            lambda output: {json.loads(output)["cause"]},
            {},
        )
    ]
    if options.peers:
        python = str(options.peers / "bin" / "python")
        tools.append(
            Tool(
                "runmedic",
                lambda log: [python, "-m", "runmedic", "diagnose", log, "--json"],
                _runmedic,
                {},
            )
        )
    if options.peers and options.nvrx:
        module = "nvidia_resiliency_ext.attribution.restart_agent.cli"
        offline = ["unshare", "-rn", python, "-m", module, "--disable-l1"]
        tools.append(
            Tool("NVRx", lambda log: [*offline, log], _nvrx, {"PYTHONPATH": str(options.nvrx)})
        )
    return tools
