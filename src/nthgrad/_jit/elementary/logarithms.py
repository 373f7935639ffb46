"""Logarithms and powers.

With x = 2ᵏ (1 + f) and s = f / (2 + f), log x = k ln 2 + 2 artanh s, and |s| < 0.172.
"""

import math
from fractions import Fraction

from torch import Tensor

from nthgrad._jit.elementary.exponential import Exponential, ln2_for
from nthgrad._jit.elementary.fits import Approximation, series
from nthgrad._jit.elementary.floats import FORMATS, bits, head, pieces, shared
from nthgrad._jit.formulas import T, V


def _artanh_from(power: int, high: float, terms: tuple[int, int]) -> Approximation:
    """Fit the terms of 2 artanh s from this power of s on, divided by that power, in z = s²."""
    return Approximation(
        lambda z: series(lambda k: z * (2 * k + power - 2) / (2 * k + power)) * 2 / power,
        0,
        high,
        terms,
    )


_FROM_CUBE, _FROM_FIFTH = _artanh_from(3, 0.0295, (3, 7)), _artanh_from(5, 0.0295, (3, 8))
_UP_TO_A_THIRD = _artanh_from(1, 1 / 9, (6, 11))


def _split(x: V) -> tuple[V, V, V]:
    """Return k, f and k's bits with their bias, for a normal x > 0."""
    form = FORMATS[x.element]
    unit = 1 << form.fraction
    gap = round(unit * (2 - math.sqrt(2)))  # From the bits of √½ to those of 1.
    moved = bits(x) + gap
    biased = moved >> form.fraction
    f = ((moved & unit - 1) + (form.bias * unit - gap)).view(x.element) - 1
    k = (biased + bits(x.like(form.rounder))).view(x.element) - (form.rounder + form.bias)
    return k, f, biased


def _split_any(x: V) -> tuple[V, V]:
    form = FORMATS[x.element]
    is_subnormal = x < 2.0 ** (1 - form.bias)
    k, f, _ = _split((x * (1 / form.eps)).where(is_subnormal, x))
    return (k - form.fraction).where(is_subnormal, k), f


def _joined(k: V, f: V) -> V:
    s, (high, low) = f / (f + 2), ln2_for(f)
    z = s * s
    return k * high + (f - (s * (f - z * _FROM_CUBE(z)) - k * low))  # 2 s = f − s f


def _with_ends(result: V, x: V, pole: int) -> V:
    below = x.like(-math.inf).where(x.eq(pole), math.nan)
    return result.where(x < math.inf, x).where(x > pole, below)


@shared
def log(x: V) -> V:
    return _with_ends(_joined(*_split_any(x)), x, 0)


@shared
def log1p(x: V) -> V:
    form = FORMATS[x.element]
    k, _, biased = _split(x + 1)
    scale = ((2 * form.bias + 2 - biased) << form.fraction).view(x.element) * 0.25  # 2⁻ᵏ
    return x.where(x.eq(0), _with_ends(_joined(k, x * scale + (scale - 1)), x, -1))


def log1p_of_fraction(x: T) -> T:
    """For 0 ≤ x ≤ 1. A softplus takes two thirds of the time that it would with `log1p`."""
    if isinstance(x, Tensor):
        return x.log1p()
    s = x / (x + 2)
    return s * _UP_TO_A_THIRD(s * s)


@shared
def _long_log(x: V) -> tuple[V, V]:
    """Return log x as a term of half the usual bits, and the rest. No large product is rounded."""
    form, (k, f), (ln2_high, ln2_low) = FORMATS[x.element], _split_any(x), ln2_for(x)
    inverse = x.like(1) / (f + 2)
    s_high, f_high = head(f * inverse, (form.fraction + 1) // 3), head(f, form.half)
    s_low = (f - s_high * 2 - s_high * f_high - s_high * (f - f_high)) * inverse
    s, cube = s_high + s_low, s_high * s_high * s_high
    z, cube_high = s * s, head(cube, form.half)
    cube_low = (cube - cube_high) + s_low * (s_high * (s + s_high) + z)
    weight_high, weight_low = pieces(Fraction(2, 3), form.half)
    rest = cube_low * (2 / 3) + (cube_high * weight_low + k * ln2_low)
    rest = s_low * 2 + (s * z * z * _FROM_FIFTH(z) + rest)
    a, b, c = k * ln2_high, s_high * 2, cube_high * weight_high
    high = head(a + b + c + rest, form.half)
    return high, a - high + b + c + rest


def _is_whole(size: V) -> V:
    large = 1 / FORMATS[size.element].eps
    return (size >= large) | (size + large - large).eq(size)


@shared
def pow(x: V, y: V) -> V:
    size, y_high = x.abs(), head(y, FORMATS[x.element].half)
    high, low = _long_log(size)
    exactly = y_high * high, (y - y_high) * high + y * low
    result = Exponential(y * _with_ends(high, size, 0), exactly).minus(0)
    result = x.like(1).where(size.eq(1) | y.eq(0), result)
    is_whole = _is_whole(y.abs())
    result = (result * -1).where((bits(x) < 0) & is_whole & ~_is_whole(y.abs() * 0.5), result)
    return x.like(math.nan).where((x < 0) & (x > -math.inf) & ~is_whole, result)
