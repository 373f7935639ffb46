"""The kernel that resamples up to three axes of a tile while it is in the cache.

They are called planes, rows and columns, outermost first. Each column may hold several channels.
Planes and rows are summed as whole vectors, straight from the input into a *line* of reals, which
also gets the boundary. The columns' matrix then acts on that line.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch

from nthgrad._jit.llvm import lanes, transposes
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import ELEMENTS, F32, F64, I32, I64, Element
from nthgrad._stencils.rounding import stored
from nthgrad.sampling._band.cpu.pieces import WORDS, Table

AXES = "plane", "row", "column"
OUTER_AXES = 3
VECTORS = 4  # Of a row, at a time.
_OUTER_WORDS = "", " step", " result step"
# The arguments, in order. The axes' come first. Then come the places in a thread's scratch memory.
_ARGUMENTS = (
    *(f"{axis} {word}" for axis in AXES for word in WORDS),
    *("line", "held rows", "term weights", "term offsets", "runs", "copies", "scratch bytes"),
    *("scratch", "data", "result", "channels", "pitch", "tiles", "tasks"),
    *(f"outer{axis}{word}" for axis in range(OUTER_AXES) for word in _OUTER_WORDS),
    "fill",
)
WORD_COUNT = len(_ARGUMENTS)


class Spec(NamedTuple):
    """
    Attributes:
        across: How the columns' matrix acts. "shift" is a correlation, and "pixels" has lanes
            over channels. With lanes over targets, "window" picks from two vectors, and "boxes"
            loads for each lane. "sparse" reads each tap from the input, and needs no line.
            "" means that there is no such matrix.
        taps: Of that matrix, if they are few.
        width: Of a vector of one column's channels. It holds them all, unless it is a whole one.
        rows_last: Whether the rows' matrix acts after the columns', and not before.
        is_local: Whether a pixel may be infinite, and so must not meet a weight of zero.
    """

    given: torch.dtype
    result: torch.dtype
    real: torch.dtype
    across: str
    taps: int
    width: int
    rows_last: bool
    is_local: bool
    truncates: bool


class _Axis:
    """An axis's table, for the piece that the tile has."""

    def __init__(self, builder: Builder, name: str, scratch: Value, real: Element) -> None:
        self._builder, self._name = builder, name
        self._address, self._held = scratch + self["table"], Variable(builder.index(-1))
        self.table = Table(self._address, self["piece"], self["room"], real)

    def __getitem__(self, what: str) -> Value:
        return self._builder.integer(f"{self._name} {what}")

    def turn_to(self, number: Value) -> None:
        with self._builder.when(self._held.value.ne(number)):
            arguments = self._builder.arguments_from(AXES.index(self._name) * len(WORDS))
            self._builder.call_kernel(self["kernel"], self._address, number, arguments)
            self._held.value = number
        self.start = number * self["piece"]
        self.lowest, self.places, self.targets = self.table.description()

    def first(self, target: Value) -> Value:
        return self.table.firsts[target].to(I64)

    def weight(self, target: Value, tap: Index) -> Pointer:
        return self.table.weights + (self["tap step"] * tap + self["target step"] * target)


_Term = Callable[[Value], tuple[Pointer, Value]]  # Gives a row and its weight.


class _Tile:
    def __init__(self, builder: Builder, spec: Spec, scratch: Value) -> None:
        self._builder, self._spec, self._real = builder, spec, ELEMENTS[spec.real]
        self._lanes = builder.target.lanes(self._real)
        self._channels = builder.integer("channels") if spec.width > 1 else builder.index(1)
        self.axes = [_Axis(builder, name, scratch, self._real) for name in AXES]
        self._line, self._held, self._weights = (
            Pointer.at(scratch + builder.integer(name), self._real)
            for name in ("line", "held rows", "term weights")
        )
        self._offsets, self._runs, self._copies = (
            Pointer.at(scratch + builder.integer(name), I64)
            for name in ("term offsets", "runs", "copies")
        )
        self._planned, self._run_count, self._copy_count = (
            Variable(builder.index(-1)) for _ in range(3)
        )
        self._fill, zero = (
            builder.integer("fill").view(F64).to(self._real),
            builder.constant(0, self._real),
        )
        self._terms, self._total, self._lost = map(Variable, (builder.index(0), zero, zero))

    def run(self, data: Pointer, result: Pointer) -> None:
        builder, (planes, _, columns) = self._builder, self.axes
        self._data, self._length = data, columns.targets * self._channels
        result += columns.start * self._channels
        with builder.when(self._planned.value.ne(columns.start)):
            self._planned.value = columns.start
            if self._spec.across == "sparse":
                self._list_taps()
            elif self._spec.across:
                self._plan_line()
        with builder.loop(0, planes.targets) as plane:
            to = result + (planes.start + plane) * planes["result step"]
            if self._spec.rows_last:
                self._columns_then_rows(plane, to)
            else:
                self._rows_then_columns(plane, to)

    def _rows_then_columns(self, plane: Value, to: Pointer) -> None:
        builder, rows = self._builder, self.axes[1]
        with builder.loop(0, rows.targets) as row:
            self._clear_terms()
            with builder.loop(0, rows["taps"]) as tap:
                self._add_terms(plane, rows.first(row) + tap, rows.weight(row, tap).load())
            self._across(to + (rows.start + row) * rows["result step"], True)

    def _columns_then_rows(self, plane: Value, to: Pointer) -> None:
        builder, rows, pitch = self._builder, self.axes[1], self._builder.integer("pitch")
        with builder.loop(0, rows.places) as place:
            self._clear_terms()
            self._add_terms(plane, place, builder.constant(1, self._real))
            self._across(self._held + place * pitch, False)
        with builder.loop(0, rows.targets) as row:
            top = self._held + rows.first(row) * pitch
            self._sum(
                rows["taps"],
                lambda tap: (top + tap * pitch, rows.weight(row, tap).load()),
                to + (rows.start + row) * rows["result step"],
                True,
            )

    def _clear_terms(self) -> None:
        self._terms.value, self._total.value, self._lost.value = 0, 0, 0

    def _add_terms(self, plane: Value, place: Value, weight: Value) -> None:
        """List the input's rows at one place, in each plane that a target reads."""
        builder, (planes, rows, _) = self._builder, self.axes
        row, first = rows.table.pixels[place], planes.first(plane)
        with builder.loop(0, planes["taps"]) as tap:
            layer, share = (
                planes.table.pixels[first + tap],
                weight * planes.weight(plane, tap).load(),
            )
            is_inside, count = (layer >= 0) & (row >= 0), self._terms.value
            self._offsets[count] = layer * planes["step"] + row * rows["step"]
            self._weights[count] = share
            self._terms.value = count + (is_inside & share.ne(0)).to(I64)
            self._total.value += share
            self._lost.value += share.where(~is_inside, 0)

    def _filled(self, weight: Value) -> Value:
        return (self._fill * weight).where(weight.ne(0), -0.0)

    def _sum_terms(self, start: Value, length: Value, to: Pointer, is_result: bool) -> None:
        origin = self._data + start
        self._sum(
            self._terms.value,
            lambda term: (origin + self._offsets[term], self._weights[term]),
            to,
            is_result,
            length,
            self._filled(self._lost.value),
        )

    def _sum(
        self,
        count: Index,
        term: _Term,
        to: Pointer,
        is_result: bool,
        length: Value | None = None,
        start: Value | None = None,
    ) -> None:
        """Store a weighted sum of rows."""
        builder, width = self._builder, self._lanes
        length = self._length if length is None else length
        start = builder.constant(-0.0, self._real) if start is None else start
        with builder.loop(0, length, VECTORS * width) as at:
            for vectors, is_whole in self._chunk(length - at):
                steps = range(0, vectors * width, width)
                masks = [None if is_whole else lanes.first(length - at - n, width) for n in steps]
                sums = [Variable(start.broadcast(width)) for _ in steps]
                with builder.loop(0, count) as number:
                    row, weight = term(number)
                    with builder.when(weight.ne(0)):
                        for total, step, mask in zip(sums, steps, masks, strict=True):
                            place = row + (at + step)
                            found = place.load(width) if mask is None else place.load_masked(mask)
                            total.value += found.to(self._real) * weight
                for total, step, mask in zip(sums, steps, masks, strict=True):
                    self._store(to + (at + step), total.value, mask, is_result)

    def _chunk(self, left: Value) -> Iterator[tuple[int, bool]]:
        """Branch on the vectors that a row's next chunk needs, and on whether they are whole."""
        for is_whole in self._builder.either(left >= VECTORS * self._lanes):
            for is_long in [True] if is_whole else self._builder.either(left > 2 * self._lanes):
                yield VECTORS if is_long else 2, is_whole

    def _store(self, to: Pointer, vector: Value, mask: Value | None, is_result: bool) -> None:
        if is_result:
            vector = stored(vector, self._spec.result, self._spec.truncates)
        if mask is not None:
            to.store_masked(vector, mask)
        else:
            to.store(vector)

    def _across(self, to: Pointer, is_result: bool) -> None:
        """Sum the listed rows, and apply the columns' matrix."""
        columns, channels, across = self.axes[2], self._channels, self._spec.across
        if not across:
            self._sum_terms(columns.start, self._length, to, is_result)
            return
        if across == "sparse":
            self._from_input(to, is_result)
            return
        self._fill_line()
        if across == "shift":
            weights = columns.table.weights
            self._sum(
                columns["taps"], lambda t: (self._line + t * channels, weights[t]), to, is_result
            )
        elif across != "pixels":
            self._over_targets(to, is_result)
        elif is_result:
            self._over_channels(self._held)
            self._sum(1, lambda _: (self._held, self._builder.constant(1, self._real)), to, True)
        else:
            self._over_channels(to)

    def _plan_line(self) -> None:
        """Sort the places into runs of pixels that are to be summed, and copies within the line.

        The fill is copied from just before the line.
        """
        builder, columns, channels = self._builder, self.axes[2], self._channels
        runs, copies = self._runs, self._copies
        low = (-columns.lowest).clamp_min(0).clamp_max(columns.places)
        high = (columns["source"] - columns.lowest).clamp_min(low).clamp_max(columns.places)
        runs[0], runs[1], runs[2] = low, columns.lowest + low, high - low
        self._run_count.value, self._copy_count.value = 1, 0
        with builder.loop(0, columns.places - (high - low)) as number:
            place = number.where(number < low, number + (high - low))
            pixel = columns.table.pixels[place]
            twin = pixel - columns.lowest
            for is_copy in builder.either((pixel < 0) | (twin >= low) & (twin < high)):
                if is_copy:
                    with builder.loop(0, channels) as channel:
                        pair = copies + self._copy_count.value * 2
                        pair[0] = place * channels + channel
                        pair[1] = (twin * channels + channel).where(pixel >= 0, -1)
                        self._copy_count.value += 1
                    continue
                last = runs + (self._run_count.value - 1) * 3
                for goes_on in builder.either(
                    (last[0] + last[2]).eq(place) & (last[1] + last[2]).eq(pixel)
                ):
                    if goes_on:
                        last[2] += 1
                    else:
                        last[3], last[4], last[5] = place, pixel, 1
                        self._run_count.value += 1

    def _fill_line(self) -> None:
        builder, channels, line = self._builder, self._channels, self._line
        with builder.loop(0, self._run_count.value * 3, 3) as at:
            place, pixel, length = (self._runs[at + word] * channels for word in range(3))
            self._sum_terms(pixel, length, line + place, False)
        line[-1] = self._filled(self._total.value)
        with builder.loop(0, self._copy_count.value * 2, 2) as at:
            line[self._copies[at]] = line[self._copies[at + 1]]

    def _list_taps(self) -> None:
        """List each tap's offset in a row, as the weights are listed. None of them is the fill."""
        builder, columns = self._builder, self.axes[2]
        offsets = Pointer(builder, I32, self._copies.ref)
        with builder.loop(0, columns["taps"]) as tap:
            own = offsets + tap * columns["piece"]
            with builder.loop(0, columns.targets + self._lanes) as target:
                first = columns.first(target.clamp_max(columns.targets - 1))
                own[target] = columns.table.pixels[first + tap] * self._channels

    def _from_input(self, to: Pointer, is_result: bool) -> None:
        builder, columns, channels = self._builder, self.axes[2], self._channels
        offsets, is_planar = Pointer(builder, I32, self._copies.ref), self._spec.width == 1
        width = self._lanes if is_planar else self._spec.width
        with (
            builder.loop(0, columns.targets, width if is_planar else 1) as target,
            builder.loop(0, channels, width) as channel,
        ):
            mask = lanes.first(columns.targets - target if is_planar else channels - channel, width)
            total = Variable(self._filled(self._lost.value).broadcast(width))
            with builder.loop(0, self._terms.value) as term:
                row, share = self._data + self._offsets[term], self._weights[term]
                for tap in self._each_tap():
                    at = columns["piece"] * tap + target
                    if is_planar:
                        ((pixels,),) = transposes.gather_boxes([row], offsets + at, width, 1)
                        weight = (columns.table.weights + at).load(width) * share
                    else:
                        pixels = (row + offsets[at] + channel).load_masked(mask)
                        weight = (columns.table.weights[at] * share).broadcast(width)
                    self._add(total, weight, pixels.to(self._real))
            self._store(to + (target * channels + channel), total.value, mask, is_result)

    def _add(self, total: Variable, weight: Value, pixels: Value) -> None:
        found = total.value + pixels * weight
        is_local = self._spec.is_local and self._spec.taps != 1
        total.value = found.where(weight.ne(0), total.value) if is_local else found

    def _each_tap(self) -> Iterator[Index]:
        if self._spec.taps:
            yield from range(self._spec.taps)
        else:
            with self._builder.loop(0, self.axes[2]["taps"]) as tap:
                yield tap

    def _over_channels(self, to: Pointer) -> None:
        """A vector may run on into the next pixel, which overwrites that part."""
        builder, columns, width = self._builder, self.axes[2], self._spec.width
        with builder.loop(0, columns.targets) as target:
            first, weights = columns.first(target), columns.table.weights + target
            is_one = width < self._lanes
            with nullcontext(0) if is_one else builder.loop(0, self._channels, width) as channel:
                total = Variable(builder.constant(-0.0, self._real, width))
                for tap in self._each_tap():
                    pixels = (self._line + ((first + tap) * self._channels + channel)).load(width)
                    self._add(total, weights[columns["piece"] * tap].broadcast(width), pixels)
                (to + (target * self._channels + channel)).store(total.value)

    def _over_targets(self, to: Pointer, is_result: bool) -> None:
        builder, columns, width = self._builder, self.axes[2], self._lanes
        with builder.loop(0, columns.targets, width) as at:
            total, firsts = (
                Variable(builder.constant(-0.0, self._real, width)),
                columns.table.firsts,
            )
            for tap, pixels in self._taps_of(firsts + at):
                weights = columns.table.weights + (columns["piece"] * tap + at)
                self._add(total, weights.load(width), pixels)
            for is_whole in builder.either(columns.targets - at >= width) if is_result else [True]:
                mask = None if is_whole else lanes.first(columns.targets - at, width)
                self._store(to + at, total.value, mask, is_result)

    def _taps_of(self, firsts: Pointer) -> Iterator[tuple[Index, Value]]:
        """Go through the taps of a vector of targets, with their pixels."""
        builder, width, taps = self._builder, self._lanes, self.axes[2]["taps"]
        if self._spec.across == "window":
            lowest = firsts[0].clamp_max(firsts[width - 1])
            picks = firsts.load(width) - lowest
            picks = picks if self._real == F32 else picks.to(I64)
            for tap in self._each_tap():
                window = self._line + lowest + tap
                yield tap, window.load(width).pick(picks, (window + width).load(width))
        elif self._spec.taps:
            yield from enumerate(
                transposes.gather_boxes([self._line], firsts, width, self._spec.taps)[0]
            )
        else:
            group = lanes.BLOCK_BITS // self._real.bits
            whole = taps // group * group
            for low, high, step in (builder.index(0), whole, group), (whole, taps, 1):
                with builder.loop(low, high, step) as start:
                    (found,) = transposes.gather_boxes([self._line + start], firsts, width, step)
                    yield from ((start + tap, pixels) for tap, pixels in enumerate(found))


def write_tiles(builder: Builder, spec: Spec) -> None:
    for name in _ARGUMENTS:
        builder.integer(name)
    data = builder.pointer("data", ELEMENTS[spec.given])
    result = builder.pointer("result", ELEMENTS[spec.result])
    with builder.tasks() as thread:
        scratch = builder.integer("scratch") + thread * builder.integer("scratch bytes")
        tile = _Tile(builder, spec, scratch)
        with builder.share(thread, builder.integer("tiles")) as number:
            origin, to = data, result
            # The pieces change least often, since each change lists a table.
            for axis in range(OUTER_AXES):
                length = builder.integer(f"outer{axis}")
                origin += number % length * builder.integer(f"outer{axis} step")
                to += number % length * builder.integer(f"outer{axis} result step")
                number //= length
            for own in tile.axes:
                own.turn_to(number % own["pieces"])
                number //= own["pieces"]
            tile.run(origin, to)
