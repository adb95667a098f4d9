"""Reads the job's source, to tell a loop that only waits or spins from one that works."""

import ast
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..events import Frame

_CLOCKS = {"time", "monotonic", "perf_counter", "now"}
_POLLING = {
    "sleep", "exists", "isfile", "is_file", "isdir", "is_set", "wait", "poll", "empty", "is_alive",
    "is_completed", "locked", "print", "info", "debug", "warning", "range", "len", "Path", "join",
    *_CLOCKS,
}  # fmt: skip
_LARGEST_SOURCE = 1 << 20


class Loop(NamedTuple):
    endless: bool  # a `while`, with no loop inside that could be doing the work
    only_polls: bool
    timed: bool  # it watches the clock, so it means to end


def enclosing_loop(frames: Sequence[Frame]) -> Loop | None:
    """The innermost loop around any of these frames, which are given outermost first."""
    return next(
        filter(None, (_loop_at(frame.file, frame.line) for frame in reversed(frames))), None
    )


@lru_cache(maxsize=256)
def _loop_at(file: str, line: int | None) -> Loop | None:
    loop: ast.While | ast.For | None = None
    node: ast.AST | None = _parse(file)
    while node and line:
        if isinstance(node, ast.While | ast.For):
            loop = node
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            loop = None
        node = next((child for child in ast.iter_child_nodes(node) if _spans(child, line)), None)
    if not loop:
        return None
    inner = list(ast.walk(loop))[1:]
    calls = {_name(node.func) for node in inner if isinstance(node, ast.Call)}
    nested = any(isinstance(node, ast.For | ast.comprehension) for node in inner)
    computes = any(isinstance(node, ast.MatMult) for node in inner)
    return Loop(
        endless=isinstance(loop, ast.While) and not (nested or computes),
        only_polls=calls <= _POLLING and not (nested or computes),
        timed=bool(calls & _CLOCKS),
    )


def _spans(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0)


def _name(function: ast.expr) -> str:
    return getattr(function, "attr", None) or getattr(function, "id", "")


@lru_cache(maxsize=32)
def _parse(file: str) -> ast.AST | None:
    try:
        return ast.parse(source(file))
    except (SyntaxError, ValueError, RecursionError):  # the job's Python may be newer than ours
        return None


@lru_cache(maxsize=32)
def source(file: str) -> str:
    path = Path(file)
    try:
        readable = path.is_file() and path.stat().st_size <= _LARGEST_SOURCE
        return path.read_text(encoding="utf-8", errors="replace") if readable else ""
    except OSError:
        return ""


def code_at(frame: Frame) -> str:
    line = frame.line or 0
    return "".join(source(frame.file).split("\n")[line - 1 : line]).strip()[:200]
