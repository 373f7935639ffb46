"""Carlson's duplication, on the square roots of the arguments (DLMF §19.26 and §19.36).

A step replaces each argument x by (x + λ) / 4, with λ = √x√y + √y√z + √z√x. That keeps RF, and
draws the arguments together until a short series about their mean is exact to rounding. No step
divides by a difference of arguments, so equal arguments are ordinary points at every order.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nthgrad.special._elliptic.formulas.series import Lanes, Machine, Series, State

# Float64's whole range takes 14 steps. A large complex p takes one for each factor of 4.
_MOST_STEPS, _MOST_COMPLEX_STEPS = 32, 1100
# The largest root is scaled to 2¹⁴⁰: RJ forms sixth powers, and small ones need the room below.
_TOP = 140
_SMALLEST_NORMAL = 2.0**-1022


class Stop(NamedTuple):
    """When to leave the rest to a series."""

    spread: float  # The arguments' relative spread.
    steps: int  # Arguments that start equal still need their perturbations drawn together.


def stop_for(machine: Machine, order: int) -> Stop:
    return Stop(0.01, 4) if order else Stop(0.12 if machine.single else 0.02, 0)


def _largest(values: Sequence[Lanes]) -> Lanes:
    return functools.reduce(lambda a, b: a.clamp_min(b), [value.abs() for value in values])


def scaled(
    machine: Machine, roots: Sequence[Series], top: int = _TOP
) -> tuple[Lanes, list[Series]]:
    """Return a power of two that takes the largest root to 2^top, and the roots times it."""
    shift = top - machine.exponent(_largest([root.value for root in roots]))
    scale = machine.exp2(shift.clamp_max(1022))
    return scale, [root * scale for root in roots]


def _advance(a: Series, b: Series, c: Series) -> list[Series]:
    """Return the next three arguments, from x + λ = (√x + √y)(√x + √z)."""
    ab, bc, ca = (a + b) * 0.5, (b + c) * 0.5, (c + a) * 0.5
    return [ab * ca, ab * bc, bc * ca]


def _advance_finely(squares: Sequence[Series], a: Series, b: Series, c: Series) -> list[Series]:
    """Take small steps as increments, whose errors from the roots cancel in the arguments' mean."""
    ab, bc, ca = (b - a) * 0.5, (c - b) * 0.5, (a - c) * 0.5
    steps = [
        r * (out - back) - out * back for r, out, back in ((a, ab, ca), (b, bc, ab), (c, ca, bc))
    ]
    return [
        (square + step).where(step.value.abs() < square.value * 0.6, plain)
        for square, step, plain in zip(squares, steps, _advance(a, b, c), strict=True)
    ]


def _step(machine: Machine, stop: Stop, squares: Sequence[Series]) -> tuple[State, State]:
    """Return the roots and the next arguments. The last bit matters in real float64 values."""
    roots = [square.sqrt() for square in squares]
    plain = machine.is_complex or machine.single or stop.steps
    return roots, _advance(*roots) if plain else _advance_finely(squares, *roots)


def _apart(stop: Stop, first: Series, *others: Series) -> Lanes:
    gap = _largest([other.value - first.value for other in others])
    return gap > first.value.abs() * stop.spread


def _rf_tail(machine: Machine, x: Series, y: Series, z: Series) -> Series:
    mean = x + ((y - x) + (z - x)) * (1 / 3)
    reciprocal = machine.lift(machine.constant(1), x) / mean
    inverse = reciprocal.sqrt()
    u, v, w = ((mean - argument) * reciprocal for argument in (x, y, z))
    product, total = u * v, u + v
    e2, e3 = product - total * total, -(product * total)
    even = e2 * (e2 * (e2 * (-5 / 208) + 1 / 24) - 1 / 10)
    odd = e3 * (e2 * (e2 * (1 / 16) - 3 / 44) + e3 * (3 / 104) + 1 / 14)
    return inverse * (even + odd + (total + w) * (1 / 6)) + inverse  # The mean was rounded.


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
    """Return RC(a², b²)."""

    def step(a: Series, b: Series) -> State:
        mean = (a + b) * 0.5
        return mean, (b * mean).sqrt()

    def unfinished(a: Series, b: Series) -> Lanes:
        return (b.value - a.value).abs() > (b.value + a.value).abs() * stop.spread

    a, b = machine.iterate(step, (a, b), unfinished, stop.steps // 2, _MOST_STEPS)
    # RC(a², b²) = arctan √e / (√e · mean), with e = (b − a) / (b + a).
    inverse: Series = machine.lift(machine.constant(2), a) / (a + b)
    minus_e = (a - b) * inverse * 0.5
    rest: Series = minus_e * (1 / 19)
    for odd in range(17, 1, -2):
        rest = minus_e * (rest + 1 / odd)
    return inverse * rest + inverse


def rc(machine: Machine, stop: Stop, a: Series, b: Series, negative: Lanes) -> Series:
    """Return RC(a², b²), or where `negative` the principal value RC(a², −b²)."""
    scale, (a, b) = scaled(machine, (a, b), 3 * _TOP)

    def reflect() -> State:
        hypotenuse = (a * a + b * b).sqrt()
        return hypotenuse, a / hypotenuse

    first, factor = machine.where(negative, reflect, (a, machine.lift(machine.constant(1), a)))
    result: Series = _converge_rc(machine, stop, first, b) * scale * factor
    return result


def rf(machine: Machine, stop: Stop, roots: Sequence[Series]) -> Series:
    scale, roots = scaled(machine, roots)
    x, y, z = machine.iterate(
        lambda *squares: _step(machine, stop, squares)[1],
        _advance(*roots),
        functools.partial(_apart, stop),
        stop.steps - 1,
        _MOST_STEPS,
    )
    result: Series = _rf_tail(machine, x, y, z) * scale
    return result


def rf_and_rd(
    machine: Machine, stop: Stop, roots: Sequence[Series], last: Series
) -> tuple[Series, Series]:
    """RD(x, y, z) = 3 / (√z (z + λ)) + RD(next) / 4. `last` is z itself."""
    scale, roots = scaled(machine, roots)

    def term(weight: Lanes, z: Series, a: Series, b: Series, c: Series) -> Series:
        # The expanded form rounds less, but its complex terms could cancel.
        under = c * (c + a) * (c + b) if machine.is_complex else z * (a + b + c) + a * b * c
        return machine.lift(weight * 3, z) / under

    def step(total: Series, weight: Lanes, *squares: Series) -> State:
        roots, following = _step(machine, stop, squares)
        return total + term(weight, squares[2], *roots), weight * 0.25, *following

    # The first term is the largest, so it is added last.
    last = last * scale * scale
    first = term(
        machine.constant(1).where(last.value.abs() > _SMALLEST_NORMAL, math.nan), last, *roots
    )
    following = _advance(*roots)
    total, weight, x, y, z = machine.iterate(
        step,
        (
            machine.lift(machine.constant(0), first),
            machine.real(machine.constant(0.25)),
            *following,
        ),
        lambda _total, _weight, x, y, z: _apart(stop, z, x, y),
        stop.steps - 1,
        _MOST_STEPS,
    )
    rd = _rj_tail(machine, x, y, z, z) * weight + total + first
    return _rf_tail(machine, x, y, z) * scale, rd * scale * scale * scale


def _advance_rj(a: Series, b: Series, c: Series, r: Series) -> list[Series]:
    """Return α, β and the next arguments: RJ = 3 RC(α², β²) + RJ(next) / 4."""
    p, ab, a_and_b = r * r, a * b, a + b
    raised = p + ab + a_and_b * c
    return [p * (a_and_b + c) + ab * c, r * raised, *_advance(a, b, c), raised * 0.25]


def rf_and_rj(machine: Machine, stop: Stop, roots: Sequence[Series]) -> tuple[Series, Series]:
    """For real arguments, the last must be positive and at most 16 times the largest other."""
    scale, roots = scaled(machine, roots)
    if machine.is_complex:
        rj, clearance, (x, y, z) = _complex_rj(machine, stop, *roots)
        # Where a step takes p to 0, its term and the next RJ have singularities that cancel.
        # RJ itself is analytic there, so it is its mean around a circle.
        near = clearance < (0.1 if stop.steps else 1e-3)
        rj = machine.mean_on_circle(near, functools.partial(_rj_nearby, stop), roots, rj)
    else:
        rj, (x, y, z) = _real_rj(machine, stop, roots)
    return _rf_tail(machine, x, y, z) * scale, rj * scale * scale * scale


def _real_rj(machine: Machine, stop: Stop, roots: Sequence[Series]) -> tuple[Series, State]:
    """Return RJ, summed with no arctangent or logarithm, and the last x, y and z.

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
    in_range = csc.value > math.sqrt(_SMALLEST_NORMAL)
    cot, csc, weight, x, y, z, p = machine.iterate(
        step,
        (cot, csc, machine.constant(0.25), *following),
        lambda _cot, _csc, _weight, x, y, z, p: _apart(stop, p, x, y, z),
        stop.steps - 1,
        _MOST_STEPS,
    )
    total = _converge_rc(machine, stop._replace(steps=0), cot, csc)
    return (total * 3 + _rj_tail(machine, x, y, z, p)) * weight.where(in_range, math.nan), (x, y, z)


def _complex_rj(machine: Machine, stop: Stop, *roots: Series) -> tuple[Series, Lanes, State]:
    """Return RJ, how near to 0 the steps took p relative to its size, and the last x, y and z.

    A term is 6 RC(1, w) / d, with d = α + β and w = 2β / d, and RC holds the logarithm of w. Taken
    factor by factor, that jumps just where the next p crosses the negative axis, and cancels the
    jump of the next RJ. So the sum holds on the whole cut plane.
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

    size = roots[3].value.abs() ** 2

    def step(total: Series, weight: Lanes, clearance: Lanes, *arguments: Series) -> State:
        term, x, y, z, p = advance(*(argument.sqrt() for argument in arguments))
        clearance = clearance.clamp_max(p.value.abs() * 4 / (weight * size))
        return term * weight + total, weight * 0.25, clearance, x, y, z, p

    term, x, y, z, p = advance(*roots)
    total, weight, clearance, x, y, z, p = machine.iterate(
        step,
        (term, machine.real(machine.constant(0.25)), p.value.abs() * 4 / size, x, y, z, p),
        lambda _total, _weight, _clearance, x, y, z, p: _apart(stop, p, x, y, z),
        stop.steps - 1,
        _MOST_COMPLEX_STEPS,
    )
    return _rj_tail(machine, x, y, z, p) * weight + total, clearance, (x, y, z)


def _rj_nearby(stop: Stop, machine: Machine, direction: Lanes, *roots: Series) -> Series:
    """Move √p by 0.4 of the way to RJ's nearest singularity."""
    *three, r = roots
    distance = r.value.abs()
    for root in three:
        distance = distance.clamp_max((r.value + root.value).abs())
    return _complex_rj(machine, stop, *three, r + direction * distance * 0.4)[0]
