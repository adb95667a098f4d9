"""Log text to events."""

from .reader import BLOCK, LogReader
from .sources import read_source

__all__ = ["BLOCK", "LogReader", "read_source"]
