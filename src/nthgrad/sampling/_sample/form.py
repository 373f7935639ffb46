"""The one scalar whose gradients are all the sampling operators.

With S the interpolant of `field`, and p the points that `position` gives,

    T = Σ_points (value · S + gradient · ∇S + hessian · ∇²S)(p).

Sampling is its gradient in `value`, and splatting its gradient in `field`. The three multipliers
are the *jet*, and one that is missing is zero. Each direction adds a derivative along itself.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple

import torch

from nthgrad._core.calls import Call
from nthgrad._core.family import Family
from nthgrad._core.operands import Declaration, Operand, declared_as, direction_of
from nthgrad._jit.formulas import T, like
from nthgrad._stencils.axis import Axis, Cell, position_dtype
from nthgrad._stencils.modes import ALL_MODES, Mode
from nthgrad._stencils.taps import Add, Load, Stencils, Terms, total

JET = ("value", "gradient", "hessian")


class Form(NamedTuple):
    source: str  # What `position` is: a "grid", an "affine" matrix or a "flow".
    dims: int
    mode: str
    padding: str
    aligned: bool
    channels_last: bool
    in_pixels: bool = False  # Whether a grid or a matrix counts in them, not from −1 to 1.

    @property
    def interpolation(self) -> Mode:
        return ALL_MODES[self.mode]

    @property
    def taps(self) -> int:
        return int(self.interpolation.taps**self.dims)

    def axis(self, size: T, aligned: T) -> Axis[T]:
        return Axis(size, aligned, self.interpolation, self.padding)


class Sizes(NamedTuple):
    batch: int
    channels: int
    field: tuple[int, ...]
    points: tuple[int, ...]

    @staticmethod
    def read(form: Form, lengths: tuple[int, ...]) -> "Sizes":
        return Sizes(lengths[0], lengths[1], lengths[2 : 2 + form.dims], lengths[2 + form.dims :])


def _declare(form: Form) -> Declaration:
    def data(pixels: str, rank: int = 0, factor: str = "") -> Operand:
        # Derivative axes go outermost, so that each entry of a jet is laid out like a value.
        memory = (*range(3, 3 + rank), *((0, 2, 1) if form.channels_last else (0, 1, 2)))
        axes: tuple[str | int, ...] = ("batch", "channels", pixels, *[form.dims] * rank)
        return Operand("linear", axes, ("field", *JET), memory, factor)

    position: dict[str, tuple[str | int, ...]] = {
        "grid": ("batch", "points", form.dims),
        "affine": ("batch", form.dims, form.dims + 1),
        "flow": ("batch", form.dims, "points"),
    }
    operands = {"position": Operand("point", position[form.source]), "field": data("field")}
    operands |= {name: data("points", rank, "jet") for rank, name in enumerate(JET)}
    # Only in a grid does a point not depend on its place among the others.
    free = ("points", "batch") if form.source == "grid" else ("batch",)
    return Declaration(operands, stacks=free, splits=("channels", *free))


sample = Family("sample", Form, Sizes, _declare)


class Component(NamedTuple):
    """One distinct entry of a jet: the derivative along `axes`."""

    name: str
    axes: tuple[int, ...]

    def along(self, axis: int) -> tuple[int, ...]:
        return *self.axes, axis

    @property
    def places(self) -> list[tuple[int, ...]]:
        """Its indices in the tensor's last axes. A Hessian holds a mixed derivative twice."""
        return sorted(set(itertools.permutations(self.axes)))


def components(names: Iterable[str], dims: int) -> list[Component]:
    return [
        Component(name, axes)
        for name in names
        if name in JET
        for axes in itertools.combinations_with_replacement(range(dims), JET.index(name))
    ]


def is_positional(name: str) -> bool:
    """Whether this is `position`, or a direction."""
    return declared_as(name) == "position"


def real_dtype(call: Call[Form, Sizes], working: torch.dtype) -> torch.dtype:
    """Return the dtype of coordinates and sums."""
    counted = () if call.form.source == "grid" else call.sizes.points
    return position_dtype(working, call.sizes.field + counted)


def lattice_coordinate(index: T, length: T, aligned: T) -> T:
    """Return the coordinate of pixel `index` of `length`, as an identity grid holds it."""
    return (index * 2 + 1 - length) / (length - aligned).clamp_min(1)


def apply_affine(row: Sequence[T], lattice: Sequence[T]) -> T:
    """Return row · (x, y, z, 1). The sum ends with x, so only its last step spans all points."""
    result = row[-1]
    for axis in reversed(range(len(lattice))):
        result = row[axis] * lattice[axis] + result
    return result


class Located(NamedTuple, Generic[T]):
    """Some points. Lists have x first."""

    cells: list[Cell[T]]
    directions: dict[str, Sequence[T]]
    lattice: list[T]  # Their coordinates in an identity grid, under an affine map.


def locate(
    form: Form,
    axes: Sequence[Axis[T]],
    aligned: T,
    places: Sequence[tuple[T, T]],
    names: Iterable[str],
    load: Callable[[str], Sequence[T]],
) -> Located[T]:
    """`places` has the points' index along each axis of the output, with that axis's length.

    `load` gives a positional operand's coordinates, or its matrix row after row.
    """
    is_affine, width = form.source == "affine", form.dims + 1
    lattice = [
        i if form.in_pixels else lattice_coordinate(i, n, aligned) for i, n in places if is_affine
    ]
    vectors = {name: load(name) for name in filter(is_positional, names)}
    for name, matrix in vectors.items() if is_affine else ():
        rows = [matrix[start : start + width] for start in range(0, len(matrix), width)]
        vectors[name] = [apply_affine(row, lattice) for row in rows]
    cells = [
        axis.at_pixel(places[d][0] + x, like(x, 1))
        if form.source == "flow"
        else axis.at_pixel(x, like(x, 1))
        if form.in_pixels
        else axis.at_coordinate(x)
        for d, (axis, x) in enumerate(zip(axes, vectors["position"], strict=True))
    ]
    return Located(cells, {n: v for n, v in vectors.items() if direction_of(n)}, lattice)


def unravel(number: T, lengths: Iterable[T]) -> Iterable[tuple[T, T]]:
    """Yield the `places` of the points that have these numbers, as integers."""
    for length in lengths:
        yield number % length, length
        number = number // length


_Derivatives = dict[Component, Terms[Any]]


class Gradients(Generic[T]):
    """T's wanted gradients at some points. What is the same for all channels is done at once."""

    def __init__(
        self, stencils: Stencils[T], inputs: Iterable[str], wanted: Collection[str]
    ) -> None:
        self._stencils: Stencils[T] = stencils
        given, terms = components(inputs, stencils.dims), stencils.terms
        self.given: list[Component] = given
        self._samples: _Derivatives = {c: terms(c.axes) for c in components(wanted, stencils.dims)}
        self._shares: _Derivatives = {c: terms(c.axes) for c in given if "field" in wanted}
        self.slopes: dict[tuple[str, int], _Derivatives] = {}
        for name, axis in itertools.product(filter(is_positional, wanted), range(stencils.dims)):
            self.slopes[name, axis] = {c: terms(c.along(axis), name) for c in given}

    def of_channels(
        self, jet: Mapping[Component, T], load: Load[T], add: Add[T]
    ) -> tuple[dict[Component, T], dict[tuple[str, int], T]]:
        """Splat through `add`, and return the samples and the `slopes` that are not zero.

        A slope is still to be summed over the channels, and `blanked`.
        """
        stencils = self._stencils
        groups = [self._samples, *self.slopes.values()]
        read = stencils.gather([terms for group in groups for terms in group.values()], load)
        samples = {c: stencils.blanked(read(terms)) for c, terms in self._samples.items()}
        products = {
            key: [slope * jet[c] for c, terms in each.items() if (slope := read(terms)) is not None]
            for key, each in self.slopes.items()
        }
        stencils.scatter([(terms, jet[c]) for c, terms in self._shares.items()], add)
        return samples, {key: total(terms) for key, terms in products.items() if terms}
