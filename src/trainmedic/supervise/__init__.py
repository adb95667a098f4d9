"""`run`: starts a command, passes its streams and signals through, and watches it."""

from .supervisor import Outcome, supervise

__all__ = ["Outcome", "supervise"]
