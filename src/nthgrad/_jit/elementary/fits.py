"""Polynomials that stand for functions, fitted in decimals so that all machines get the same."""

import decimal
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from nthgrad._jit.formulas import V
from nthgrad._jit.numbers import F32

_BITS = 1400  # π must serve the largest float64.


def _inverse_tangent(n: int, sign: int) -> Fraction:
    """Return arctan(1 / n), or with a positive sign artanh(1 / n)."""
    total, power = 0, (1 << _BITS) // n
    for k in range(_BITS // int(math.log2(n * n))):
        total, power = total + sign**k * (power // (2 * k + 1)), power // (n * n)
    return Fraction(total, 1 << _BITS)


PI = 16 * _inverse_tangent(5, -1) - 4 * _inverse_tangent(239, -1)
LN2 = 2 * _inverse_tangent(3, 1)


def series(ratio: Callable[[int], Decimal]) -> Decimal:
    """Return 1 + ratio(1) + ratio(1) ratio(2) + …"""
    total = term = Decimal(1)
    for k in itertools.count(1):
        term *= ratio(k)
        if total + term == total:
            break
        total += term
    return total


class Approximation(NamedTuple):
    function: Callable[[Decimal], Decimal]
    low: float
    high: float
    terms: tuple[int, int]  # In float32 and in float64.

    def __call__(self, x: V) -> V:
        c = _coefficients(self, self.terms[x.element != F32])
        if len(c) < 6:
            return _horner(x, c)
        square = x * x  # Two chains halve the wait. The largest term is still added last.
        return (_horner(square, c[2::2]) * x + _horner(square, c[1::2])) * x + c[0]


def _horner(x: V, coefficients: Sequence[float]) -> V:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@functools.cache
def _coefficients(fit: Approximation, count: int) -> list[float]:
    """Interpolate at Chebyshev's points, in Newton's form, and multiply that out."""
    shares = [(1 - math.cos(math.pi * (k + 0.5) / count)) / 2 for k in range(count)]
    with decimal.localcontext(decimal.Context(60, decimal.ROUND_HALF_EVEN, traps=[])):
        nodes = [Decimal(f"{fit.low + (fit.high - fit.low) * share:.6f}") for share in shares]
        table = [*map(fit.function, nodes)]
        for step in range(1, count):
            for k in range(count - 1, step - 1, -1):
                table[k] = (table[k] - table[k - 1]) / (nodes[k] - nodes[k - step])
        total: list[Decimal] = []
        for node, difference in zip(nodes[::-1], table[::-1], strict=True):
            pairs = zip([difference, *total], [*total, Decimal()], strict=True)
            total = [a - node * b for a, b in pairs]
        return [*map(float, total)]
