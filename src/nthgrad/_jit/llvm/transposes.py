"""Turning rows of adjacent elements into vectors with one row in each lane, and back."""

import functools
from collections.abc import Callable, Iterator, Sequence

from nthgrad._jit.llvm.lanes import BLOCK_BITS, concatenate
from nthgrad._jit.llvm.values import Pointer, Value
from nthgrad._jit.numbers import F32, F64, Element


def _pieces(columns: int, block: int) -> Iterator[tuple[int, int]]:
    """Cut columns into (start, length) pieces, each a power of two that fits in a block."""
    start = 0
    while start < columns:
        length = min(block, 1 << ((columns - start).bit_length() - 1))
        yield start, length
        start += length


def _rows_held(rows: int, block: int, length: int) -> list[list[int]]:
    """Deal the rows of a piece to `length` vectors, so that a transpose stays inside blocks."""
    share = block // length
    return [
        [start + part * share + row for start in range(0, rows, block) for row in range(share)]
        for part in range(length)
    ]


def _in_blocks(pattern: Sequence[int], left: Value, right: Value) -> Value:
    """Apply a shuffle of two blocks to each pair of blocks."""
    block, lanes = len(pattern), left.width
    picks = [
        start + pick % block + lanes * (pick // block)
        for start in range(0, lanes, block)
        for pick in pattern
    ]
    return left.shuffle(picks, right)


def load_columns(rows: Sequence[Pointer], columns: int) -> list[Value]:
    """Read `columns` adjacent elements at each row. Lane r of result c is `rows[r][c]`."""
    return _load_boxes([lambda row: rows[row]], len(rows), rows[0].element, columns)[0]


def _load_boxes(
    lines: Sequence[Callable[[int], Pointer]], lanes: int, element: Element, columns: int
) -> list[list[Value]]:
    """Do that for several lines at once, each a function from a lane to its address."""
    block = min(lanes, BLOCK_BITS // element.bits)
    results: list[list[Value]] = [[] for _ in lines]
    for start, length in _pieces(columns, block):
        # A few lanes at a time, so that their offsets can stay in registers for every line.
        loaded = [
            [concatenate([(line(lane) + start).load(length) for lane in held]) for line in lines]
            for held in _rows_held(lanes, block, length)
        ]
        for result, vectors in zip(results, zip(*loaded, strict=True), strict=True):
            for _ in range(length.bit_length() - 1):
                vectors = tuple(
                    _in_blocks(range(parity, 2 * block, 2), left, right)
                    for parity in (0, 1)
                    for left, right in zip(vectors[::2], vectors[1::2], strict=True)
                )
            result += vectors
    return results


def gather_boxes(
    lines: Sequence[Pointer], offsets: Pointer, lanes: int, columns: int
) -> list[list[Value]]:
    """Return `boxes`, in which lane i of `boxes[r][c]` is `lines[r][offsets[i] + c]`."""
    target, element = offsets.builder.target, lines[0].element
    whole = {32: F32, 64: F64}.get(columns * element.bits)
    if not (whole and target.gathers):
        offset = functools.cache(lambda lane: (offsets + lane).load(pinned=True))
        places = [functools.partial(lambda at, lane: at + offset(lane), line) for line in lines]
        return _load_boxes(places, lanes, element, columns)
    step = min(lanes, target.lanes(whole))
    starts = [(offsets + at).load(step, pinned=True) for at in range(0, lanes, step)]
    gathered = [
        concatenate([line.gather(start, whole).view(element) for start in starts]) for line in lines
    ]
    return [
        [mixed.shuffle(range(column, mixed.width, columns)) for column in range(columns)]
        for mixed in gathered
    ]


def _transpose_units(rows: Sequence[Value], unit: int) -> list[Value]:
    """Do as `transpose_squares` does, with entries of `unit` lanes, by dealing out even and odd."""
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
    return [*rows]


def transpose_squares(vectors: Sequence[Value]) -> list[Value]:
    """Take the vectors as the rows of square matrices that lie side by side, and transpose each.

    Lanes move inside blocks first, and then as whole blocks: each step is then one instruction.
    """
    rows, size = list(vectors), len(vectors)
    block = min(size, BLOCK_BITS // rows[0].element.bits)
    for first in range(0, size, block):
        rows[first : first + block] = _transpose_units(rows[first : first + block], 1)
    for first in range(block):
        rows[first::block] = _transpose_units(rows[first::block], block)
    return rows


def interleave_rows(vectors: Sequence[Value], *, back: bool = False) -> list[Value]:
    """Do as `lanes.interleave` does, in few shuffles; or with `back`, undo that.

    The number of vectors is a power of two, from the lanes of one block to those of a vector.
    """
    count, width = len(vectors), vectors[0].width
    block = BLOCK_BITS // vectors[0].element.bits
    blocks = width // block

    def inside_blocks(given: Sequence[Value]) -> list[Value]:
        return [
            v for at in range(0, count, block) for v in _transpose_units(given[at : at + block], 1)
        ]

    def across_blocks(given: Sequence[Value]) -> list[Value]:
        groups = [
            _transpose_units(given[at : at + blocks], block) for at in range(0, count, blocks)
        ]
        return [vector for group in groups for vector in group]

    def regrouped(given: Sequence[Value], ways: int) -> list[Value]:
        return [vector for start in range(ways) for vector in given[start::ways]]

    if back:
        spread = across_blocks(regrouped(vectors, count // blocks))
        return inside_blocks(regrouped(spread, count // block))
    return regrouped(across_blocks(regrouped(inside_blocks(vectors), block)), blocks)
