"""Reads tests/cases, whose README gives the format."""

import re
from pathlib import Path
from typing import NamedTuple

SHARED = Path(__file__).parents[3] / "shared"


class Case(NamedTuple):
    cause: str
    expected: dict
    title: str
    log: str
    present: list
    absent: list

    def __str__(self):
        return f"{self.cause}: {self.title}"


def _parse(text):
    heading, *lines = text.split("\n")[:-1]
    fields, _, title = heading.partition(": ")
    cause, *settings = fields.split()
    return Case(
        cause,
        dict(setting.split("=") for setting in settings),
        title,
        "".join(f"{line}\n" for line in lines if not line.startswith(("+++ ", "!!! "))),
        [line[4:] for line in lines if line.startswith("+++ ")],
        [line[4:] for line in lines if line.startswith("!!! ")],
    )


CASES = [
    _parse(text)
    for path in sorted((Path(__file__).parents[1] / "cases").glob("*.txt"))
    for text in re.split(r"(?m)^=== ", path.read_text(encoding="utf-8"))[1:]
]
