"""The kernel for every gradient but the field's: all that comes from reading taps.

A task is a run of points. It goes block by block, in three passes: locate the points; visit
their taps, to sum over taps (samples) and over channels (dots with the given jet); and turn
the dots into gradients in the position and directions.
"""

from nthgrad._jit import lanes
from nthgrad._jit.builder import Builder, Variable
from nthgrad._jit.values import Index, Value
from nthgrad.sampling._cpu.block import EDGE, Block, Table, channel_chunks, zeroed
from nthgrad.sampling._cpu.points import Motion, Points, total
from nthgrad.sampling._cpu.spec import CHUNK_VECTORS, RESULT, RUN, Array, Spec
from nthgrad.sampling._form import JET, Component, components, direction_names, is_positional

import os
_TABLE_BYTES = int(os.environ.get("TB", 16 << 10))
_MAXB = int(os.environ.get("MAXB", 256))
_MOST_UNROLLED_ROWS = 4


def write_read(builder: Builder, spec: Spec) -> None:
    reader = (_OverChannels if spec.form.channels_last else _OverPoints)(builder, spec)
    runs, points = builder.integer("runs"), builder.integer("points")
    with builder.tasks() as task:
        start = task % runs * RUN
        reader.run(task, task // runs, start, (start + RUN).clamp_max(points))


class _Reader:
    """A subclass visits the taps."""

    def __init__(self, builder: Builder, spec: Spec) -> None:
        self.builder, self.spec = builder, spec
        self.points = Points(builder, spec)
        self.width = self.points.width
        self.moved = [name for name in spec.wanted if is_positional(name)]
        self.outputs = components(spec.wanted, spec.form.dims)
        self.sampled = spec.alive(spec.wanted)
        # The position's gradient takes one more derivative; a direction's replaces one.
        self.dotted = spec.alive(spec.inputs, self.moved == ["position"]) if self.moved else []

        point_bytes = max(1, len(self.sampled) + len(self.dotted)) * spec.taps * spec.real.bits // 8
        size = min(_MAXB, max(self.width, 1 << (_TABLE_BYTES // point_bytes).bit_length() >> 1))
        self.block = Block(builder, spec, self.points.axes, size)
        self.weights = {c: Table(builder, spec.real, spec.taps, size) for c in self.sampled}
        self.arrays: dict[str, Array] = {}

    def run(self, task: Value, entry: Value, start: Value, stop: Value) -> None:
        builder, spec, block, dims = self.builder, self.spec, self.block, self.spec.form.dims
        self.arrays = {slot.name: Array(builder, spec, slot.name, entry) for slot in spec.slots}
        block.bind(self.arrays["field"])
        self.points.seek(entry, start)
        matrices = {
            name: [[zeroed(builder, spec, self.width) for _ in range(dims + 1)] for _ in range(dims)]
            for name in (self.moved if spec.form.source == "affine" else ())
        }
        with builder.loop(start, stop, block.size) as first:
            count = (stop - first).clamp_max(block.size)
            with builder.loop(0, count, self.width) as point:
                cells, motion = self.points.locate(first + point, count - point)
                block.place(point, count - point, cells, boxes=not spec.form.channels_last)
                for component, table in self.weights.items():
                    table.store(point, motion.tap_weights(component.axes))
                if self.moved:
                    saved = Table(builder, spec.real, len(motion.flat()), block.size)
                    saved.store(point, motion.flat())
                    self.clear_dots(point)
            if self.outputs or self.dotted:
                self.visit_taps(first, count)
            if self.moved:
                with builder.loop(0, count, self.width) as point:
                    slots = range(len(motion.flat()))
                    motion = motion.refilled([saved.at(s, point).load(self.width) for s in slots])
                    self._emit_gradients(first, point, count - point, motion, matrices)

        for name, matrix in matrices.items():  # One matrix for each task, for the caller to sum.
            sums = lanes.sum_each([entry.value for row in matrix for entry in row])
            (builder.pointer(RESULT + name, spec.real) + task * sums.width).store(sums)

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
                slope = slope.where(present, 0)
                for entry, coordinate in zip(row, (*motion.lattice, 1), strict=True):
                    entry.value += slope * coordinate

    def clear_dots(self, point: Value) -> None:
        raise NotImplementedError

    def load_dots(self, component: Component, point: Value) -> list[Value]:
        raise NotImplementedError

    def visit_taps(self, first: Value, count: Value) -> None:
        raise NotImplementedError


class _OverPoints(_Reader):
    """Lanes run over points, one channel after another."""

    def __init__(self, builder: Builder, spec: Spec) -> None:
        super().__init__(builder, spec)
        self.dots = {c: Table(builder, spec.real, spec.taps, self.block.size) for c in self.dotted}

    def clear_dots(self, point: Value) -> None:
        zero = self.builder.constant(0, self.spec.real, self.width)
        for table in self.dots.values():
            table.store(point, [zero] * self.spec.taps)

    def load_dots(self, component: Component, point: Value) -> list[Value]:
        return [self.dots[component].at(t, point).load(self.width) for t in range(self.spec.taps)]

    def visit_taps(self, first: Value, count: Value) -> None:
        builder = self.builder
        with (
            builder.loop(0, builder.integer("channels")) as channel,
            builder.loop(0, count, self.width) as point,
        ):
            self._visit_vector(channel, first, point, count - point)

    def _visit_vector(self, channel: Value, first: Value, point: Value, count: Value) -> None:
        builder, spec, block, width = self.builder, self.spec, self.block, self.width
        field = self.arrays["field"]
        plane = field.at(channel)
        sums = {component: zeroed(builder, spec, width) for component in self.outputs}
        given = {
            c: total(
                [self.arrays[c.name].load_points(channel, first + point, count, width, place)
                 for place in c.places]
            )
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
                for row in builder.each(spec.rows, unrolled=spec.rows <= _MOST_UNROLLED_ROWS):
                    start = plane + block.row_offsets[row]
                    if field.packing == "unit":
                        rows = [start + block.origins[point + lane] for lane in range(width)]
                        columns = lanes.load_columns(rows, spec.row_taps)
                    else:
                        step = field.stride("axis0")
                        columns = [(start + step * t).gather(origin) for t in range(spec.row_taps)]
                    for column, pixels in enumerate(columns):
                        use(row * spec.row_taps + column, pixels.to(spec.real))
            else:
                with builder.when((origin >= EDGE).any()), builder.loop(0, spec.taps) as tap:
                    offset = block.offsets.at(tap, point).load(width)
                    use(tap, plane.gather(offset.clamp_min(0)).to(spec.real).where(offset >= 0, 0))
                for variable in sums.values():
                    variable.value = block.blanked(variable.value, origin)

        for component, variable in sums.items():
            for place in component.places:
                destination = self.arrays[RESULT + component.name].at(channel, first + point, place)
                lanes.store_first(destination, variable.value, count)


class _OverChannels(_Reader):
    """Lanes run over adjacent channels, one point after another."""

    def __init__(self, builder: Builder, spec: Spec) -> None:
        super().__init__(builder, spec)
        # Here a point's dots are adjacent.
        self.dots = {c: builder.array(spec.real, spec.taps * self.block.size) for c in self.dotted}
        element = next(slot.element for slot in spec.slots if slot.name == "field")
        self.zeros = builder.array(element, CHUNK_VECTORS * self.width)
        self.zeros.clear(CHUNK_VECTORS * self.width)

    def clear_dots(self, point: Value) -> None:
        for dots in self.dots.values():
            (dots + point * self.spec.taps).clear(self.width * self.spec.taps)

    def load_dots(self, component: Component, point: Value) -> list[Value]:
        taps = self.spec.taps
        rows = [self.dots[component] + (point + lane) * taps for lane in range(self.width)]
        return lanes.load_columns(rows, taps)

    def visit_taps(self, first: Value, count: Value) -> None:
        for channel, vectors in channel_chunks(self.builder, self.spec):
            with self.builder.loop(0, count) as point:
                self._visit_point(channel, vectors, first, point)

    def _visit_point(
        self, channel: Value, vectors: list[tuple[int, int]], first: Value, point: Value
    ) -> None:
        builder, spec, block = self.builder, self.spec, self.block
        chunk = self.arrays["field"].at(channel)
        sums = {c: [zeroed(builder, spec, width) for _, width in vectors] for c in self.outputs}
        given = {
            c: [
                total([(self.arrays[c.name].at(channel, first + point, place) + start).load(width).to(spec.real)
                       for place in c.places])
                for start, width in vectors
            ]
            for c in self.dotted
        }
        group = spec.taps if spec.taps <= 8 else spec.row_taps
        groups = spec.taps // group
        origin = block.origins[point]
        for reaches in builder.either(origin >= EDGE):
            if not reaches:
                for variables in sums.values():
                    for variable in variables:
                        variable.value = block.blanked(variable.value, origin)
                continue
            for index in builder.each(groups, unrolled=groups <= _MOST_UNROLLED_ROWS):
                products: dict[Component, list[Value]] = {c: [] for c in self.dotted}
                for tap in (index * group + member for member in range(group)):
                    offset = block.offsets.at(tap, point).load()
                    source = (chunk + offset).where(offset >= 0, self.zeros)
                    pixels = [(source + start).load(width).to(spec.real) for start, width in vectors]
                    for component, table in self.weights.items():
                        weight = table.at(tap, point).load()
                        for variable, vector in zip(sums[component], pixels, strict=True):
                            variable.value += vector * weight
                    for component, values in given.items():
                        products[component].append(lanes.multiply_and_fold(values, pixels))
                for component, dots in self.dots.items():
                    (dots + point * spec.taps + index * group).accumulate(
                        lanes.sum_each(products[component])
                    )

        for component, variables in sums.items():
            for place in component.places:
                destination = self.arrays[RESULT + component.name].at(channel, first + point, place)
                for (start, _), variable in zip(vectors, variables, strict=True):
                    (destination + start).store(variable.value)
