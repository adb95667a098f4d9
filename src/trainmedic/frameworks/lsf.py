"""IBM Spectrum LSF: the summary that it appends to a job's output."""

from ..events import JobStopped, Launched, ProcessEnded, TrainingFinished
from .base import Framework, Line

FRAMEWORK = Framework(
    "lsf",
    marks=[r"Sender: LSF System", r"\bTERM_[A-Z_]+: "],
    lines=[
        Line(r"^The output \(if any\) is above this job summary", Launched),
        Line(r"^The output \(if any\) follows:", Launched, sign="summary"),
        Line(r"TERM_(?:RUNLIMIT|CPULIMIT|DEADLINE|WINDOW)\b", JobStopped, reason="time-limit"),
        Line(r"TERM_(?:MEMLIMIT|SWAP)\b", JobStopped, reason="oom"),
        Line(r"TERM_(?:PREEMPT|LOAD|REQUEUE_)", JobStopped, reason="preempted"),
        Line(r"TERM_(?:OWNER|ADMIN|FORCE_|EXTERNAL_SIGNAL)", JobStopped, reason="cancelled"),
        Line(r"^Exited with exit code (?P<status>\d{1,3})\.", ProcessEnded),
        Line(r"^Exited with signal termination: (?P<signal>\d{1,2})\b", ProcessEnded),
        Line(r"^Successfully completed\.$", TrainingFinished),
    ],
)
