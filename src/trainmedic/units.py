"""Sizes and counts, as logs write them and as people read them."""

import re

GIB = 2**30
SIZE = r"\d+(?:\.\d+)? ?(?:[KMGTPE]i?B|[kmgt]b|[KMGT]\b|bytes|B\b)"

_QUANTITY = re.compile(r"(\d[\d,_]*(?:\.\d+)?(?:e\+?\d\d?)?) ?([a-z]*)", re.IGNORECASE)
_MULTIPLES = {"k": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "g": 1e9, "billion": 1e9, "t": 1e12}


def _split(text: str) -> tuple[float, str] | None:
    match = _QUANTITY.fullmatch(text.strip()[:40])
    return (float(re.sub("[,_]", "", match[1])), match[2].lower()) if match else None


def parse_size(text: str) -> int | None:
    """Bytes. Every unit is binary, because that is what torch, Slurm and the kernel mean."""
    if not (parts := _split(text)):
        return None
    number, unit = parts
    return int(number * 1024 ** (" kmgtpe".find(unit[:1]) if unit[:1] in "kmgtpe" else 0))


def parse_count(text: str) -> int | None:
    """`1,280,600`, `1e9` or `2.8b`."""
    if not (parts := _split(text)) or (parts[1] and parts[1] not in _MULTIPLES):
        return None
    return round(parts[0] * _MULTIPLES.get(parts[1], 1))


def format_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} {unit}" if size >= 100 or unit == "bytes" else f"{size:.3g} {unit}"


def format_count(count: int) -> str:
    for limit, unit in ((1e9, "billion"), (1e6, "million")):
        if count >= limit:
            return f"{count / limit:.3g} {unit}"
    return f"{count:,}"
