"""Transposes between planes and interleaved channels.

With many contiguous channels, it pays to copy each sheet of the field to channels-last first:
a tap is then one vector instead of a load from every plane. Values cross over block by block.
"""

from collections.abc import Iterator, Sequence

from nthgrad._jit import lanes
from nthgrad._jit.builder import Builder
from nthgrad._jit.plan import RESULT
from nthgrad._jit.values import Index, Pointer, Value
from nthgrad.sampling._cpu.spec import RUN, Array, Sheet, Spec
from nthgrad.sampling._form import Component

PLANES = "planes"  # The name of the field, or of its gradient, as the caller sees it.
_ROWS_AT_ONCE = 4
_PIXELS_AT_ONCE = 128


class Tile:
    """Interleaved storage for consecutive points of an array of planes."""

    def __init__(
        self, spec: Spec, planes: Array, places: Sequence[Sequence[int]], storage: Pointer
    ) -> None:
        self._planes, self._places, self.storage = planes, places, storage
        self._channels, self._width = spec.chunks.rest, planes.builder.target.lanes(spec.real)

    def _pieces(
        self, channels: Index, first: Value, count: Value
    ) -> Iterator[tuple[Value, Value, list[Pointer]]]:
        """Loop over the first row and point of each piece, with its points' places in the tile."""
        builder = self._planes.builder
        with (
            builder.loop(0, channels, _ROWS_AT_ONCE) as row,
            builder.loop(0, count, self._width) as point,
        ):
            # There are too many streams here for the processor to follow.
            for member in range(_ROWS_AT_ONCE):
                self._planes.at(row + member, first + count + point, self._places[0]).prefetch(
                    near=False
                )
            corner = self.storage + point * self._channels + row
            yield row, point, [corner + lane * self._channels for lane in range(self._width)]

    def read(self, channels: Value, first: Value, count: Value) -> None:
        """Fill in whole vectors of points. Rows past `channels` become zero."""
        for row, point, destinations in self._pieces(self._channels, first, count):
            vectors = [
                self._planes.load_points(
                    row + member,
                    first + point,
                    (count - point).where(row + member < channels, 0),
                    self._places,
                )
                for member in range(_ROWS_AT_ONCE)
            ]
            lanes.store_columns(destinations, vectors)

    def write(self, channels: Value, first: Value, count: Value) -> None:
        for row, point, sources in self._pieces(channels, first, count):
            for member, vector in enumerate(lanes.load_columns(sources, _ROWS_AT_ONCE)):
                length = (count - point).where(row + member < channels, 0)
                self._planes.store_points(row + member, first + point, length, self._places, vector)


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
