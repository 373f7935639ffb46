"""Derivatives at a point where `abs` meets zero, from its neighbours on both sides.

cos |x| is smooth, but the slope 0 that `abs` has there hides its curvature. A few roundings away no
kink is met. If all derivatives agree on both sides, the kinks cancel, and those are the true ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher
from nthgrad._taylor import points

_SIDES = 4, -12  # In roundings. They are uneven, so that what grows without bound disagrees.


class Sides(NamedTuple):
    rows: Tensor  # The derivatives, without the value.
    is_smooth: Tensor  # For each element of the result.

    def merged(self, stack: Tensor) -> Tensor:
        return torch.cat([stack[:1], self.rows.where(self.is_smooth, stack[1:])])


def around(x: Tensor, own: Tensor, stack_at: Callable[[Tensor], Tensor]) -> Sides | None:
    """`own` is the stack at x. Returns None if the neighbours are too far off, or undefined."""
    kind, place = torch.finfo(x.dtype), x.detach()
    if kind.bits < 32:
        return None
    step = (place.abs() * kind.eps).where(place != 0, kind.tiny**0.25) * points.patternless(place)
    try:
        one, other = (stack_at(x + count * step)[1:] for count in _SIDES)
    except (RuntimeError, ValueError):
        return None
    if dispatcher.may_hold(~(one - other).isfinite() & own[1:].isfinite()):
        return None  # Even with no weight, those would make a gradient NaN.
    size = torch.cat([one, own[1:]]).detach().abs().amax(0)
    is_near = (one - other).detach().abs() <= torch.finfo(size.dtype).eps ** 0.5 * size
    return Sides(one.lerp(other, 0.25), is_near.all(0) & size.isfinite())
