"""Kubernetes, as `kubectl describe` and `get` show it. Source: kubelet/eviction/helpers.go."""

from ..events import JobStopped
from .base import Framework, Line

FRAMEWORK = Framework(
    "kubernetes",
    marks=[r"\bkubectl ", r"\bkubelet\b", r"^ *Restart Count: ", r"OOMKilled(?!\W{1,4}false)"],
    lines=[
        Line(
            r"OOMKilled\b(?!\W{1,4}false)|node was low on resource: memory",
            JobStopped,
            reason="oom",
        ),
        Line(
            r"low on resource: ephemeral-storage|ephemeral local storage usage exceeds"
            r"|Usage of EmptyDir volume",
            JobStopped,
            reason="disk",
        ),
        Line(
            r"Preempted by |PreemptionByScheduler|in response to imminent node shutdown",
            JobStopped,
            reason="preempted",
        ),
        Line(
            r"(?:Reason: +|Warning +)DeadlineExceeded|longer than (?:the )?specified deadline",
            JobStopped,
            reason="time-limit",
        ),
    ],
)
