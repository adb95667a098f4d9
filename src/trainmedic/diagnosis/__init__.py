"""Events to findings, and findings to a report."""

from .causes import CAUSES, WATCHED
from .diagnoser import Diagnoser, diagnose

__all__ = ["CAUSES", "WATCHED", "Diagnoser", "diagnose"]
