"""A block of points, with their taps held in tables on the stack."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nthgrad._jit.llvm import transposes
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.chunks import CHUNK_VECTORS
from nthgrad._jit.llvm.masks import Masks
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import I32, I64, Element, total
from nthgrad.sampling._sample.cpu import footprint
from nthgrad.sampling._sample.cpu.footprint import Bounds, Footprint
from nthgrad.sampling._sample.cpu.points import Motion, Points
from nthgrad.sampling._sample.cpu.spec import RUN, Array, Sheet, Spec
from nthgrad.sampling._sample.cpu.windows import Windows

_TABLE_BYTES = 16 << 10
_MOST_POINTS = 256
_FEW_TAPS, _MOST_UNROLLED_TAPS = 4, 16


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


class Placed(NamedTuple):
    """A vector of points."""

    motion: Motion
    layers: list[Value]  # Where its boxes start along the outermost axis, inside or not.
    touches: Value  # Whether a point touches any pixel.


_Starts = tuple[list[Value], Value]  # Of the boxes, and of a spare one that is safe to touch.


def _combined(
    combine: Callable[[Value, Value], Value], axes: Sequence[Sequence[Value]]
) -> list[Value]:
    """Combine one value of each axis in every way, with x fastest."""
    results = [*axes[-1]]
    for along in axes[-2::-1]:
        results = [combine(outer, inner) for outer in results for inner in along]
    return results


class Block:
    """Holds where each point's taps are, which of them count, and their weights.

    It is sized to stay in the first-level cache, with what the kernel keeps beside it.
    """

    def __init__(self, spec: Spec, points: Points, field: Array) -> None:
        self.builder = builder = field.builder
        self._spec, self.points, self._field, self.width = spec, points, field, points.width
        splatted = spec.alive(spec.inputs) if "field" in spec.wanted else []
        components = [*dict.fromkeys(spec.alive(spec.wanted) + splatted)]
        entries = max(1, len(components) + len(spec.dotted) * spec.over_channels)
        start = I64 if spec.over_channels else spec.offset
        bits = entries * (spec.taps + spec.chunks.rest) * spec.real.bits
        fitting = _TABLE_BYTES * 8 // (bits + spec.boxes * start.bits)
        self.size = min(_MOST_POINTS, max(16, 1 << fitting.bit_length() >> 1))
        self.weights = {c: Table(builder, spec.real, spec.taps, self.size) for c in components}
        # Each box's offset in a plane; or, with lanes over channels, each tap's address.
        self.starts = Table(builder, start, spec.boxes, self.size)
        self.blanks = builder.array(spec.real, self.size)  # Zero, or NaN without a position.
        self._pinned = spec.taps > _FEW_TAPS  # Too many to stay in registers across the channels.
        masks = self.size // self.width * spec.taps
        self._masks = Masks(builder, spec.real, masks, pinned=self._pinned)
        self._is_inside = builder.array(I32, self.size // self.width)
        self._all_count, self._lead = False, Variable(builder.index(0))
        if spec.over_channels:
            # Taps that do not count read zeros here, or add to it. Each lane has its own part, so
            # that one point's sum need not wait for the last one's.
            chunk = CHUNK_VECTORS * self.width if spec.chunks.any_whole else spec.chunks.rest
            self._spare_step = chunk if "field" in spec.wanted else 0
            length = chunk + self._spare_step * (self.width - 1)
            self._spare = builder.array(field.element, length)
            self._spare.clear(length)

    def loop(self, sheet: Sheet, run: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over a run's blocks: the first point of each, and their number."""
        stop = (run * RUN + RUN).clamp_max(self.builder.integer("points"))
        self.points.seek(sheet, run * RUN)
        with self.builder.loop(run * RUN, stop, self.size) as first:
            yield first, (stop - first).clamp_max(self.size)

    def rows(self) -> Iterator[Index]:
        return self.builder.each(self._spec.rows, unrolled=self._spec.taps <= _MOST_UNROLLED_TAPS)

    def taps(self) -> Iterator[Index]:
        for row in self.rows():
            yield from (row * self._spec.row_taps + tap for tap in range(self._spec.row_taps))

    def place(self, first: Value, point: Value, count: Value, slab: Bounds | None = None) -> Placed:
        """Fill in the next vector of points.

        A `slab` is a range of the outermost axis that is about to be added to. Nothing outside it
        is touched, and a point without a position has no taps.
        """
        spec, axes = self._spec, self.points.axes
        cells, motion = self.points.locate(first + point, count - point)
        along_axis = footprint.as_box if spec.side > 1 else footprint.tap_by_tap
        with self.builder.exact():
            footprints = [
                along_axis(axis, cell.first, spec.offset, slab if axis is axes[-1] else None)
                for axis, cell in zip(axes, cells, strict=True)
            ]
        defined = functools.reduce(operator.and_, [cell.defined for cell in cells])
        (self.blanks + point).store(cells[0].first.like(0).where(defined, math.nan))
        counts = [along.counts for along in footprints]
        if slab:
            counts[-1] = [mask & defined for mask in counts[-1]]
        masks = _combined(operator.and_, counts)
        self._all_count = not (slab or spec.side > 1 or axes[0].may_drop(spec.row_taps - 1))

        if spec.side == 1:
            self._store_starts(point, footprints, masks, slab)
            self._weigh(point, motion, masks)
            return Placed(motion, footprints[-1].starts, functools.reduce(operator.or_, masks))

        touches = functools.reduce(
            operator.and_, [functools.reduce(operator.or_, along) for along in counts]
        )
        self._store_starts(point, footprints, [touches if slab else touches.like(1)], slab)
        moved, is_unmoved = motion._replace(places=[along.places for along in footprints]), defined
        for along, cell in zip(footprints, cells, strict=True):
            is_unmoved &= along.starts[0].eq(cell.first.to(spec.offset))
        self._is_inside[point // self.width] = is_unmoved.all()
        for is_inside in self.builder.either(is_unmoved.all()) if spec.is_light else [False]:
            if is_inside:
                self._weigh(point, motion, [defined.like(1)] * spec.taps)
            else:
                self._weigh(point, moved, masks)
        return Placed(moved, footprints[-1].starts, touches)

    def is_inside(self, point: Value) -> Value:
        """Whether no box of a vector had to slide, so that all its taps count where they are."""
        return self._is_inside[point // self.width] > 0

    def _store_starts(
        self,
        point: Value,
        footprints: Sequence[Footprint],
        touched: Sequence[Value],
        slab: Bounds | None,
    ) -> None:
        steps = [
            [start * self._stride(number) for start in along.starts]
            for number, along in enumerate(footprints)
        ]
        starts, spare = (
            self._addresses(steps) if self._spec.over_channels else self._offsets(steps, slab)
        )
        pairs = zip(starts, touched, strict=True)
        self.starts.store(point, [start.where(is_touched, spare) for start, is_touched in pairs])

    def _weigh(self, point: Value, motion: Motion, masks: Sequence[Value]) -> None:
        for tap, mask in enumerate(masks):
            self._masks.store(self._mask_number(tap, point), mask)
        for component, table in self.weights.items():
            weights = motion.tap_weights(component.axes)
            if motion.directions:  # These may be infinite.
                weights = [w.where(mask, 0) for w, mask in zip(weights, masks, strict=True)]
            table.store(point, weights)

    def _stride(self, axis: int) -> Value:
        return self.builder.index(self._field.stride(f"axis{axis}")).to(self._spec.offset)

    def _offsets(self, steps: list[list[Value]], slab: Bounds | None) -> _Starts:
        spec = self._spec
        if spec.merged:
            entry = self.builder.index(self._field.stride("batch")).to(spec.offset)
            steps = [*steps, [self.points.entries() * entry]]
        offsets = _combined(operator.add, steps)
        if not slab:
            return offsets, offsets[0].like(0)
        # A box that does not count adds zeros, each lane's to other pixels at the slab's start.
        strides = [self._stride(axis) for axis in range(spec.form.dims)]
        last = (slab[1] * strides[-1] - 1) - total(strides) * (spec.side - 1)
        spread = self.builder.vector(range(self.width), spec.offset) * spec.side
        return offsets, (slab[0] * strides[-1] + spread).clamp_max(last)

    def _addresses(self, steps: list[list[Value]]) -> _Starts:
        size = self._field.element.bits // 8
        steps = [[step.to(I64) * size for step in along] for along in steps]
        addresses = _combined(operator.add, [*steps, [self._field.at(0).as_integer()]])
        lane = self.builder.vector(range(self.width), I64)
        spare = lane * (self._spare_step * size) + self._spare.as_integer()
        return addresses, spare

    def _mask_number(self, tap: Index, point: Value) -> Value:
        return point // self.width * self._spec.taps + tap

    def counted(self, tap: Index, point: Value, vector: Value) -> Value:
        """Zero the lanes of a vector of points in which `tap` does not count."""
        if self._all_count:
            return vector
        return self._masks.keep(self._mask_number(tap, point), vector)

    def add_tap(self, table: Table, tap: Index, point: Value, total: Value, pixels: Value) -> Value:
        """Add `pixels` times their weights in `table`, in the lanes in which `tap` counts."""
        weight = table.at(tap, point).load(self.width, pinned=self._pinned)
        if self._all_count:
            return total + weight * pixels
        return self._masks.add_product(self._mask_number(tap, point), total, weight, pixels)

    def row_offset(self, row: Index) -> Value:
        """Return the offset of a row of taps from the start of its box."""
        offset, side = self.builder.index(0), self._spec.row_taps
        for axis in range(1, self._spec.form.dims):
            offset, row = offset + row % side * self._field.stride(f"axis{axis}"), row // side
        return offset

    def windows(self, point: Value) -> Iterator[Windows | None]:
        """Yield a vector's windows in the branch where they suffice, and None in the other."""
        spec, builder = self._spec, self.builder
        if not (spec.boxed and spec.is_light and builder.target.picks) or spec.merged:
            yield None
            return
        # Trying costs a little, so a block gives up once its misses outnumber its hits by two.
        lead = self._lead.value.where(point > 0, 0)
        found = Windows(self.starts.at(0, point), spec.real, spec.side)
        for suffice in builder.either(lead > -2, found.find):
            self._lead.value = lead + (1 if suffice else -1)
            yield found if suffice else None

    def pixels(
        self, plane: Pointer, point: Value, windows: Windows | None
    ) -> Iterator[tuple[Index, Value]]:
        """Loop over the taps, with their pixels for a vector of points."""
        spec, side = self._spec, self._spec.side
        if not spec.boxed:
            for tap in self.taps():
                boxes = transposes.gather_boxes([plane], self.starts.at(tap, point), self.width, 1)
                yield tap, boxes[0][0].to(spec.real)
            return
        together = spec.rows if spec.taps <= _MOST_UNROLLED_TAPS else side
        for layer in self.builder.each(spec.rows // together, unrolled=together == spec.rows):
            rows = [layer * together + row for row in range(together)]
            lines = [plane + self.row_offset(row) for row in rows]
            if windows:
                boxes = windows.boxes(lines)
            else:
                boxes = transposes.gather_boxes(lines, self.starts.at(0, point), self.width, side)
            for row, columns in zip(rows, boxes, strict=True):
                for column, vector in enumerate(columns):
                    yield row * side + column, vector.to(spec.real)

    def channels(self, tap: Index, point: Value, channel: Value) -> Pointer:
        """Return the address of one point's tap, from `channel` on."""
        address = self.starts.at(tap, point).load()
        pixel = Pointer.at(address, self._field.element)
        if not self._spec.chunks.any_whole:
            return pixel
        spare = self._spare + point % self.width * self._spare_step
        return (pixel + channel).where(address.ne(spare.as_integer()), pixel)
