"""The attention form's CPU kernels.

Both take one head and a block of queries at a time. Lanes run over a query's points to locate
them, and then over channels to visit their taps.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nthgrad._core.operands import direction_of
from nthgrad._jit.llvm import lanes, transposes
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.chunks import CHUNK_VECTORS, Chunks, Spans
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import I64, Element, total
from nthgrad._jit.plan import RESULT, inputs_and_wanted
from nthgrad._stencils.axis import Axis, Cell
from nthgrad.deformable._attention.form import Form
from nthgrad.sampling._sample.cpu.block import Table
from nthgrad.sampling._sample.cpu.points import Motion

QUERY_RUN = 128  # A task of the reading kernel.
_BLOCK_POINTS = 128
_POINTS_AHEAD = 16


class Spec(NamedTuple):
    form: Form
    elements: tuple[tuple[str, Element], ...]  # Of each tensor, by name.
    real: Element
    offset: Element
    chunks: Chunks


def write_attend(builder: Builder, spec: Spec) -> None:
    """Every gradient but the field's. A task is a run of queries for one head."""
    heads, runs = builder.integer("heads"), builder.integer("runs")
    with builder.tasks() as task:
        head = _Head(builder, spec, task // heads // runs, task % heads)
        start = task // heads % runs * QUERY_RUN
        for first, count in head.blocks(start, (start + QUERY_RUN).clamp_max(head.queries)):
            head.read(first, count)


def write_attend_splat(builder: Builder, spec: Spec) -> None:
    """The field's gradient. A task owns a range of levels of one head."""
    heads, parts = builder.integer("heads"), builder.integer("parts")
    with builder.tasks() as task:
        head = _Head(builder, spec, task // parts // heads, task // parts % heads)
        # Each part's first pixel and first point, followed by the next part's.
        bounds = builder.pointer("bounds", I64) + task % parts * 2
        with builder.loop(bounds[0], bounds[2]) as pixel:
            for channel, spans in head.chunks():
                for start, width in spans:
                    (head.row(RESULT + "field", pixel) + channel + start).store(head.zeros(width))
        if not head.vanishes:
            for first, count in head.blocks(builder.index(0), head.queries):
                head.splat(first, count, bounds[1], bounds[3])


class _Head:
    def __init__(self, builder: Builder, spec: Spec, entry: Value, head: Value) -> None:
        self._builder, self._spec, form = builder, spec, spec.form
        self.queries = builder.integer("queries")
        self._starts = {
            name: builder.pointer(name, element)
            + (entry * builder.integer(f"{name}.0") + head * builder.integer(f"{name}.2"))
            for name, element in spec.elements
        }
        inputs, wanted = inputs_and_wanted(self._starts)
        self._samples, self._splats = "value" in wanted, "field" in wanted
        self._dotted = [name for name in wanted if name not in ("value", "field")]
        self._field = RESULT + "field" if self._splats else "field"
        self._directions = [*filter(direction_of, inputs)]
        self.vanishes = form.mode.vanishes(form.dims, len(self._directions), ())

        self._width, self._points = builder.target.lanes(spec.real), sum(form.counts)
        self._taps = form.mode.taps**form.dims
        self._block_queries = max(1, _BLOCK_POINTS // self._points)
        # Whole vectors are stored, and the look-ahead runs past the end.
        self._size = self._block_queries * self._points + max(self._width, _POINTS_AHEAD)
        self._offsets = Table(builder, spec.offset, self._taps, self._size)
        self._weights = Table(builder, spec.real, self._taps, self._size)
        self._dots = builder.array(spec.real, self._taps * self._size)
        # Taps that do not count read zeros here, or add to it.
        self._padding = builder.array(
            self._starts[self._field].element, CHUNK_VECTORS * self._width
        )
        self._padding.clear(CHUNK_VECTORS * self._width)

    def row(self, name: str, index: Value) -> Pointer:
        """Return the address of a query's, or a pixel's, data."""
        return self._starts[name] + index * self._builder.integer(f"{name}.1")

    def zeros(self, width: int) -> Value:
        return self._builder.constant(0, self._spec.real, width)

    def chunks(self) -> Iterator[tuple[Value, Spans]]:
        return self._spec.chunks.loop(self._builder, self._builder.integer("channels"), self._width)

    def _vectors(self, count: Value) -> Iterator[tuple[Value, Index, int]]:
        """Loop over a block's queries, and over vectors of their points: (query, start, length)."""
        rest = self._points % self._width
        with self._builder.loop(0, count) as query:
            if self._points > rest:
                with self._builder.loop(0, self._points - rest, self._width) as point:
                    yield query, point, self._width
            if rest:
                yield query, self._points - rest, rest

    def blocks(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over blocks of queries, each with its taps placed."""
        with self._builder.loop(start, stop, self._block_queries) as first:
            count = (stop - first).clamp_max(self._block_queries)
            for query, point, length in self._vectors(count):
                self._place(first + query, point, length, query * self._points + point)
            yield first, count

    def _load(self, name: str, query: Value, point: Index, length: int, parts: int) -> list[Value]:
        source = self.row(name, query) + point * parts
        self._prefetch_row(name, query, point * parts, length * parts)
        span = self._builder.index(0), self._builder.index(length * parts)
        vectors = lanes.load_interleaved(source, *span, self._width, parts)
        return [vector.to(self._spec.real) for vector in vectors]

    def _prefetch_row(self, name: str, query: Value, start: Index, length: int) -> None:
        (self.row(name, query + 2 * self._block_queries) + start).prefetch_range(length)

    def _locate(
        self, query: Value, point: Index, length: int
    ) -> tuple[list[tuple[Axis[Value], Cell[Value]]], Motion, Value]:
        """Return the points' cells and motion, and whether each has a position."""
        builder, spec, form = self._builder, self._spec, self._spec.form
        sizes = [
            (builder.pointer(f"size{axis}", spec.real) + point).load(self._width)
            for axis in range(form.dims)
        ]
        with builder.exact():
            located = [
                *map(form.locate, sizes, self._load("position", query, point, length, form.dims))
            ]
        directions: dict[str, Sequence[Value]] = {
            name: self._load(name, query, point, length, form.dims) for name in self._directions
        }
        motion = Motion(form.mode, [cell.fraction for _, cell in located], sizes, [], directions)
        defined = functools.reduce(operator.and_, [cell.defined for _, cell in located])
        return located, motion, defined

    def _place(self, query: Value, point: Index, length: int, slot: Value) -> None:
        builder, offset = self._builder, self._spec.offset
        located, motion, defined = self._locate(query, point, length)
        start = (builder.pointer("starts", offset) + point).load(self._width)
        taps = [(start.like(0), defined)]
        for axis, cell in reversed(located):
            steps = [(index.to(offset), counts) for index, counts in axis.pixels(cell.first)]
            taps = [
                (pixel * axis.size.to(offset) + index, kept & counts)
                for pixel, kept in taps
                for index, counts in steps
            ]
        step = builder.integer(f"{self._field}.1").to(offset)
        self._offsets.store(slot, [((start + p) * step).where(kept, -1) for p, kept in taps])
        if self._samples or self._splats:
            (weight,) = self._load("weight", query, point, length, 1)
            weight = weight.where(defined, math.nan)
            shares = [weight.like(0)] * self._taps if self.vanishes else motion.tap_weights(())
            self._weights.store(slot, [share * weight for share in shares])
        if self._dotted:
            (self._dots + slot * self._taps).clear(self._width * self._taps)

    def _tap(self, channel: Value, tap: int, slot: Value, spans: Spans) -> Pointer:
        chunk = self._starts[self._field] + channel
        later = chunk + self._offsets.at(tap, slot + _POINTS_AHEAD).load()
        later.prefetch_range(sum(spans[-1]))
        offset = self._offsets.at(tap, slot).load()
        return (chunk + offset).where(offset >= 0, self._padding)

    def _given(self, query: Value, channel: Value, spans: Spans) -> list[Value]:
        self._prefetch_row("value", query, channel, sum(spans[-1]))
        source = self.row("value", query) + channel
        return [(source + start).load(width).to(self._spec.real) for start, width in spans]

    def read(self, first: Value, count: Value) -> None:
        builder, real = self._builder, self._spec.real
        for channel, spans in self.chunks():
            with builder.loop(0, count) as query:
                given = self._given(first + query, channel, spans) if self._dotted else []
                sums = [Variable(self.zeros(width)) for _, width in spans]
                with builder.loop(query * self._points, (query + 1) * self._points) as slot:
                    taps = []
                    for tap in range(self._taps):
                        source = self._tap(channel, tap, slot, spans)
                        taps.append([(source + at).load(width).to(real) for at, width in spans])
                    if self._samples:
                        weights = [self._weights.at(tap, slot).load() for tap in range(self._taps)]
                        for variable, pixels in zip(sums, zip(*taps, strict=True), strict=True):
                            if self.vanishes:  # Pixels may be infinite, and the weights are zero.
                                pixels = tuple(vector.like(0) for vector in pixels)
                            variable.value += total([*map(operator.mul, pixels, weights)])
                    if self._dotted:
                        products = [lanes.multiply_and_fold(given, pixels) for pixels in taps]
                        (self._dots + slot * self._taps).accumulate(lanes.sum_each(products))
                if self._samples:
                    self._prefetch_row(RESULT + "value", first + query, channel, sum(spans[-1]))
                    for (start, _), variable in zip(spans, sums, strict=True):
                        (self.row(RESULT + "value", first + query) + channel + start).store(
                            variable.value
                        )
        if self._dotted:
            for query, point, length in self._vectors(count):
                self._emit_gradients(first + query, point, length, query * self._points + point)

    def _emit_gradients(self, query: Value, point: Index, length: int, slot: Value) -> None:
        _, motion, defined = self._locate(query, point, length)
        rows = [self._dots + (slot + lane) * self._taps for lane in range(self._width)]
        dots = transposes.load_columns(rows, self._taps)
        (weight,) = self._load("weight", query, point, length, 1)

        def derivative(axes: Sequence[int], without: str) -> Value:
            return total(motion.derivative(dots, axes, without) or [weight.like(0)])

        for name in self._dotted:
            if name == "weight":
                parts = [derivative((), name)]
            else:
                parts = [derivative((axis,), name) * weight for axis in range(self._spec.form.dims)]
            parts = [part.where(defined, math.nan) for part in parts]
            self._prefetch_row(RESULT + name, query, point * len(parts), length * len(parts))
            destination = self.row(RESULT + name, query) + point * len(parts)
            lanes.store_interleaved(destination, parts, length * len(parts))

    def splat(self, first: Value, count: Value, first_point: Value, end_point: Value) -> None:
        for channel, spans in self.chunks():
            with self._builder.loop(0, count) as query:
                given = self._given(first + query, channel, spans)
                with self._builder.loop(first_point, end_point) as point:
                    slot = query * self._points + point
                    for tap in range(self._taps):
                        destination = self._tap(channel, tap, slot, spans)
                        weight = self._weights.at(tap, slot).load()
                        for (start, _), value in zip(spans, given, strict=True):
                            (destination + start).accumulate(value * weight)
