"""Integrals with closed forms: of jumps and kinks, of narrow peaks, and of drawn operators."""

import functools
import math

import torch

from nthgrad.integrate import quad
from nthgrad.interpolate import Interp1D
from tests.fuzz.problems import drawing, operators
from tests.fuzz.problems.verdicts import assert_right

# Of the distance d past a cut: each is dⁿ there, for its n, and 0 before.
PIECES = [
    (0, lambda d: d > 0),
    (0, lambda d: (1 + d.sign()) / 2),
    (0, lambda d: (d / 1e3).floor() + 1),
    (0, lambda d: d.sinh().clamp(max=1) >= 0),
    (1, torch.relu),
    (1, lambda d: (d + d.abs()) / 2),
    (1, lambda d: torch.where(d < 0, 0, d)),
    (1, lambda d: torch.maximum(2 * d, d) - d),
    (2, lambda d: d.clamp(min=0) ** 2),
]
BRANCH = 0, lambda d: 1 if d > 0 else 0  # This takes the points one by one, so it is drawn less.


def _tail(power, d, rate):
    """Return the integral of sᵖᵒʷᵉʳ exp(−rate · s) from d to ∞."""
    terms = (math.perm(power, k) * d ** (power - k) / rate ** (k + 1) for k in range(power + 1))
    return (-rate * d).exp() * sum(terms)


def _places(rng, count):
    """Cuts lie anywhere, on the quadrature's own divisions, next to an end, or on each other."""
    places = [rng.random()]
    for _ in range(count):
        edge, close = 10 ** -rng.uniform(2, 4), rng.choice(places) + 10 ** -rng.uniform(3, 12)
        choices = [rng.random(), rng.random(), rng.randrange(1, 8) / 8, edge, 1 - edge, close]
        places.append(min(rng.choice([*choices, rng.choice(places)]), 0.9999))
    return places[1:]


def _cuts(rng):
    count, dtype, hold = rng.choice([1, 1, 2, 3, 9]), drawing.dtype(rng), drawing.holder(rng)
    pieces, is_infinite = rng.choices(PIECES, k=count), rng.random() < 0.25
    if count < 3 and rng.random() < 0.15:
        pieces[0] = BRANCH
    x_unit = drawing.units(dtype).to(dtype)
    origin = rng.choice([0, -0.5, -1, 3])
    heights, p_unit = (
        drawing.units_of_many(rng, dtype, count).to(dtype),
        drawing.units(dtype).to(dtype),
    )
    is_summed, sign = rng.random() < 0.3, rng.choice([1, 1, -1])
    options = {"method": rng.choice(["gauss_kronrod", "gauss_kronrod", "tanh_sinh"])}
    if is_infinite and options["method"] == "tanh_sinh":  # Its nodes lie around a distance of 1.
        x_unit = x_unit ** (1 / 15)
    if is_infinite and BRANCH in pieces:
        options["resolution"] = 0.05
    heights = heights[:1].repeat(count) if is_summed else heights

    def answer(places, rate, stop):
        areas = []
        for (power, _), a in zip(pieces, places, strict=True):
            beyond = 0 if is_infinite else _tail(power, stop - a, rate)
            areas.append((-rate * a).exp() * (_tail(power, 0 * a, rate) - beyond) + 0 * stop)
        return sum(areas) if is_summed else torch.stack(areas)

    def function(x, places, rate):
        z, places = x / x_unit - origin, places / p_unit
        weight = (-rate * z).exp()
        terms = [piece(z - a) * weight for (_, piece), a in zip(pieces, places, strict=True)]
        return heights[0] * sum(terms) if is_summed else heights * torch.stack(terms)

    def solver(places, rate, stop):
        fcn, params = hold(function, (places * p_unit, rate))
        limits = [origin * x_unit, math.inf if is_infinite else (origin + stop) * x_unit]
        area = sign * quad(fcn, *limits[::sign], params, **options) / x_unit + 0 * stop
        return area / (heights[0] if is_summed else heights)

    arguments = [torch.tensor(v, dtype=dtype) for v in (_places(rng, count), rng.uniform(1, 2), 1)]
    modes = drawing.modes(rng, 1 if BRANCH in pieces else 3 if count < 9 else 2)
    assert_right(solver, answer, arguments, modes, 3e-4 if dtype == torch.float32 else 1e-8)


def _peak(rng):
    """A bell or a table's spike, down to a thousandth of the range or of its distance from 0."""
    dtype, hold, is_table = drawing.dtype(rng), drawing.holder(rng), rng.random() < 0.3
    x_unit, f_unit = drawing.units(dtype, 2).tolist()
    low, high = rng.choice([(0, 1), (-0.2, 0.9), (0, math.inf), (-math.inf, math.inf)])
    width, ground = 10 ** -rng.uniform(1.7, 3), rng.choice([0, 1])
    knots = torch.tensor([-2, -1, 0, 1, 2], dtype=dtype)

    def function(x, place, rate):
        z = x / x_unit
        d = (z - place) / torch.tensor(width, dtype=dtype)
        if is_table:
            shape = Interp1D(knots, (knots == 0).to(dtype), "linear", extrap="bound")(d)
        else:
            shape = (-math.pi * d * d).exp()
        return f_unit * (rate * place * shape / width + ground * (-rate * z * z).exp())

    def solver(place, rate):
        fcn, params = hold(function, (place, rate))
        ends = torch.tensor([low, high], dtype=dtype) * x_unit
        return quad(fcn, *ends, params) / x_unit / f_unit

    def answer(place, rate):
        ends = (
            math.copysign(1, x) if math.isinf(x) else (x * rate.sqrt()).erf() for x in (-low, high)
        )
        return rate * place + ground * sum(ends) * (math.pi / rate).sqrt() / 2

    arguments = torch.tensor([rng.uniform(0.2, 0.8), rng.uniform(1, 2)], dtype=dtype).unbind()
    # Each derivative in the place is the sum of terms 1 / width times larger, and their rounding.
    is_single = dtype == torch.float32
    modes = "" if is_single and width < 3e-3 else drawing.modes(rng, 1 if is_single else 2)
    assert_right(solver, answer, arguments, modes, 5e-5 / width if is_single else 1e-12 / width**2)


def _drawn(rng):
    dtype, hold, function = drawing.dtype(rng), drawing.holder(rng), operators.drawn(rng)
    x_unit, f_unit = drawing.units(dtype, 2).tolist()

    def solver(shift):
        fcn, params = hold(lambda x, shift: f_unit * function(x / x_unit - shift), (shift,))
        return quad(fcn, 0, torch.tensor(x_unit, dtype=dtype), params) / x_unit / f_unit

    shift, tolerance = (
        torch.tensor(rng.uniform(0.1, 0.9), dtype=dtype),
        1e-3 if dtype == torch.float32 else 1e-5,
    )
    answer = functools.partial(operators.area, function)
    assert_right(solver, answer, [shift], drawing.modes(rng, 2), tolerance)


def _bulk(rng):
    """A bell at 0, on a range that is many orders of magnitude wider."""
    dtype, hold = drawing.dtype(rng), drawing.holder(rng)
    x_unit, f_unit = drawing.units(dtype, 2).tolist()
    reach = 10 ** rng.uniform(1, 7 if dtype == torch.float32 else 13)
    low, high = rng.choice([(0, 1), (-1, 0), (-rng.random() - 0.5, 1)])

    def function(x, rate):
        return f_unit * (-rate * (x / x_unit) ** 2).exp()

    def solver(rate):
        fcn, params = hold(function, (rate,))
        ends = torch.tensor([low, high], dtype=dtype) * reach * x_unit
        return quad(fcn, *ends, params) / x_unit / f_unit

    def answer(rate):
        return (math.pi / rate).sqrt() / (1 if low * high else 2)

    rate, tolerance = torch.tensor(rng.uniform(1, 2), dtype=dtype), torch.finfo(dtype).eps ** 0.5
    assert_right(solver, answer, [rate], drawing.modes(rng, 2), tolerance)


def case(rng):
    rng.choice([_cuts, _cuts, _peak, _drawn, _bulk])(rng)
