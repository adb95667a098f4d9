"""The library's entry points."""

import os
from collections.abc import Iterator

from .diagnosis import WATCHED, diagnose
from .errors import TrainmedicError
from .events import Event, Noticed
from .logs import NotALogError, read_source
from .record import is_record, is_running, read_record
from .report import Report

__all__ = ["Report", "explain"]


def explain(*sources: str | os.PathLike[str]) -> Report:
    """Says why a job ended, from its log files, folders, run directory, or "-" for standard input.

    Several sources are one job. Raises TrainmedicError if they cannot be read.
    """
    paths = [os.fspath(source) for source in sources]
    if not paths:
        raise TrainmedicError("explain needs a log file, a folder, a run directory or -")
    running = any(is_record(path) and is_running(path) for path in paths)
    return diagnose(_events(paths), running)


def _events(paths: list[str]) -> Iterator[Event]:
    unusable = []
    for path in paths:
        try:
            yield from read_record(path) if is_record(path) else read_source(path, WATCHED)
        except NotALogError as error:  # a job's standard error is often empty
            unusable.append(str(error))
            yield Noticed(text=f"{error}.")
    if len(unusable) == len(paths):
        raise TrainmedicError("; ".join(unusable))
