"""The kernel for the field's gradient.

A task owns one slab of a sheet, cut along the outermost axis, so nothing is shared. Each pixel
receives its terms in one order, however the work is divided.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nthgrad._jit import lanes
from nthgrad._jit.builder import Builder, Variable
from nthgrad._jit.numbers import I32, I64, total
from nthgrad._jit.plan import RESULT
from nthgrad._jit.values import Index, Pointer, Value
from nthgrad.sampling._cpu.block import EDGE, Block, Table
from nthgrad.sampling._cpu.points import Points
from nthgrad.sampling._cpu.prefetch import POINTS_AHEAD, Prefetcher
from nthgrad.sampling._cpu.spec import RUN, Array, Sheet, Spec
from nthgrad.sampling._cpu.staging import Channels
from nthgrad.sampling._cpu.streaks import Streaks, if_long
from nthgrad.sampling._stencil import Cell


def write_extents(builder: Builder, spec: Spec) -> None:
    """For each run of each batch entry, find the range of the outermost axis that it touches."""
    points = Points(builder, spec)
    runs, count = builder.integer("runs"), builder.integer("points")
    outermost = points.axes[-1]
    with builder.tasks() as task:
        start = task % runs * RUN
        stop = (start + RUN).clamp_max(count)
        points.seek(Sheet(task // runs, builder.index(0), builder.index(0)), start)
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
    points = Points(builder, spec)
    slabs, length = builder.integer("slabs"), builder.integer(f"size{spec.form.dims - 1}")
    with builder.tasks() as task:
        sheet, slab = Sheet.numbered(builder, task // slabs), task % slabs
        splatter = (_OverChannels if spec.over_channels else _OverTaps)(
            builder, spec, points, sheet
        )
        splatter.run((slab * length // slabs, (slab + 1) * length // slabs))


class _Splatter(ABC):
    """A subclass adds to the taps."""

    def __init__(self, builder: Builder, spec: Spec, points: Points, sheet: Sheet) -> None:
        self.builder, self.spec, self.points, self.sheet = builder, spec, points, sheet
        self.arrays = {slot.name: Array(builder, spec, slot.name, sheet) for slot in spec.slots}
        self.field = self.arrays[RESULT + "field"]
        given = spec.alive(spec.inputs)
        self.block = Block(builder, spec, points.axes, len(given))
        self.block.bind(self.field)
        self.prefetcher = Prefetcher(builder, spec, self.block)
        self.weights = {c: Table(builder, spec.real, spec.taps, self.block.size) for c in given}
        self.chosen = builder.array(I32, self.block.size)

    def run(self, slab: tuple[Value, Value]) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        cleared = Variable(slab[0])
        with (
            builder.loop(0, builder.integer("runs")) as run,
            builder.when(self._touches(run, slab)),
        ):
            stop = (run * RUN + RUN).clamp_max(builder.integer("points"))
            self.points.seek(self.sheet, run * RUN)
            with builder.loop(run * RUN, stop, block.size) as first:
                count = (stop - first).clamp_max(block.size)
                reach = Variable(builder.constant(1, spec.real, block.width))
                with builder.loop(0, count, block.width) as point:
                    cells, motion = self.points.locate(first + point, count - point)
                    block.place(point, count - point, cells, slab)
                    self.prefetcher.survey(point)
                    for component, table in self.weights.items():
                        table.store(point, motion.tap_weights(component.axes))
                    self.prepare(point, count - point, cells)
                    reach.value = reach.value.clamp_min(self.points.axes[-1].reach(cells[-1].first))
                end = reach.value.clamp_max(slab[1].to(spec.real)).to(spec.offset).max()
                self._clear(cleared, end.to(I64))
                if self.weights:
                    self.add(first, count)
        self._clear(cleared, slab[1])

    def _clear(self, cleared: Variable, end: Value) -> None:
        """Zero the layers up to `end`. Done just before their first use, it leaves them cached."""
        builder, start = self.builder, cleared.value
        layer = self.field.stride(f"axis{self.spec.form.dims - 1}")
        with builder.when(start < end):
            with builder.loop(0, 1 if self.spec.over_channels else self.sheet.channels) as channel:
                (self.field.at(channel) + start * layer).clear((end - start) * layer)
            cleared.value = end

    def _touches(self, run: Value, slab: tuple[Value, Value]) -> Value:
        builder = self.builder
        touches = Variable(builder.index(1))
        with builder.when(builder.integer("slabs") > 1):
            number = self.sheet.entry * builder.integer("runs") + run
            extent = builder.pointer("extents", I64) + number * 2
            touches.value = ((extent[0] < slab[1]) & (extent[1] >= slab[0])).to(I64)
        return touches.value > 0

    def choose(self, count: Value, step: int) -> Value:
        """List the points that reach the slab, `step` apart, and return their number."""
        builder, chosen = self.builder, Variable(self.builder.index(0))
        with builder.loop(0, step) as phase, builder.loop(phase, count, step) as point:
            self.chosen[chosen.value] = point
            chosen.value += (self.block.origins[point] >= EDGE).to(I64)
        return chosen.value

    def prepare(self, point: Value, count: Value, cells: Sequence[Cell[Value]]) -> None:  # noqa: B027
        """Get ready to add a vector of points that has just been placed."""

    @abstractmethod
    def add(self, first: Value, count: Value) -> None:
        """Add the block's values to their taps."""


class _OverTaps(_Splatter):
    """Lanes run over the adjacent taps of a row, one channel after another."""

    # Neighbours' rows overlap in part, and a load stalls on a recent store that it only partly
    # covers. So points, or vectors of them, are taken this far apart.
    _STEP, _VECTOR_STEP = 8, 4

    def __init__(self, builder: Builder, spec: Spec, points: Points, sheet: Sheet) -> None:
        super().__init__(builder, spec, points, sheet)
        self.streaks = Streaks.of(spec, self.block, self.field, points.axes)
        self.row_weights = [
            Table(builder, spec.real, spec.taps, self.block.size) for _ in self.weights
        ]

    def _row(self, table: Table, row: Index, point: Value) -> Pointer:
        # A row's slots are pooled, and hold each point's weights side by side.
        return table.at(row * self.spec.row_taps, point * self.spec.row_taps)

    def prepare(self, point: Value, count: Value, cells: Sequence[Cell[Value]]) -> None:
        self.prefetcher.plane(self.field.at(0), point)
        if self.streaks:
            self.streaks.find(point, count, cells)

    def add(self, first: Value, count: Value) -> None:
        builder, channels, width = self.builder, self.sheet.channels, self.block.width
        for streaks in if_long(self.streaks):
            if not streaks:
                self._pool_rows(count)
                chosen = self.choose(count, self._STEP)
            with builder.loop(0, channels) as channel:
                with builder.loop(0, count, width) as point:
                    for c in self.weights:
                        self.arrays[c.name].prefetch_points(channel, first + point, c.axes)
                    with builder.when(channel + 1 < channels):
                        self.prefetcher.plane(self.field.at(channel + 1), point)
                if streaks:
                    step = self._VECTOR_STEP * width
                    with builder.loop(0, step, width) as at, builder.loop(at, count, step) as point:
                        self._add_vector(streaks, channel, first, point, count - point)
                else:
                    with builder.loop(0, chosen) as index:
                        self._add_point(channel, first, self.chosen[index].to(I64))

    def _add_vector(
        self, streaks: Streaks, channel: Value, first: Value, point: Value, count: Value
    ) -> None:
        width = self.block.width
        origin = (self.block.origins + point).load(width)
        with self.builder.when((origin >= EDGE).any()):
            given = [
                (table, self.arrays[c.name].load_points(channel, first + point, count, c.places))
                for c, table in self.weights.items()
            ]
            shares = [
                total([table.at(tap, point).load(width) * value for table, value in given])
                for tap in range(self.spec.taps)
            ]
            for boxed in self.builder.either((origin >= 0).all()):
                streaks.add(self.field.at(channel), point, shares, boxed=boxed)

    def _pool_rows(self, count: Value) -> None:
        taps, width = self.spec.row_taps, self.block.width
        with self.builder.loop(0, count, width) as point:
            for table, pooled in zip(self.weights.values(), self.row_weights, strict=True):
                for row in self.block.rows():
                    weights = [table.at(row * taps + t, point).load(width) for t in range(taps)]
                    lanes.store_interleaved(self._row(pooled, row, point), weights, taps * width)

    def _add_point(self, channel: Value, first: Value, point: Value) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        given = [
            self.arrays[c.name].load_rows(channel, first + point, None, c.places)
            for c in self.weights
        ]

        def add_to(offset: Value, row: Index, column: int, width: int | None) -> None:
            destination = self.field.at(channel) + offset
            pixels = destination.load(width)
            for table, value in zip(self.row_weights, given, strict=True):
                pixels += (self._row(table, row, point) + column).load(width) * value
            destination.store(pixels)

        origin = block.origins[point]
        for boxed in builder.either(origin >= 0):
            for row in block.rows(boxed=boxed):
                if boxed:
                    add_to(origin.to(I64) + block.row_offsets[row].to(I64), row, 0, spec.row_taps)
                    continue
                for column in range(spec.row_taps):
                    offset = block.offsets.at(row * spec.row_taps + column, point).load()
                    with builder.when(offset >= 0):
                        add_to(offset, row, column, None)


class _OverChannels(_Splatter):
    """Lanes run over adjacent channels, one point after another."""

    def add(self, first: Value, count: Value) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        jet = [Channels(spec, self.arrays[c.name], c, self.sheet, block.size) for c in self.weights]
        for values in jet:
            values.before_loads(first, count)
        chosen = self.choose(count, 1)
        for channel, vectors in spec.chunks.loop(builder, self.sheet.channels, block.width):
            with builder.loop(0, chosen) as index:
                ahead = self.chosen[(index + POINTS_AHEAD).clamp_max(chosen - 1)]
                self.prefetcher.channels(self.field.at(channel), ahead, sum(vectors[-1]))
                point = self.chosen[index].to(I64)
                given = {
                    start: [values.load(first, point, channel + start, width) for values in jet]
                    for start, width in vectors
                }
                self._add_point(self.field.at(channel), point, given)

    def _add_point(self, chunk: Pointer, point: Value, given: dict[int, list[Value]]) -> None:
        builder, spec, block = self.builder, self.spec, self.block

        def add_to(destination: Pointer, tap: Index) -> None:
            weights = [table.at(tap, point).load() for table in self.weights.values()]
            for start, values in given.items():
                pixels = (destination + start).load(values[0].width)
                for value, weight in zip(values, weights, strict=True):
                    pixels += value * weight
                (destination + start).store(pixels)

        origin = block.origins[point]
        for boxed in builder.either(origin >= 0):
            if boxed:
                for row in block.rows():
                    for column in range(spec.row_taps):
                        step = self.field.stride("axis0") * column
                        add_to(
                            chunk + origin + block.row_offsets[row] + step,
                            row * spec.row_taps + column,
                        )
                continue
            with builder.loop(0, spec.taps) as tap:
                offset = block.offsets.at(tap, point).load()
                with builder.when(offset >= 0):
                    add_to(chunk + offset, tap)
