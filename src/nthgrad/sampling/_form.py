"""The one scalar whose gradients are all the sampling operators, and its operands.

With S the interpolant of `field`, p the points that `position` gives, and u₁ … u_m the
directions,

    T = Σ_points D^m (value · S + gradient · ∇S + hessian · ∇²S)(p) [u₁, …, u_m].

Sampling is its gradient in `value`, and splatting its gradient in `field`. A direction has the
shape of `position`. A missing `value`, `gradient` or `hessian` is zero, and `field` may be
missing when only its own gradient is wanted.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.family import Call, Layout, Operands
from nthgrad._core.memory import dense_strides

JET = ("value", "gradient", "hessian")

# Past this length, float32 cannot hold every half pixel of a reflection's period.
_LONGEST_FLOAT32_AXIS = 1 << 22


class Form(NamedTuple):
    source: str  # What `position` is: a "grid", an "affine" matrix or a "flow".
    dims: int
    mode: str
    padding: str
    aligned: bool
    channels_last: bool


class Sizes(NamedTuple):
    """A call's sizes, by name."""

    batch: int
    channels: int
    field: tuple[int, ...]
    points: tuple[int, ...]

    @staticmethod
    def of(call: Call[Form]) -> "Sizes":
        end = 2 + call.form.dims
        return Sizes(call.sizes[0], call.sizes[1], call.sizes[2:end], call.sizes[end:])

    def flat(self) -> tuple[int, ...]:
        return self.batch, self.channels, *self.field, *self.points


class Component(NamedTuple):
    """One distinct entry of a jet: the derivative along `axes`."""

    name: str
    axes: tuple[int, ...]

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


def direction_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith("direction")]


def perturbed(operands: Operands, name: str, delta: Tensor) -> tuple[Operands, tuple[str, ...]]:
    """Return the term of ∇T · delta for one operand, and the names that it is constant in."""
    if name == "position":
        return operands | {f"direction{len(direction_names(operands))}": delta}, ()
    return operands | {name: delta}, (name,)  # T is linear in this one.


def is_positional(name: str) -> bool:
    """Whether this operand has the shape of `position`."""
    return name != "field" and name not in JET


def layout(call: Call[Form], name: str, dtype: torch.dtype) -> Layout:
    """Return the shape of the operand `name`, with the strides that an output gets."""
    form, (batch, channels, field, points) = call.form, Sizes.of(call)
    if is_positional(name):
        shape = {
            "grid": (batch, *points, form.dims),
            "affine": (batch, form.dims, form.dims + 1),
            "flow": (batch, form.dims, *points),
        }[form.source]
        return Layout(shape, dense_strides(shape, range(len(shape))), dtype)

    spatial, rank = (field, 0) if name == "field" else (points, JET.index(name))
    shape = (batch, channels, *spatial, *[form.dims] * rank)
    end = 2 + len(spatial)
    inner = (*range(2, end), 1) if form.channels_last else range(1, end)
    # Derivative axes go outermost, so that each entry of a jet is laid out like a value.
    return Layout(shape, dense_strides(shape, (*range(end, len(shape)), 0, *inner)), dtype)


def output_layouts(call: Call[Form], operands: Mapping[str, Tensor | Layout]) -> list[Layout]:
    data = next(tensor for name, tensor in operands.items() if not is_positional(name))
    return [
        layout(call, name, (operands["position"] if is_positional(name) else data).dtype)
        for name in call.wanted
    ]


def working_dtype(call: Call[Form], dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the dtype of coordinates and sums."""
    sizes = Sizes.of(call)
    return dtype_for(dtypes, sizes.field + (() if call.form.source == "grid" else sizes.points))


def dtype_for(dtypes: Iterable[torch.dtype], lengths: Iterable[int]) -> torch.dtype:
    if torch.float64 in dtypes or max(lengths) > _LONGEST_FLOAT32_AXIS:
        return torch.float64
    return torch.float32
