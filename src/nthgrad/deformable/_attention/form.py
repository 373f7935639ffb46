"""The scalar whose gradients are deformable attention and all its derivatives:

    T = Σ_{query, head} value · Σ_k weight_k S_k(position_k)

where S_k interpolates the head's `field` on the level of point k.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from nthgrad._core.calls import Call, Operands
from nthgrad._core.family import Family
from nthgrad._core.operands import Declaration, Operand, direction_of
from nthgrad._jit.formulas import T
from nthgrad._stencils.axis import Axis, Cell
from nthgrad._stencils.modes import MODES, Mode
from nthgrad._stencils.taps import Add, Load, Machine, Stencils

SHAPES, STARTS = "spatial_shapes", "level_start_index"
Levels = tuple[tuple[int, ...], ...]


class Form(NamedTuple):
    dims: int
    counts: tuple[int, ...]  # Points on each level.
    discrete: bool

    @property
    def mode(self) -> Mode:
        return MODES["nearest" if self.discrete else "bilinear"]

    def locate(self, size: T, location: T) -> tuple[Axis[T], Cell[T]]:
        """Locate a coordinate that runs from 0 to 1 across `size` pixels."""
        axis = Axis(size, size * 0, self.mode, "border" if self.discrete else "zeros")
        pixel = (location * size + 0.5).floor() if self.discrete else location * size - 0.5
        return axis, axis.at_pixel(pixel, size)


class Sizes(NamedTuple):
    batch: int
    queries: int
    heads: int
    channels: int
    pixels: int
    levels: Levels  # Empty while they are known only as the operand SHAPES.

    @staticmethod
    def read(form: Form, lengths: tuple[int, ...]) -> "Sizes":
        batch, queries, heads, channels, pixels = lengths[:5]
        levels = [lengths[start : start + form.dims] for start in range(5, len(lengths), form.dims)]
        return Sizes(batch, queries, heads, channels, pixels, (*levels,))


def _declare(form: Form) -> Declaration:
    points = "batch", "queries", "heads", sum(form.counts)
    operands = {
        "position": Operand("point", (*points, form.dims)),
        "weight": Operand("linear", points, always_read=True),
        "field": Operand("linear", ("batch", "pixels", "heads", "channels"), ("value",)),
        "value": Operand("linear", ("batch", "queries", "heads", "channels"), ("field",)),
        SHAPES: Operand("constant", (len(form.counts), form.dims)),
        STARTS: Operand("constant", (len(form.counts),)),
    }
    return Declaration(operands, stacks=("queries", "batch"), splits=("queries", "batch"))


attend = Family("attend", Form, Sizes, _declare)


def locate(
    machine: Machine[T],
    form: Form,
    lengths: Sequence[T],
    names: Iterable[str],
    load: Callable[[str], Sequence[T]],
    present: T | None = None,
) -> Stencils[T]:
    """`lengths` are those of each point's level, and `load` gives an operand's coordinates."""
    located = [form.locate(*pair) for pair in zip(lengths, load("position"), strict=True)]
    return Stencils(machine, located, {n: load(n) for n in names if direction_of(n)}, present)


def gradients(
    stencils: Stencils[T],
    wanted: Collection[str],
    weight: T,
    value: Callable[[], T],
    load: Load[T],
) -> Iterator[tuple[str, tuple[int, ...], T]]:
    """Yield each gradient but the field's, point by point: (name, axis, result)."""
    coordinates = [(axis,) for axis in range(stencils.dims)]
    terms = {
        (name, axis): stencils.terms(axis, name)
        for name in wanted
        if name != "field"
        for axis in ([()] if name in ("value", "weight") else coordinates)
    }
    read = stencils.gather(terms.values(), load)
    for (name, axis), own in terms.items():
        if (result := read(own)) is not None and name != "value":
            result = stencils.machine.sum_channels(result * value())
        result = stencils.blanked(result)
        yield name, axis, result if name == "weight" else result * weight


def splat(stencils: Stencils[T], weight: T, value: T, add: Add[T]) -> None:
    """Add up the field's gradient."""
    stencils.scatter([(stencils.terms(()), value * weight)], add)


def level_starts(levels: Levels) -> list[int]:
    """Return each level's first pixel, then the end of the last."""
    return [0, *itertools.accumulate(map(math.prod, levels))]


def check_levels(levels: Levels, pixels: int) -> None:
    if any(length < 1 for level in levels for length in level):
        raise ValueError(
            f"ms_deform_attn: {SHAPES} must have lengths of 1 or more, got {[*levels]}."
        )
    if (total := sum(math.prod(level) for level in levels)) != pixels:
        raise ValueError(
            f"ms_deform_attn: {SHAPES} must add up to the {pixels} pixels of value, "
            f"got {[*levels]}, which has {total}."
        )


def with_known_levels(
    call: Call[Form, Sizes], operands: Operands
) -> tuple[Call[Form, Sizes], Operands]:
    """Read and check the integer operands, and move the levels into the call's sizes."""
    if SHAPES in operands:
        levels = (*map(tuple, operands[SHAPES].tolist()),)
        check_levels(levels, call.sizes.pixels)
        call = call._replace(sizes=call.sizes._replace(levels=levels))
    if STARTS in operands:
        check_starts(operands[STARTS].tolist(), call.sizes.levels)
    return call, {name: tensor for name, tensor in operands.items() if name not in (SHAPES, STARTS)}


def check_starts(starts: list[int], levels: Levels) -> None:
    if starts != (expected := level_starts(levels)[:-1]):
        raise ValueError(
            f"ms_deform_attn: {STARTS} must be {expected} for these {SHAPES}, got {starts}."
        )
