"""Partial derivatives of Legendre's integrals, through Carlson's (DLMF §19.25(i)).

With s = sin φ and c = cos φ for |φ| ≤ π/2, Carlson's arguments are x = c², y = 1 − m s², 1 and
p = 1 − n s². Only y depends on m, and only p on n. Multi-indices here are in (n, φ, m).
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nthgrad.special._elliptic.formulas import carlson, duplication
from nthgrad.special._elliptic.formulas.integrand import Derivatives, Integrand
from nthgrad.special._elliptic.formulas.point import Factor, Point
from nthgrad.special._elliptic.formulas.series import (
    Index,
    Lanes,
    Machine,
    Monomials,
    Series,
    State,
    factorial,
    shifted,
)

_N, _PHI, _M = range(3)
_VALUE = (0, 0, 0)
_EDGE = {False: 4 * 2.0**-52, True: 4 * 2.0**-23}  # By whether the arguments are in float32.
_INTEGRANDS = {
    "k": Integrand(0, 1, 0),
    "e": Integrand(0, -1, 0),
    "d": Integrand(2, 1, 0),
    "pi": Integrand(0, 1, 1),
}


class _Arc(NamedTuple):
    """An integral from 0 to φ, within a quarter turn."""

    s: Lanes
    c: Lanes
    m: Lanes
    n: Lanes

    def complement(self, parameter: Lanes) -> Lanes:
        """Return 1 − parameter · s², with no cancellation for a parameter up to 1."""
        square = self.s * self.s
        product = parameter * square
        return (1 - product).where(product.abs() < 0.5, self.c * self.c + (1 - parameter) * square)

    def radicand(self, machine: Machine) -> Lanes:
        """Return 1 − m s². At the domain's edge, m s² = 1, rounding must not make it negative."""
        y = self.complement(self.m)
        if machine.is_complex:
            return y
        return y.where(~((y < 0) & (y > -_EDGE[machine.single]) & (self.c.abs() > 1e-3)), 0)

    def point(self, machine: Machine, with_p: bool, wanted: Sequence[Index]) -> Point:
        one = machine.constant(1)
        factors = [
            Factor(self.c * self.c, 0.5, None, self.c),
            Factor(self.radicand(machine), 0.5, _M),
            Factor(one, 0.5, None, one),
        ]
        if with_p:
            factors.append(Factor(self.complement(self.n), 1, _N))
        return Point(machine, factors, wanted)


def _second_kind(machine: Machine, arc: _Arc) -> Lanes:
    """Of E's three forms, take the one whose terms are positive: RD's last is the middle one."""
    point, (s, _, m, _) = arc.point(machine, False, [_VALUE]), arc
    x, y, one = point.arguments
    below, above = machine.real(m) <= 0, machine.real(m) > 1
    if machine.is_complex:  # The first form cancels only near m = 1.
        below = ((m - 1).abs() > 0.5) | y.root.value.eq(0)
        above = below
    middle = one.where(below, x.where(above, y))
    others = y.where(above & ~below, x).root, y.where(below, one).root
    both = duplication.rf_and_rd(machine, point.stop, (*others, middle.root), middle.square)
    rf, rd = (series.value for series in both)
    third = s * s * rd * (1 / 3)
    ratio = others[0].value / middle.root.value
    between = (1 - m) * (rf + m * third) + m * ratio
    result = (rf - m * third).where(below, ((m - 1) * third + ratio).where(above, between))
    result = result.where(~point.pole, 1).where(~point.infinite, math.inf)
    return (s * result).where(~point.undefined, math.nan)


def _third_kind(machine: Machine, arc: _Arc, point: Point) -> Series:
    """Return Π / s = RF + (1 − p) RJ / 3.

    That cancels for a large or negative p, which is then exchanged as in `carlson.rf_and_rj`. The
    pivot is 1, or x where the pivot 1 would make q negative.
    """
    (x, a), (y, b), (one, _), (p, r) = point.arguments
    stop, square = point.stop, arc.s * arc.s
    # The gaps are formed from m and n, not by subtraction.
    below_y: Series = -(y - y.value) + arc.m * square
    below_p: Series = -(p - p.value) + arc.n * square
    if machine.is_complex:
        rf, rj = carlson.rf_and_rj(machine, stop, point.arguments, point.negative)
        return rf + rj * below_p * (1 / 3)
    exchanged = point.negative | (p.value > 4)
    about_x = (p.value > 4) & (p.value <= y.value * 4)

    def exchange() -> State:
        gap = ((y - x) / (p - x)).where(about_x, -below_y / below_p) * square
        q = (x + gap).where(about_x, (x + y * square - p) / below_p)
        return q.sqrt(), gap

    last, gap = machine.where(exchanged, exchange, (r, below_p))
    rf, rj = duplication.rf_and_rj(machine, stop, (a, b, one, last))
    term = rj * gap * (1 / 3)

    def exchange_back() -> State:
        circular = duplication.rc(machine, stop, b.where(about_x, a * b), r * last, point.negative)
        rest = circular * a.where(about_x, one) + term
        return [((rf * square - rest * below_p) / (p - x)).where(about_x, rest)]

    result: Series = machine.where(exchanged, exchange_back, [rf + term])[0]
    return result


def _in_parameters(machine: Machine, kind: str, arc: _Arc, wanted: Sequence[Index]) -> list[Lanes]:
    """Return partials in n and m alone."""
    if kind == "e":  # ∂E/∂m = −D / 2
        lowered = [shifted(index, _M, -1) for index in wanted if any(index)]
        of_d = iter(_in_parameters(machine, "d", arc, lowered) if lowered else ())
        return [next(of_d) * -0.5 if any(i) else _second_kind(machine, arc) for i in wanted]
    point = arc.point(machine, kind == "pi", wanted)
    if kind == "k":
        series = duplication.rf(machine, point.stop, point.roots)
    elif kind == "d":
        one = point.arguments[2].square
        series = duplication.rf_and_rd(machine, point.stop, point.roots, one)[1] * (1 / 3)
    else:
        series = _third_kind(machine, arc, point)
    # A step in m is a relative step of −s² / y in y, and likewise for n and p.
    s = arc.s
    steps = [-(s * s) / base for base in (arc.complement(arc.n), arc.radicand(machine))]
    monomials = Monomials(machine, [*steps, s], point.order > 1)
    results = []
    for index in wanted:
        powers = index[_N], index[_M], _INTEGRANDS[kind].sines + 1
        partial = monomials(series[index] * factorial(index), powers)
        results.append(point.settle(partial, index, machine.real(s)))
    return results


def partials(
    machine: Machine, name: str, given: Mapping[str, Lanes], wanted: Sequence[Index]
) -> list[Lanes]:
    """`given` has m, perhaps n, and for an incomplete integral phi with its sin and cos."""
    kind, zero = name.removeprefix("ellip").removesuffix("inc"), machine.constant(0)
    whole = _Arc(machine.constant(1), zero, given["m"], given.get("n", zero))
    if "phi" not in given:
        return _in_parameters(machine, kind, whole, wanted)

    # φ = turns · π + an angle within ±π/2. Its sine is near enough to it to count the turns.
    flipped, finite = machine.real(given["cos"]) < 0, given["phi"].abs().ne(math.inf)
    s, c = (given[part].where(~flipped, -given[part]) for part in ("sin", "cos"))
    arc = whole._replace(s=s.where(finite, 0), c=c.where(finite, 1))
    rough = machine.real(arc.s).clamp_min(-1.0).clamp_max(1.0)
    turns = (machine.real(given["phi"]) * (1 / math.pi) - rough * 0.25).round()

    results = {}
    if integrals := [index for index in wanted if not index[_PHI]]:
        rests = _in_parameters(machine, kind, arc, integrals)

        def add_turns() -> State:
            quarters = _in_parameters(machine, kind, whole, integrals)
            return [q * (turns * 2) + rest for q, rest in zip(quarters, rests, strict=True)]

        results = dict(zip(integrals, machine.where(turns.ne(0), add_turns, rests), strict=True))
    if elementary := [index for index in wanted if index[_PHI]]:
        y, p = arc.radicand(machine), arc.complement(arc.n)
        defined = finite & y.eq(y) & p.eq(p)
        if not machine.is_complex:
            defined = defined & (turns.eq(0) | (arc.m <= 1))
        point = arc.s, arc.c, arc.m, arc.n, y.sqrt(), p
        derivatives = Derivatives(machine, _INTEGRANDS[kind], point, max(map(sum, elementary)) > 1)
        for index in elementary:
            results[index] = derivatives(*shifted(index, _PHI, -1)).where(defined, math.nan)
    return [results[index] for index in wanted]
