"""The error function and its complement."""

import decimal
from decimal import Decimal

from nthgrad._jit.elementary.exponential import Exponential
from nthgrad._jit.elementary.fits import PI, Approximation, series
from nthgrad._jit.elementary.floats import FORMATS, head, shared, signed_as
from nthgrad._jit.formulas import V
from nthgrad._jit.numbers import F32, F64

_CENTRE = 2
_VANISHES = {F32: 10.25, F64: 27.5}  # From here on, erfc rounds to zero.


def _erf_over_x(z: Decimal) -> Decimal:
    """In z = x²."""
    root_of_pi = (Decimal(PI.numerator) / PI.denominator).sqrt()
    return series(lambda k: 2 * z / (2 * k + 1)) * (-z).exp() * 2 / root_of_pi


def _scaled_tail(u: Decimal) -> Decimal:
    """Return erfc(x) exp(x²) (x + c), which varies slowly in u = (x − c) / (x + c)."""
    x = _CENTRE * (1 + u) / (1 - u)
    with decimal.localcontext(prec=60 + int(x * x / 2)):  # That many digits cancel.
        return (1 - x * _erf_over_x(x * x)) * (x * x).exp() * (x + _CENTRE)


_MIDDLE = Approximation(lambda z: _erf_over_x(z) - 1, 0, 1, (7, 12))
_TAILS = {
    real: Approximation(_scaled_tail, -1, (end - _CENTRE) / (end + _CENTRE), (11, 26))
    for real, end in _VANISHES.items()
}


def _tail(size: V) -> V:
    end = _VANISHES[size.element]
    size = size.like(end).where(size > end, size)
    high, inverse = head(size, FORMATS[size.element].half), size.like(1) / (size + _CENTRE)
    bell = Exponential(-(size * size), (-high * high, (high - size) * (high + size))).minus(0)
    return bell * (inverse * _TAILS[size.element]((size - _CENTRE) * inverse))


@shared
def erfc(x: V) -> V:
    tail = _tail(x.abs())
    return (2 - tail).where(x < 0, tail)


@shared
def erf(x: V) -> V:
    size = x.abs()
    return (x * _MIDDLE(x * x) + x).where(size < 1, signed_as(1 - _tail(size), x))
