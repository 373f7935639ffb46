"""Giving a value to what lies outside an image."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._core import arguments

Fill = float | Tensor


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


def blended(values: Tensor, inside: Tensor, fill: Tensor, *, is_added: bool = False) -> Tensor:
    """Give `fill` the weight that is left over from the pixels, whose total is `inside`.

    `is_added` says that the values have their share of a finite fill already.
    """
    outside = 1 - inside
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
