"""The report and its renderers."""

from .model import Confidence, Evidence, Fix, Memory, Report

__all__ = ["Confidence", "Evidence", "Fix", "Memory", "Report"]
