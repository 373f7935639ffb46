"""The kernel for the field's gradient.

A task owns one slab of a sheet, cut along the outermost axis, so nothing is shared. Each pixel
receives its terms in one order, however the work is divided. Given the field too, the kernel also
does the work of `read.py`, so that each point is located once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import nullcontext

from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.values import Pointer, Value
from nthgrad._jit.numbers import I32, I64, total
from nthgrad._jit.plan import FIELD_RESULT
from nthgrad.sampling._sample.cpu.block import Block, Placed, Table
from nthgrad.sampling._sample.cpu.points import Points
from nthgrad.sampling._sample.cpu.prefetch import Prefetcher, fetch_channels
from nthgrad.sampling._sample.cpu.read import OverPoints
from nthgrad.sampling._sample.cpu.spec import RUN, Array, Sheet, Spec
from nthgrad.sampling._sample.cpu.staging import Channels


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
        block = Block(spec, points, Array(builder, spec, FIELD_RESULT, sheet))
        splatter = (_OverChannels if spec.over_channels else _OverTaps)(spec, block, sheet)
        splatter.run((slab * length // slabs, (slab + 1) * length // slabs))


class _Splatter(ABC):
    """A subclass adds to the taps."""

    def __init__(self, spec: Spec, block: Block, sheet: Sheet) -> None:
        self.builder = builder = block.builder
        self.spec, self.block, self.sheet = spec, block, sheet
        self.arrays = {slot.name: Array(builder, spec, slot.name, sheet) for slot in spec.slots}
        self.field = self.arrays[FIELD_RESULT]
        self.weights = {c: block.weights[c] for c in spec.alive(spec.inputs)}
        # A kernel that also reads takes whole sheets, since it must see every tap.
        self._is_cut = builder.index(1 if "field" in spec.inputs else builder.integer("slabs")) > 1
        # Where the sheet is cut: whether each point reaches this slab, and a list of those that do.
        self._reaches, self._chosen = (builder.array(I32, block.size) for _ in range(2))
        self._chosen_count = Variable(builder.index(0))

    def run(self, slab: tuple[Value, Value]) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        cleared, bounds = Variable(slab[0]), (slab[0].to(spec.offset), slab[1].to(spec.offset))
        last = Variable(builder.constant(0, spec.offset, block.width))  # The last layer reached.
        reader = OverPoints(spec, block, self.sheet) if "field" in spec.inputs else None

        def place(first: Value, point: Value, count: Value) -> Placed:
            placed = block.place(first, point, count, bounds)
            for layer in placed.layers:
                last.value = last.value.clamp_min(layer)
            if not reader:
                block.points.prefetch(first + point)
                with builder.when(self._is_cut):
                    (self._reaches + point).store(placed.touches)
            return placed

        with (
            builder.loop(0, builder.integer("runs")) as run,
            builder.when(self._touches(run, slab)),
            reader.running(run) if reader else nullcontext(),
        ):
            for first, count in block.loop(self.sheet, run):
                if reader:
                    reader.read(first, count, place)
                else:
                    with builder.loop(0, count, block.width) as point:
                        place(first, point, count)
                self._clear(cleared, (last.value.max().to(I64) + spec.side).clamp_max(slab[1]))
                if self.weights:
                    self._choose(count)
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
        with builder.when(self._is_cut):
            number = self.sheet.entry * builder.integer("runs") + run
            extent = builder.pointer("extents", I64) + number * 2
            touches.value = ((extent[0] < slab[1]) & (extent[1] >= slab[0])).to(I64)
        return touches.value > 0

    def _spaced(self, count: Value) -> Iterator[Value]:
        """Loop over a block's points, in the order that the argument "spacing" gives.

        Neighbours add to the same pixels, and each would wait for the other's store.
        """
        builder, spacing = self.builder, self.builder.integer("spacing")
        with builder.loop(0, spacing) as phase, builder.loop(phase, count, spacing) as point:
            yield point

    def _choose(self, count: Value) -> None:
        chosen = self._chosen_count
        with self.builder.when(self._is_cut):
            chosen.value = 0
            for point in self._spaced(count):
                self._chosen[chosen.value] = point
                chosen.value += self._reaches[point].to(I64)

    def each_point(self, count: Value) -> Iterator[Value]:
        """Loop over a block's points. In a slab, skip those that add nothing to it."""
        for is_cut in self.builder.either(self._is_cut):
            if is_cut:
                with self.builder.loop(0, self._chosen_count.value) as index:
                    yield self._chosen[index].to(I64)
            else:
                yield from self._spaced(count)

    @abstractmethod
    def add(self, first: Value, count: Value) -> None:
        """Add the block's values to their taps."""


class _OverTaps(_Splatter):
    """Lanes run over the pixels of a row of taps, one channel after another."""

    def add(self, first: Value, count: Value) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        jet = {c: c.name for c in self.weights if c not in spec.dotted}  # A reader fetches those.
        prefetcher = Prefetcher(spec, block, self.sheet, FIELD_RESULT, jet)
        # What each point adds to each row of its boxes.
        shares = Table(builder, spec.real, spec.taps // spec.side, block.size * spec.side)
        with builder.loop(0, self.sheet.channels) as channel:
            with builder.loop(0, count, block.width) as point:
                prefetcher.plane(channel, first, point)
                self._share(shares, channel, first, point, count - point)
            plane = self.field.at(channel)
            for point in self.each_point(count):
                self._add_point(shares, plane, point)

    def _add_point(self, shares: Table, plane: Pointer, point: Value) -> None:
        spec, block = self.spec, self.block
        if spec.boxed:
            corner = block.starts.at(0, point).load()
            for row in block.rows():
                share = shares.at(row, point * spec.side).load(spec.side)
                (plane + block.row_offset(row) + corner).accumulate(share)
        else:
            for tap in block.taps():
                share = shares.at(tap, point).load()
                (plane + block.starts.at(tap, point).load()).accumulate(share)

    def _share(
        self, shares: Table, channel: Value, first: Value, point: Value, count: Value
    ) -> None:
        spec, block = self.spec, self.block
        given = [
            (table, self.arrays[c.name].load_points(channel, first + point, count, c.places))
            for c, table in self.weights.items()
        ]
        for row in block.rows():
            columns = []
            for tap in (row * spec.row_taps + column for column in range(spec.row_taps)):
                terms = [table.at(tap, point).load(block.width) * value for table, value in given]
                columns.append(block.counted(tap, point, total(terms)))
                if not spec.boxed:
                    shares.at(tap, point).store(columns[-1])
            if spec.boxed:
                destination = shares.at(row, point * spec.side)
                lanes.store_interleaved(destination, columns, spec.side * block.width)


class _OverChannels(_Splatter):
    """Lanes run over adjacent channels, one point after another."""

    def add(self, first: Value, count: Value) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        jet = [Channels(spec, self.arrays[c.name], c, self.sheet, block.size) for c in self.weights]
        for values in jet:
            values.before_loads(first, count)
        for channel, vectors in spec.chunks.loop(builder, self.sheet.channels, block.width):
            for point in self.each_point(count):
                given = {
                    start: [values.load(first, point, channel + start, width) for values in jet]
                    for start, width in vectors
                }
                fetch_channels(spec, block, self.field, point, channel, vectors)
                self._add_point(channel, point, given)

    def _add_point(self, channel: Value, point: Value, given: dict[int, list[Value]]) -> None:
        block = self.block
        for tap in block.taps():
            destination = block.channels(tap, point, channel)
            weights = [table.at(tap, point).load() for table in self.weights.values()]
            for start, values in given.items():
                pixels = (destination + start).load(values[0].width)
                for value, weight in zip(values, weights, strict=True):
                    pixels += value * weight
                (destination + start).store(pixels)
