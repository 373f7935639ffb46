"""Fetching memory before a kernel needs it, a few cache lines at a time.

Even a slight rotation cuts across an image's rows, which the processor does not foresee.
"""

from nthgrad._jit.llvm.chunks import Spans
from nthgrad._jit.llvm.values import LINE_BYTES, Value
from nthgrad.sampling._sample.cpu.block import Block
from nthgrad.sampling._sample.cpu.spec import RUN, STREAM_AHEAD, Array, Sheet, Spec
from nthgrad.sampling._sample.form import Component

_ROWS_AHEAD = 4
_LANE_STEP = 8  # Nearby points share cache lines, so only some of them are followed.


class Prefetcher:
    """For a kernel whose lanes run over points. `field` names the field, or its gradient."""

    def __init__(
        self, spec: Spec, block: Block, sheet: Sheet, field: str, jet: dict[Component, str]
    ) -> None:
        self._builder = builder = block.builder
        self._spec, self._block = spec, block
        self._fetch = spec.read_fetch if field == "field" else spec.splat_fetch
        following = sheet.following()
        self._field = Array(builder, spec, field, following if self._fetch == "next" else sheet)
        # In a short sheet there is no room to run ahead, so the next sheet's jet is fetched.
        is_long = builder.integer("points") > RUN
        later = Sheet(
            *(own.where(is_long, other) for own, other in zip(sheet, following, strict=True))
        )
        self._ahead = builder.index(STREAM_AHEAD).where(is_long, 0)
        self._jet = [(Array(builder, spec, name, later), c) for c, name in jet.items()]

    def taps(self, point: Value) -> None:
        """Fetch for a vector of points that has just been placed."""
        block, plane = self._block, self._field.at(0)
        if self._fetch == "taps":
            with self._builder.loop(0, block.width, self._spec.row_taps) as lane:
                corner = plane + block.starts.at(0, point + lane).load()
                for row in block.rows():
                    (corner + block.row_offset(row)).prefetch(near=False)

    def plane(self, channel: Value, first: Value, point: Value) -> None:
        """Fetch for one channel of a vector of points."""
        builder, spec, block = self._builder, self._spec, self._block
        plane = self._field.at(channel)
        if self._fetch == "next":
            line = LINE_BYTES * 8 // self._field.element.bits
            # The vectors share the plane evenly. The argument counts pixels, times 65,536.
            share = plane + ((first + point) * builder.integer("pixels a point") >> 16)
            share.prefetch(near=False)
            with builder.loop(1, builder.integer("lines a vector")) as number:
                (share + number * line).prefetch(near=False)
        elif self._fetch == "below" and spec.form.dims > 1:
            ahead = self._field.stride("axis1") * _ROWS_AHEAD
            row = plane + block.row_offset(spec.rows - 1) + ahead
            for lane in range(0, block.width, _LANE_STEP):
                (row + block.starts.at(0, point + lane).load()).prefetch(near=False)
        if self._fetch in ("next", "below"):
            for array, component in self._jet:
                array.at(channel, first + point + self._ahead, component.axes).prefetch(near=False)


def fetch_channels(
    spec: Spec, block: Block, field: Array, point: Value, channel: Value, vectors: Spans
) -> None:
    """Fetch for one point, in a kernel whose lanes run over channels."""
    if "below" in (spec.read_fetch, spec.splat_fetch) and spec.form.dims > 1:
        below = block.channels(spec.taps - 1, point, channel) + field.stride("axis1") * _ROWS_AHEAD
        below.prefetch_range(sum(vectors[-1]))
