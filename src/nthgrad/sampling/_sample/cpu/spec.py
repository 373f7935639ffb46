"""What a sampling kernel is specialised on, and how it addresses its tensors."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from nthgrad._core.operands import directions
from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.chunks import Chunks
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import I64, Element, total
from nthgrad._jit.plan import RESULT, inputs_and_wanted
from nthgrad.sampling._sample.form import (
    Component,
    Form,
    components,
    is_positional,
)

# A task of the reading kernel. Fixed, so that sums do not depend on the number of threads.
RUN = 2048

# Tensors of points are fetched this many points early.
STREAM_AHEAD = 512

# Which pixels to fetch early: all of the "next" sheet's; those a few rows "below" the taps, since
# most warps sweep down the image; or a block's own "taps", before any of them is read.
Fetch = Literal["nothing", "next", "below", "taps"]


class Slot(NamedTuple):
    """A tensor argument. Its lengths and strides arrive at run time."""

    name: str
    element: Element
    # "unit": points, or a field's x, are adjacent. "interleaved": coordinates or channels are.
    packing: str


class Spec(NamedTuple):
    form: Form
    slots: tuple[Slot, ...]
    real: Element  # Of coordinates and sums.
    offset: Element  # Of positions inside one batch entry of the field.
    chunks: Chunks  # Of the channels, where lanes run over them.
    boxed: bool  # Whether a point's taps are taken as one box of adjacent pixels.
    merged: bool  # Whether the whole batch's points are taken as one sheet's.
    read_fetch: Fetch
    splat_fetch: Fetch

    @property
    def over_channels(self) -> bool:
        return any(self.chunks)

    @property
    def inputs(self) -> list[str]:
        return inputs_and_wanted([slot.name for slot in self.slots])[0]

    @property
    def wanted(self) -> list[str]:
        return inputs_and_wanted([slot.name for slot in self.slots])[1]

    @property
    def row_taps(self) -> int:
        return self.form.interpolation.taps

    @property
    def taps(self) -> int:
        return self.form.taps

    @property
    def rows(self) -> int:
        return self.taps // self.row_taps

    @property
    def side(self) -> int:
        """The side of the boxes that a point's taps are taken in. A lone tap is a box of side 1."""
        return self.row_taps if self.boxed else 1

    @property
    def boxes(self) -> int:
        return 1 if self.boxed else self.taps

    @property
    def is_light(self) -> bool:
        """Whether the kernel is small enough to hold second copies of its code for easy cases."""
        return is_light(self.form, self.inputs + self.wanted)

    @property
    def moved(self) -> list[str]:
        """The wanted gradients that have the position's shape."""
        return [name for name in self.wanted if is_positional(name)]

    @property
    def dotted(self) -> list[Component]:
        """The given entries of the jet that those gradients need."""
        # The position's gradient takes one more derivative; a direction's replaces one.
        return self.alive(self.inputs, self.moved == ["position"]) if self.moved else []

    def alive(self, names: Sequence[str], more_directions: int = 0) -> list[Component]:
        """Return the jet's entries in `names` that the directions do not reduce to zero."""
        count = len(directions(self.inputs)) + more_directions
        return [
            component
            for component in components(names, self.form.dims)
            if not self.form.interpolation.vanishes(self.form.dims, count, component.axes)
        ]


def is_light(form: Form, names: Iterable[str], most_terms: int = 64) -> bool:
    """Whether the jet's entries in `names` have few taps in all. Code grows with their number."""
    taps = form.taps
    return bool(taps * len(components(names, form.dims)) <= most_terms)


class Sheet(NamedTuple):
    """A batch entry's group of channels: the unit that a kernel treats as one image."""

    entry: Value
    group: Value
    channels: Value

    @staticmethod
    def numbered(builder: Builder, number: Value) -> "Sheet":
        """Return a launch's sheet `number`. Its last group may be short."""
        number += builder.integer("first sheet")
        groups, length = builder.integer("groups"), builder.integer("group length")
        group = number % groups
        channels = (builder.integer("channels") - group * length).clamp_max(length)
        return Sheet(number // groups, group, channels)

    def following(self) -> "Sheet":
        """Return the next sheet, for prefetching. It may not exist."""
        wraps = (self.group + 1).eq(self.group.builder.integer("groups"))
        return Sheet(self.entry + wraps.to(I64), (self.group + 1).where(~wraps, 0), self.channels)


class Array:
    """One sheet of a tensor argument, as rows (channels or coordinates) of points."""

    def __init__(self, builder: Builder, spec: Spec, name: str, sheet: Sheet) -> None:
        _, self.element, self.packing = next(slot for slot in spec.slots if slot.name == name)
        self.builder, self._name, self._real, self._dims = builder, name, spec.real, spec.form.dims
        self._is_positional = is_positional(name.removeprefix(RESULT))
        # Where many rows are moved at once, one mask for all is cheaper than a branch for each.
        moves_rows = spec.over_channels and not self._is_positional and self.packing == "unit"
        self._masks_tails = moves_rows and builder.target.has_masks
        self._width = builder.target.lanes(spec.real)
        offset = sheet.entry * self.stride("batch") + sheet.group * self.stride("group")
        self._start = builder.pointer(name, self.element) + (offset - self.stride("skipped"))

    def stride(self, axis: str) -> Index:
        if (axis, self.packing) in (("point", "unit"), ("axis0", "unit"), ("row", "interleaved")):
            return 1
        if (axis, self.packing) == ("point", "interleaved") and self._is_positional:
            return self._dims
        return self.builder.integer(f"{self._name}.{axis}")

    def at(self, row: Index, point: Index | None = None, place: Sequence[int] = ()) -> Pointer:
        pointer = self._start + row * self.stride("row")
        for axis, index in enumerate(place):
            pointer += index * self.stride(f"place{axis}")
        return pointer if point is None else pointer + point * self.stride("point")

    def load_points(
        self, row: Index, point: Value, count: Value, places: Sequence[Sequence[int]] = ((),)
    ) -> Value:
        """Load a vector of the first `count` points, summed over `places`."""
        width, step = self._width, self.stride("point")
        sources = [self.at(row, point, place) for place in places]
        if self._masks_tails:
            return total([s.load_masked(lanes.first(count, width)).to(self._real) for s in sources])
        return total([lanes.load_first(s, count, width, step).to(self._real) for s in sources])

    def load_rows(
        self, row: Index, point: Value, width: int | None, places: Sequence[Sequence[int]]
    ) -> Value:
        """Load `width` adjacent rows of one point, summed over `places`."""
        return total([self.at(row, point, p).load(width).to(self._real) for p in places])

    def store_points(
        self, row: Index, point: Value, count: Value, places: Sequence[Sequence[int]], vector: Value
    ) -> None:
        for place in places:
            if self._masks_tails:
                self.at(row, point, place).store_masked(vector, lanes.first(count, self._width))
            else:
                lanes.store_first(self.at(row, point, place), vector, count)

    def prefetch_coordinates(self, point: Value) -> None:
        for part in range(self._dims):
            row = part * self._width if self.packing == "interleaved" else part
            self.at(row, point + STREAM_AHEAD).prefetch(near=False)

    def load_coordinates(self, point: Value, count: Value) -> list[Value]:
        if self.packing != "interleaved":
            return [self.load_points(axis, point, count) for axis in range(self._dims)]
        span = self.builder.index(0), count * self._dims
        parts = lanes.load_interleaved(self.at(0, point), *span, self._width, self._dims)
        return [part.to(self._real) for part in parts]

    def store_coordinates(self, point: Value, count: Value, vectors: Sequence[Value]) -> None:
        self.prefetch_coordinates(point)
        if self.packing == "interleaved":
            lanes.store_interleaved(self.at(0, point), vectors, count * self._dims)
        else:
            for axis, vector in enumerate(vectors):
                lanes.store_first(self.at(axis, point), vector, count)
