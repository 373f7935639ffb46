"""Elementary functions of vectors, to a few units in the last place."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from nthgrad._jit.formulas import V
from nthgrad._jit.numbers import F32, F64, I32, I64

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


def _shifted_sine(x: V, quarters: int) -> V:
    """Return sin(x + quarters · π / 2), with whole quarter turns taken off in float64."""
    turns = x.to(F64) * (2 / math.pi)
    whole = turns.round()
    r = (turns - whole).to(F32) * (math.pi / 2)
    quadrant = (whole - (whole * 0.25).floor() * 4).to(F32) + quarters
    sine, cosine = (
        _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + odd) for k in range(6 - odd)])
        for odd in (1, 0)
    )
    size = cosine.where(quadrant.eq(1) | quadrant.eq(3), r * sine)
    return (-size).where(quadrant.eq(2) | quadrant.eq(3), size)


def sin(x: V) -> V:
    """For float32."""
    return _shifted_sine(x, 0)


def cos(x: V) -> V:
    """For float32."""
    return _shifted_sine(x, 1)


@functools.cache
def _erfc_polynomial() -> list[float]:
    """Fit erfc(z) exp(z²) / t in 2 t − 1, where t = 2 / (2 + z), until erfc underflows."""

    def scaled(u: float) -> float:
        z = 4 / (u + 1) - 2
        return math.erfc(z) * math.exp(z * z) * 2 / (u + 1)

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(scaled), 10, [-0.7, 1])
    # Rounding keeps a kernel's code, and so its name in the cache, the same on every machine.
    return [round(float(c), 10) for c in fit.convert(kind=np.polynomial.Polynomial).coef]


def erfc(x: V) -> V:
    """For float32."""
    t = x.like(2) / (x.abs() + 2)
    tail = exp(-(x * x)) * t * _polynomial(t * 2 - 1, _erfc_polynomial())
    return (2 - tail).where(x < 0, tail)
