"""What a length adds to the derivatives where it is zero.

Its first derivative counts as zero there. That loses what a second one needs: cos ‖x‖ would get 0
and not −1. So a second derivative is NaN in each direction that leaves zero, and 0 in the others.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from nthgrad._core.private import internals, transforms

_Role = Literal["value", "gradient", "tangent"]


def corner(x: Tensor, is_zero: Tensor) -> Tensor:
    """Return real zeros in the shape of `x`, with those derivatives where `is_zero` holds."""
    parts = (x.real, x.imag) if x.is_complex() else (x,)
    first, *others = (_zeros(part.where(is_zero, 0), "value") for part in parts)
    return sum(others, first)


def _zeros(x: Tensor, role: _Role) -> Tensor:
    result: Tensor = transforms.apply(_Corner, x, role)
    return result


def _undefined(direction: Tensor) -> Tensor:
    return torch.zeros_like(direction).masked_fill(direction != 0, math.nan)


class _Corner(torch.autograd.Function):
    is_pure = True

    @staticmethod
    def forward(x: Tensor, role: _Role) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Role], output: Tensor) -> None:
        x, ctx.role = inputs
        ctx.set_materialize_grads(False)
        internals.save(ctx, (x,), (x,))

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, None]:
        if cotangent is None:
            return None, None
        if ctx.role == "value":
            return _zeros(ctx.saved_tensors[0], "gradient"), None
        # A gradient's cotangent is a direction. A tangent is already masked by its own.
        return _undefined(cotangent if ctx.role == "gradient" else torch.ones_like(cotangent)), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with internals.nested_forward_mode():
            if ctx.role != "value":
                return _undefined(tangent)
            return _zeros(internals.primal(*ctx.saved_tensors).where(tangent != 0, 0), "tangent")

    @staticmethod
    def vmap(_: Any, axes: tuple[int, None], x: Tensor, role: _Role) -> tuple[Tensor, int]:
        return _zeros(x, role), axes[0]
