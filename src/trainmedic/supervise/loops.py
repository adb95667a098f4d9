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
    "is_completed", "locked", "acquire", "get", "open", "read", "read_text", "strip", "listdir",
    "print", "info", "debug", "warning", "range", "len", "all", "any", "Path", "join", *_CLOCKS,
}  # fmt: skip
_WITHOUT_END = {"count", "repeat"}
_LARGEST_SOURCE = 1 << 20


class Loop(NamedTuple):
    endless: bool  # nothing that it does brings its end nearer
    only_polls: bool  # its body calls nothing that could be work
    unconditional: bool  # `while True`, and no clock to end it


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
    body = [node for statement in loop.body for node in ast.walk(statement)]
    calls = {_name(node.func) for node in body if isinstance(node, ast.Call)}
    computes = any(isinstance(node, ast.MatMult | ast.For) for node in body)
    exits = [node.test for node in body if isinstance(node, ast.If) and _leaves(node)]
    if isinstance(loop, ast.While):
        bounded, always = _nears_end(loop.test, body), isinstance(loop.test, ast.Constant)
    else:
        always = isinstance(loop.iter, ast.Call) and _name(loop.iter.func) in _WITHOUT_END
        bounded = not always or any(_name(loop.target) in _names(test) for test in exits)
    bounded = bounded or "next" in calls or any(_nears_end(test, body) for test in exits)
    return Loop(
        endless=not (bounded or computes),
        only_polls=calls <= _POLLING and not computes,
        unconditional=always and not calls & _CLOCKS,
    )


def _leaves(branch: ast.If) -> bool:
    return any(isinstance(node, ast.Break | ast.Return | ast.Raise) for node in ast.walk(branch))


def _nears_end(test: ast.expr, body: list[ast.AST]) -> bool:
    """Whether the body changes what the test reads, other than away from a lower bound."""
    lower_bound = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Gt | ast.GtE)
    changed: set[str] = set()
    for node in body:
        if isinstance(node, ast.AugAssign):
            away = (
                lower_bound and isinstance(node.op, ast.Add) and _name(node.target) in _names(test)
            )
            is_exit = any(isinstance(other, ast.If) and other.test is test for other in body)
            changed |= set() if away and not is_exit else _names(node.target)
        elif isinstance(node, ast.Assign):
            changed |= {name for target in node.targets for name in _names(target)}
        elif isinstance(node, ast.Call) and _name(node.func) not in _POLLING:
            changed |= _names(node)
    assigns_itself = any(isinstance(node, ast.NamedExpr) for node in ast.walk(test))
    return assigns_itself or bool(changed & _names(test))


def _names(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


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
