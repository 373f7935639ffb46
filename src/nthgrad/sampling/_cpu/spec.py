"""What a sampling kernel is specialised on, and how it addresses its tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from nthgrad._jit import lanes
from nthgrad._jit.builder import Builder
from nthgrad._jit.chunks import Chunks
from nthgrad._jit.numbers import Element, total
from nthgrad._jit.plan import RESULT
from nthgrad._jit.values import Index, Pointer, Value
from nthgrad.sampling import _stencil
from nthgrad.sampling._form import Component, Form, components, direction_names

# A task of the reading kernel. Fixed, so that sums do not depend on the number of threads.
RUN = 2048

# Tensors of points are fetched this many points early.
STREAM_AHEAD = 512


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

    @property
    def over_channels(self) -> bool:
        return any(self.chunks)

    @property
    def inputs(self) -> list[str]:
        return [slot.name for slot in self.slots if not slot.name.startswith(RESULT)]

    @property
    def wanted(self) -> list[str]:
        return [slot.name[len(RESULT) :] for slot in self.slots if slot.name.startswith(RESULT)]

    @property
    def row_taps(self) -> int:
        return len(_stencil.MODES[self.form.mode])

    @property
    def taps(self) -> int:
        return int(self.row_taps**self.form.dims)

    @property
    def rows(self) -> int:
        return self.taps // self.row_taps

    def alive(self, names: Sequence[str], more_directions: int = 0) -> list[Component]:
        """Return the jet's entries in `names` that the directions do not reduce to zero."""
        count = len(direction_names(self.inputs)) + more_directions
        return [
            component
            for component in components(names, self.form.dims)
            if not _stencil.vanishes(self.form.mode, self.form.dims, count, component.axes)
        ]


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


class Array:
    """One sheet of a tensor argument, as rows (channels or coordinates) of points."""

    def __init__(self, builder: Builder, spec: Spec, name: str, sheet: Sheet) -> None:
        _, element, self.packing = next(slot for slot in spec.slots if slot.name == name)
        self.builder, self._name, self._real, self._dims = builder, name, spec.real, spec.form.dims
        self._width = builder.target.lanes(spec.real)
        offset = sheet.entry * self.stride("batch") + sheet.group * self.stride("group")
        self._start = builder.pointer(name, element) + (offset - self.stride("skipped"))

    def stride(self, axis: str) -> Index:
        if (axis, self.packing) in (("point", "unit"), ("axis0", "unit"), ("row", "interleaved")):
            return 1
        return self.builder.integer(f"{self._name}.{axis}")

    def at(self, row: Index, point: Index | None = None, place: Sequence[int] = ()) -> Pointer:
        pointer = self._start + row * self.stride("row")
        for axis, index in enumerate(place):
            pointer += index * self.stride(f"place{axis}")
        return pointer if point is None else pointer + point * self.stride("point")

    def prefetch_points(self, row: Index, point: Value, place: Sequence[int] = ()) -> None:
        self.at(row, point + STREAM_AHEAD, place).prefetch(near=False)

    def load_points(
        self, row: Index, point: Value, count: Value, places: Sequence[Sequence[int]] = ((),)
    ) -> Value:
        """Load a vector of the first `count` points, summed over `places`."""
        width, step = self._width, self.stride("point")
        sources = [self.at(row, point, place) for place in places]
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
            lanes.store_first(self.at(row, point, place), vector, count)

    def _prefetch_coordinates(self, point: Value) -> None:
        for part in range(self._dims):
            self.prefetch_points(
                part * self._width if self.packing == "interleaved" else part, point
            )

    def load_coordinates(self, point: Value, count: Value) -> list[Value]:
        self._prefetch_coordinates(point)
        if self.packing != "interleaved":
            return [self.load_points(axis, point, count) for axis in range(self._dims)]
        span = self.builder.index(0), count * self._dims
        parts = lanes.load_interleaved(self.at(0, point), *span, self._width, self._dims)
        return [part.to(self._real) for part in parts]

    def store_coordinates(self, point: Value, count: Value, vectors: Sequence[Value]) -> None:
        self._prefetch_coordinates(point)
        if self.packing == "interleaved":
            lanes.store_interleaved(self.at(0, point), vectors, count * self._dims)
        else:
            for axis, vector in enumerate(vectors):
                lanes.store_first(self.at(axis, point), vector, count)
