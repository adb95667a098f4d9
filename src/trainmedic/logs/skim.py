"""Chooses the lines of a block that are worth parsing, so that long logs are read in bulk.

Two lines have the same shape if they differ only in their numbers. In a long block, a shape that
is new and rare is kept everywhere; any other is kept where it first and last occurs. A loss that
turns NaN changes its line's shape, so the first such line is always kept. What is lost is the
count of repeated lines: counts taken from a long log are lower bounds.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress

# A block of up to this many lines is parsed whole.
WHOLE = 1500
_SMALL = 1 << 18
_RARE = 64
_BEFORE, _AFTER = 2, 4
_EDGE, _FINAL_EDGE = 8, 400
_MOST_SHAPES, _VARIED_BLOCKS = 200, 8
_NEW_HITS, _FAMILIAR_HITS, _SAMPLES = 128, 2, 4
_LONG_LINE, _WINDOW, _WINDOWS = 1 << 16, 1 << 10, 16
# Hexadecimal digits, signs, padding, and the bytes of the blocks that progress bars are made of.
_VARYING = b"0123456789abcdef.,+- #\xe2\x96" + bytes(range(0x88, 0x90))
_CR_TO_LF = bytes.maketrans(b"\r", b"\n")
_LOWER_CASE = bytes(range(ord("a"), ord("z") + 1))
_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\)|\(B)")
# The same colour codes, after `cat -v`, syslog or a clipboard has been at them.
_SPELLED_ESCAPES = re.compile(
    rb"(?:\^\[|#033|\\033|\\x1b|\\u001b|\xef\xbf\xbd)?\[[0-9;]{1,12}m(?!\])"
)
_CONTROLS = bytes(set(range(32)) - set(b"\t\n")) + b"\x7f"


def clean(text: bytes) -> bytes:
    text = _ESCAPES.sub(b"", text)
    if re.search(rb"\[[03]9?m", text):
        text = _SPELLED_ESCAPES.sub(b"", text)
    text = text.translate(None, _CONTROLS)
    if not text.isascii():
        text = text.replace("\ufffd".encode(), b"").replace("\ufeff".encode(), b"")
        text = text.replace("\xa0".encode(), b" ")
    return text


class Skimmer:
    def __init__(self, hints: Callable[[bytes], Mapping[int, list[int]]]) -> None:
        self._hints = hints
        self._recent_shapes: set[bytes] = set()
        self._common_anchors: set[int] = set()
        self._varied_blocks = 0  # left to read before shapes are tried again
        self._held: tuple[bytes, set[bytes]] = b"", set()
        self._line, self._bytes_read = 1, 0

    def lines(self, block: bytes, final: bool) -> Iterator[tuple[int, str]]:
        """Cleaned lines, numbered as an editor would. Redraws of a bar share one number."""
        (held, held_shapes), self._held = self._held, (b"", set())
        bulk = len(block) > _SMALL and not (final or self._varied_blocks)
        shapes = set(block.translate(_CR_TO_LF, _VARYING).split(b"\n")) if bulk else set()
        # A block with nothing new waits for the next, and is dropped if that has all its shapes.
        if held_shapes <= shapes:
            self._line += held.count(b"\n")
        else:
            yield from self._read(held, final=False)
        if bulk and shapes <= self._recent_shapes | {b""}:
            self._held = block, shapes
        else:
            yield from self._read(block, final)

    def _read(self, block: bytes, final: bool) -> Iterator[tuple[int, str]]:
        redrawn = b"\r" in block and b"\r" in (block := block.replace(b"\r\n", b"\n"))
        flat = block.replace(b"\r", b"\n") if redrawn else block
        lines = flat.split(b"\n")
        first_number = self._line
        self._bytes_read += len(flat)
        self._line += block.count(b"\n") if redrawn else len(lines) - 1
        if not lines[-1]:
            lines.pop()
        edge = _FINAL_EDGE if final else _EDGE
        chosen = self._choose(flat, lines, edge)
        texts = clean(b"\n".join([lines[index] for index in chosen])).split(b"\n")

        number, previous, offset = first_number, 0, 0
        for index, text in zip(chosen, texts, strict=False):
            if redrawn:
                end = offset + sum(map(len, lines[previous:index])) + index - previous
                number += block.count(b"\n", offset, end)
                previous, offset = index, end
            else:
                number = first_number + index
            for piece in self._pieces(text):
                yield number, piece.decode(errors="ignore")

    def _choose(self, flat: bytes, lines: list[bytes], edge: int) -> Sequence[int]:
        count, long_lines = len(lines), len(flat) > _SMALL and self._bytes_read > len(flat)
        if count <= (_EDGE if long_lines else WHOLE):
            return range(count)
        if self._varied_blocks:
            self._varied_blocks -= 1
        elif centres := self._by_shape(flat.translate(None, _VARYING), count):
            return _around(centres, count, edge)
        else:
            self._varied_blocks = _VARIED_BLOCKS
        # Words vary too, so only capitals and punctuation are left to tell lines apart.
        outline = flat.replace(b"nan", b"N").translate(None, _VARYING + _LOWER_CASE)
        return _around(self._by_shape(outline, count) | self._by_hints(flat), count, edge)

    def _by_shape(self, reduced: bytes, count: int) -> set[int]:
        """Empty if there are too many shapes to gain from it."""
        shapes = reduced.split(b"\n")
        del shapes[count:]
        distinct = set(shapes)
        new, self._recent_shapes = distinct - self._recent_shapes, distinct
        if len(distinct) > _MOST_SHAPES:
            return set()
        backwards = shapes[::-1]
        centres = {count - 1 - backwards.index(shape) for shape in distinct}
        centres.update(map(shapes.index, distinct))
        if new:
            counts = Counter(shapes)
            rare = {shape for shape in new if counts[shape] <= _RARE}
            if sum(counts[shape] for shape in rare) > WHOLE:
                return set()
            centres.update(compress(range(count), map(rare.__contains__, shapes)), range(_EDGE))
        return centres

    def _by_hints(self, flat: bytes) -> set[int]:
        """Where lines vary too much: the first and last hits of each anchor, and a few samples."""
        text = clean(flat) if b"\x1b" in flat else flat
        offsets = {*range(0, len(text), len(text) // _SAMPLES + 1)}
        for anchor, hits in self._hints(text).items():
            keep = _FAMILIAR_HITS if anchor in self._common_anchors else _NEW_HITS
            offsets.update(hits[:keep], hits[-keep:])
            if len(hits) > 2 * _NEW_HITS:
                self._common_anchors.add(anchor)
        centres, line, previous = set(), 0, 0
        for offset in sorted(offsets):
            line += text.count(b"\n", previous, offset)
            centres.add(line)
            previous = offset
        return centres

    def _pieces(self, text: bytes) -> list[bytes]:
        if len(text) <= _LONG_LINE:
            return [text]
        ends = _LONG_LINE // 8
        middle = text[ends:-ends]
        windows = sorted(
            {offset // _WINDOW for hits in self._hints(middle).values() for offset in hits}
        )
        if len(windows) > _WINDOWS:
            windows = windows[: _WINDOWS // 2] + windows[-_WINDOWS // 2 :]
        inner = [middle[max(0, at - 1) * _WINDOW : (at + 2) * _WINDOW] for at in windows]
        return [text[:ends], *inner, text[-ends:]]


def _around(centres: Iterable[int], count: int, edge: int) -> list[int]:
    near = {index for centre in centres for index in range(centre - _BEFORE, centre + _AFTER + 1)}
    near.update(range(count - edge, count))
    return sorted(index for index in near if 0 <= index < count)
