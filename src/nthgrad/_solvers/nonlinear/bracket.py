"""The root of one unknown between two ends of opposite sign (Chandrupatla, 1997).

Inverse quadratic interpolation proposes a point, where the last three allow it. Otherwise the
bracket is halved, at last by its count of floating-point numbers, which 64 halvings exhaust.
"""

import itertools
import math

import torch
from torch import Tensor

from nthgrad._solvers.control import Control, Outcome
from nthgrad._solvers.nonlinear.box import Box
from nthgrad._solvers.vectors import Product, epsilon

ADVICE = (
    "fcn must have opposite signs at the two bounds, and pass through zero between them: a pole or "
    "a jump is no root."
)
_PLAIN_STEPS = 16  # After these, every other step halves the count.


def find_root(residual: Product, box: Box, control: Control) -> Outcome:
    """Rows have one unknown. a is the latest point, b the end of the other sign, c the one lost."""
    (a, b), eps = box, epsilon(box.low)
    fa, fb = residual(a), residual(b)
    lesser, tiny = fa.abs().minimum(fb.abs()).nan_to_num(0, 0), torch.finfo(a.dtype).tiny
    if ((fa == 0) | (fb == 0)).any():  # A tail that has underflowed is zero further in too.
        inner_a, inner_b = (a.lerp(b, share) for share in (eps**0.25, 1 - eps**0.25))
        fa = fa.masked_fill((fa == 0) & (residual(inner_a) == 0) & (a < b), math.nan)
        fb = fb.masked_fill((fb == 0) & (residual(inner_b) == 0) & (a < b), math.nan)
    x, c, fc = a / 2 + b / 2, a, fa
    for count in itertools.count():
        y, f = torch.where(fa.abs() < fb.abs(), a, b), fa.abs().fmin(fb.abs())
        y = torch.where(fa == 0, a, y)
        close = 2 * eps * y.abs() + tiny
        is_open = (fa * fb.sign() < 0) & ((b - a).abs() > 2 * close)
        if count:
            control.report(count, f)
        if count >= control.get("maxiter", math.inf) or not is_open.any():
            break
        if count >= _PLAIN_STEPS and count % 2:
            x = _middle(a, b)
        elif count:
            xi, phi = (a - b) / (c - b), (fa - fb) / (fc - fb)
            t = fa / (fb - fa) * fc / (fb - fc)
            t += (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
            x = a + t * (b - a)
            x = x.where((phi**2 < xi) & ((1 - phi) ** 2 < 1 - xi) & x.isfinite(), a / 2 + b / 2)
        x = x.clamp(a.minimum(b) + close, a.maximum(b) - close).where(is_open, a)
        flips = is_open & ((fx := residual(x)).sign() != fa.sign())
        c, fc = b.where(flips, a), fb.where(flips, fa)
        b, fb = a.where(flips, b), fa.where(flips, fb)
        a, fa = x, fx.where(is_open, fa)
    # Across a root, fcn rises less as the bracket narrows. Across a jump or a pole it does not.
    rise, reach = (fa - fb).abs(), eps**0.25 * y.abs()
    wider = residual(box.project(y + reach)) - residual(box.project(y - reach))
    is_root = (rise < wider.abs() / 2) | (rise <= math.sqrt(eps) * lesser)
    converged = (f == 0) | ((fa * fb.sign() < 0) & ~is_open & is_root)
    return Outcome(y, converged[..., 0], count, f[..., 0])


def _middle(a: Tensor, b: Tensor) -> Tensor:
    """Return the number with as many others between it and a as between it and b."""
    kind = torch.int64 if a.dtype == torch.float64 else torch.int32
    i, j = (x.abs().view(kind) * x.sign().to(kind) for x in (a, b))
    middle = (i >> 1) + (j >> 1)
    return middle.abs().view(a.dtype) * middle.sign()
