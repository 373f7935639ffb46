"""The kernel for every gradient but the field's: all that comes from reading taps.

A task is a run of points. It goes block by block, in three passes: locate the points; visit
their taps, to sum over taps (samples) and over channels (dots with the given jet); and turn
the dots into gradients in the position and directions.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nthgrad._jit import lanes
from nthgrad._jit.builder import Builder, Variable
from nthgrad._jit.chunks import CHUNK_VECTORS, Spans
from nthgrad._jit.numbers import total
from nthgrad._jit.plan import RESULT
from nthgrad._jit.values import Index, Pointer, Value
from nthgrad.sampling._cpu.block import EDGE, Block, Table
from nthgrad.sampling._cpu.points import Motion, Points
from nthgrad.sampling._cpu.prefetch import POINTS_AHEAD, Prefetcher
from nthgrad.sampling._cpu.spec import RUN, Array, Sheet, Spec
from nthgrad.sampling._cpu.staging import Channels
from nthgrad.sampling._form import Component, components, is_positional


def write_read(builder: Builder, spec: Spec) -> None:
    runs, count = builder.integer("runs"), builder.integer("points")
    points = Points(builder, spec)
    with builder.tasks() as task:
        sheet, run = Sheet.numbered(builder, task // runs), task % runs
        reader = (_OverChannels if spec.over_channels else _OverPoints)(
            builder, spec, points, sheet
        )
        reader.run(run, (run * RUN + RUN).clamp_max(count))


class _Reader(ABC):
    """A subclass visits the taps."""

    def __init__(self, builder: Builder, spec: Spec, points: Points, sheet: Sheet) -> None:
        self.builder, self.spec, self.points, self.sheet = builder, spec, points, sheet
        self.width = points.width
        self.arrays = {slot.name: Array(builder, spec, slot.name, sheet) for slot in spec.slots}
        self.field = self.arrays["field"]
        self.moved = [name for name in spec.wanted if is_positional(name)]
        self.outputs = components(spec.wanted, spec.form.dims)
        sampled = spec.alive(spec.wanted)
        # The position's gradient takes one more derivative; a direction's replaces one.
        self.dotted = spec.alive(spec.inputs, self.moved == ["position"]) if self.moved else []
        self.block = Block(builder, spec, points.axes, len(sampled) + len(self.dotted))
        self.block.bind(self.field)
        self.prefetcher = Prefetcher(builder, spec, self.block)
        self.weights = {c: Table(builder, spec.real, spec.taps, self.block.size) for c in sampled}

    def zeros(self, width: int) -> Variable:
        return Variable(self.builder.constant(0, self.spec.real, width))

    def run(self, run: Value, stop: Value) -> None:
        builder, spec, block, dims = self.builder, self.spec, self.block, self.spec.form.dims
        self.points.seek(self.sheet, run * RUN)
        matrices = {
            name: [[self.zeros(self.width) for _ in range(dims + 1)] for _ in range(dims)]
            for name in (self.moved if spec.form.source == "affine" else ())
        }
        with builder.loop(run * RUN, stop, block.size) as first:
            count = (stop - first).clamp_max(block.size)
            with builder.loop(0, count, self.width) as point:
                cells, motion = self.points.locate(first + point, count - point)
                block.place(point, count - point, cells)
                self.prefetcher.survey(point)
                for component, table in self.weights.items():
                    table.store(point, motion.tap_weights(component.axes))
                if self.moved:
                    saved = Table(builder, spec.real, len(motion.flat()), block.size)
                    saved.store(point, motion.flat())
                self.prepare(point)
            if self.outputs or self.dotted:
                self.visit_taps(first, count)
            if self.moved:
                with builder.loop(0, count, self.width) as point:
                    slots = range(len(motion.flat()))
                    motion = motion.refilled([saved.at(s, point).load(self.width) for s in slots])
                    self._emit_gradients(first, point, count - point, motion, matrices)

        for name, matrix in matrices.items():  # One matrix for each run, for the caller to sum.
            sums = lanes.sum_each([entry.value for row in matrix for entry in row])
            (self.arrays[RESULT + name].at(0) + run * sums.width).store(sums)

    def _emit_gradients(
        self,
        first: Value,
        point: Value,
        count: Value,
        motion: Motion,
        matrices: dict[str, list[list[Variable]]],
    ) -> None:
        dots = {component: self.load_dots(component, point) for component in self.dotted}
        origin = (self.block.origins + point).load(self.width)
        for name in self.moved:
            gradient = []
            for axis in range(self.spec.form.dims):
                terms = [
                    term
                    for component, taps in dots.items()
                    for term in motion.derivative(taps, (*component.axes, axis), name)
                ]
                zero = motion.fractions[0].like(0)
                gradient.append(self.block.blanked(total(terms or [zero]), origin))
            if name not in matrices:
                self.arrays[RESULT + name].store_coordinates(first + point, count, gradient)
                continue
            present = lanes.first(count, self.width)
            for row, slope in zip(matrices[name], gradient, strict=True):
                for entry, coordinate in zip(row, [*motion.lattice, slope.like(1)], strict=True):
                    entry.value += slope.where(present, 0) * coordinate

    @abstractmethod
    def prepare(self, point: Value) -> None:
        """Get ready to visit a vector of points that has just been placed."""

    @abstractmethod
    def visit_taps(self, first: Value, count: Value) -> None:
        """Store the block's samples, and find its dots."""

    @abstractmethod
    def load_dots(self, component: Component, point: Value) -> list[Value]:
        """Return each tap's dot, for a vector of points."""


class _OverPoints(_Reader):
    """Lanes run over points, one channel after another."""

    def __init__(self, builder: Builder, spec: Spec, points: Points, sheet: Sheet) -> None:
        super().__init__(builder, spec, points, sheet)
        self.dots = {c: Table(builder, spec.real, spec.taps, self.block.size) for c in self.dotted}

    def prepare(self, point: Value) -> None:
        self.prefetcher.plane(self.field.at(0), point)
        for table in self.dots.values():
            table.store(point, [self.zeros(self.width).value] * self.spec.taps)

    def load_dots(self, component: Component, point: Value) -> list[Value]:
        return [self.dots[component].at(t, point).load(self.width) for t in range(self.spec.taps)]

    def visit_taps(self, first: Value, count: Value) -> None:
        builder, channels = self.builder, self.sheet.channels
        with builder.loop(0, channels) as channel, builder.loop(0, count, self.width) as point:
            with builder.when(channel + 1 < channels):
                self.prefetcher.plane(self.field.at(channel + 1), point)
            for c in self.outputs:
                self.arrays[RESULT + c.name].prefetch_points(channel, first + point, c.axes)
            for c in self.dotted:
                self.arrays[c.name].prefetch_points(channel, first + point, c.axes)
            self._visit_vector(channel, first, point, count - point)

    def _visit_vector(self, channel: Value, first: Value, point: Value, count: Value) -> None:
        builder, spec, block, width = self.builder, self.spec, self.block, self.width
        plane = self.field.at(channel)
        sums = {component: self.zeros(width) for component in self.outputs}
        given = {
            c: self.arrays[c.name].load_points(channel, first + point, count, c.places)
            for c in self.dotted
        }

        def use(tap: Index, pixels: Value) -> None:
            for component, table in self.weights.items():
                sums[component].value += table.at(tap, point).load(width) * pixels
            for component, table in self.dots.items():
                table.at(tap, point).accumulate(given[component] * pixels)

        origin = (block.origins + point).load(width)
        for boxed in builder.either((origin >= 0).all()):
            if boxed:
                for row in block.rows():
                    pixels = self._load_row(plane + block.row_offsets[row], block.origins + point)
                    for column, vector in enumerate(pixels):
                        use(row * spec.row_taps + column, vector.to(spec.real))
                continue
            with builder.when((origin >= EDGE).any()), builder.loop(0, spec.taps) as tap:
                offset = block.offsets.at(tap, point).load(width)
                safe = builder.array(spec.offset, width)
                safe.store(offset.clamp_min(0))
                (vector,) = lanes.load_columns([plane + safe[lane] for lane in range(width)], 1)
                use(tap, vector.to(spec.real).where(offset >= 0, 0))
            for variable in sums.values():
                variable.value = block.blanked(variable.value, origin)

        for c, variable in sums.items():
            output = self.arrays[RESULT + c.name]
            output.store_points(channel, first + point, count, c.places, variable.value)

    def _load_row(self, start: Pointer, origins: Pointer) -> list[Value]:
        rows = [start + origins[lane] for lane in range(self.width)]
        if self.field.packing == "unit":
            return lanes.load_columns(rows, self.spec.row_taps)
        steps = [self.field.stride("axis0") * column for column in range(self.spec.row_taps)]
        return [lanes.load_columns([row + step for row in rows], 1)[0] for step in steps]


class _OverChannels(_Reader):
    """Lanes run over adjacent channels, one point after another."""

    def __init__(self, builder: Builder, spec: Spec, points: Points, sheet: Sheet) -> None:
        super().__init__(builder, spec, points, sheet)
        size = self.block.size
        # Here a point's dots are adjacent.
        self.dots = {c: builder.array(spec.real, spec.taps * size) for c in self.dotted}
        self.given = {c: Channels(spec, self.arrays[c.name], c, sheet, size) for c in self.dotted}
        self.results = {
            c: Channels(spec, self.arrays[RESULT + c.name], c, sheet, size) for c in self.outputs
        }
        self.padding = builder.array(self.field.at(0).element, CHUNK_VECTORS * self.width)
        self.padding.clear(CHUNK_VECTORS * self.width)

    def prepare(self, point: Value) -> None:
        for dots in self.dots.values():
            (dots + point * self.spec.taps).clear(self.width * self.spec.taps)

    def load_dots(self, component: Component, point: Value) -> list[Value]:
        taps = self.spec.taps
        rows = [self.dots[component] + (point + lane) * taps for lane in range(self.width)]
        return lanes.load_columns(rows, taps)

    def visit_taps(self, first: Value, count: Value) -> None:
        for given in self.given.values():
            given.before_loads(first, count)
        for channel, vectors in self.spec.chunks.loop(
            self.builder, self.sheet.channels, self.width
        ):
            with self.builder.loop(0, count) as point:
                ahead = (point + POINTS_AHEAD).clamp_max(count - 1)
                self.prefetcher.channels(self.field.at(channel), ahead, sum(vectors[-1]))
                self._visit_point(channel, vectors, first, point)
        for result in self.results.values():
            result.after_stores(first, count)

    def _visit_point(self, channel: Value, vectors: Spans, first: Value, point: Value) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        chunk = self.field.at(channel)
        sums = {c: [self.zeros(width) for _, width in vectors] for c in self.outputs}
        given = {
            c: [values.load(first, point, channel + start, width) for start, width in vectors]
            for c, values in self.given.items()
        }

        def use(first_tap: Index, sources: Sequence[Pointer]) -> None:
            taps = [[(s + at).load(width).to(spec.real) for at, width in vectors] for s in sources]
            for component, table in self.weights.items():
                for tap, pixels in enumerate(taps):
                    weight = table.at(first_tap + tap, point).load()
                    for variable, vector in zip(sums[component], pixels, strict=True):
                        variable.value += vector * weight
            for component, dots in self.dots.items():
                products = [lanes.multiply_and_fold(given[component], pixels) for pixels in taps]
                (dots + point * spec.taps + first_tap).accumulate(lanes.sum_each(products))

        def box_row(row: Index) -> list[Pointer]:
            start = chunk + origin + block.row_offsets[row]
            return [start + self.field.stride("axis0") * tap for tap in range(spec.row_taps)]

        origin = block.origins[point]
        for boxed in builder.either(origin >= 0):
            if boxed and spec.taps <= 8:  # All sums across lanes then share their shuffles.
                use(0, [source for row in range(spec.rows) for source in box_row(row)])
            elif boxed:
                for row in block.rows():
                    use(row * spec.row_taps, box_row(row))
            else:
                with builder.when(origin >= EDGE), builder.loop(0, spec.taps, spec.row_taps) as tap:
                    offsets = [
                        block.offsets.at(tap + t, point).load() for t in range(spec.row_taps)
                    ]
                    use(tap, [(chunk + at).where(at >= 0, self.padding) for at in offsets])
                for variable in (variable for each in sums.values() for variable in each):
                    variable.value = block.blanked(variable.value, origin)

        for component, variables in sums.items():
            for (start, _), variable in zip(vectors, variables, strict=True):
                self.results[component].store(first, point, channel + start, variable.value)
