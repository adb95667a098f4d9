"""Text that people pasted: threads with prose around the log, and lines that ran together."""

import re
from collections.abc import Iterator
from functools import cache

from .prefixes import CLOCK, split_prefix
from .skim import clean

LARGEST_THREAD = 1 << 18
_WIDEST_PIECE = 4096
_ESCAPED_TRACEBACK = "Traceback (most recent call last):\\n"
_PROSE = (
    r"(?im)\bi(?:['\u2019]m| am|'ve| have| get| got| tried| ran| want| use|'d| started"
    r"| encounter\w*)\b"
    r"|\bany (?:idea|help|suggestion)|please help|^(?:hi|hello|hey)\b[ \w]{0,12}[,!]"
    r"|describe the bug|to reproduce|expected behaviou?r|\bcommented (?:on )?.{0,20}\d"
)
_OUTPUT = r"\d\d:\d\d:\d\d|Traceback \(|\d%\||(?i:loss)\W{1,4}\d|\w+Warning: "
_POST = r"\[[A-Za-z][\w-]*(?:\[bot\])?\]$|[\w\[\]-]+ (?:commented|wrote|replied)\b.{0,40}$"
_AFTER_BAR = re.compile(r"(?:it/s|s/it|[a-zB]/s)(?:, [^\[\]]{0,400})?\](?= *[^\s])")
_LINE_START = (
    r"(?<=[ `])(?<!\]: )(?<![|-] )(?:"
    r"\[rank\d+\]:|\[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d|[EWI]\d{4} \d\d:\d\d:"
    r"|(?:INFO|WARNING|ERROR)(?: - \d\d/|:[\w.]+:)"
    r"|Traceback \(most recent call last\)|File \"[^\"]+\", line \d"
    r"|(?<![:(] )(?<!raise )(?<!except )(?<!Caught )[\w.]{0,80}[A-Z]\w*(?:Error|Exception): "
    r"|During handling of the above|The above exception was|\{'(?:eval_)?loss': "
    r"|slurmstepd[\w-]*: |srun: |Root Cause \(|(?<=\d )(?:rank|exitcode) +: )"
)
_IN_PROSE = r"|(?<=[\w.] )(?:Resuming|Loading|Loaded|Train|Validation|Epoch|Step|epochs:) "


@cache
def _regex(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def is_thread(text: str) -> bool:
    """Whether a person speaks before the first line that a program printed."""
    lines = clean(text.replace("\0", "")[:6000].encode(errors="replace")).decode().split("\n")
    head = "\n".join(split_prefix(line).body for line in lines)
    output = _regex(_OUTPUT).search(head)
    return bool(_regex(_PROSE).search(head, 0, output.start() if output else len(head)))


def starts_post(line: str) -> bool:
    return bool(_regex(_POST).match(line))


def unfuse(line: str, pasted: bool) -> Iterator[str]:
    """The lines that `line` was made of, each short enough to match patterns against."""
    if _ESCAPED_TRACEBACK in line:  # inside a JSON string
        for part in line.replace('\\"', '"').rstrip('"}').split("\\n"):
            yield from unfuse(part, pasted)
        return
    cuts = (
        {match.end() for match in _AFTER_BAR.finditer(line)}
        if "/s" in line or "s/" in line
        else set()
    )
    if pasted or (len(line) > 200 and _lost_breaks(line)):
        starts = _regex(_LINE_START + _IN_PROSE if pasted else _LINE_START)
        cuts.update(match.start() for match in starts.finditer(line))
    start = 0
    for cut in (*sorted(cuts), len(line)):
        while cut - start > _WIDEST_PIECE:
            space = line.rfind(" ", start + _WIDEST_PIECE // 2, start + _WIDEST_PIECE)
            end = space if space > 0 else start + _WIDEST_PIECE
            yield line[start:end]
            start = end
        yield line[start:cut]
        start = cut


def _lost_breaks(line: str) -> bool:
    return ('File "' in line and ("Traceback (" in line or line.count('File "') > 1)) or (
        len(CLOCK.findall(line)) > 3
    )
