"""Partial derivatives of Carlson's symmetric integrals."""

import math
from collections.abc import Callable, Sequence

from nthgrad.special._elliptic.formulas import duplication
from nthgrad.special._elliptic.formulas.duplication import Stop
from nthgrad.special._elliptic.formulas.point import Argument, Factor, Point
from nthgrad.special._elliptic.formulas.series import (
    Index,
    Lanes,
    Machine,
    Monomials,
    Series,
    State,
    factorial,
    rising,
    shifted,
)


def _point(
    machine: Machine, arguments: Sequence[Lanes], powers: Sequence[float], wanted: Sequence[Index]
) -> Point:
    pairs = enumerate(zip(arguments, powers, strict=True))
    return Point(machine, [Factor(z, b, place) for place, (z, b) in pairs], wanted)


def _sorted(first: Argument, second: Argument) -> tuple[Argument, Argument]:
    in_order = first.square.value.abs() <= second.square.value.abs()
    return first.where(in_order, second), second.where(in_order, first)


def _largest_last(x: Argument, y: Argument, z: Argument) -> tuple[Argument, Argument, Argument]:
    x, y = _sorted(x, y)
    return x, *_sorted(y, z)


def rf_and_rj(
    machine: Machine, stop: Stop, arguments: Sequence[Argument], negative: Lanes
) -> tuple[Series, Series]:
    """Return RF and RJ for any p. A negative or large one is exchanged for a moderate q:

        (p − z) RJ(p) + (q − z) RJ(q) = 3 RF − 3 √z RC(xy, pq),  (p − z)(q − z) = (x − z)(y − z)

    with z the largest of the other three (DLMF §19.21(iii)).
    """
    *three, p = arguments
    sizes = [argument.square.value.abs() for argument in three]
    largest = sizes[0].clamp_min(sizes[1]).clamp_min(sizes[2])
    exchanged = (machine.real(p.square.value) < 0) | (p.square.value.abs() > largest * 16)
    last = p.root
    if machine.is_complex:
        for size, argument in zip(sizes, three, strict=True):
            exchanged = exchanged & argument.square.value.eq(size)
        last = (last * 1j).where(negative, last)

    def exchange() -> State:
        (x, _), (y, _), (z, _) = _largest_last(*three)
        return [((x + y - x / z * y - p.square) * (z / (z - p.square))).sqrt()]

    (last,) = machine.where(exchanged, exchange, [last])
    rf, rj = duplication.rf_and_rj(machine, stop, [*(argument.root for argument in three), last])

    def exchange_back() -> State:
        (x, a), (y, b), (z, c) = _largest_last(*three)
        circular = c * duplication.rc(machine, stop, a * b, p.root * last, negative)
        gap = p.square - z
        return [((rf - circular) * 3 - rj * (z - x) * ((z - y) / gap)) / gap]

    def add_half_residue() -> State:
        a, b, c = ((argument.square - p.square).sqrt() for argument in three)
        return [rj + machine.lift(machine.constant(1.5 * math.pi) * 1j, rj) / (a * b * c)]

    (result,) = machine.where(exchanged, exchange_back, [rj])
    if machine.is_complex:
        (result,) = machine.where(negative & ~exchanged, add_half_residue, [result])
    return rf, result


# Each integral's exponents b, and its series.
_INTEGRALS: dict[str, tuple[tuple[float, ...], Callable[[Machine, Point], Series]]] = {
    "elliprc": (
        (0.5, 1),
        lambda machine, at: duplication.rc(machine, at.stop, at.roots[0], at.roots[1], at.negative),
    ),
    "elliprf": ((0.5, 0.5, 0.5), lambda machine, at: duplication.rf(machine, at.stop, at.roots)),
    "elliprd": (
        (0.5, 0.5, 1.5),
        lambda machine, at: duplication.rf_and_rd(
            machine, at.stop, at.roots, at.arguments[2].square
        )[1],
    ),
    "elliprj": (
        (0.5, 0.5, 0.5, 1),
        lambda machine, at: rf_and_rj(machine, at.stop, at.arguments, at.negative)[1],
    ),
}


def partials(
    machine: Machine, name: str, arguments: Sequence[Lanes], wanted: Sequence[Index]
) -> dict[Index, Lanes]:
    if name == "elliprg":
        return _partials_of_rg(machine, arguments, wanted)
    powers, evaluate = _INTEGRALS[name]
    point = _point(machine, arguments, powers, wanted)
    series, monomials = evaluate(machine, point), Monomials(machine, arguments, point.order > 1)
    return {
        index: point.settle(
            monomials(series[index] * factorial(index), [-count for count in index]),
            index,
            (-1) ** sum(index),
        )
        for index in wanted
    }


def _rg(machine: Machine, point: Point) -> Lanes:
    """2 RG = z RF + (z − x)(y − z) RD / 3 + √(xy / z), all positive with z in the middle."""
    low, high, (y, b) = _largest_last(*point.arguments)
    (x, a), (z, c) = _sorted(low, high)
    scale, (a, b, c) = duplication.scaled(machine, (a, b, c))  # RD may be out of range, and RG not.
    x, y, z = (square * scale * scale for square in (x, y, z))
    rf, rd = duplication.rf_and_rd(machine, point.stop, (a, b, c), z)
    return (z * rf + rd * (z - x) * (y - z) * (1 / 3) + a / c * b).value * 0.5 / scale


def _partials_of_rg(
    machine: Machine, arguments: Sequence[Lanes], wanted: Sequence[Index]
) -> dict[Index, Lanes]:
    """Differentiate ∂RG/∂z = RF / 4 + z (∂RF/∂z) / 2.

    RG's own formula has terms in the root of a small argument, which cancel in its derivatives.
    This one cancels little if z is the smallest of the arguments being differentiated.
    """
    halves = 0.5, 0.5, 0.5
    results: dict[Index, Lanes] = {}
    # With two zeros RF has a pole, and RG is half the root of the third argument.
    root = (arguments[0] + arguments[1] + arguments[2]).sqrt()
    if (0, 0, 0) in wanted:
        point = _point(machine, arguments, halves, [(0, 0, 0)])
        value = _rg(machine, point).where(~point.pole, root * 0.5).where(~point.infinite, math.inf)
        results[0, 0, 0] = value.where(~point.undefined, math.nan)
    if not (indices := [index for index in wanted if any(index)]):
        return results

    point = _point(machine, arguments, halves, indices)
    rf = duplication.rf(machine, point.stop, point.roots)
    monomials = Monomials(machine, arguments, point.order > 1)
    for index in indices:
        result = smallest = None
        for place in (place for place, count in enumerate(index) if count):
            lower, size = shifted(index, place, -1), arguments[place].abs()
            scaled = rf[lower] * (lower[place] / 2 + 0.25) + rf[index] * (index[place] / 2)
            candidate = monomials(scaled * factorial(lower), [-count for count in lower])
            if smallest is not None:
                candidate, size = candidate.where(size < smallest, result), size.clamp_max(smallest)
            result, smallest = candidate, size
        order = sum(index)
        of_root = monomials(root * (rising(1.5 - order, order) / 2), [-count for count in index])
        # The integrand has a factor t, so divergence takes one power more.
        results[index] = point.settle(
            of_root.where(point.pole, result), index, (-1) ** (order - 1), limit=2
        )
    return results
