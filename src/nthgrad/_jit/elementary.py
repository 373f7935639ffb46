"""Exponentials and logarithms of vectors, to a few units in the last place, on half lines."""

import math
from collections.abc import Sequence

from nthgrad._jit.formulas import V
from nthgrad._jit.numbers import F32, I32, I64

# ln 2 in two parts, the first short enough that its multiples are exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.42860682030941723212e-6


def _polynomial(x: V, coefficients: Sequence[float]) -> V:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _split_exp(x: V) -> tuple[V, V]:
    """Return (2ⁿ, p) with eˣ = 2ⁿ (1 + p). Results below the normal range get 2ⁿ = 0."""
    integer, fraction_bits, bias, degree = (
        (I32, 23, 127, 7) if x.element == F32 else (I64, 52, 1023, 13)
    )
    bounded = x.clamp_min(-bias * math.log(2))
    n = (bounded * (1 / math.log(2))).round()
    r = (bounded - n * _LN2_HIGH - n * _LN2_LOW).where(x.eq(x), x)
    scale = ((n.to(integer) + bias) << fraction_bits).view(x.element)
    return scale, r * _polynomial(r, [1 / math.factorial(k + 1) for k in range(degree)])


def exp(x: V) -> V:
    """For x ≤ 0."""
    scale, p = _split_exp(x)
    return scale * p + scale


def expm1(x: V) -> V:
    """For x ≤ 0."""
    scale, p = _split_exp(x)
    return scale * p + (scale - 1)


def log1p(x: V) -> V:
    """For 0 ≤ x ≤ 1, as 2 artanh(x / (2 + x))."""
    w = x / (x + 2)
    terms = 8 if x.element == F32 else 17
    return w * _polynomial(w * w, [2 / (2 * k + 1) for k in range(terms)])
