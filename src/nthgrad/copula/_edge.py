"""A copula next to a coordinate of 0, whose t = φ⁻¹(0) is infinite.

Far out, φ falls as exp(−rate · t), with a rate of 0 if it falls more slowly than any exponential.
So to first order, the cdf is that coordinate times exp(−rate · the sum of the other t).
"""

import math

import torch
from torch import Tensor

from nthgrad._core.undefined import undefined
from nthgrad.copula._derivatives import Phi, log_derivative

_REMEDY = "Clamp y to a small positive number, or leave that point out of the loss."
_UNKNOWN = f"Copula: this derivative in a coordinate of 0 is a limit that is not known. {_REMEDY}"
_NO_SLOPE = f"Copula: the density has no derivative in a coordinate of 0. {_REMEDY}"


def no_slope(y: Tensor) -> Tensor:
    """Return a zero for each point, whose derivative in a coordinate of 0 raises."""
    return undefined(y, y == 0, 1, _NO_SLOPE).sum(-1)


def near_zero(phi: Phi, y: Tensor, t: Tensor, given: int, condition: Tensor | float) -> Tensor:
    """Return the cdf, given so many coordinates whose own log-derivative is `condition`."""
    is_zero, (rate, error) = y == 0, _final_rate(phi, t)
    others, is_single = torch.where(is_zero, 0, t).sum(-1), is_zero.sum(-1) == 1
    slope = torch.where(is_single, (-rate * others - condition).exp() * rate**given, 0)
    is_unknown = is_single & ~(error * others.clamp(min=1) <= torch.finfo(t.dtype).eps ** 0.5)
    refusals = undefined(y, is_zero & is_unknown[..., None], 1, _UNKNOWN)
    refusals = refusals + undefined(y, is_zero, 2, _UNKNOWN)
    return (y * is_zero).sum(-1) * slope + refusals.sum(-1)


def _final_rate(phi: Phi, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the limit of −φ′/φ and its error, from where the rate changes least."""
    limits = torch.finfo(like.dtype)
    far = torch.arange(math.frexp(limits.max)[1] - 2, device=like.device).to(like.dtype).exp2()
    with torch.no_grad():
        rates = -log_derivative(phi, far, 0).diff() / far[:-1]
        changes = rates.diff()
        error, best = changes.abs().nan_to_num(math.inf, math.inf).min(-1, keepdim=True)
        # Gumbel's rate falls by the same factor at each doubling, long after φ has underflowed.
        factors = rates[1:] / rates[:-1]
        is_steady = (factors.diff().abs() < limits.eps**0.75) & (factors[1:] < 1 - limits.eps**0.25)
        vanishes = (is_steady.sum() >= 4) & (error[0] > limits.eps**0.75)
    pair = far.gather(0, torch.cat([best + 1, best + 2]))
    rate = -log_derivative(phi, pair, 0).diff()[0] / pair[0]
    return torch.where(vanishes, 0, rate), torch.where(vanishes, 0, error[0])
