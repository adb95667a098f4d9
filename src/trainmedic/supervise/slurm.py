"""What Slurm knows of the job. It writes why it ends one to the log, which we do not see."""

import subprocess
import time
from collections.abc import Iterator, Mapping

from ..events import Event, Fact, JobStopped

_PATIENCE = 3


def facts(environment: Mapping[str, str]) -> Iterator[Event]:
    if job := environment.get("SLURM_JOB_ID"):
        yield Fact(name="framework", value="slurm")
        yield Fact(name="slurm_job", value=job)


def allocation(environment: Mapping[str, str]) -> int | None:
    """In bytes. Where Slurm polls instead of using cgroups, only these variables give the limit."""

    def number(name: str) -> int:
        value = environment.get(name, "")
        return int(value) if value.isdecimal() else 0

    per_cpu = number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
    return (number("SLURM_MEM_PER_NODE") or per_cpu) << 20 or None


def time_limit(environment: Mapping[str, str]) -> Iterator[Event]:
    """Asks about a job that was just sent SIGTERM, which is all that a time limit looks like."""
    job = environment.get("SLURM_JOB_ID", "")
    if not job.isdecimal():
        return
    command = ["squeue", "--noheader", f"--jobs={job}", "--states=all", "--format=%r"]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE
        )
    except (OSError, subprocess.TimeoutExpired):
        return
    if b"TimeLimit" in answer.stdout.split():
        text = f"job {job} is ending, with the reason TimeLimit"
        yield JobStopped(source="squeue", text=text, reason="time-limit", time=time.time())
