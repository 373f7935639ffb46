"""The sampling form with a weight on each point, summed over each query's points:

    T = Σ_{query, head} value · Σ_k weight_k D^m S_k(position_k)[u₁, …, u_m]

where S_k interpolates the head's `field` on the level of point k.

| Operand | Shape |
|---|---|
| position, directions | (batch, query, head, point, dims) |
| weight | (batch, query, head, point) |
| field | (batch, pixel, head, channel) |
| value | (batch, query, head, channel) |

The levels' shapes are an integer operand, or else follow the call's other sizes.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.family import Call, Layout, Operands
from nthgrad._core.memory import dense_strides
from nthgrad._jit.formulas import T
from nthgrad.sampling._stencil import Axis, Cell

SHAPES, STARTS = "spatial_shapes", "level_start_index"
Levels = Sequence[tuple[int, ...]]


class Form(NamedTuple):
    dims: int
    counts: tuple[int, ...]  # Points on each level.
    discrete: bool

    @property
    def mode(self) -> str:
        return "nearest" if self.discrete else "bilinear"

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

    @staticmethod
    def of(call: Call[Form]) -> "Sizes":
        return Sizes(*call.sizes[:5])


def layout(call: Call[Form], name: str, dtype: torch.dtype) -> Layout:
    batch, queries, heads, channels, pixels = Sizes.of(call)
    points = (batch, queries, heads, sum(call.form.counts))
    shape = {
        "field": (batch, pixels, heads, channels),
        "value": (batch, queries, heads, channels),
        "weight": points,
        SHAPES: (len(call.form.counts), call.form.dims),
        STARTS: (len(call.form.counts),),
    }.get(name, (*points, call.form.dims))
    return Layout(shape, dense_strides(shape, range(len(shape))), dtype)


def output_layouts(call: Call[Form], operands: Mapping[str, Tensor | Layout]) -> list[Layout]:
    return [layout(call, name, operands.get(name, operands["field"]).dtype) for name in call.wanted]


def levels_of(call: Call[Form]) -> Levels:
    lengths, dims = call.sizes[5:], call.form.dims
    return [lengths[start : start + dims] for start in range(0, len(lengths), dims)]


def level_starts(levels: Levels) -> list[int]:
    """Return each level's first pixel, then the end of the last."""
    return [0, *itertools.accumulate(map(math.prod, levels))]


def per_point(form: Form, levels: Levels) -> list[tuple[int, ...]]:
    """Return, for each point, its level's first pixel and then its lengths, x first."""
    described = zip(level_starts(levels), levels, form.counts, strict=False)
    return [(start, *level[::-1]) for start, level, count in described for _ in range(count)]


def check_levels(levels: Levels, pixels: int) -> None:
    if any(length < 1 for level in levels for length in level):
        raise ValueError(f"ms_deform_attn: {SHAPES} must have lengths of 1 or more, got {levels}.")
    if (total := sum(math.prod(level) for level in levels)) != pixels:
        raise ValueError(
            f"ms_deform_attn: {SHAPES} must add up to the {pixels} pixels of value, "
            f"got {levels}, which has {total}."
        )


def with_known_levels(call: Call[Form], operands: Operands) -> tuple[Call[Form], Operands]:
    """Read and check the integer operands, and move the levels into the call's sizes."""
    if SHAPES in operands:
        lengths = itertools.chain.from_iterable(operands[SHAPES].tolist())
        call = call._replace(sizes=(*call.sizes, *lengths))
        check_levels(levels_of(call), Sizes.of(call).pixels)
    if STARTS in operands:
        check_starts(operands[STARTS].tolist(), levels_of(call))
    return call, {name: tensor for name, tensor in operands.items() if name not in (SHAPES, STARTS)}


def check_starts(starts: list[int], levels: Levels) -> None:
    if starts != (expected := level_starts(levels)[:-1]):
        raise ValueError(
            f"ms_deform_attn: {STARTS} must be {expected} for these {SHAPES}, got {starts}."
        )
