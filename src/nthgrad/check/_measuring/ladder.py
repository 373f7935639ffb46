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
_LEAST_KINK = 1e-4  # Of the slope.
_SAME_GAP = 0.02  # Relative.


class Estimate(NamedTuple):
    slope: Tensor
    error: Tensor  # Infinite where no step gave finite values.
    kinked: Tensor
    flat: Tensor  # Did not move at all at the finer steps.


class _Ladder(NamedTuple):
    top: float
    ratio: float  # Not whole, so that the steps' roundings differ.
    rungs: int = 6

    @property
    def steps(self) -> list[float]:
        return [self.top / self.ratio**rung for rung in reversed(range(self.rungs))]


_HALF, _SINGLE, _DOUBLE = _Ladder(0.45, 2.1), _Ladder(0.12, 4.1), _Ladder(0.031, 6.3)
_DEEP = _Ladder(0.031, 16.3, 8)  # Its finest steps fit between the kinks of a million ReLUs.
_FURTHEST = 1e12  # Times the input's size.


def short_ladder(precision: Precision, is_large: bool) -> list[float]:
    """Return a few steps, finest first."""
    if precision.is_double:
        return (_DEEP if is_large else _DOUBLE).steps
    return (_HALF if precision.is_half else _SINGLE).steps


def long_ladder(finest: float, scale: float, ratio: float = 3.7) -> list[float]:
    """Return steps from `finest` up to the input's size, or to 1 if that is more."""
    top = _HALF.top * min(max(1.0, 1 / (scale or 1.0)), _FURTHEST)
    return _Ladder(top, ratio, max(_HALF.rungs, math.ceil(math.log(top / finest, ratio)))).steps


def estimate(
    along: Callable[[float], Tensor],
    centre: Tensor,
    steps: Sequence[float],
    precision: Precision,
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
            rounding = refined.abs().add_(size).mul_(precision.eps * ratio)
            error = rounding.add_(noise).div_(step).nan_to_num_(math.inf, math.inf)
            noise.nan_to_num_(0.0, 0.0)
            if rung == 2:
                # A kink's gap is the same at every step, and stands clear of rounding.
                least = (error / 2).maximum(_LEAST_KINK * refined.abs())
                is_clear = refined_gap > least.maximum(4 * precision.hidden * size / step)
                kinked = is_clear & ((refined_gap - finer_gap).abs_() < _SAME_GAP * refined_gap)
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
