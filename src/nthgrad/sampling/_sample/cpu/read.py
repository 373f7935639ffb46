"""The kernel for every gradient but the field's: all that comes from reading taps.

A task is a run of points, taken block by block. A point's taps are summed with their weights into
samples. For gradients in the position and directions, each tap is also summed over the channels
with the given jet, into a *dot*.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from nthgrad._jit.llvm import lanes, transposes
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.chunks import Spans
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import total
from nthgrad._jit.plan import RESULT
from nthgrad.sampling._sample.cpu import rows
from nthgrad.sampling._sample.cpu.block import Block, Placed
from nthgrad.sampling._sample.cpu.points import Motion, Points
from nthgrad.sampling._sample.cpu.prefetch import Prefetcher, fetch_channels
from nthgrad.sampling._sample.cpu.spec import Array, Sheet, Spec
from nthgrad.sampling._sample.cpu.staging import Channels
from nthgrad.sampling._sample.form import Component, components

_LAG, _LAG_FOR_MEMORY = 2, 12  # In vectors of points.
Place = Callable[[Value, Value, Value], Placed]  # As `Block.place`.


def write_read(builder: Builder, spec: Spec) -> None:
    if rows.suits(spec):
        rows.write(builder, spec)
        return
    runs, points = builder.integer("runs"), Points(builder, spec)
    with builder.tasks() as task:
        sheet, run = Sheet.numbered(builder, task // runs), task % runs
        block = Block(spec, points, Array(builder, spec, "field", sheet))
        reader = (OverChannels if spec.over_channels else OverPoints)(spec, block, sheet)
        with reader.running(run):
            for first, count in block.loop(sheet, run):
                reader.read(first, count, block.place)


class _Reader(ABC):
    """A subclass visits the taps."""

    def __init__(self, spec: Spec, block: Block, sheet: Sheet) -> None:
        self.builder = builder = block.builder
        self.spec, self.block, self.sheet, self.width = spec, block, sheet, block.width
        self.arrays = {slot.name: Array(builder, spec, slot.name, sheet) for slot in spec.slots}
        self.field = self.arrays["field"]
        self.moved, self.dotted = spec.moved, spec.dotted
        self.outputs = components(spec.wanted, spec.form.dims)
        self.weights = {c: block.weights[c] for c in spec.alive(spec.wanted)}

    def zeros(self, width: int) -> Variable:
        return Variable(self.builder.constant(0, self.spec.real, width))

    @contextmanager
    def running(self, run: Value) -> Iterator[None]:
        """Sum an affine map's gradient over a run. The caller sums the runs."""
        dims = self.spec.form.dims
        self._matrices = {
            name: [[self.zeros(self.width) for _ in range(dims + 1)] for _ in range(dims)]
            for name in (self.moved if self.spec.form.source == "affine" else ())
        }
        yield
        for name, matrix in self._matrices.items():
            sums = lanes.sum_each([entry.value for row in matrix for entry in row])
            (self.arrays[RESULT + name].at(0) + run * sums.width).store(sums)

    def note(self, point: Value, placed: Placed) -> None:
        """Keep what the gradients need of a vector of points."""
        self._motion = motion = placed.motion
        self._saved = [self.builder.array(v.element, self.block.size) for v in motion.flat()]
        for array, vector in zip(self._saved, motion.flat(), strict=True):
            (array + point).store(vector)

    def store_gradients(
        self, first: Value, point: Value, count: Value, dots: Mapping[Component, Sequence[Value]]
    ) -> None:
        """Turn the dots of a vector of points into its gradients."""
        block = self.block
        motion = self._motion.refilled([(array + point).load(self.width) for array in self._saved])
        # The commonest gradient is worth a second copy, without the edges' masks.
        is_common = motion.places and self.spec.is_light and not motion.directions
        for is_inside in self.builder.either(block.is_inside(point)) if is_common else [False]:
            if is_inside:
                self._store_gradients(first, point, count, motion._replace(places=()), dots)
            else:
                counted = {
                    component: [block.counted(tap, point, dot) for tap, dot in enumerate(taps)]
                    for component, taps in dots.items()
                }
                self._store_gradients(first, point, count, motion, counted)

    def _store_gradients(
        self,
        first: Value,
        point: Value,
        count: Value,
        motion: Motion,
        dots: Mapping[Component, Sequence[Value]],
    ) -> None:
        block = self.block
        blank = (block.blanks + point).load(self.width)
        for name in self.moved:
            gradient = []
            # Or LLVM would fuse other steps in the kernel that also splats, which is chosen by
            # the number of threads.
            with self.builder.exact():
                for axis in range(self.spec.form.dims):
                    terms = [
                        term
                        for component, taps in dots.items()
                        for term in motion.derivative(taps, (*component.axes, axis), name)
                    ]
                    gradient.append(total([blank, *terms]))
            if motion.directions and dots:  # An infinite direction must not meet a dropped tap.
                kept = [dot.ne(0) for taps in dots.values() for dot in taps]
                gradient = [g.where(functools.reduce(operator.or_, kept), blank) for g in gradient]
            if name not in self._matrices:
                self.arrays[RESULT + name].store_coordinates(first + point, count - point, gradient)
                continue
            present = lanes.first(count - point, self.width)
            for row, slope in zip(self._matrices[name], gradient, strict=True):
                for entry, coordinate in zip(row, [*motion.lattice, slope.like(1)], strict=True):
                    entry.value = entry.value.addcmul(slope.where(present, 0), coordinate)

    @abstractmethod
    def read(self, first: Value, count: Value, place: Place) -> None:
        """Place a block's points, and store their samples and gradients."""


class OverPoints(_Reader):
    """Lanes run over points. A vector's weights and dots stay in registers across the channels."""

    def __init__(self, spec: Spec, block: Block, sheet: Sheet) -> None:
        super().__init__(spec, block, sheet)
        jet = {c: c.name for c in self.dotted} | {c: RESULT + c.name for c in self.outputs}
        self._prefetcher = Prefetcher(spec, block, sheet, "field", jet)

    def read(self, first: Value, count: Value, place: Place) -> None:
        # Loads that wait for their own vector to be placed take half as long again. So they run
        # some way behind, and later vectors are placed while they are in flight.
        builder, width = self.builder, self.width
        lag = width * (_LAG_FOR_MEMORY if self.spec.read_fetch == "taps" else _LAG)
        with builder.loop(0, count + lag, width) as point:
            with builder.when(point < count):
                self.note(point, place(first, point, count))
                self.block.points.prefetch(first + point)
                self._prefetcher.taps(point)
            with builder.when(point >= lag):
                self._visit_vector(first, point - lag, count)

    def _visit_vector(self, first: Value, point: Value, count: Value) -> None:
        builder, spec, width = self.builder, self.spec, self.width
        dots = {c: builder.array(spec.real, spec.taps * width) for c in self.dotted}
        places = {c: [start + tap * width for tap in range(spec.taps)] for c, start in dots.items()}
        for place in (place for each in places.values() for place in each):
            place.store(builder.constant(0, spec.real, width))
        if self.outputs or self.dotted:
            for windows in self.block.windows(point):
                with builder.loop(0, 1 if spec.merged else self.sheet.channels) as channel:
                    self._prefetcher.plane(channel, first, point)
                    pixels = self.block.pixels(self.field.at(channel), point, windows)
                    self._visit_plane(channel, first, point, count - point, pixels, dots)
        if self.moved:
            found = {c: [place.load(width) for place in each] for c, each in places.items()}
            self.store_gradients(first, point, count, found)

    def _visit_plane(
        self,
        channel: Value,
        first: Value,
        point: Value,
        count: Value,
        taps: Iterator[tuple[Index, Value]],
        dots: dict[Component, Pointer],
    ) -> None:
        block, width = self.block, self.width
        # One long sum would wait for each of its own steps, so it is taken in two parts.
        parts = 1 if self.spec.taps <= 8 else 2
        starts = [(block.blanks + point).load(width), self.zeros(width).value][:parts]
        sums = {c: [*map(Variable, starts)] for c in self.outputs}
        given = {}
        for c in self.dotted:
            given[c] = self.arrays[c.name].load_points(channel, first + point, count, c.places)

        for number, (tap, pixels) in enumerate(taps):
            for c, table in self.weights.items():
                part = sums[c][number % parts]
                part.value = block.add_tap(table, tap, point, part.value, pixels)
            for c, start in dots.items():
                (start + tap * width).accumulate(given[c] * pixels)

        for c, variables in sums.items():
            sample = total([variable.value for variable in variables])
            self.arrays[RESULT + c.name].store_points(
                channel, first + point, count, c.places, sample
            )


class OverChannels(_Reader):
    """Lanes run over adjacent channels, one point after another."""

    def __init__(self, spec: Spec, block: Block, sheet: Sheet) -> None:
        super().__init__(spec, block, sheet)
        builder, size = self.builder, block.size
        # Here a point's dots are adjacent.
        self.dots = {c: builder.array(spec.real, spec.taps * size) for c in self.dotted}
        self.given = {c: Channels(spec, self.arrays[c.name], c, sheet, size) for c in self.dotted}
        self.results = {
            c: Channels(spec, self.arrays[RESULT + c.name], c, sheet, size) for c in self.outputs
        }

    def read(self, first: Value, count: Value, place: Place) -> None:
        builder, taps = self.builder, self.spec.taps
        with builder.loop(0, count, self.width) as point:
            self.note(point, place(first, point, count))
            self.block.points.prefetch(first + point)
            for dots in self.dots.values():
                (dots + point * taps).clear(self.width * taps)
        for given in self.given.values():
            given.before_loads(first, count)
        for channel, vectors in self.spec.chunks.loop(builder, self.sheet.channels, self.width):
            with builder.loop(0, count) as point:
                fetch_channels(self.spec, self.block, self.field, point, channel, vectors)
                self._visit_point(channel, vectors, first, point)
        for result in self.results.values():
            result.after_stores(first, count)
        if self.moved:
            with builder.loop(0, count, self.width) as point:
                found = {c: self._dots_by_tap(dots + point * taps) for c, dots in self.dots.items()}
                self.store_gradients(first, point, count, found)

    def _dots_by_tap(self, dots: Pointer) -> list[Value]:
        """Return each tap's dots, from those of a vector of points that lie point by point."""
        spec, width = self.spec, self.width
        by_tap = self.builder.array(spec.real, spec.taps * width)
        step = spec.taps if spec.taps <= 8 else spec.row_taps
        with self.builder.loop(0, spec.taps, step) as tap:
            starts = [dots + lane * spec.taps + tap for lane in range(width)]
            for column, vector in enumerate(transposes.load_columns(starts, step)):
                (by_tap + (tap + column) * width).store(vector)
        return [(by_tap + tap * width).load(width) for tap in range(spec.taps)]

    def _visit_point(self, channel: Value, vectors: Spans, first: Value, point: Value) -> None:
        spec, block = self.spec, self.block
        blank = block.blanks[point]
        sums = {c: [Variable(blank.broadcast(w)) for _, w in vectors] for c in self.outputs}
        given = {
            c: [values.load(first, point, channel + start, width) for start, width in vectors]
            for c, values in self.given.items()
        }

        def use(first_tap: Index, count: int) -> None:
            sources = [block.channels(first_tap + tap, point, channel) for tap in range(count)]
            taps = [[(s + at).load(width).to(spec.real) for at, width in vectors] for s in sources]
            for component, table in self.weights.items():
                for tap, pixels in enumerate(taps):
                    weight = table.at(first_tap + tap, point).load()
                    for variable, vector in zip(sums[component], pixels, strict=True):
                        variable.value += vector * weight
            for component, dots in self.dots.items():
                products = [lanes.multiply_and_fold(given[component], pixels) for pixels in taps]
                (dots + point * spec.taps + first_tap).accumulate(lanes.sum_each(products))

        if spec.taps <= 8:  # All sums across lanes then share their shuffles.
            use(0, spec.taps)
        else:
            for row in block.rows():
                use(row * spec.row_taps, spec.row_taps)

        for component, variables in sums.items():
            for (start, _), variable in zip(vectors, variables, strict=True):
                self.results[component].store(first, point, channel + start, variable.value)
