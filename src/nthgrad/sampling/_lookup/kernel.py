"""The CPU kernel that looks up. Lanes run over the points of a row.

Where all of a vector's taps lie inside the image, adjacent ones come in one load. Elsewhere they
are taken one by one.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from nthgrad._jit.llvm import lanes, transposes
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.loops import loop_with_exit
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import BOOL, ELEMENTS, F32, I32, I64, Element, total
from nthgrad._stencils.rounding import stored
from nthgrad.sampling._lookup.query import TIE, Query, taps_along

PIECE = 1024  # Points of a row, for each task.
_MOST_UNROLLED_LINES = 4


class Spec(NamedTuple):
    """
    Attributes:
        query: With the `aligned` and the `edge` that arrive at run time set to nothing.
        coordinates: The element of the positions as they are given, and as they are computed.
        packing: Of the coordinates: "unit" or "interleaved".
        group: So many channels are adjacent in memory, and are read together.
        fast: The axis whose pixels are adjacent too, if there is one.
        layout: Of the result: "planes", or pixels that hold "one group" or several "groups".
    """

    query: Query
    given: torch.dtype
    result: torch.dtype
    real: Element
    coordinates: tuple[Element, Element]
    packing: str
    offset: Element
    group: int
    fast: int | None
    layout: str

    @property
    def vote(self) -> Element:
        return I64 if self.given in (torch.int64, torch.uint32) else I32


class _Tap(NamedTuple):
    number: Index
    weight: Value
    counts: Value | None
    pixels: Sequence[Value]  # Of a group's channels.


_Taps = Callable[[Pointer], Iterator[_Tap]]  # Of the address of a group's first pixel.


def _all(masks: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, masks)


def _words(rows: Sequence[Pointer], count: int) -> list[Value]:
    """Do as `load_columns` does. Narrow elements come in whole words, so it may read past them."""
    element, builder = rows[0].element, rows[0].builder
    if element.bits >= 32:
        real = F32 if element.bits == 32 else ELEMENTS[torch.float64]
        found = transposes.load_columns([Pointer(builder, real, row.ref) for row in rows], count)
        return [vector.view(element) for vector in found]
    each, narrow = 32 // element.bits, Element(element.ir, element.ir, element.bits, False)
    words = _words([Pointer(builder, I32, row.ref) for row in rows], -(-count // each))
    parts = ((words[n // each] >> n % each * element.bits).to(narrow) for n in range(count))
    return [Value(builder, element, part.lanes, part.ref) for part in parts]


class _Row:
    def __init__(self, builder: Builder, spec: Spec, entry: Value) -> None:
        self._builder, self._spec, self._query = builder, spec, spec.query
        self._width, dims = builder.target.lanes(spec.real), range(len(spec.query.modes))
        self.aligned = builder.integer("aligned").to(place := spec.coordinates[1])
        self._sizes = [builder.integer(f"size{axis}").to(place) for axis in dims]
        self.axes = spec.query.axes(self._sizes, self.aligned)
        self._steps = [builder.integer(f"step{axis}") for axis in dims]
        start = entry * builder.integer("batch step")
        self._field = builder.pointer("field", ELEMENTS[spec.given]) + start
        self._last_box = (builder.integer("last box") - start).clamp_max(
            2**30 if spec.offset == I32 else 2**62
        )

    def look_up(self, positions: Sequence[Value], to: Pointer, count: Value) -> None:
        builder, spec = self._builder, self._spec
        self._to, self._count, spare = to, count, ~lanes.first(count, self._width)
        with builder.exact():
            cells = [axis.split(x) for axis, x in zip(self.axes, positions, strict=True)]
        is_inside = _all(
            [
                (x >= 0) & (x <= size - 1) if side == 1 else (first >= 0) & (first <= size - side)
                for x, (first, _), size, side in zip(
                    positions, cells, self._sizes, self._query.sides, strict=True
                )
            ]
        )
        offsets = builder.array(spec.offset, self._width)

        def has_room() -> Value:
            firsts = [first.where(is_inside, 0).to(spec.offset) for first, _ in cells]
            found = total([f * s.to(spec.offset) for f, s in zip(firsts, self._steps, strict=True)])
            offsets.store(found)
            return (found <= self._last_box.to(spec.offset)).all()

        for is_boxed in builder.either((is_inside | spare).all(), has_room):
            if is_boxed:
                weights = [
                    [fraction.like(w) for w in axis.mode.weights(fraction, 0)]
                    for axis, (_, fraction) in zip(self.axes, cells, strict=True)
                ]
                self._each_group(
                    functools.partial(self._boxes, offsets, self._tables(weights, spec.real))
                )
            else:
                self._near_an_edge(positions)

    def _tables(self, lists: Sequence[Sequence[Value]], element: Element) -> list[Pointer]:
        tables = [self._builder.array(element, len(each) * self._width) for each in lists]
        for table, vectors in zip(tables, lists, strict=True):
            for tap, vector in enumerate(vectors):
                (table + tap * self._width).store(vector)
        return tables

    def _entries(self, tables: Sequence[Pointer], taps: dict[int, Index]) -> list[Value]:
        return [(tables[axis] + tap * self._width).load(self._width) for axis, tap in taps.items()]

    def _lines(self, inner: int, most: int) -> Iterator[tuple[Index, dict[int, Index]]]:
        """Go through the taps of all axes but one: a count of them, and each axis's tap."""
        sides = {axis: side for axis, side in enumerate(self._query.sides) if axis != inner}
        count = math.prod(sides.values())
        for number in self._builder.each(count, unrolled=count <= most):
            taps, rest = {}, number
            for axis, side in sides.items():
                taps[axis], rest = rest % side, rest // side
            yield number, taps

    def _boxes(self, offsets: Pointer, weights: list[Pointer], field: Pointer) -> Iterator[_Tap]:
        group, inner = self._spec.group, self._spec.fast or 0
        side = self._query.sides[inner]
        run = 1 if self._spec.fast is None else side
        for number, taps in self._lines(inner, _MOST_UNROLLED_LINES):
            line = functools.reduce(
                operator.add, [self._steps[a] * t for a, t in taps.items()], field
            )
            for start in range(0, side, run):
                origin = line + self._steps[inner] * start
                rows = [origin + (offsets + lane).load(pinned=True) for lane in range(self._width)]
                pixels = _words(rows, run * group)
                for tap in range(run):
                    factors = self._entries(weights, taps | {inner: start + tap})
                    weight = functools.reduce(operator.mul, factors)
                    yield _Tap(
                        number * side + start + tap, weight, None, pixels[tap * group :][:group]
                    )

    def _near_an_edge(self, positions: Sequence[Value]) -> None:
        builder, spec, query = self._builder, self._spec, self._query
        within = builder.constant(1, BOOL, self._width)
        with builder.exact():
            if query.edge is not None:
                edge = builder.real("edge").to(spec.coordinates[1])
                within = query.is_within(positions, self._sizes, edge)
        may_read = within
        if query.padding == "zeros":  # NaN may read, so that it gives NaN.
            triples = zip(positions, self._sizes, query.sides, strict=True)
            may_read &= _all([~((x < -side) | (x > size + side)) for x, size, side in triples])
        for reads in builder.either(may_read.any()):
            if not reads:
                self._each_group(lambda _: iter(()), may_read)
                continue
            with builder.exact():
                found = [
                    taps_along(query, *pair) for pair in zip(self.axes, positions, strict=True)
                ]
            steps = [
                [index.to(spec.offset) * step.to(spec.offset) for index in taps.indices]
                for taps, step in zip(found, self._steps, strict=True)
            ]
            tables = (
                self._tables(steps, spec.offset),
                self._tables([[c.to(I32) for c in taps.counts] for taps in found], I32),
                self._tables([taps.weights for taps in found], spec.real),
            )
            defined = _all([taps.defined for taps in found])
            self._each_group(functools.partial(self._one_by_one, tables), may_read, defined)

    def _one_by_one(self, tables: Sequence[list[Pointer]], field: Pointer) -> Iterator[_Tap]:
        side, offsets = self._query.sides[0], self._builder.array(self._spec.offset, self._width)
        for number, others in self._lines(0, 1):
            for tap in self._builder.each(side, unrolled=side <= 2):
                steps, counts, weights = (self._entries(t, others | {0: tap}) for t in tables)
                offsets.store(total(steps))
                (pixels,) = transposes.gather_boxes([field], offsets, self._width, self._spec.group)
                weight = functools.reduce(operator.mul, weights)
                yield _Tap(number * side + tap, weight, _all(counts).ne(0), pixels)

    def _each_group(
        self, taps: _Taps, within: Value | None = None, defined: Value | None = None
    ) -> None:
        builder, spec = self._builder, self._spec
        element = spec.vote if spec.query.labels else spec.real
        with builder.loop(0, builder.integer("channels"), spec.group) as channel:
            fill, step = builder.pointer("fill", element), builder.integer("fill step")
            fills = [fill[(channel + n) * step].broadcast(self._width) for n in range(spec.group)]
            found = fills
            if within is None or defined is not None:
                reading = taps(self._field + channel * builder.integer("channel step"))
                found = (self._elected if spec.query.labels else self._summed)(reading, fills)
            if within is not None and defined is not None:
                found = found if spec.query.labels else [v.where(defined, math.nan) for v in found]
                found = [value.where(within, own) for value, own in zip(found, fills, strict=True)]
            self._store(channel, found)

    def _summed(self, taps: Iterator[_Tap], fills: Sequence[Value]) -> list[Value]:
        """A weight of zero keeps an infinite pixel or fill out."""
        sums = [Variable(fill.like(-0.0)) for fill in fills]
        for _, weight, counts, pixels in taps:
            for running, vector, fill in zip(sums, pixels, fills, strict=True):
                value = vector.to(self._spec.real)
                found = running.value + weight * (
                    value if counts is None else value.where(counts, fill)
                )
                is_finite = counts is None and not self._spec.given.is_floating_point
                running.value = found if is_finite else found.where(weight.ne(0), running.value)
        return [running.value for running in sums]

    def _elected(self, taps: Iterator[_Tap], fills: Sequence[Value]) -> list[Value]:
        builder, width, vote = self._builder, self._width, self._spec.vote
        count = math.prod(self._query.sides)
        weights = builder.array(self._spec.real, count * width)
        tables = [builder.array(vote, count * width) for _ in fills]
        for number, weight, counts, pixels in taps:
            (weights + number * width).store(weight)
            for table, vector, fill in zip(tables, pixels, fills, strict=True):
                label = vector.to(vote)
                (table + number * width).store(
                    label if counts is None else label.where(counts, fill)
                )
        return [self._winner(table, weights, count) for table in tables]

    def _winner(self, votes: Pointer, weights: Pointer, count: int) -> Value:
        """Count one label in each lane in each round, the smallest first. It also wins a tie."""
        builder, width = self._builder, self._width
        label, largest = Variable(votes.load(width)), Variable(votes.load(width))
        for tap in builder.each(count, unrolled=count <= 8):
            vote = (votes + tap * width).load(width)
            label.value, largest.value = label.value.clamp_max(vote), largest.value.clamp_min(vote)
        winner, most = Variable(label.value), Variable(builder.constant(-1, weights.element, width))
        with (
            builder.when(label.value.ne(largest.value).any()),
            loop_with_exit(builder, count) as (_, go_on),
        ):
            own, share, following = (
                label.value,
                Variable(most.value.like(0)),
                Variable(largest.value),
            )
            for tap in builder.each(count, unrolled=count <= 8):
                vote = (votes + tap * width).load(width)
                share.value += (weights + tap * width).load(width).where(vote.eq(own), 0)
                following.value = following.value.clamp_max(vote).where(vote > own, following.value)
            is_better = share.value > most.value + TIE
            winner.value = own.where(is_better, winner.value)
            most.value, label.value = share.value.where(is_better, most.value), following.value
            go_on(own.ne(largest.value).any())
        return winner.value

    def _store(self, channel: Value, found: Sequence[Value]) -> None:
        builder, spec, count = self._builder, self._spec, self._count
        element = ELEMENTS[spec.result]
        found = [v.to(element) if spec.query.labels else stored(v, spec.result) for v in found]
        if spec.layout == "planes":
            for number, vector in enumerate(found):
                to = self._to + (channel + number) * builder.integer("result channel step")
                lanes.store_first(to, vector, count)
        elif spec.layout == "one group":
            lanes.store_interleaved(self._to, found, count * spec.group)
        else:
            mixed = builder.array(element, self._width * spec.group)
            lanes.store_interleaved(mixed, found, self._width * spec.group)
            with builder.loop(0, count.clamp_max(self._width)) as point:
                to = self._to + (point * builder.integer("channels") + channel)
                to.store((mixed + point * spec.group).load(spec.group))


def _coordinates(
    builder: Builder, spec: Spec, start: Pointer, point: Value, count: Value
) -> list[Value]:
    dims, width = len(spec.query.modes), builder.target.lanes(spec.real)
    if spec.packing == "interleaved":
        found = lanes.load_interleaved(
            start + point * dims, builder.index(0), count * dims, width, dims
        )
    else:
        step = builder.integer("coordinate step")
        found = [
            lanes.load_first(start + (step * axis + point), count, width) for axis in range(dims)
        ]
    return [vector.to(spec.coordinates[1]) for vector in found]


def write_lookup(builder: Builder, spec: Spec) -> None:
    query, (given, place), width = spec.query, spec.coordinates, builder.target.lanes(spec.real)
    dims, pieces, rows = len(query.modes), builder.integer("pieces"), builder.integer("rows")
    lengths = [builder.integer(f"points{axis}") for axis in range(dims)]
    with builder.tasks() as thread, builder.share(thread, builder.integer("items")) as item:
        start, row, entry = item % pieces * PIECE, item // pieces % rows, item // pieces // rows
        reader, stop = _Row(builder, spec, entry), (start + PIECE).clamp_max(lengths[0])
        position = builder.pointer("position", given) + entry * builder.integer("position step")
        result = builder.pointer("result", ELEMENTS[spec.result])
        result += entry * builder.integer("result batch step")
        outer = [row % lengths[1], row // lengths[1]][: dims - 1] if dims > 1 else []
        matrix = [
            position[n].to(place) for n in range(dims * (dims + 1) * (query.source == "affine"))
        ]
        with builder.loop(start, stop, width) as at:
            point, indices = row * lengths[0] + at, [index.to(place) for index in (at, *outer)]
            indices[0] += builder.vector(range(width), place)
            places = [(i, n.to(place)) for i, n in zip(indices, lengths, strict=True)]
            numbers = matrix or _coordinates(builder, spec, position, point, stop - at)
            with builder.exact():
                positions = query.positions(reader.axes, reader.aligned, places, numbers)
            to = result + point * builder.integer("result point step")
            reader.look_up(positions, to, stop - at)
