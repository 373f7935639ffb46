"""What a sampling kernel is specialised on, and how it addresses its tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from nthgrad._jit import lanes
from nthgrad._jit.builder import Builder
from nthgrad._jit.values import Element, Index, Pointer, Value
from nthgrad.sampling import _stencil
from nthgrad.sampling._form import Component, Form, components, direction_names

# A task of the reading kernel. Fixed, so that sums do not depend on the number of threads.
RUN = 2048
# With lanes over channels, this many vectors of them are held at once.
CHUNK_VECTORS = 4

RESULT = "result "  # Marks the name of an output.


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
    last_chunk: int  # With lanes over channels: those left over by whole chunks.
    whole_chunks: bool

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


class Array:
    """One batch entry of a tensor argument, as rows (channels or coordinates) of points."""

    def __init__(self, builder: Builder, spec: Spec, name: str, entry: Value) -> None:
        _, element, self.packing = next(slot for slot in spec.slots if slot.name == name)
        self._builder, self._name, self._real, self._dims = builder, name, spec.real, spec.form.dims
        self._start = builder.pointer(name, element) + entry * self.stride("batch")

    def stride(self, axis: str) -> Index:
        if (axis, self.packing) in (("point", "unit"), ("axis0", "unit"), ("row", "interleaved")):
            return 1
        return self._builder.integer(f"{self._name}.{axis}")

    def at(self, row: Index, point: Index | None = None, place: Sequence[int] = ()) -> Pointer:
        pointer = self._start + row * self.stride("row")
        for axis, index in enumerate(place):
            pointer += index * self.stride(f"place{axis}")
        return pointer if point is None else pointer + point * self.stride("point")

    def load_points(
        self, row: Index, point: Value, count: Value, width: int, place: Sequence[int] = ()
    ) -> Value:
        source = self.at(row, point, place)
        return lanes.load_first(source, count, width, self.stride("point")).to(self._real)

    def load_coordinates(self, point: Value, count: Value, width: int) -> list[Value]:
        if self.packing != "interleaved":
            return [self.load_points(axis, point, count, width) for axis in range(self._dims)]
        mixed = lanes.load_first(self.at(0, point), count * self._dims, width * self._dims)
        return lanes.deinterleave(mixed.to(self._real), self._dims)

    def store_coordinates(self, point: Value, count: Value, vectors: Sequence[Value]) -> None:
        if self.packing == "interleaved":
            lanes.store_first(self.at(0, point), lanes.interleave(vectors), count * self._dims)
        else:
            for axis, vector in enumerate(vectors):
                lanes.store_first(self.at(axis, point), vector, count)
