"""From `position` to cells, a vector of points at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.values import Value
from nthgrad._jit.numbers import I64, total
from nthgrad._stencils.axis import Axis, Cell
from nthgrad._stencils.modes import Mode, Orders
from nthgrad.sampling._sample.cpu import footprint
from nthgrad.sampling._sample.cpu.spec import Array, Sheet, Spec
from nthgrad.sampling._sample.form import is_positional, locate


class Motion(NamedTuple):
    """All that weights and gradients need to know about a vector of points. Lists are x first."""

    mode: Mode
    fractions: Sequence[Value]
    gains: Sequence[Value]
    lattice: Sequence[Value]  # The points' identity coordinates, under an affine map.
    directions: dict[str, Sequence[Value]]
    places: Sequence[Sequence[Value]] = ()  # Of each axis's taps in their box, if they have one.

    def _groups(self) -> list[Sequence[Value]]:
        return [self.fractions, self.gains, self.lattice, *self.directions.values(), *self.places]

    def flat(self) -> list[Value]:
        return [value for group in self._groups() for value in group]

    def refilled(self, values: Sequence[Value]) -> "Motion":
        """The inverse of `flat`."""
        supply = iter(values)
        fractions, gains, lattice, *rest = (
            [next(supply) for _ in group] for group in self._groups()
        )
        named: dict[str, Sequence[Value]] = dict(zip(self.directions, rest, strict=False))
        return Motion(self.mode, fractions, gains, lattice, named, rest[len(named) :])

    def _expand(self, axes: Sequence[int], without: str = "") -> dict[Orders, Value | float]:
        directions = [vector for name, vector in self.directions.items() if name != without]
        return self.mode.expand(self.gains, directions, axes)

    def _weights(self, axis: int, order: int) -> list[Value]:
        fraction = self.fractions[axis]
        weights = [fraction.like(w) for w in self.mode.weights(fraction, order)]
        return footprint.moved(weights, self.places[axis]) if self.places else weights

    def tap_weights(self, axes: Sequence[int]) -> list[Value]:
        """Return each tap's weight, x fastest, in the derivative along directions and `axes`."""

        def spread(terms: dict[Orders, Value | float], axis: int) -> list[Value]:
            if axis == len(self.fractions):
                return [self.fractions[0].like(terms[()])]
            parts = []
            for order in sorted({orders[0] for orders in terms}):
                rest = {orders[1:]: term for orders, term in terms.items() if orders[0] == order}
                along = self._weights(axis, order)
                parts.append([outer * w for outer in spread(rest, axis + 1) for w in along])
            return [total(shares) for shares in zip(*parts, strict=True)]

        return spread(self._expand(axes), 0)

    def derivative(self, taps: Sequence[Value], axes: Sequence[int], without: str) -> list[Value]:
        """Return the terms of that derivative of the interpolant of `taps`, less one direction."""
        terms = []
        for orders, coefficient in self._expand(axes, without).items():
            rest = taps
            for axis, order in enumerate(orders):
                along = self._weights(axis, order)
                rest = [
                    _dot(along, rest[start : start + len(along)])
                    for start in range(0, len(rest), len(along))
                ]
            terms.append(rest[0] * coefficient)
        return terms


def _dot(weights: Sequence[Value], values: Sequence[Value]) -> Value:
    result = weights[0] * values[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        result = result.addcmul(weight, value)
    return result


class _Axis(Axis[Value]):
    def _wrap(self, pixel: Value) -> Value:
        # Most vectors lie within the first period, and need no division.
        wrapped = Variable(pixel)
        with pixel.builder.when(~((pixel >= 0) & (pixel < self._period)).all()):
            wrapped.value = super()._wrap(pixel)
        return wrapped.value


class _Odometer:
    """The indices of consecutive points along the output's axes, without a division for each."""

    def __init__(self, builder: Builder, spec: Spec, width: int, lengths: Sequence[str]) -> None:
        self._element, self._builder = spec.offset, builder
        self.lengths = [builder.integer(name) for name in lengths]
        self._lanes = self._digits(builder.vector(range(width), I64))
        self._step = self._digits(builder.index(width))
        self._next = [Variable(digit) for digit in self._lanes]

    def _digits(self, flat: Value) -> list[Value]:
        digits = []
        for length in self.lengths[:-1]:
            digits.append(flat % length)
            flat = flat // length
        return [digit.to(self._element) for digit in (*digits, flat)]

    def _set_to_sum(self, left: Sequence[Value], right: Sequence[Value]) -> None:
        digit = left[0] + right[0]
        for axis, length in enumerate(self.lengths[:-1]):
            carries = digit >= length.to(self._element)
            self._next[axis].value = (digit - length.to(self._element)).where(carries, digit)
            digit = left[axis + 1] + right[axis + 1] + carries.to(self._element)
        self._next[-1].value = digit

    def seek(self, point: Value) -> None:
        self._set_to_sum(self._lanes, self._digits(point))

    def advance(self) -> list[Value]:
        current = [digit.value for digit in self._next]
        self._set_to_sum(current, self._step)
        return current


class Points:
    """After `seek`, each `locate` takes the next vector of points."""

    def __init__(self, builder: Builder, spec: Spec) -> None:
        self._builder, self._spec, form = builder, spec, spec.form
        self.width = builder.target.lanes(spec.real)
        self._aligned = builder.integer("aligned").to(spec.real)
        self.axes = [
            _Axis(
                builder.integer(f"size{axis}").to(spec.real),
                self._aligned,
                form.interpolation,
                form.padding,
            )
            for axis in range(form.dims)
        ]
        self._odometer = self._entries = None
        if form.source != "grid":
            lengths = [f"points{axis}" for axis in range(form.dims)]
            self._odometer = _Odometer(builder, spec, self.width, lengths)
        if spec.merged:
            self._entries = _Odometer(builder, spec, self.width, ["entry points", "batch"])
        self._arrays: dict[str, Array] = {}
        self._matrices: dict[str, list[Value]] = {}

    def seek(self, sheet: Sheet, point: Value) -> None:
        spec, dims = self._spec, self._spec.form.dims
        for name in filter(is_positional, spec.inputs):
            self._arrays[name] = array = Array(self._builder, spec, name, sheet)
            if spec.form.source == "affine":
                self._matrices[name] = [
                    array.at(row, column).load().to(spec.real)
                    for row in range(dims)
                    for column in range(dims + 1)
                ]
        for odometer in filter(None, (self._odometer, self._entries)):
            odometer.seek(point)

    def entries(self) -> Value:
        """Return the batch entry of each of the next vector of merged points."""
        assert self._entries
        last = self._entries.lengths[-1].to(self._spec.offset) - 1
        return self._entries.advance()[-1].clamp_max(last)

    def prefetch(self, point: Value) -> None:
        if self._spec.form.source != "affine":
            for array in self._arrays.values():
                array.prefetch_coordinates(point)

    def locate(self, point: Value, count: Value) -> tuple[list[Cell[Value]], Motion]:
        """Lanes from `count` on hold some harmless point."""
        form, real, places = self._spec.form, self._spec.real, []
        if odometer := self._odometer:
            digits = zip(odometer.advance(), odometer.lengths, strict=True)
            places = [(index.to(real), length.to(real)) for index, length in digits]

        def load(name: str) -> list[Value]:
            return self._matrices.get(name) or self._arrays[name].load_coordinates(point, count)

        with self._builder.exact():
            cells, directions, lattice = locate(
                form, self.axes, self._aligned, places, self._arrays, load
            )
        fractions = [cell.fraction for cell in cells]
        gains = [cell.fraction.like(cell.gain) for cell in cells]
        return cells, Motion(form.interpolation, fractions, gains, lattice, directions)
