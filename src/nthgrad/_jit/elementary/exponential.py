"""eˣ, as 2ⁿ eʳ with |r| ≤ ln 2 / 2."""

import math
from typing import Generic

from nthgrad._jit.elementary.fits import LN2, Approximation, series
from nthgrad._jit.elementary.floats import FORMATS, bits, pieces, shared
from nthgrad._jit.formulas import V

# (eʳ − 1 − r) / r²
_CURVE = Approximation(lambda r: series(lambda k: r / (k + 2)) / 2, -0.348, 0.348, (5, 11))


def ln2_for(x: V) -> list[float]:
    """Return ln 2 in two parts. The first one's product with any exponent is exact."""
    form = FORMATS[x.element]
    return pieces(LN2, form.fraction - form.bias.bit_length())


class Exponential(Generic[V]):
    """Functions of eˣ. `exactly` is a large and a small term, of which x is the rounded sum.

    2ⁿ may lie outside the normal range, so it is applied as two factors.
    """

    def __init__(self, x: V, exactly: tuple[V, V] | None = None) -> None:
        form, (high, low) = FORMATS[x.element], ln2_for(x)
        self._x: V = x
        self._shifts = -2, form.fraction + 4
        rounder = self._by_side(*(form.rounder + form.bias + shift for shift in self._shifts))
        rounded = x * (1 / math.log(2)) + rounder
        n = rounded - rounder
        r = (exactly[0] - n * high) + (exactly[1] - n * low) if exactly else x - n * high - n * low
        self._power: V = (bits(rounded) << form.fraction).view(x.element)
        self._excess: V = r * r * _CURVE(r) + r

    def _by_side(self, large: float, small: float) -> V:
        return self._x.like(large).where(self._x > 1, small)

    def minus(self, one: int, scale: float = 1) -> V:
        """Return scale · (eˣ − one), for a scale of 1 or ½."""
        x, form, power = self._x, FORMATS[self._x.element], self._power
        first = power - self._by_side(*(2.0**shift for shift in self._shifts)) if one else power
        last = self._by_side(*(scale / 2.0**shift for shift in self._shifts))
        result = (power * self._excess + first) * last
        result = x.like(math.inf).where(x > (form.bias + 2.25) * math.log(2), result)
        return x.like(0 - one * scale).where(
            x < -(form.bias + form.fraction + 1) * math.log(2), result
        )


@shared
def exp(x: V) -> V:
    return Exponential(x).minus(0)


@shared
def expm1(x: V) -> V:
    return x.where(x.eq(0), Exponential(x).minus(1))
