"""The kernel for the plain samples of a cubic mode in a volume, which has 64 taps a point.

A row of four taps is one load. A point's sixteen rows are summed as they lie, with the weights
along y and z. Only that sum is turned to have a point in each lane, for the weights along x.
"""

import functools
import math
import operator

from nthgrad._jit.llvm import transposes
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.values import Pointer, Value
from nthgrad._jit.numbers import I32, total
from nthgrad._jit.plan import RESULT
from nthgrad.sampling._sample.cpu import footprint
from nthgrad.sampling._sample.cpu.block import Table
from nthgrad.sampling._sample.cpu.points import Points
from nthgrad.sampling._sample.cpu.spec import RUN, Array, Sheet, Spec

_SIDE, _BLOCK = 4, 128


def suits(spec: Spec) -> bool:
    is_plain = spec.wanted == ["value"] and {*spec.inputs} == {"position", "field"}
    return is_plain and (spec.side, spec.form.dims) == (_SIDE, 3) and not spec.merged


def write(builder: Builder, spec: Spec) -> None:
    runs, points = builder.integer("runs"), Points(builder, spec)
    with builder.tasks() as task:
        sheet, start = Sheet.numbered(builder, task // runs), task % runs * RUN
        rows = _Rows(spec, points, Array(builder, spec, "field", sheet))
        result = Array(builder, spec, RESULT + "value", sheet)
        stop = (start + RUN).clamp_max(builder.integer("points"))
        points.seek(sheet, start)
        with builder.loop(start, stop, _BLOCK) as first:
            count = (stop - first).clamp_max(_BLOCK)
            with builder.loop(0, count, points.width) as point:
                rows.place(first, point, count)
                points.prefetch(first + point)
            with builder.loop(0, sheet.channels) as channel:
                rows.sum_rows(
                    channel,
                    builder.index(0),
                    (count + points.width - 1) // points.width * points.width,
                )
                with builder.loop(0, count, points.width) as point:
                    samples = rows.samples(channel, point)
                    result.store_points(channel, first + point, count - point, [()], samples)


class _Rows:
    """The tables of a block of points."""

    def __init__(self, spec: Spec, points: Points, field: Array) -> None:
        self._builder = builder = field.builder
        self._spec, self._points, self._field, self._width = spec, points, field, points.width
        self._weights = [Table(builder, spec.real, _SIDE, _BLOCK) for _ in range(3)]
        self._counts = [Table(builder, I32, _SIDE, _BLOCK) for _ in range(3)]
        self._starts = builder.array(spec.offset, _BLOCK)
        self._blanks = builder.array(spec.real, _BLOCK)  # Zero, or NaN without a position.
        self._sums = builder.array(spec.real, _SIDE * _BLOCK)

    def place(self, first: Value, point: Value, count: Value) -> None:
        builder, offset = self._builder, self._spec.offset
        cells, motion = self._points.locate(first + point, count - point)
        defined = functools.reduce(operator.and_, [cell.defined for cell in cells])
        (self._blanks + point).store(cells[0].first.like(0).where(defined, math.nan))
        steps = []
        for number, (axis, cell) in enumerate(zip(self._points.axes, cells, strict=True)):
            weights = [cell.fraction.like(w) for w in motion.mode.weights(cell.fraction, 0)]
            table, counts = self._weights[number], self._counts[number]
            start = Variable(cell.first.like(0).to(offset))
            is_inside = (cell.first >= 0) & (cell.first + _SIDE <= axis.size) & cell.defined
            for are_inside in builder.either(is_inside.all()):
                if are_inside:
                    start.value = cell.first.to(offset)
                    table.store(point, weights)
                    counts.store(point, [is_inside.like(1).to(I32)] * _SIDE)
                    continue
                with builder.exact():
                    (start.value,), masks, places = footprint.as_box(axis, cell.first, offset, None)
                moved = zip(footprint.moved(weights, places), masks, strict=True)
                table.store(point, [weight.where(mask, 0) for weight, mask in moved])
                counts.store(point, [mask.to(I32) for mask in masks])
            steps.append(
                start.value * builder.index(self._field.stride(f"axis{number}")).to(offset)
            )
        (self._starts + point).store(total(steps))

    def sum_rows(self, channel: Value, start: Value, stop: Value, masked: bool = False) -> None:
        field, real = self._field, self._spec.real
        with self._builder.loop(start, stop) as point:

            def weighted(axis: int, rows: list[Value]) -> Value:
                for tap in range(_SIDE * masked):
                    counts = self._counts[axis].at(tap, point).load().broadcast(_SIDE)
                    rows[tap] = rows[tap].where(counts.ne(0), 0)
                weights = [self._weights[axis].at(tap, point).load() for tap in range(_SIDE)]
                return total([row * weight for row, weight in zip(rows, weights, strict=True)])

            def layer(corner: Pointer) -> Value:
                lines = [corner + y * field.stride("axis1") for y in range(_SIDE)]
                return weighted(1, [line.load(_SIDE).to(real) for line in lines])

            box = field.at(channel) + self._starts[point]
            layers = [layer(box + z * field.stride("axis2")) for z in range(_SIDE)]
            (self._sums + point * _SIDE).store(weighted(2, layers))

    def samples(self, channel: Value, point: Value) -> Value:
        # A pixel that does not count has a weight of zero, which is enough unless it is not finite.
        found = Variable(self._along_x(point))
        with self._builder.when(~(found.value.abs() < math.inf).all()):
            self.sum_rows(channel, point, point + self._width, masked=True)
            found.value = self._along_x(point, masked=True)
        return found.value + (self._blanks + point).load(self._width)

    def _along_x(self, point: Value, masked: bool = False) -> Value:
        rows = [self._sums + (point + lane) * _SIDE for lane in range(self._width)]
        terms = []
        for tap, column in enumerate(transposes.load_columns(rows, _SIDE)):
            counts = self._counts[0].at(tap, point).load(self._width)
            column = column.where(counts.ne(0), 0) if masked else column
            terms.append(column * self._weights[0].at(tap, point).load(self._width))
        return total(terms)
