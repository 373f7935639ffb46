"""Fetching taps before they are needed.

Even a slight rotation cuts across an image's rows, which the processor does not foresee.
"""

from nthgrad._jit import masks
from nthgrad._jit.builder import Builder, Variable
from nthgrad._jit.values import LINE_BYTES, Pointer, Value
from nthgrad.sampling._cpu.block import MOST_UNROLLED_ROWS, Block
from nthgrad.sampling._cpu.spec import Spec

_NEARBY_PIXELS = 8
_LANE_STEP = 4  # Nearby points share cache lines, so only some of them are followed.
_ROWS_AHEAD = 3  # Most warps sweep down the image.
POINTS_AHEAD = 12


class Prefetcher:
    def __init__(self, builder: Builder, spec: Spec, block: Block) -> None:
        self._builder, self._spec, self._block = builder, spec, block
        self._scattered = Variable(builder.index(0))

    def survey(self, point: Value) -> None:
        """Judge from a block's first vector of points whether neighbours read nearby pixels."""
        block = self._block
        with self._builder.when(point.eq(0)):
            origin = block.origins.load(block.width)
            gaps = origin - origin.shuffle([0, *range(block.width - 1)])
            nearby = block.strides[0] * _NEARBY_PIXELS
            jumps = masks.count(masks.pack((gaps > nearby) | (gaps < -nearby)))
            self._scattered.value = (jumps * 2 >= block.width).to(self._scattered.value.element)

    def plane(self, plane: Pointer, point: Value) -> None:
        """Fetch for a vector of points, in a plane that is visited soon."""
        block, spec = self._block, self._spec
        for scattered in self._builder.either(self._scattered.value > 0):
            if scattered and spec.rows <= MOST_UNROLLED_ROWS:
                with self._builder.loop(0, block.width) as each:
                    self._rows(plane + block.origins[point + each], near=False)
            elif not scattered and spec.form.dims == 2:
                for lane in range(0, block.width, _LANE_STEP):
                    self._below(plane + block.origins[point + lane])
            elif not scattered and spec.form.dims == 3:
                for lane in range(0, block.width, 2 * _LANE_STEP):
                    self._rows(plane + block.origins[point + lane], near=True)

    def channels(self, chunk: Pointer, point: Value, length: int) -> None:
        """Fetch for one point, `length` interleaved channels."""
        block, spec, line = self._block, self._spec, LINE_BYTES * 8 // chunk.element.bits
        for scattered in self._builder.either(self._scattered.value > 0):
            for offset in range(0, length, line):
                start = chunk + block.origins[point] + offset
                if scattered:
                    for column in range(spec.row_taps if length * 2 >= line else 1):
                        self._rows(start + block.strides[0] * column, near=False)
                elif spec.form.channels_last and spec.form.dims > 1:  # A staged sheet is warm.
                    self._below(start)

    def _rows(self, start: Pointer, *, near: bool) -> None:
        for row in self._block.rows():
            (start + self._block.row_offsets[row]).prefetch(near=near)

    def _below(self, start: Pointer) -> None:
        last_row = start + self._block.row_offsets[self._spec.rows - 1]
        (last_row + self._block.strides[1] * _ROWS_AHEAD).prefetch(near=False)
