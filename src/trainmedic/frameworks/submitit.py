"""submitit. Source: submitit/core/job_environment.py, submission.py."""

from ..events import JobStopped, Launched, TrainingFinished
from .base import Framework, Line

FRAMEWORK = Framework(
    "submitit",
    marks=[r"\bsubmitit[ ./]"],
    lines=[
        Line(r"Starting with JobEnvironment\(", Launched),
        Line(
            r"this job is timed-out|Job has timed out\. Ran|not requeued because: timed-out",
            JobStopped,
            in_traceback=True,
            reason="time-limit",
        ),
        Line("this job is preempted", JobStopped, reason="preempted"),
        Line("Job completed successfully", TrainingFinished),
    ],
    packages=["submitit"],
)
