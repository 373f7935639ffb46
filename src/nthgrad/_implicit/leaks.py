"""Noticing that part of a function's dependence on its argument goes around autograd.

For 2y + math.exp(y), autograd's slope is 2. A difference of values also has the exponential's
share. What the slope leaves unexplained is then proportional to the step. That tells it from
curvature, which shrinks faster, and from rounding or a jump, which do not shrink.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._core.undefined import undefined
from nthgrad._implicit.calculus import is_continuous, pullback
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, epsilon, signs, typical

REMEDY = (
    "goes around autograd, as it does through math, NumPy, item() or torch.tensor([...]). "
    "Use PyTorch's own operations, such as torch.exp and torch.stack."
)
_SHRINK = 8


def leaks(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    scale: Tensor | None = None,
    inside: Callable[[Tensor], Tensor] = lambda x: x,
) -> bool:
    """Look near a plain x, whose elements vary by about `scale`. `inside` keeps to a domain."""
    step, weights, shares = nudged(x, scale) - x, None, []
    for shrink in (1, _SHRINK, _SHRINK**2):
        ends = inside(x - step / shrink), inside(x + step / shrink)
        try:
            (low, pull_low), (high, pull_high) = (pullback(function, end) for end in ends)
            change = (high - low).detach()
            if weights is None:  # Each element of the result has its own units.
                sizes = change.abs() + epsilon(x) ** 0.5 * high.detach().abs()
                weights = (signs(change.flatten()).view_as(change) / sizes).nan_to_num(0, 0, 0)
            slope = (pull_low(weights)[0] + pull_high(weights)[0]) / 2
        except OUTSIDE_DOMAIN:  # Or PyTorch refuses to hand over such values, as it will later.
            return False
        explained = (slope.conj() * (ends[1] - ends[0])).real.sum()
        shares.append(float((weights.conj() * change).real.sum() - explained) * shrink)
    first = abs(shares[0])
    return first > epsilon(x) ** (1 / 3) and max(shares) - min(shares) < first / 4


def guard(x: Tensor, message: str) -> Tensor:
    """Return zeros that make autograd raise if it needs a slope in x."""
    return undefined(x, torch.ones_like(x, dtype=torch.bool), 1, message)


def nudged(x: Tensor, scale: Tensor | None = None) -> Tensor:
    scale = typical(x.flatten()).view_as(x) if scale is None else scale
    return x + float(epsilon(x) ** 0.25) * scale * signs(x.flatten()).view_as(x)


def may_matter(tensor: Tensor) -> bool:
    """Whether a derivative may be taken in it."""
    is_dense = is_continuous(tensor) and tensor.layout == torch.strided and tensor.numel() > 0
    return (
        is_dense and transforms.derivatives_are_possible() and transforms.carries_derivative(tensor)
    )


def joined(result: Any) -> Tensor:
    """Return the numbers of a function's result as one vector."""
    parts = [torch.as_tensor(leaf).flatten() for leaf in transforms.flatten(result)[0]]
    return torch.cat([part if is_continuous(part) else part.float() for part in parts])
