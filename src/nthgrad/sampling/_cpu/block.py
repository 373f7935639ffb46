"""A block of points, with the offsets of their taps held in tables on the stack."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from nthgrad._jit import lanes
from nthgrad._jit.builder import Builder
from nthgrad._jit.numbers import Element, total
from nthgrad._jit.values import Index, Pointer, Value
from nthgrad.sampling._cpu.spec import Array, Spec
from nthgrad.sampling._stencil import Axis, Cell

# A point's origin is the offset of its first tap, if its taps are an unpadded box. Otherwise:
EDGE = -1  # Look up each tap's own offset, which is negative if the tap does not count.
OUTSIDE = -2  # No tap counts.
UNDEFINED = -3  # The point has no position.

_TABLE_BYTES = 20 << 10
_MOST_POINTS = 256
MOST_UNROLLED_ROWS = 4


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
    """Sized so that its weights and tiles for `entries` of a jet stay in the first-level cache."""

    def __init__(
        self, builder: Builder, spec: Spec, axes: Sequence[Axis[Value]], entries: int
    ) -> None:
        self._builder, self._spec, self._axes = builder, spec, axes
        self.width = builder.target.lanes(spec.real)
        point_bytes = max(1, entries) * (spec.taps + spec.chunks.rest) * spec.real.bits // 8
        fitting = 1 << (_TABLE_BYTES // point_bytes).bit_length() >> 1
        self.size = min(_MOST_POINTS, max(16, fitting))
        self.origins = builder.array(spec.offset, self.size)
        self.offsets = Table(builder, spec.offset, spec.taps, self.size)
        self.row_offsets = builder.array(spec.offset, spec.rows)
        self.strides: list[Value] = []

    def bind(self, field: Array) -> None:
        """Take the strides of `field`."""
        spec = self._spec
        self.strides = [
            self._builder.index(field.stride(f"axis{axis}")).to(spec.offset)
            for axis in range(spec.form.dims)
        ]
        rows = itertools.product(range(spec.row_taps), repeat=spec.form.dims - 1)
        for row, taps in enumerate(rows):
            self.row_offsets[row] = sum(map(operator.mul, self.strides[:0:-1], taps))

    def rows(self, *, boxed: bool = True) -> Iterator[Index]:
        """Loop over the stencil's rows. Code is repeated only for small, unpadded stencils."""
        count = self._spec.rows
        return self._builder.each(count, unrolled=boxed and count <= MOST_UNROLLED_ROWS)

    def place(
        self,
        point: Value,
        count: Value,
        cells: Sequence[Cell[Value]],
        slab: tuple[Value, Value] | None = None,
    ) -> None:
        """Fill in a vector of points. Only taps in `slab`, a range of the outermost axis, count."""
        spec = self._spec
        ranges = [(axis.size.like(0), axis.size) for axis in self._axes]
        if slab:
            ranges[-1] = slab = slab[0].to(spec.real), slab[1].to(spec.real)
        defined = lanes.first(count, self.width)
        for cell in cells:
            defined &= cell.defined
        boxed = defined
        for cell, (low, high) in zip(cells, ranges, strict=True):
            boxed &= (cell.first >= low) & (cell.first <= high - spec.row_taps)
        for all_boxed in self._builder.either(boxed.all()):
            firsts = [cell.first if all_boxed else cell.first.where(boxed, 0) for cell in cells]
            origin = total([*map(self._offset, firsts, self.strides)])
            if not all_boxed:
                origin = origin.where(boxed, self._place_taps(point, cells, defined, slab))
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
        for along, stride in zip(reversed(pixels), reversed(self.strides), strict=True):
            steps = [(self._offset(index, stride), counts) for index, counts in along]
            taps = [(at + step, kept & counts) for at, kept in taps for step, counts in steps]
            reaches &= functools.reduce(operator.or_, [counts for _, counts in along])
        self.offsets.store(point, [offset.where(counts, -1) for offset, counts in taps])
        return zero.like(EDGE).where(reaches, zero.like(OUTSIDE).where(defined, UNDEFINED))

    def blanked(self, result: Value, origin: Value) -> Value:
        """Replace the results of points that read nothing: by zero, or NaN without a position."""
        blank = self._builder.constant(math.nan, result.element).where(origin.eq(UNDEFINED), 0)
        return result.where(origin >= EDGE, blank)
