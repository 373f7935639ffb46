"""The FIR form's tile kernels, which take any factors, filter and memory format.

A tile of the source is copied to scratch memory, zero-padded and split by phase along both
axes. Each phase of the target is then a sum of shifted copies of those flat arrays, whatever
the factors and the memory format, and is interleaved on its way out.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import F64, I64, Element, total

VECTORS = 8  # Summed at once, to hide the multiply-add's latency.
MOST_WAYS = 4  # More phases than this are not worth a shuffle.


class Side(NamedTuple):
    element: Element
    ways: int  # How many phases a row is shuffled into; 0 moves it pixel by pixel.


class Spec(NamedTuple):
    source: Side
    target: Side
    filter: Element
    real: Element
    run: int  # The taps come in runs of this many, each `spacing` after the one before.


def write_resample(builder: Builder, spec: Spec) -> None:
    width, spacing = builder.target.lanes(spec.real), builder.integer("spacing")
    for tile in _tiles(builder, spec):
        tile.source.read()
        weights = tile.scratch + builder.integer("weights")
        filter = builder.pointer("filter", spec.filter) + tile.group * builder.integer("filter.0")
        with builder.loop(0, builder.integer("tap count")) as tap:
            weights[tap] = filter[tile.filter_offset(tap)]
        for phase, first, end in tile.phases():
            with (
                builder.loop(0, tile.length, spacing * VECTORS) as band,
                builder.loop(band, band + builder.integer("span"), width) as start,
            ):
                sums = [Variable(builder.constant(0, spec.real, width)) for _ in range(VECTORS)]
                with builder.loop(first, end, spec.run) as tap:
                    run = [weights[tap + place] for place in range(spec.run)]
                    _add_run(sums, run, tile.shifted(tap) + start, spacing)
                for vector, running in enumerate(sums):
                    (phase + start + spacing * vector).store(running.value)
        tile.target.write()


def _add_run(sums: list[Variable], run: list[Value], source: Pointer, spacing: Value) -> None:
    """Add run[j] · source[(i + j) · spacing] to sums[i], with one load for each i + j."""
    for line in range(len(sums) + len(run) - 1):
        pixels = (source + spacing * line).load(sums[0].value.width)
        for place, weight in enumerate(run):
            if 0 <= line - place < len(sums):
                sums[line - place].value += pixels * weight


def write_correlate(builder: Builder, spec: Spec) -> None:
    """The filter's gradient, as one partial sum for each task."""
    width, size = builder.target.lanes(spec.real), builder.integer("filter size")
    partials = builder.pointer("partials", F64)

    def partial(group: Value, task: Value) -> Pointer:
        return partials + (group * builder.integer("tasks") + task) * size

    with builder.tasks() as task, builder.loop(0, builder.integer("groups")) as group:
        partial(group, task).clear(size)
    for tile in _tiles(builder, spec):
        tile.source.read()
        tile.target.read()
        for phase, first, end in tile.phases():
            with builder.loop(first, end) as tap:
                running = Variable(builder.constant(0, spec.real, width))
                with builder.loop(0, tile.length, width) as start:
                    given = (phase + start).load(width)
                    # The margins are zero, and must not meet an infinite pixel or stale memory.
                    counts = given.ne(0) & lanes.first(tile.length - start, width)
                    running.value += (given * (tile.shifted(tap) + start).load(width)).where(
                        counts, 0
                    )
                entry = partial(tile.group, tile.task) + tile.filter_offset(tap)
                entry.accumulate(lanes.sum_each([running.value])[0].to(F64))


def _tiles(builder: Builder, spec: Spec) -> Iterator["_Tile"]:
    with builder.tasks() as task, builder.share(task, builder.integer("tiles")) as number:
        yield _Tile(builder, spec, task, number)


class _Tile:
    """Counts in blocks: each has one pixel of every phase."""

    def __init__(self, builder: Builder, spec: Spec, task: Value, number: Value) -> None:
        self._builder, self.task = builder, task
        self.scratch = builder.pointer("scratch", spec.real) + task * builder.integer(
            "scratch size"
        )
        place = {}
        for axis in ("x", "y", "channel", "entry"):
            count = builder.integer(f"{axis} count")
            place[axis], number = number % count, number // count
        self.group = place["group"] = number
        corner, extent = {}, {}
        for axis in "yx":
            size = builder.integer(f"{axis} tile")
            corner[axis] = place[axis] * size
            extent[axis] = (builder.integer(f"{axis} blocks") - corner[axis]).clamp_max(size)
        self.length = extent["y"] * builder.integer("pitch")
        self.source = _Window(builder, "source", spec.source, self.scratch, place, corner, extent)
        self.target = _Window(builder, "target", spec.target, self.scratch, place, corner, extent)

    def phases(self) -> Iterator[tuple[Pointer, Value, Value]]:
        """Loop over the target's phases: each one's array, and its range of taps."""
        builder, bounds = self._builder, self._builder.pointer("bounds", I64)
        with builder.loop(0, builder.integer("phase count")) as phase:
            yield self.target.phase(phase), bounds[phase], bounds[phase + 1]

    def shifted(self, tap: Value) -> Pointer:
        return self.source.phase(0) + self._builder.pointer("taps", I64)[tap * 2]

    def filter_offset(self, tap: Value) -> Value:
        return self._builder.pointer("taps", I64)[tap * 2 + 1]


class _Window:
    """The part of an image that a tile covers, and its phases in scratch memory."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        side: Side,
        scratch: Pointer,
        place: dict[str, Value],
        corner: dict[str, Value],
        extent: dict[str, Value],
    ) -> None:
        self._builder, self._name, self._ways, self._extent = builder, name, side.ways, extent
        self._start, self._real = scratch + self._integer("scratch"), scratch.element
        self._width = builder.target.lanes(self._real)
        steps = [place[axis] * self._integer(axis) for axis in ("group", "entry", "channel")]
        self._image = builder.pointer(name, side.element) + total(steps)
        self._origin = {
            axis: corner[axis] * self._integer(f"{axis} phases") + self._integer(f"{axis} origin")
            for axis in "yx"
        }

    def _integer(self, name: str) -> Value:
        return self._builder.integer(f"{self._name}.{name}")

    def phase(self, number: Index) -> Pointer:
        return self._start + self._integer("phase size") * number

    def _vectors(self, span: Value) -> Iterator[tuple[Pointer, Value, Value, list[Pointer]]]:
        """Loop over vectors of the image, for `span` blocks of each row.

        Yields a vector's address, the range of its lanes that exist, and where its phases go.
        """
        builder, unit, ways = self._builder, self._builder.integer("unit"), self._ways or 1
        across, down = self._integer("x phases"), self._integer("y phases")
        with (
            builder.loop(0, self._extent["y"] + self._integer("y halo")) as block,
            builder.loop(0, down) as phase,
        ):
            y = self._origin["y"] + block * down + phase
            row = self._image + y * self._integer("row")
            end = (self._integer("x length") * unit).where(
                (y >= 0) & (y < self._integer("y length")), 0
            )
            staged = self.phase(phase * across) + block * builder.integer("pitch")
            for first, count, pieces in self._pieces(staged, span):
                stop = (first + count * ways).clamp_max(end)
                with builder.loop(0, count, self._width) as step:
                    at = first + step * ways
                    (row + at + self._integer("ahead")).prefetch_range(self._width * ways)
                    yield row + at, -at, stop - at, [piece + step for piece in pieces]

    def _pieces(self, staged: Pointer, span: Value) -> Iterator[tuple[Value, Value, list[Pointer]]]:
        """Cut a row into stretches: (first element, length in each phase, their places)."""
        builder, unit, size = (
            self._builder,
            self._builder.integer("unit"),
            self._integer("phase size"),
        )
        if self._ways:
            yield (
                self._origin["x"] * unit,
                span * unit,
                [staged + size * w for w in range(self._ways)],
            )
            return
        across = self._integer("x phases")
        with builder.loop(0, span) as block, builder.loop(0, across) as phase:
            x = self._origin["x"] + block * across + phase
            yield x * unit, unit, [staged + size * phase + block * unit]

    def read(self) -> None:
        """Fill whole rows of scratch memory. Only the source has a halo; the target gets zeros."""
        builder, ways = self._builder, self._ways or 1
        span = self._extent["x"] + self._integer("x halo")
        if self._name == "target":
            self._start.clear(self._integer("phase size") * builder.integer("phase count"))
        for address, low, high, places in self._vectors(span):
            parts = lanes.load_interleaved(address, low, high, self._width, ways)
            for place, part in zip(places, parts, strict=True):
                place.store(part)

    def write(self) -> None:
        for address, _, high, places in self._vectors(self._extent["x"]):
            lanes.store_interleaved(address, [place.load(self._width) for place in places], high)
