"""The half of `trainmedic.watch()` that runs in the watched process: the probe, and cell hooks."""

import atexit
import importlib
import os
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from .. import injected
from ..errors import TrainmedicError
from ..events import ErrorRaised, Frame
from ..redaction import Redactor
from .attendant import EXITING, Greeting

# This process may have found trainmedic on a path of its own.
_START = (
    "import sys; pid, folder, *sys.path[:] = sys.argv[1:]\n"
    "from trainmedic.supervise.attendant import main; main(int(pid), folder)"
)
_PATIENCE = 60
_LONGEST_MESSAGE, _MOST_FRAMES = 1200, 24


def attach(folder: str) -> Path:
    """Returns the run directory, which is a new one if `folder` is empty."""
    greeting = _start_supervisor(folder)
    sys.path.insert(0, injected.DIRECTORY)
    try:
        probe = importlib.import_module("_trainmedic_probe")
    finally:
        sys.path.remove(injected.DIRECTORY)
    probe.attach(greeting.pipe, greeting.pid)
    atexit.register(_note_exit, os.getpid(), Path(greeting.folder, EXITING))
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        _hook_cells(shell, probe)
    return Path(greeting.folder)


def _start_supervisor(folder: str) -> Greeting:
    command = [sys.executable, "-c", _START, str(os.getpid()), folder, *map(str, sys.path)]
    environment = {**os.environ, injected.PIPE_VARIABLE: ""}
    try:
        # In its own session, because Jupyter interrupts and kills the kernel's whole group.
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            start_new_session=True,
            timeout=_PATIENCE,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TrainmedicError(f"cannot start the supervisor: {error}") from None
    try:
        return msgspec.json.decode(done.stdout.rpartition(b"\n")[2], type=Greeting)
    except msgspec.DecodeError:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TrainmedicError(f"cannot watch this process: {reason}") from None


def _note_exit(pid: int, marker: Path) -> None:
    if os.getpid() == pid:  # and not a fork
        with suppress(OSError):
            marker.touch()


def _hook_cells(shell: Any, probe: Any) -> None:
    """IPython prints what a hook raises, so these raise nothing."""

    def began(*_: object) -> None:
        probe.calls.guarded(probe.channel.send, "CellBegan")

    def report(result: Any) -> None:
        probe.training.report_counts()
        raised = getattr(result, "error_in_exec", None)
        # An interrupt is how a cell is meant to be stopped.
        error = _describe(raised, shell) if isinstance(raised, Exception) else None
        while error and error.frames:
            encoded = probe.channel.encode("CellEnded", error=msgspec.to_builtins(error))
            if len(encoded) <= probe.channel.ATOMIC:
                break
            del error.frames[len(error.frames) // 2]
        probe.channel.send("CellEnded", error=msgspec.to_builtins(error))

    shell.events.register("pre_run_cell", began)
    shell.events.register("post_run_cell", lambda result: probe.calls.guarded(report, result))


def _describe(error: Exception, shell: Any) -> ErrorRaised:
    kind = type(error).__qualname__
    if type(error).__module__ not in ("builtins", "__main__"):
        kind = f"{type(error).__module__}.{kind}"
    message = _clip(str(error), _LONGEST_MESSAGE)
    places = traceback.extract_tb(error.__traceback__)[1:]  # the first is IPython's own
    del places[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
    name_of = getattr(shell.compile, "format_code_name", lambda _: None)
    return ErrorRaised(
        source="cell",
        pid=os.getpid(),
        text=f"{kind}: {_clip(message.strip().splitlines()[0], 400)}" if message.strip() else kind,
        kind=kind,
        message=message,
        fate="uncaught",
        frames=[
            Frame(
                " ".join(name_of(place.filename) or [place.filename]),
                place.lineno,
                place.name,
                _clip(place.line or "", 120),
            )
            for place in places
        ],
    )


def _clip(text: str, length: int) -> str:
    """Masked first: a secret cut in half could not be recognised."""
    masked = Redactor(environment=os.environ).text(text[: 4 * length])
    return masked.encode(errors="replace")[:length].decode(errors="ignore")
