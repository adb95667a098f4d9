"""`run`: starts a command, passes its streams and signals through, and watches it."""

from .signals import interrupt_calling_shell
from .supervisor import Outcome, supervise

__all__ = ["Outcome", "interrupt_calling_shell", "supervise"]
