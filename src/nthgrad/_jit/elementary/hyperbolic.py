"""Hyperbolic functions and their inverses, in forms that neither cancel nor overflow early."""

import math

from nthgrad._jit.elementary.exponential import Exponential
from nthgrad._jit.elementary.floats import FORMATS, shared, signed_as
from nthgrad._jit.elementary.logarithms import log1p
from nthgrad._jit.formulas import V


@shared
def _sinh_and_cosh(x: V) -> tuple[V, V]:
    size = x.abs()
    exponential = Exponential(size)
    half, half_excess = exponential.minus(0, 0.5), exponential.minus(1, 0.5)
    other_half = x.like(0.25) / half
    odd = (half - other_half).where(size > 1, half_excess * (other_half * 2) + half_excess)
    return x.where(size < FORMATS[x.element].eps, signed_as(odd, x)), half + other_half


def sinh(x: V) -> V:
    return _sinh_and_cosh(x)[0]


def cosh(x: V) -> V:
    return _sinh_and_cosh(x)[1]


@shared
def tanh(x: V) -> V:
    below = Exponential(x.abs() * -2).minus(1)
    return signed_as((below / (below + 2)).abs(), x)


def _log_of_sum(size: V, excess: V) -> V:
    """Return log(1 + excess), where a large size makes the excess twice itself."""
    is_large = size > 1 / FORMATS[size.element].eps
    return log1p(size.where(is_large, excess)) + size.like(math.log(2)).where(is_large, 0)


@shared
def asinh(x: V) -> V:
    size, square = x.abs(), x * x
    return signed_as(_log_of_sum(size, size + square / ((square + 1).sqrt() + 1)), x)


@shared
def acosh(x: V) -> V:
    above = x - 1
    return _log_of_sum(x, above + (above * (x + 1)).sqrt()).where(x >= 1, math.nan)


@shared
def atanh(x: V) -> V:
    size = x.abs()
    return signed_as(log1p(size * 2 / (1 - size)) * 0.5, x)
