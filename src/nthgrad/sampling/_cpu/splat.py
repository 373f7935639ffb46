"""The kernel for the field's gradient.

A task owns a batch entry, a range of channels and a slab of the outermost axis, so nothing is
shared. Each pixel receives its terms in one order, however the work is divided.
"""

from collections.abc import Iterator

from nthgrad._jit import lanes
from nthgrad._jit.builder import Builder, Variable
from nthgrad._jit.values import I32, I64, Index, Pointer, Value
from nthgrad.sampling._cpu.block import EDGE, Block, Table, channel_chunks
from nthgrad.sampling._cpu.points import Points, total
from nthgrad.sampling._cpu.spec import CHUNK_VECTORS, RESULT, RUN, Array, Spec
from nthgrad.sampling._form import Component

import os
_TABLE_BYTES = int(os.environ.get("STB", 16 << 10))
_MAXB = int(os.environ.get("SMAXB", 256))
_MOST_UNROLLED_ROWS = 4
# Neighbours' rows overlap in part, and a load stalls on a recent store that it only partly
# covers. So points are taken this far apart.
_POINT_STEP = int(os.environ.get("STEP", 8))


def write_extents(builder: Builder, spec: Spec) -> None:
    """For each run, find the range of the outermost axis that it touches."""
    points = Points(builder, spec)
    runs, count = builder.integer("runs"), builder.integer("points")
    outermost = points.axes[-1]
    with builder.tasks() as task:
        start = task % runs * RUN
        stop = (start + RUN).clamp_max(count)
        points.seek(task // runs, start)
        low = Variable(outermost.size.broadcast(points.width))
        high = Variable(low.value.like(0))
        with builder.loop(start, stop, points.width) as point:
            cells, _ = points.locate(point, stop - point)
            with builder.exact():
                for index, _ in outermost.pixels(cells[-1].first):
                    low.value, high.value = low.value.clamp_max(index), high.value.clamp_min(index)
        extent = builder.pointer("extents", I64) + task * 2
        extent[0], extent[1] = low.value.to(spec.offset).min(), high.value.to(spec.offset).max()


def write_splat(builder: Builder, spec: Spec) -> None:
    splatter = (_OverChannels if spec.form.channels_last else _OverTaps)(builder, spec)
    groups, slabs = builder.integer("groups"), builder.integer("slabs")
    length = builder.integer(f"size{spec.form.dims - 1}")
    with builder.tasks() as task:
        channels = _share(task // slabs % groups, groups, builder.integer("channels"))
        splatter.run(task // slabs // groups, channels, _share(task % slabs, slabs, length))


def _share(part: Value, parts: Value, length: Value) -> tuple[Value, Value]:
    return part * length // parts, (part + 1) * length // parts


class _Splatter:
    """A subclass adds to the taps."""

    def __init__(self, builder: Builder, spec: Spec) -> None:
        self.builder, self.spec = builder, spec
        self.points = Points(builder, spec)
        self.given = spec.alive(spec.inputs)
        point_bytes = max(1, len(self.given)) * spec.taps * spec.real.bits // 8
        size = min(_MAXB, max(16, 1 << (_TABLE_BYTES // point_bytes).bit_length() >> 1))
        self.block = Block(builder, spec, self.points.axes, size)
        self.weights = {c: Table(builder, spec.real, spec.taps, size) for c in self.given}
        self.chosen = builder.array(I32, size)
        self.arrays: dict[str, Array] = {}

    def run(self, entry: Value, channels: tuple[Value, Value], slab: tuple[Value, Value]) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        self.arrays = {slot.name: Array(builder, spec, slot.name, entry) for slot in spec.slots}
        field = self.arrays[RESULT + "field"]
        block.bind(field)
        layer = field.stride(f"axis{spec.form.dims - 1}")
        with builder.loop(*((0, 1) if spec.form.channels_last else channels)) as channel:
            (field.at(channel) + slab[0] * layer).clear((slab[1] - slab[0]) * layer)
        if not self.given:
            return

        runs = builder.integer("runs")
        with builder.loop(0, runs) as run, builder.when(self._touches(entry * runs + run, slab)):
            start = run * RUN
            stop = (start + RUN).clamp_max(builder.integer("points"))
            self.points.seek(entry, start)
            with builder.loop(start, stop, block.size) as first:
                count = (stop - first).clamp_max(block.size)
                with builder.loop(0, count, block.width) as point:
                    cells, motion = self.points.locate(first + point, count - point)
                    block.place(point, count - point, cells, slab, boxes=not spec.form.channels_last)
                    for component, table in self.weights.items():
                        self.store_weights(table, point, motion.tap_weights(component.axes))
                self.add(field, channels, first, self._choose(count))

    def _touches(self, run: Value, slab: tuple[Value, Value]) -> Value:
        touches = Variable(self.builder.index(1))
        with self.builder.when(self.builder.integer("slabs") > 1):
            extent = self.builder.pointer("extents", I64) + run * 2
            touches.value = ((extent[0] < slab[1]) & (extent[1] >= slab[0])).to(I64)
        return touches.value > 0

    def _choose(self, count: Value) -> Value:
        """List the points that reach the slab, without a branch, and return their number."""
        builder, chosen = self.builder, Variable(self.builder.index(0))
        step = 1 if self.spec.form.channels_last else _POINT_STEP
        with builder.loop(0, step) as phase, builder.loop(phase, count, step) as point:
            self.chosen[chosen.value] = point
            chosen.value += (self.block.origins[point] >= EDGE).to(I64)
        return chosen.value

    def load_given(self, channel: Value, point: Value, start: int = 0, width: int | None = None) -> dict[Component, Value]:
        return {
            c: total([(self.arrays[c.name].at(channel, point, place) + start).load(width).to(self.spec.real)
                      for place in c.places])
            for c in self.given
        }

    def store_weights(self, table: Table, point: Value, weights: list[Value]) -> None:
        table.store(point, weights)

    def add(self, field: Array, channels: tuple[Value, Value], first: Value, chosen: Value) -> None:
        raise NotImplementedError


class _OverTaps(_Splatter):
    """Lanes run over the adjacent taps of a row, one channel after another."""

    def _row(self, table: Table, row: Index, point: Value) -> Pointer:
        # A row's slots are pooled, and hold each point's weights side by side.
        return table.at(row * self.spec.row_taps, point * self.spec.row_taps)

    def store_weights(self, table: Table, point: Value, weights: list[Value]) -> None:
        taps = self.spec.row_taps
        for row in range(self.spec.rows):
            self._row(table, row, point).store(lanes.interleave(weights[row * taps :][:taps]))

    def add(self, field: Array, channels: tuple[Value, Value], first: Value, chosen: Value) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        with builder.loop(*channels) as channel, builder.loop(0, chosen) as index:
            plane, point = field.at(channel), self.chosen[index].to(I64)
            given = self.load_given(channel, first + point)

            def add_to(destination: Pointer, row: Index, column: Index, width: int | None) -> None:
                pixels = destination.load(width)
                for component, table in self.weights.items():
                    pixels += (self._row(table, row, point) + column).load(width) * given[component]
                destination.store(pixels)

            origin = block.origins[point]
            for boxed in builder.either(origin >= 0):
                if boxed:
                    for row in builder.each(spec.rows, unrolled=spec.rows <= _MOST_UNROLLED_ROWS):
                        add_to(plane + origin + block.row_offsets[row], row, 0, spec.row_taps)
                    continue
                with builder.loop(0, spec.rows) as row:
                    for column in range(spec.row_taps):
                        offset = block.offsets.at(row * spec.row_taps + column, point).load()
                        with builder.when(offset >= 0):
                            add_to(plane + offset, row, column, None)


class _OverChannels(_Splatter):
    """Lanes run over adjacent channels. A task owns all of them."""

    def add(self, field: Array, channels: tuple[Value, Value], first: Value, chosen: Value) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        for channel, vectors in channel_chunks(builder, spec):
            with builder.loop(0, chosen) as index:
                point = self.chosen[index].to(I64)
                given = [self.load_given(channel, first + point, *vector) for vector in vectors]
                for tap in builder.each(spec.taps, unrolled=spec.taps <= 8):
                    offset = block.offsets.at(tap, point).load()
                    with builder.when(offset >= 0):
                        weights = {c: t.at(tap, point).load() for c, t in self.weights.items()}
                        for (start, width), values in zip(vectors, given, strict=True):
                            destination = field.at(channel) + offset + start
                            pixels = destination.load(width)
                            for component, weight in weights.items():
                                pixels += values[component] * weight
                            destination.store(pixels)
