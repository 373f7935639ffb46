"""Carlson's duplication, on the square roots of the arguments (DLMF §19.26 and §19.36).

A step replaces each argument x by (x + λ) / 4, with λ = √x√y + √y√z + √z√x. That keeps RF, and
draws the arguments together until a short series about their mean is exact to rounding. No step
divides by a difference of arguments, so equal arguments are ordinary points at every order.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nthgrad.special._series import Lanes, Machine, Series, State

# Float64's whole range takes 14 steps. A complex p far above the others takes one for each factor 4.
_MOST_STEPS, _MOST_COMPLEX_STEPS = 32, 1100
# The largest root is scaled to 2¹⁴⁰: RJ forms sixth powers, and small ones need the room below.
_TOP = 140


class Stop(NamedTuple):
    """When to leave the rest to a series."""

    spread: float  # The arguments' relative spread.
    steps: int  # Arguments that start equal still need their perturbations drawn together.


def stop_for(machine: Machine, order: int) -> Stop:
    return Stop(0.01, 4) if order else Stop(0.12 if machine.single else 0.02, 0)


def _largest(values: Sequence[Lanes]) -> Lanes:
    return functools.reduce(lambda a, b: a.clamp_min(b), [value.abs() for value in values])


def _scaled(machine: Machine, roots: Sequence[Series], top: int) -> tuple[Lanes, list[Series]]:
    scale = machine.exp2(top - machine.exponent(_largest([root.value for root in roots])))
    return scale, [root * scale for root in roots]


def _advance(a: Series, b: Series, c: Series) -> list[Series]:
    """Return the next three arguments, from x + λ = (√x + √y)(√x + √z)."""
    ab, bc, ca = (a + b) * 0.5, (b + c) * 0.5, (c + a) * 0.5
    return [ab * ca, ab * bc, bc * ca]


def _apart(stop: Stop, first: Series, *others: Series) -> Lanes:
    gap = _largest([other.value - first.value for other in others])
    return gap > first.value.abs() * stop.spread


def _rf_tail(machine: Machine, x: Series, y: Series, z: Series) -> Series:
    mean = x + ((y - x) + (z - x)) * (1 / 3)
    inverse = machine.lift(machine.constant(1), x) / mean.sqrt()
    square = inverse * inverse
    u, v = (mean - x) * square, (mean - y) * square
    product, total = u * v, u + v
    e2, e3 = product - total * total, -(product * total)
    even = e2 * (e2 * (e2 * (-5 / 208) + 1 / 24) - 1 / 10)
    odd = e3 * (e2 * (e2 * (1 / 16) - 3 / 44) + e3 * (3 / 104) + 1 / 14)
    return inverse * (even + odd) + inverse


def _rj_tail(machine: Machine, x: Series, y: Series, z: Series, p: Series) -> Series:
    mean = p + ((x - p) + (y - p) + (z - p)) * 0.2
    root = mean.sqrt()
    inverse = machine.lift(machine.constant(1), x) / (mean * root)
    u, v, w = ((mean - argument) * (inverse * root) for argument in (x, y, z))
    t = (u + v + w) * -0.5
    uv, tt = u * v, t * t
    triple = uv * w
    e2 = uv + (u + v) * w - tt * 3
    e3, e4, e5 = triple + t * (e2 * 2 + tt * 4), t * (triple * 2 + t * (e2 + tt * 3)), triple * tt
    with_e2 = e2 * (e2 * (-1 / 16) + e3 * (45 / 272) + 9 / 88) + e3 * (-9 / 52) + e4 * (3 / 20)
    with_e3 = e3 * (3 / 40) + e4 * (-9 / 68) + 1 / 6
    rest = e2 * (with_e2 + e5 * (-9 / 68) - 3 / 14) + e3 * with_e3 + e4 * (-3 / 22) + e5 * (3 / 26)
    return inverse * rest + inverse


def _converge_rc(machine: Machine, stop: Stop, a: Series, b: Series) -> Series:
    def step(a: Series, b: Series) -> State:
        mean = (a + b) * 0.5
        return mean, (b * mean).sqrt()

    def unfinished(a: Series, b: Series) -> Lanes:
        return (b.value - a.value).abs() > (b.value + a.value).abs() * stop.spread

    a, b = machine.iterate(step, (a, b), unfinished, stop.steps // 2, _MOST_STEPS)
    # RC(a², b²) = arctan √e / (√e · mean), with e = (b − a) / (b + a).
    inverse = machine.lift(machine.constant(2), a) / (a + b)
    minus_e = (a - b) * inverse * 0.5
    rest = minus_e * (1 / 19)
    for odd in range(17, 1, -2):
        rest = minus_e * (rest + 1 / odd)
    return inverse * rest + inverse


def rc(machine: Machine, stop: Stop, a: Series, b: Series, negative: Lanes) -> Series:
    """Return RC(a², b²), or where `negative` the principal value RC(a², −b²)."""
    scale, (a, b) = _scaled(machine, (a, b), 3 * _TOP)

    def reflect() -> State:
        hypotenuse = (a * a + b * b).sqrt()
        return hypotenuse, a / hypotenuse

    first, factor = machine.where(negative, reflect, (a, machine.lift(machine.constant(1), a)))
    result: Series = _converge_rc(machine, stop, first, b) * scale * factor
    return result


def rf(machine: Machine, stop: Stop, roots: Sequence[Series]) -> Series:
    scale, roots = _scaled(machine, roots, _TOP)
    x, y, z = machine.iterate(
        lambda *arguments: _advance(*(argument.sqrt() for argument in arguments)),
        _advance(*roots),
        functools.partial(_apart, stop),
        stop.steps - 1,
        _MOST_STEPS,
    )
    return _rf_tail(machine, x, y, z) * scale


def rf_and_rd(machine: Machine, stop: Stop, roots: Sequence[Series]) -> tuple[Series, Series]:
    """RD(x, y, z) = 3 / (√z (z + λ)) + RD(next) / 4."""
    scale, roots = _scaled(machine, roots, _TOP)

    def advance(weight: Lanes, a: Series, b: Series, c: Series) -> State:
        x, y, z = _advance(a, b, c)
        return machine.lift(weight * 0.75, c) / (c * z), weight * 0.25, x, y, z

    def step(total: Series, weight: Lanes, *arguments: Series) -> State:
        term, *rest = advance(weight, *(argument.sqrt() for argument in arguments))
        return total + term, *rest

    total, weight, x, y, z = machine.iterate(
        step,
        advance(machine.real(machine.constant(1)), *roots),
        lambda _total, _weight, x, y, z: _apart(stop, z, x, y),
        stop.steps - 1,
        _MOST_STEPS,
    )
    rd = _rj_tail(machine, x, y, z, z) * weight + total
    return _rf_tail(machine, x, y, z) * scale, rd * scale * scale * scale


def _advance_rj(a: Series, b: Series, c: Series, r: Series) -> list[Series]:
    """Return α, β and the next arguments: RJ = 3 RC(α², β²) + RJ(next) / 4."""
    p, ab, a_and_b = r * r, a * b, a + b
    raised = p + ab + a_and_b * c
    return [p * (a_and_b + c) + ab * c, r * raised, *_advance(a, b, c), raised * 0.25]


def rf_and_rj(machine: Machine, stop: Stop, roots: Sequence[Series]) -> tuple[Series, Series]:
    """For real arguments, the last must be positive and at most 16 times the largest other."""
    scale, roots = _scaled(machine, roots, _TOP)
    summed = _sum_complex_terms if machine.is_complex else _sum_real_terms
    total, weight, x, y, z, p = summed(machine, stop, roots)
    rj = _rj_tail(machine, x, y, z, p) * weight + total
    return _rf_tail(machine, x, y, z) * scale, rj * scale * scale * scale


def _sum_real_terms(machine: Machine, stop: Stop, roots: Sequence[Series]) -> State:
    """Sum RJ's terms with no arctangent or logarithm.

    With δ = β² − α² = (p − x)(p − y)(p − z), term m is 2ᵐ θ / √δ for the angle θ whose cotangent
    and cosecant are α / √δ and β / √δ. So the sum is one angle, kept as such a pair: each step adds
    θ to it and halves it. A negative δ makes the angles hyperbolic, with the same formulas.
    """
    r = roots[3]
    first, second, third = ((r - root) * (r + root) for root in roots[:3])
    delta = first * second * third

    def halve(cot: Series, csc: Series) -> tuple[Series, Series]:
        # The factors of 1/8 follow √δ to the next step.
        mean = (cot + csc) * 0.125
        return mean, (csc * mean * 0.25).sqrt()

    def step(cot: Series, csc: Series, weight: Lanes, *arguments: Series) -> State:
        alpha, beta, *following = _advance_rj(*(argument.sqrt() for argument in arguments))
        both = cot + alpha
        added = (cot * alpha - delta * (weight * weight * weight)) / both, csc * beta / both
        return *halve(*added), weight * 0.25, *following

    alpha, beta, *following = _advance_rj(*roots)
    cot, csc = halve(alpha, beta)
    in_range = csc.value > 2.0**-511
    cot, csc, weight, *following = machine.iterate(
        step,
        (cot, csc, machine.constant(0.25), *following),
        lambda _cot, _csc, _weight, x, y, z, p: _apart(stop, p, x, y, z),
        stop.steps - 1,
        _MOST_STEPS,
    )
    total = _converge_rc(machine, stop._replace(steps=0), cot, csc)
    return total * (weight * 3).where(in_range, math.nan), weight, *following


def _sum_complex_terms(machine: Machine, stop: Stop, roots: Sequence[Series]) -> State:
    """Sum RJ's terms as 6 RC(1, w) / d, with d = α + β and w = 2β / d.

    RC holds the logarithm of w. Taken factor by factor, it jumps just where the next p crosses
    the negative axis, and cancels the jump of the next RJ. So the sum holds on the whole cut plane.
    """
    one = machine.lift(machine.constant(1), roots[0])

    def advance(a: Series, b: Series, c: Series, r: Series) -> State:
        _, beta, *following = _advance_rj(a, b, c, r)
        sums = r + a, r + b, r + c
        d = sums[0] * sums[1] * sums[2]
        w = beta * 2 / d
        angle = r.value.angle() + following[3].value.angle() - sum(s.value.angle() for s in sums)
        turns = ((angle - w.value.angle()) / math.tau).round()
        term = _converge_rc(machine, stop, one, w.sqrt())
        (term,) = machine.where(
            turns.ne(0), lambda: [term - one / (one - w).sqrt() * (turns * 1j * math.pi)], [term]
        )
        return term * 6 / d, *following

    def step(total: Series, weight: Lanes, *arguments: Series) -> State:
        term, *following = advance(*(argument.sqrt() for argument in arguments))
        return term * weight + total, weight * 0.25, *following

    term, *following = advance(*roots)
    return machine.iterate(
        step,
        (term, machine.real(machine.constant(0.25)), *following),
        lambda _total, _weight, x, y, z, p: _apart(stop, p, x, y, z),
        stop.steps - 1,
        _MOST_COMPLEX_STEPS,
    )
