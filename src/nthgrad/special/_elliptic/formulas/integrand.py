"""Derivatives in φ of Legendre's integrals, which are elementary.

With s = sin φ, c = cos φ, Y = 1 − m s² and P = 1 − n s², each is a polynomial over powers of Y and
P. The polynomial is expanded exactly, homogeneous in s and c, and about whichever of 0 and 1 is
nearer to m and to n. Terms that would cancel near s = 0, c = 0, 0 or 1 are then simply absent.
"""

import functools
import itertools
from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from nthgrad.special._elliptic.formulas.series import Lanes, Machine, Monomials, rising

# Keys are the powers of s, c, m − its centre, and n − its centre.
_Polynomial: TypeAlias = dict[tuple[int, ...], Fraction]


class Integrand(NamedTuple):
    """s^sines · Y^(−halves / 2) · P^(−poles)."""

    sines: int
    halves: int
    poles: int


def _sum_of_products(*products: tuple[Fraction | int, list[_Polynomial]]) -> _Polynomial:
    total: _Polynomial = defaultdict(Fraction)
    for scale, factors in products:
        for terms in itertools.product(*(factor.items() for factor in factors)):
            powers, coefficients = zip(*terms, strict=True)
            key = tuple(map(sum, zip(*powers, strict=True)))
            total[key] += functools.reduce(Fraction.__mul__, coefficients) * scale
    return {key: coefficient for key, coefficient in total.items() if coefficient}


def _slope(polynomial: _Polynomial) -> _Polynomial:
    total: _Polynomial = defaultdict(Fraction)
    for (sines, cosines, *rest), coefficient in polynomial.items():
        total[sines - 1, cosines + 1, *rest] += coefficient * sines
        total[sines + 1, cosines - 1, *rest] -= coefficient * cosines
    return {key: coefficient for key, coefficient in total.items() if coefficient}


@functools.cache
def _numerator(integrand: Integrand, order: int, m_centre: int, n_centre: int) -> _Polynomial:
    """Each derivative puts one more Y under the line, and one more P if there is any."""
    one = Fraction(1)
    if order == 0:
        return {(integrand.sines, 0, 0, 0): one}
    y: _Polynomial = {(0, 2, 0, 0): one, (2, 0, 0, 0): one - m_centre, (2, 0, 1, 0): -one}
    p: _Polynomial = {(0, 2, 0, 0): one, (2, 0, 0, 0): one - n_centre, (2, 0, 0, 1): -one}
    p = p if integrand.poles else {(0, 0, 0, 0): one}
    lower = _numerator(integrand, order - 1, m_centre, n_centre)
    return _sum_of_products(
        (1, [_slope(lower), y, p]),
        (1 - order - Fraction(integrand.halves, 2), [lower, _slope(y), p]),
        (1 - order - integrand.poles, [lower, y, _slope(p)]),
    )


class Derivatives:
    """An integrand's partial derivatives at one point."""

    def __init__(
        self,
        machine: Machine,
        integrand: Integrand,
        point: tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes],  # s, c, m, n, √Y and P.
        wide: bool,
    ) -> None:
        s, c, m, n, *under = point
        self._machine, self._integrand = machine, integrand
        self._near_one = [machine.real(parameter) > 0.5 for parameter in (m, n)]
        centred = [(v - 1).where(near, v) for v, near in zip((m, n), self._near_one, strict=True)]
        self._monomials = Monomials(machine, [s, c, *centred, *under], wide)

    def __call__(self, in_n: int, in_phi: int, in_m: int) -> Lanes:
        sines, halves, poles = self._integrand
        scale = rising(halves / 2, in_m) * rising(poles, in_n)
        raised = Integrand(sines + 2 * (in_m + in_n), halves + 2 * in_m, poles + in_n)
        under = -raised.halves - 2 * in_phi, -(raised.poles + in_phi) * bool(poles)
        tables = [_numerator(raised, in_phi, *at) for at in itertools.product((0, 1), repeat=2)]
        total = self._machine.constant(0)
        for powers in sorted(set().union(*tables)):
            coefficient = self._choose([float(table.get(powers, 0)) * scale for table in tables])
            total = total + self._monomials(coefficient, (*powers, *under))
        return total

    def _choose(self, numbers: list[float]) -> Lanes:
        """Pick from the coefficients for each centre of m, and within that for each of n."""
        if len(set(numbers)) == 1:
            return self._machine.constant(numbers[0])
        half = len(numbers) // 2
        near_one = self._near_one[half == 1]
        return self._choose(numbers[half:]).where(near_one, self._choose(numbers[:half]))
