"""Turning a few adjacent pixels of many planes into vectors with one plane in each lane."""

from collections.abc import Sequence

from nthgrad._jit import lanes
from nthgrad._jit.numbers import Element
from nthgrad._jit.values import Pointer, Value

_BLOCK_BITS = 128


def load(planes: Sequence[Pointer], pixels: int, real: Element) -> list[Value]:
    """Lane p of result i is `planes[p][i]`. Both counts are powers of two."""
    pieces = [plane.load(pixels).to(real) for plane in planes]
    return _transpose_squares([lanes.concatenate(pieces[row::pixels]) for row in range(pixels)])


def store(planes: Sequence[Pointer], vectors: Sequence[Value]) -> None:
    """The inverse of `load`."""
    pixels = len(vectors)
    for row, vector in enumerate(_transpose_squares(vectors)):
        for start in range(0, len(planes), pixels):
            planes[start + row].store(vector.shuffle(range(start, start + pixels)))


def _transpose_squares(vectors: Sequence[Value]) -> list[Value]:
    """Take the vectors as the rows of square matrices that lie side by side, and transpose each.

    Lanes move inside blocks first, and then as whole blocks: each step is then one instruction.
    """
    rows, size = list(vectors), len(vectors)
    block = min(size, _BLOCK_BITS // rows[0].element.bits)
    for first in range(0, size, block):
        rows[first : first + block] = _transpose_units(rows[first : first + block], 1)
    for first in range(block):
        rows[first::block] = _transpose_units(rows[first::block], block)
    return rows


def _transpose_units(rows: list[Value], unit: int) -> list[Value]:
    """Transpose squares whose entries are `unit` lanes, by dealing out even and odd entries."""
    span, width = len(rows) * unit, rows[0].width
    even, odd = (
        [
            side + start + lane
            for start in range(0, width, span)
            for side in (0, width)
            for lane in range(span)
            if lane // unit % 2 == parity
        ]
        for parity in (0, 1)
    )
    for _ in range(len(rows).bit_length() - 1):
        pairs = [*zip(rows[::2], rows[1::2], strict=True)]
        rows = [left.shuffle(picks, right) for picks in (even, odd) for left, right in pairs]
    return rows
