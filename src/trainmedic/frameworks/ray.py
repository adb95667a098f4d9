"""Ray and Ray Train. Source: ray/exceptions.py, the raylet's node manager, ray/train."""

from ..events import Fact, JobStopped, Launched, Resumed
from .base import PATH, Framework, Line

FRAMEWORK = Framework(
    "ray",
    marks=[
        r"\bray\.exceptions\.",
        r"[/\\]ray[/\\](?:_private|train)",
        "Started a local Ray instance",
        r"\bray::\w",
    ],
    lines=[
        Line("Started a local Ray instance|Connected to Ray cluster", Launched, sign="repeat"),
        Line(r"Started training worker group of size (?P<value>\d{1,6})", Fact, name="world_size"),
        Line(r"Memory on the node .{0,400}? / (?P<value>[\d.]{1,9}GB)", Fact, name="host_memory"),
        Line(rf"Restored on \S+ from checkpoint: .{{0,40}}?path=(?P<path>{PATH})", Resumed),
        Line(
            "Training was interrupted by node preemption",
            JobStopped,
            in_traceback=True,
            reason="preempted",
        ),
    ],
    options={"timeout": "TorchConfig(timeout_s={})", "keep": "CheckpointConfig(num_to_keep={})"},
    layer=1,
    packages=["ray"],
)
