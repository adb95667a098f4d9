"""The saved output of a Jupyter notebook, as the text of a log."""

import re
from collections.abc import Iterator

import msgspec

from ..errors import TrainmedicError

LARGEST = 128 << 20
_CELL = re.compile(r"<t[dh]>([^<]*)<")
_OPENING = re.compile(r'\s*\{\s*"(?:cells|nbformat|nbformat_minor|metadata)"\s*:')


class _Data(msgspec.Struct):
    plain: list[str] | str = msgspec.field(default="", name="text/plain")
    html: list[str] | str = msgspec.field(default="", name="text/html")


class _Output(msgspec.Struct):
    text: list[str] | str = ""
    data: _Data | None = None
    traceback: list[str] = []
    ename: str = ""
    evalue: str = ""


class _Cell(msgspec.Struct):
    outputs: list[_Output] = []
    execution_count: int | None = None


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def looks_like_notebook(name: str, head: str) -> bool:
    return bool(_OPENING.match(head)) and (".ipynb" in name or '"cell_type"' in head)


def saved_output(name: str, chunks: Iterator[str]) -> str:
    """Cells are taken in the order that they ran."""
    document = bytearray()
    for chunk in chunks:
        document += chunk.encode(errors="replace")
        if len(document) > LARGEST:
            raise TrainmedicError(f"{name} is a notebook of more than {LARGEST >> 20} MiB")
    try:
        cells = msgspec.json.decode(document, type=_Notebook).cells
    except (msgspec.DecodeError, RecursionError) as error:
        raise TrainmedicError(f"{name} is not a readable notebook: {error}") from None
    # A cell that never returned has output but no count, and ran last.
    cells.sort(key=lambda cell: cell.execution_count or float("inf"))
    text = "".join(_text(output) for cell in cells for output in cell.outputs)
    if not text.strip():
        raise TrainmedicError(f"{name} is a notebook with no saved output")
    return text


def _text(output: _Output) -> str:
    if output.traceback:
        return "\n" + "\n".join(output.traceback) + "\n"
    if output.ename:
        return f"\n{output.ename}: {output.evalue}\n"
    if not output.data:
        return "".join(output.text)
    # Trainer shows its losses only as an HTML table.
    rows = "".join(output.data.html).split("<tr")[1:]
    table = ["\t".join(_CELL.findall(row)) for row in rows]
    return "\n".join(table or ["".join(output.data.plain)]) + "\n"
