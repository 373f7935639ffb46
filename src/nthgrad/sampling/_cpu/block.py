"""A block of points, with the offsets of their taps held in tables on the stack."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from nthgrad._jit import lanes
from nthgrad._jit.builder import Builder, Variable
from nthgrad._jit.values import Element, Index, Pointer, Value
from nthgrad.sampling._cpu.spec import CHUNK_VECTORS, Array, Spec
from nthgrad.sampling._stencil import Axis, Cell

# A point's origin is the offset of its first tap, if its taps are an unpadded box. Otherwise:
EDGE = -1  # Look up each tap's own offset, which is negative if the tap does not count.
OUTSIDE = -2  # No tap counts.
UNDEFINED = -3  # The point has no position.


class Table:
    """A number of values for each point of a block."""

    def __init__(self, builder: Builder, element: Element, slots: int, points: int) -> None:
        self._pitch = points + 16  # Keeps the slots in different cache sets.
        self._start = builder.array(element, slots * self._pitch)

    def at(self, slot: Index, point: Index) -> Pointer:
        return self._start + slot * self._pitch + point

    def store(self, point: Index, vectors: Sequence[Value]) -> None:
        for slot, vector in enumerate(vectors):
            self.at(slot, point).store(vector)


class Block:
    def __init__(self, builder: Builder, spec: Spec, axes: Sequence[Axis[Value]], size: int) -> None:
        self._builder, self._spec, self._axes = builder, spec, axes
        self.size, self.width = size, builder.target.lanes(spec.real)
        self.origins = builder.array(spec.offset, size)
        self.offsets = Table(builder, spec.offset, spec.taps, size)
        self.row_offsets = builder.array(spec.offset, spec.rows)
        self._strides: list[Value] = []

    def bind(self, field: Array) -> None:
        """Take the strides of `field`."""
        spec = self._spec
        self._strides = [
            self._builder.index(field.stride(f"axis{axis}")).to(spec.offset)
            for axis in range(spec.form.dims)
        ]
        for row, taps in enumerate(itertools.product(range(spec.row_taps), repeat=spec.form.dims - 1)):
            steps = [stride * tap for stride, tap in zip(self._strides[:0:-1], taps, strict=True)]
            self.row_offsets[row] = sum(steps)

    def place(
        self,
        point: Value,
        count: Value,
        cells: Sequence[Cell[Value]],
        slab: tuple[Value, Value] | None = None,
        *,
        boxes: bool,
    ) -> None:
        """Fill in a vector of points.

        Only taps inside `slab`, a range of the outermost axis, count. Without `boxes`, every
        point is treated as at an edge.
        """
        spec, builder = self._spec, self._builder
        ranges = [(axis.size.like(0), axis.size) for axis in self._axes]
        if slab:
            ranges[-1] = slab[0].to(spec.real), slab[1].to(spec.real)
        present = lanes.first(count, self.width)
        defined = _all([present, *(cell.defined for cell in cells)])
        if not boxes:
            (self.origins + point).store(self._place_taps(point, cells, defined, slab and ranges[-1]))
            return

        boxed = defined
        for cell, (low, high) in zip(cells, ranges, strict=True):
            boxed = boxed & (cell.first >= low) & (cell.first <= high - spec.row_taps)
        for all_boxed in builder.either(boxed.all()):
            firsts = [cell.first if all_boxed else cell.first.where(boxed, 0) for cell in cells]
            origin = functools.reduce(operator.add, map(self._offset, firsts, self._strides))
            if not all_boxed:
                status = self._place_taps(point, cells, defined, slab and ranges[-1])
                origin = origin.where(boxed, status)
            (self.origins + point).store(origin)

    def _offset(self, index: Value, stride: Value) -> Value:
        return index.to(self._spec.offset) * stride

    def _place_taps(
        self,
        point: Value,
        cells: Sequence[Cell[Value]],
        defined: Value,
        slab: tuple[Value, Value] | None,
    ) -> Value:
        """Store each tap's offset, and return the points' status."""
        with self._builder.exact():
            pixels = [axis.pixels(cell.first) for axis, cell in zip(self._axes, cells, strict=True)]
        if slab:
            pixels[-1] = [(i, counts & (i >= slab[0]) & (i < slab[1])) for i, counts in pixels[-1]]
        zero = self._builder.constant(0, self._spec.offset, self.width)
        taps, reaches = [(zero, defined)], defined
        for along, stride in zip(reversed(pixels), reversed(self._strides), strict=True):
            steps = [(self._offset(index, stride), counts) for index, counts in along]
            taps = [(at + step, kept & counts) for at, kept in taps for step, counts in steps]
            reaches = reaches & functools.reduce(operator.or_, [counts for _, counts in along])
        self.offsets.store(point, [offset.where(counts, -1) for offset, counts in taps])
        return zero.like(EDGE).where(reaches, zero.like(OUTSIDE).where(defined, UNDEFINED))

    def blanked(self, result: Value, origin: Value) -> Value:
        """Replace the results of points that read nothing: by zero, or NaN without a position."""
        blank = self._builder.constant(math.nan, result.element).where(origin.eq(UNDEFINED), 0)
        return result.where(origin >= EDGE, blank)


def _all(conditions: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, conditions)


def channel_chunks(builder: Builder, spec: Spec) -> Iterator[tuple[Value, list[tuple[int, int]]]]:
    """Loop over chunks of channels. Yields a chunk's start, and each vector's start and width."""
    width = builder.target.lanes(spec.real)
    whole_end = builder.integer("channels") - spec.last_chunk

    def vectors(length: int) -> list[tuple[int, int]]:
        return [(start, min(width, length - start)) for start in range(0, length, width)]

    if spec.whole_chunks:
        with builder.loop(0, whole_end, CHUNK_VECTORS * width) as start:
            yield start, vectors(CHUNK_VECTORS * width)
    if spec.last_chunk:
        yield whole_end, vectors(spec.last_chunk)


def zeroed(builder: Builder, spec: Spec, width: int) -> Variable:
    return Variable(builder.constant(0, spec.real, width))
