"""Streaks: consecutive points whose cells are consecutive pixels of one row.

A warp near the identity has two or three in a vector of points. Splatting adds a row of taps for
a whole streak with one masked store, where other points need one each. Reading does not use
them: it is as fast point by point, with no branch to mispredict.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

from nthgrad._jit import lanes, masks
from nthgrad._jit.builder import Builder, Variable
from nthgrad._jit.numbers import I32, I64, total
from nthgrad._jit.values import Pointer, Value
from nthgrad.sampling._cpu.block import Block
from nthgrad.sampling._cpu.spec import Array, Spec
from nthgrad.sampling._stencil import Axis, Cell

_MOST_TAPS = 16  # Each stays in a register.
_LONGEST_ROW = 4
_SHORTEST_MEAN = 4  # Shorter streaks are no faster than single points.


class Streaks:
    """The streaks of a block. They do not depend on its slab, so neither does a sum's order."""

    def __init__(
        self, builder: Builder, spec: Spec, block: Block, axes: Sequence[Axis[Value]]
    ) -> None:
        self.builder, self._spec, self._block, self._axes = builder, spec, block, axes
        self._shifts = builder.array(spec.offset, block.size)  # A cell's offset, less its lane.
        self._starts = builder.array(I32, block.size)  # At a vector's first point, a bit a lane.
        self.credit = Variable(builder.constant(0, I32))  # Negative where they are too short.

    @staticmethod
    def of(spec: Spec, block: Block, field: Array, axes: Sequence[Axis[Value]]) -> "Streaks | None":
        """Return None where streaks cannot be used."""
        masked = field.builder.target.vector_bits == 512  # Masked stores are slow before AVX-512.
        if masked and field.packing == "unit" and axes[0].drops_taps and spec.taps <= _MOST_TAPS:
            return Streaks(field.builder, spec, block, axes)
        return None

    def find(self, point: Value, count: Value, cells: Sequence[Cell[Value]]) -> None:
        """Mark the streaks in a vector of points, unless the block's are already too short."""
        self.credit.value = self.credit.value.where(point > 0, 0)
        with self.builder.when(self.credit.value >= -self._block.width):
            self._mark(point, count, cells)

    def _mark(self, point: Value, count: Value, cells: Sequence[Cell[Value]]) -> None:
        builder, spec, width = self.builder, self._spec, self._block.width
        inside = lanes.first(count, width)
        for cell, axis in zip(cells, self._axes, strict=True):
            inside &= cell.defined & (cell.first > -axis.taps) & (cell.first < axis.size)
        firsts = [cell.first.to(spec.offset) for cell in cells]
        shift = total([*map(operator.mul, firsts, self._block.strides)])
        shift -= builder.vector(range(width), spec.offset)
        present = masks.pack(inside)
        follows = masks.pack(shift.eq(shift.shuffle([0, *range(width - 1)]))) & (present << 1)
        starts = present & ~follows
        (self._shifts + point).store(shift)
        self._starts[point] = starts
        self.credit.value += masks.count(present) - masks.count(starts) * _SHORTEST_MEAN

    def _each(self, point: Value) -> Iterator[tuple[list[Value], Value]]:
        """Loop over a vector's streaks: the offset of lane 0 in each row, and the lanes' bits."""
        block = self._block
        remaining = Variable(self._starts[point])
        with self.builder.loop(0, masks.count(remaining.value).to(I64)):
            starts = remaining.value
            later = remaining.value = starts & (starts - 1)
            span = ((later & -later) - (starts - later)) & ((1 << block.width) - 1)
            shift = self._shifts[point + masks.lowest(starts).to(I64)]
            # Summed before widening, since a cell outside may have an offset that wrapped round.
            yield [shift + block.row_offsets[row] for row in range(self._spec.rows)], span

    def add(self, plane: Pointer, point: Value, shares: Sequence[Value], *, boxed: bool) -> None:
        """Add each tap's share of a vector of points to its pixels.

        A row's taps overlap, so they are lined up and stored together. The last points' later
        taps then lie past the vector's end; turning the shares brings those to the first lanes.
        """
        width, columns = self._block.width, self._spec.row_taps
        if boxed:
            counted = [self.builder.constant(-1, I32)] * len(shares)
        else:
            offsets = self._block.offsets
            kept = [offsets.at(tap, point).load(width) >= 0 for tap in range(len(shares))]
            shares = [share.where(counts, 0) for share, counts in zip(shares, kept, strict=True)]
            counted = [masks.pack(counts) for counts in kept]
        turned = [
            share.shuffle([(lane - tap % columns) % width for lane in range(width)])
            for tap, share in enumerate(shares)
        ]

        def add_rows(rows: list[Value], span: Value, start: int, length: int) -> None:
            for first, offset in zip(range(0, len(shares), columns), rows, strict=True):
                reached = [(span & counted[first + c]) << c for c in range(columns)]
                mask = masks.unpack(functools.reduce(operator.or_, reached) >> start, length)
                pixels = (destination := plane + offset + start).load_masked(mask)
                for column in range(bool(start), columns):
                    share = lanes.resize(turned[first + column], length)
                    moved = masks.unpack((span << column) >> start, length)
                    pixels = (pixels + share).where(moved, pixels)
                destination.store_masked(pixels, mask)

        for rows, span in self._each(point):
            add_rows(rows, span, 0, width)
            if columns > 1:
                with self.builder.when((span >> (width - columns + 1)) > 0):
                    add_rows(rows, span, width, _LONGEST_ROW)


def if_long(streaks: Streaks | None) -> Iterator[Streaks | None]:
    """Yield the streaks in the branch where a block's are worth using, and None in the other."""
    if streaks is None:
        yield None
    else:
        for long in streaks.builder.either(streaks.credit.value >= 0):
            yield streaks if long else None
