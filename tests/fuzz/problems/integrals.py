"""Sums of jumps and kinks under an exponential, with their integrals in closed form."""

import math

import torch

from nthgrad.integrate import quad
from tests.fuzz.problems import drawing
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


def case(rng):
    count, dtype, hold = rng.choice([1, 1, 2, 3, 9]), drawing.dtype(rng), drawing.holder(rng)
    pieces, is_infinite = rng.choices(PIECES, k=count), rng.random() < 0.25
    if count < 3 and rng.random() < 0.15:
        pieces[0] = BRANCH
    x_unit = drawing.units((), 2 if is_infinite else 12).to(dtype)
    origin = rng.choice([0, -0.5, -1, 3])
    heights, p_unit = drawing.units_of_many(rng, count).to(dtype), drawing.units().to(dtype)
    is_summed, sign = rng.random() < 0.3, rng.choice([1, 1, -1])
    options = {"method": rng.choice(["gauss_kronrod", "gauss_kronrod", "tanh_sinh"])}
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
