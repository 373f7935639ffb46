"""Slopes with error bars, from central differences over a ladder of steps.

For φ(t) = f(x + t·v), each step h gives

    slope(h) = (φ(h) − φ(−h)) / 2h          = φ′ + O(h²)
    gap(h)   = (φ(h) + φ(−h) − 2φ(0)) / 2h  = O(h), or half the jump in slope at a kink

Richardson extrapolation between neighbouring steps removes the leading term of each. What then
remains of the gap, and of the disagreement between steps, is the error bar.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad.check._comparing.rounding import Precision

ALARM = 6.0  # Error bars.
_OVERRULING = 50.0  # Error bars by which a finer step must disagree to overrule a coarser one.


class Estimate(NamedTuple):
    slope: Tensor
    error: Tensor  # Infinite where no step gave finite values.
    kinked: Tensor
    flat: Tensor  # Did not move at all at the finer steps.


def short_ladder(eps: float) -> list[float]:
    """Return six steps, finest first. The ratios are not whole, so that roundings differ."""
    kind = Precision.of(eps)
    top, ratio = (0.031, 6.3) if kind.is_double else (0.45, 2.1) if kind.is_half else (0.12, 4.1)
    return [top / ratio**rung for rung in range(5, -1, -1)]


def long_ladder(eps: float, scale: float, ratio: float = 3.7) -> list[float]:
    """Return steps from the dtype's resolution up to the input's size, or to 1 if that is more."""
    top = 0.45 * min(max(1.0, 1 / (scale or 1.0)), 1e12)
    count = max(6, math.ceil(math.log(top / (4 * eps), ratio)))
    return [top / ratio**rung for rung in range(count - 1, -1, -1)]


def estimate(
    along: Callable[[float], Tensor],
    centre: Tensor,
    steps: Sequence[float],
    eps: float,
    *,
    climbs_stairs: bool = True,
) -> Estimate:
    """Differentiate each element of `along` at 0, at the step that suits that element."""
    best, best_error = torch.zeros_like(centre), torch.full_like(centre, math.inf)
    noise, size = torch.zeros_like(centre), centre.abs()
    flat = kinked = torch.zeros_like(centre, dtype=torch.bool)
    slope = gap = finer = finer_gap = centre
    for rung, step in enumerate(steps):
        ahead, behind = along(step) - centre, along(-step) - centre
        previous_slope, previous_gap = slope, gap
        slope, gap = (ahead - behind).div_(2 * step), ahead.add_(behind).div_(2 * step)
        if rung == 0:
            continue
        ratio = step / steps[rung - 1]
        refined = torch.lerp(previous_slope, slope, -1 / (ratio**2 - 1))
        refined_gap = torch.lerp(previous_gap, gap, -1 / (ratio - 1)).abs_()
        if rung == 1:
            flat = (refined == 0) & (refined_gap == 0)
            noise = refined_gap.mul(step).nan_to_num_(0.0, 0.0)
        else:
            residual = torch.maximum((refined - finer).abs_(), refined_gap)
            # What disturbed a finer step by d disturbs this one by d · finer step / this step.
            noise = torch.maximum(noise, residual.mul_(step))
            rounding = refined.abs().add_(size).mul_(eps * ratio)
            error = rounding.add_(noise).div_(step).nan_to_num_(math.inf, math.inf)
            noise.nan_to_num_(0.0, 0.0)
            if rung == 2:
                # A kink's gap is the same at every step, and stands clear of rounding.
                least = (0.5 * error).maximum(1e-4 * refined.abs()).maximum(256 * eps * size / step)
                kinked = ((refined_gap - finer_gap).abs_() < 0.02 * refined_gap) & (
                    refined_gap > least
                )
                error *= 4  # Its noise rests on three numbers only.
            consistent = (refined - best).abs_() <= _OVERRULING * best_error
            better = consistent.logical_and_(error < best_error)
            if climbs_stairs and flat.any():
                # Rounding makes a staircase, which is flat at fine steps and sloped at coarse ones.
                stairs = flat & (10 * error < refined.abs())
                better, flat = better | stairs, flat & ~stairs
            best = torch.where(better, refined, best)
            best_error = torch.where(better, error, best_error)
        finer, finer_gap = refined, refined_gap
    return Estimate(best, best_error, kinked, flat)
