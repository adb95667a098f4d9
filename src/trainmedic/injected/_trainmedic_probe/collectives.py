"""Which collective this rank has begun and not finished, from torch's flight recorder.

The recorder is on by default in recent versions of torch. Without it there is only the stack.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")

_status: object = None
_described: dict[str, object] | None = None


def is_waiting(file: str, function: str) -> bool:
    return file.endswith("distributed_c10d.py") or function == "_engine_run_backward"


def pending() -> dict[str, object] | None:
    """The last that it began. Listing all takes milliseconds, so that waits for a standstill."""
    global _status, _described
    c10d = getattr(sys.modules.get("torch._C"), "_distributed_c10d", None)
    json = sys.modules.get("json")
    dumps = [getattr(c10d, name) for name in _DUMPS if hasattr(c10d, name)]
    if not (json and dumps and sys.modules["torch.distributed"].is_initialized()):
        return None
    groups = [
        group
        for dump in dumps
        for group in json.loads(dump(False, False)).get("pg_status", {}).values()
    ]
    if not groups:
        return None
    begun = sum(int(group["last_enqueued_collective"]) for group in groups)
    if groups != _status:
        _status, _described = groups, None
        return {"begun": begun}
    if _described is None:
        entries = [entry for dump in dumps for entry in json.loads(dump()).get("entries", [])]
        _described = {"begun": begun, **_describe(entries)}
    return _described


def _describe(entries: list[dict[str, Any]]) -> dict[str, object]:
    # gloo never changes an entry's state, and marks it retired instead.
    unfinished = [
        entry for entry in entries if not entry.get("retired") and entry.get("state") != "completed"
    ]
    if not unfinished:
        return {}
    entry = unfinished[0]
    kind = entry["profiling_name"], entry["input_sizes"]
    return {
        "operation": entry["profiling_name"].partition(":")[2][:60],
        "sizes": str(entry["input_sizes"])[:80],
        "group": str(entry["process_group"][0])[:60],
        "number": entry["collective_seq_id"],
        "times_before": sum((old["profiling_name"], old["input_sizes"]) == kind for old in entries)
        - 1,
    }
