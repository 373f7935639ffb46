"""Giving a value to what lies outside an image."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._core import arguments
from nthgrad._core.memory import with_sign
from nthgrad._stencils import rounding

Fill = float | Tensor
ROUNDING = 2.0**-49  # A position that was computed may be off by this share of its axis.


def in_dtype(fill: float, dtype: torch.dtype) -> float:
    """Return the number as a result of this dtype would hold it."""
    if dtype.is_floating_point:
        return fill if abs(fill) <= torch.finfo(dtype).max else fill * math.inf
    low, high = rounding.limits(dtype)
    number = min(max(fill, low), high) if fill == fill else low
    return number if isinstance(number, int) else int(number + math.copysign(0.5, number))


def as_tensor(fill: Fill, like: Tensor) -> Tensor:
    if isinstance(fill, Tensor):
        return rounding.as_dtype(fill, like.dtype)
    return like.new_full((), in_dtype(fill, like.dtype))


def where(is_inside: Tensor, values: Tensor, fill: Fill) -> Tensor:
    found = with_sign(values).where(is_inside, with_sign(as_tensor(fill, values)))
    return found if found.dtype == values.dtype else found.view(values.dtype)


def read_fill(function: str, fill: Fill, like: Tensor) -> Tensor:
    """Return a number, or one for each channel of `like`, as a vector."""
    if not isinstance(fill, Tensor):
        return like.new_full((1,), arguments.as_real(function, "fill", fill))
    arguments.check_floating(function, "fill", fill)
    arguments.check_device(function, "fill", fill, "input", like)
    if fill.ndim:
        arguments.check_shape(function, "fill", fill, (like.shape[1],))
    return fill.view(-1).to(like.dtype)


def finite_part(fill: Tensor) -> Tensor:
    return fill.where(fill.isfinite(), 0)


def blended(
    values: Tensor, inside: Tensor, fill: Tensor, total: float = 1, *, is_added: bool = False
) -> Tensor:
    """Give `fill` what is left of the `total` weight, when the pixels have had theirs, `inside`.

    `is_added` says that the values have their share of a finite fill already.
    """
    outside = total - inside
    is_rounding = outside.abs() < 32 * torch.finfo(inside.dtype).eps
    if not is_added:
        values = values.addcmul(outside - outside.detach() * is_rounding, finite_part(fill))
    return values.where(is_rounding | fill.isfinite(), fill.detach())


def within(
    matrix: Tensor, size: Sequence[int], low: Tensor, is_above: Callable[[Tensor], Tensor]
) -> Tensor:
    """Mark the pixels of this size that `matrix`, (N, D, D + 1), takes to within some limits.

    Along a row those are one range. Its ends are found by bisection, so that float64 costs little.
    `low` and `is_above` apply to positions that have D as their last axis.
    """
    *rows, length = size
    columns = matrix.detach().mT[(slice(None), *[None] * len(size))].unbind(-2)
    base, slope = columns[-1], columns[-2]
    for axis, count in enumerate(rows):
        steps = torch.arange(count, device=matrix.device).view(-1, *[1] * (len(size) - axis))
        base = base + steps * columns[axis]

    def first_where(holds: Callable[[Tensor], Tensor]) -> Tensor:
        before = torch.zeros_like(base)
        for bit in reversed(range(length.bit_length())):
            before = before + 2**bit * ~holds(base + (before + (2**bit - 1)) * slope)
        return before

    rises = slope >= 0
    start = first_where(lambda x: torch.where(rises, x >= low, ~is_above(x))).amax(-1).int()
    stop = first_where(lambda x: torch.where(rises, is_above(x), x < low)).amin(-1).int()
    # Row k is true from place `length` − k on. Copying rows is quicker than comparing each pixel.
    steps = (torch.arange(2 * length, device=matrix.device) >= length).unfold(0, length, 1)
    started, stopped = (
        steps.index_select(0, (length - end).clamp_min(0).flatten()) for end in (start, stop)
    )
    return (started & ~stopped).view(*start.shape[:-1], length)
