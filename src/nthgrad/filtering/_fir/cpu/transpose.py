"""Turning a few adjacent pixels of many planes into vectors with one plane in each lane."""

from collections.abc import Sequence

from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.transposes import transpose_squares
from nthgrad._jit.llvm.values import Pointer, Value
from nthgrad._jit.numbers import Element


def load(planes: Sequence[Pointer], pixels: int, real: Element) -> list[Value]:
    """Lane p of result i is `planes[p][i]`. Both counts are powers of two."""
    pieces = [plane.load(pixels).to(real) for plane in planes]
    return transpose_squares([lanes.concatenate(pieces[row::pixels]) for row in range(pixels)])


def store(planes: Sequence[Pointer], vectors: Sequence[Value]) -> None:
    """The inverse of `load`."""
    pixels = len(vectors)
    for row, vector in enumerate(transpose_squares(vectors)):
        for start in range(0, len(planes), pixels):
            planes[start + row].store(vector.shuffle(range(start, start + pixels)))
