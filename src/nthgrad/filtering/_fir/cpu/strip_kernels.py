"""FIR resampling straight from the image, with no padded copy.

A strip is a few results in a line, each a vector, that are summed at once so that their taps
share loads. The kernels differ in what the lanes run over:

- channels of a channels-last image, with strips along a row;
- small planes, which are transposed to that format and back;
- a row that is neither enlarged nor shrunk, with strips down the image.

Two tables say where each strip lies, one for each axis. The "along" table has an entry for each
strip of a line, and the "across" table has one for each line.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.values import LINE_BYTES, Index, Pointer, Value
from nthgrad._jit.numbers import I32, I64, Element
from nthgrad.filtering._fir.cpu import transpose


class Shape(NamedTuple):
    """A kind of strip, with code of its own. Its result i takes pixel `i · stride + tap`."""

    results: int
    stride: int
    taps: int
    pixels: range  # The others are padding.


class Spec(NamedTuple):
    source: Element
    target: Element
    filter: Element
    real: Element
    lanes: int
    shapes: tuple[Shape, ...]
    transposed: tuple[int, int] = (0, 0)  # Pixels of a plane that are read, and written, at once.


class _Entry(NamedTuple):
    """A row of either table. The offsets of one entry from each add up to a strip's."""

    source: Value
    target: Value
    filter: Value
    kind: Value  # Along: which shape. Across: how many taps meet the image.

    @staticmethod
    def of(axis: str, number: Value) -> "_Entry":
        row = number.builder.pointer(axis, I64) + number * len(_Entry._fields)
        return _Entry(*(row[column] for column in range(len(_Entry._fields))))


class _Tile(NamedTuple):
    source: Pointer
    target: Pointer
    filter: Pointer
    task: Value
    image: Value
    part: Value


def _tiles(builder: Builder, spec: Spec) -> Iterator[_Tile]:
    """Loop over this thread's share of the parts of every image of every group."""
    integer = builder.integer
    parts, images = integer("parts"), integer("images")
    with builder.tasks() as task, builder.share(task, integer("groups") * images * parts) as tile:
        group, image = tile // parts // images, tile // parts % images
        source, target = (
            builder.pointer(side, element)
            + (group * integer(f"{side}.group") + image * integer(f"{side}.image"))
            for side, element in (("source", spec.source), ("target", spec.target))
        )
        filter = builder.pointer("filter", spec.filter) + group * integer("filter.group")
        yield _Tile(source, target, filter, task, image, tile % parts)


def _span(axis: str, part: Value) -> tuple[Value, Value]:
    """Return the range of a table's entries that one part of an image covers."""
    size, count = (part.builder.integer(f"{axis} {name}") for name in ("part", "count"))
    return part * size, (part * size + size).clamp_max(count)


def write_channels(builder: Builder, spec: Spec) -> None:
    integer = builder.integer
    channels, bands = integer("channels"), integer("bands")
    for tile in _tiles(builder, spec):
        strips = _span("along", tile.part // bands)
        corner = _Entry.of("along", strips[0])
        with builder.loop(*_span("across", tile.part % bands)) as line:
            across, row = _Entry.of("across", line), integer("source.across")
            below = across.source + across.kind * row + corner.source
            next_source = _Prefetcher("source", tile.source + below)
            next_target = _Prefetcher("target", tile.target + (across.target + corner.target))
            with builder.loop(*strips) as strip:
                along = _Entry.of("along", strip)
                for shape in _shapes(spec, along):
                    with builder.loop(0, channels, spec.lanes) as channel:
                        next_source.advance(integer("new rows"), row)
                        next_target.advance()
                        # The last vector overlaps the one before it, and so needs no mask.
                        first = channel.clamp_max(channels - spec.lanes)
                        moved = tile._replace(
                            source=tile.source + first, target=tile.target + first
                        )
                        _sum_strip(spec, shape, moved, along, across, channels)


def write_planes(builder: Builder, spec: Spec) -> None:
    """Here an image is as many planes as there are lanes."""
    integer, width = builder.integer, spec.lanes
    read, written = spec.transposed
    for tile in _tiles(builder, spec):
        scratch = builder.pointer("scratch", spec.real) + tile.task * integer("scratch size")
        staged = tile._replace(source=scratch, target=scratch + integer("source.pixels") * width)
        last = integer("planes") - 1 - tile.image * width
        # Lanes past the last plane repeat it.
        sources, targets = (
            [start + last.clamp_max(lane) * integer(f"{side}.plane") for lane in range(width)]
            for side, start in (("source", tile.source), ("target", tile.target))
        )
        # Fetching in all three loops keeps the memory busy throughout.
        ahead = _Prefetcher("source", tile.source), _Prefetcher("target", tile.target)

        for pixel in _overlapping(integer("source.pixels"), read):
            _advance(ahead)
            vectors = transpose.load([plane + pixel for plane in sources], read, spec.real)
            for place, vector in enumerate(vectors):
                staged.source[(pixel + place) * width] = vector
        with builder.loop(0, integer("along count")) as strip:
            along = _Entry.of("along", strip)
            for shape in _shapes(spec, along):
                with builder.loop(0, integer("across count")) as line:
                    _advance(ahead)
                    _sum_strip(spec, shape, staged, along, _Entry.of("across", line), width)
        for pixel in _overlapping(integer("target.pixels"), written):
            _advance(ahead)
            results = staged.target + pixel * width
            vectors = [(results + place * width).load(width) for place in range(written)]
            transpose.store([plane + pixel for plane in targets], vectors)


def write_rows(builder: Builder, spec: Spec) -> None:
    """Here a line is a column of vectors."""
    integer = builder.integer
    length, pixel = integer("row length"), integer("source.across")
    for tile in _tiles(builder, spec):
        with builder.loop(*_span("along", tile.part)) as strip:
            along = _Entry.of("along", strip)
            ahead = (
                _Prefetcher("source", tile.source + along.source),
                _Prefetcher("target", tile.target + along.target),
            )
            for shape in _shapes(spec, along):
                with builder.loop(0, integer("across count")) as line:
                    _advance(ahead)
                    across = _Entry.of("across", line)
                    end = across.source + (across.kind - 1) * pixel + spec.lanes
                    for inside in builder.either((across.source >= 0) & (end <= length)):
                        limit = None if inside else length
                        _sum_strip(spec, shape, tile, along, across, integer("source.along"), limit)


def _overlapping(count: Value, step: int) -> Iterator[Value]:
    """Loop over whole steps. The last may overlap the one before it."""
    with count.builder.loop(0, count, step) as start:
        yield start.clamp_max(count - step)


def _shapes(spec: Spec, along: _Entry) -> Iterator[Shape]:
    for number, shape in enumerate(spec.shapes):
        with along.kind.builder.when(along.kind.eq(number)):
            yield shape


def _sum_strip(
    spec: Spec,
    shape: Shape,
    tile: _Tile,
    along: _Entry,
    across: _Entry,
    pixel_step: Index,
    row_length: Value | None = None,
) -> None:
    """With `row_length`, the lanes that lie outside the source's row are read as zeros."""
    builder = along.kind.builder
    integer = builder.integer
    sums = [Variable(builder.constant(0, spec.real, spec.lanes)) for _ in range(shape.results)]
    with builder.loop(0, across.kind) as line:
        taps = tile.filter + (along.filter + across.filter + line * integer("filter.across"))
        weights = [taps[integer("filter.along") * tap].to(spec.real) for tap in range(shape.taps)]
        offset, mask = across.source + line * integer("source.across"), None
        if row_length is not None:
            column = builder.vector(range(spec.lanes), I32) + offset.to(I32)
            mask = (column >= 0) & (column < row_length.to(I32))
        for pixel, uses in _uses(shape).items():
            address = tile.source + (along.source + offset) + pixel_step * pixel
            vector = address.load(spec.lanes) if mask is None else address.load_masked(mask)
            for result, tap in uses:
                sums[result].value += vector.to(spec.real) * weights[tap]
    results = tile.target + (along.target + across.target)
    for result, running in enumerate(sums):
        results[integer("target.along") * result] = running.value


def _uses(shape: Shape) -> dict[int, list[tuple[int, int]]]:
    """Return the results and taps that each source pixel takes part in."""
    uses = defaultdict(list)
    for result in range(shape.results):
        for tap in range(shape.taps):
            if (pixel := result * shape.stride + tap) in shape.pixels:
                uses[pixel].append((result, tap))
    return uses


class _Prefetcher:
    """Fetches the memory that is needed next in address order, a little with each strip."""

    def __init__(self, side: str, start: Pointer) -> None:
        self._start, self._step = start, start.builder.integer(f"{side}.prefetch")
        self._offset = Variable(start.builder.integer(f"{side}.ahead"))

    def advance(self, rows: Index = 1, row_step: Index = 0) -> None:
        builder, start = self._start.builder, self._start + self._offset.value
        self._offset.value += self._step
        with (
            builder.loop(0, rows) as row,
            builder.loop(0, self._step, LINE_BYTES * 8 // start.element.bits) as offset,
        ):
            (start + row * row_step + offset).prefetch(near=False)


def _advance(prefetchers: Iterable[_Prefetcher]) -> None:
    for prefetcher in prefetchers:
        prefetcher.advance()
