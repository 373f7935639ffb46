"""Many bracketed roots at once, by Chandrupatla's mix of interpolation and bisection."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._solvers.control import ConvergenceError

_MAXITER = 200  # Bisection alone needs about 60.


def falling_root(
    caller: str, function: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, noise: Tensor
) -> Tensor:
    """Find where an elementwise `function` falls through zero between `low` and `high`.

    It ends on neighbouring floats, or within `noise` of zero. NaN counts as below zero.
    """

    def evaluate(t: Tensor) -> Tensor:
        return function(t).nan_to_num(-math.inf, math.inf, -math.inf)

    limits = torch.finfo(low.dtype)
    # a is the newest point, b the bracket's other end, and c the point that was dropped last.
    a, fa, b, fb = low, evaluate(low), high, evaluate(high)
    fraction = (fa / (fa - fb)).nan_to_num(0.5).clamp(0.01, 0.99)
    for _ in range(_MAXITER):
        best = torch.where(fa.abs() <= fb.abs(), a, b)
        least = (limits.eps * best + limits.tiny) / (b - a).abs()
        # Equal signs mean that rounding has put the root on an end.
        done = (torch.minimum(fa.abs(), fb.abs()) <= noise) | (least > 0.5) | ((fa > 0) == (fb > 0))
        if done.all():
            return best
        t = torch.where(done, a, a + fraction.clamp(least, 1 - least) * (b - a))
        ft = torch.where(done, fa, evaluate(t))
        same = (ft > 0) == (fa > 0)
        c, fc = torch.where(same, a, b), torch.where(same, fa, fb)
        a, fa, b, fb = t, ft, torch.where(same, b, a), torch.where(same, fb, fa)
        # Inverse quadratic interpolation, where the three points make it monotonic.
        place, level = (a - b) / (c - b), (fa - fb) / (fc - fb)
        is_safe = (level**2 < place) & ((1 - level) ** 2 < 1 - place)
        weight_b, weight_c = fa / (fb - fa) * fc / (fb - fc), fa / (fc - fa) * fb / (fc - fb)
        fraction = torch.where(is_safe, weight_b + (c - a) / (b - a) * weight_c, 0.5)
    raise ConvergenceError(
        f"{caller}: no root after {_MAXITER} iterations. phi must be pure and continuous."
    )
