"""trainmedic says why a PyTorch training job failed, and what fixes it."""

from .api import explain
from .errors import TrainmedicError
from .report import Report

__all__ = ["Report", "TrainmedicError", "explain"]
