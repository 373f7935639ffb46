"""Transposes between planes and interleaved channels.

With many contiguous channels, it pays to copy each sheet of the field to channels-last first:
a tap is then one vector instead of a load from every plane. Values cross over block by block.
"""

from collections.abc import Iterator, Sequence

from nthgrad._jit.llvm import transposes
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.plan import RESULT
from nthgrad.sampling._sample.cpu.spec import RUN, Array, Sheet, Spec
from nthgrad.sampling._sample.form import Component

PLANES = "planes"  # The name of the field, or of its gradient, as the caller sees it.
_PIXELS_AT_ONCE = 128


class Tile:
    """Interleaved storage for consecutive points of an array of planes."""

    def __init__(
        self, spec: Spec, planes: Array, places: Sequence[Sequence[int]], storage: Pointer
    ) -> None:
        self._planes, self._places, self.storage = planes, places, storage
        self._channels, self._width = spec.chunks.rest, planes.builder.target.lanes(spec.real)
        self._rows = min(self._channels, self._width)  # Transposed at once.

    def _pieces(
        self, channels: Index, count: Value
    ) -> Iterator[tuple[Value, Value, list[Pointer]]]:
        """Loop over the first row and point of each piece, with its vectors' places in the tile."""
        builder = self._planes.builder
        with (
            builder.loop(0, channels, self._rows) as row,
            builder.loop(0, count, self._width) as point,
        ):
            corner = self.storage + point * self._channels + row
            step = max(self._channels, self._width)
            yield row, point, [corner + vector * step for vector in range(self._rows)]

    def _prefetch(self, row: Value, point: Value) -> None:
        # There are too many streams here for the processor to follow.
        self._planes.at(row, point + _PIXELS_AT_ONCE, self._places[0]).prefetch(near=False)

    def read(self, channels: Value, first: Value, count: Value) -> None:
        """Fill in whole vectors of points. Rows past `channels` become zero."""
        for top, point, destinations in self._pieces(self._channels, count):
            vectors = []
            for row in (top + member for member in range(self._rows)):
                existing = row.clamp_max(channels - 1)
                self._prefetch(existing, first + point)
                vector = self._planes.load_points(
                    existing, first + point, count - point, self._places
                )
                vectors.append(vector.where(row < channels, 0))
            mixed = transposes.interleave_rows(vectors)
            for destination, vector in zip(destinations, mixed, strict=True):
                destination.store(vector)

    def write(self, channels: Value, first: Value, count: Value) -> None:
        for top, point, sources in self._pieces(channels, count):
            mixed = [source.load(self._width) for source in sources]
            vectors = transposes.interleave_rows(mixed, back=True)
            # Rows past `channels` go to the last one, before its own values do.
            for member, vector in reversed([*enumerate(vectors)]):
                row = (top + member).clamp_max(channels - 1)
                self._prefetch(row, first + point)
                self._planes.store_points(row, first + point, count - point, self._places, vector)


class Channels:
    """A block of one entry of a jet, addressed by point and then by channel."""

    def __init__(
        self, spec: Spec, array: Array, component: Component, sheet: Sheet, size: int
    ) -> None:
        self._array, self._places, self._sheet = array, component.places, sheet
        self._length, self._tile = spec.chunks.rest, None
        if array.packing != "interleaved":
            storage = array.builder.array(spec.real, size * spec.chunks.rest)
            self._tile = Tile(spec, array, self._places, storage)

    def before_loads(self, first: Value, count: Value) -> None:
        if self._tile:
            self._tile.read(self._sheet.channels, first, count)

    def load(self, first: Value, point: Value, channel: Value, width: int) -> Value:
        if self._tile:
            return (self._tile.storage + point * self._length + channel).load(width)
        return self._array.load_rows(channel, first + point, width, self._places)

    def store(self, first: Value, point: Value, channel: Value, vector: Value) -> None:
        if self._tile:
            (self._tile.storage + point * self._length + channel).store(vector)
        else:
            for place in self._places:
                self._array.at(channel, first + point, place).store(vector)

    def after_stores(self, first: Value, count: Value) -> None:
        if self._tile:
            self._tile.write(self._sheet.channels, first, count)


def write_transpose(builder: Builder, spec: Spec) -> None:
    """Copy the planes to the staged field, or the staged gradient to the planes."""
    inward = "field" in spec.inputs
    runs, pixels = builder.integer("pixel runs"), builder.integer("pixels")
    with builder.tasks() as task:
        sheet, start = Sheet.numbered(builder, task // runs), task % runs * RUN
        planes = Array(builder, spec, PLANES if inward else RESULT + PLANES, sheet)
        staged = Array(builder, spec, "field" if inward else RESULT + "field", sheet)
        stop = (start + RUN).clamp_max(pixels)
        with builder.loop(start, stop, _PIXELS_AT_ONCE) as first:
            tile = Tile(spec, planes, [()], staged.at(0) + first * spec.chunks.rest)
            move = tile.read if inward else tile.write
            move(sheet.channels, first, (stop - first).clamp_max(_PIXELS_AT_ONCE))
