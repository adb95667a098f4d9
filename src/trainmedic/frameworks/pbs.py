"""PBS Professional, OpenPBS and Torque. Source: resmom/mom_main.c."""

from ..events import JobStopped
from .base import Framework, Line

FRAMEWORK = Framework(
    "pbs",
    marks=[r"=>> PBS: ", r"PBS Job Id"],
    lines=[
        Line(r"PBS: job killed: (?:walltime|cput) ", JobStopped, reason="time-limit"),
        Line(
            r"PBS: job killed: p?v?mem |Cgroup mem(?:sw|ory)? limit exceeded",
            JobStopped,
            reason="oom",
        ),
        Line(r"PBS: job killed: node \d+ .{0,80}requested job", JobStopped, reason="node-failure"),
    ],
)
