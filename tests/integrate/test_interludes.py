"""Pulses that only several switches together make, and that a long step would pass over."""

import math

import pytest
import torch
from torch.func import grad, jacfwd, vmap

from nthgrad.compat.torchdiffeq import odeint
from nthgrad.integrate import solve_event, solve_ivp
from nthgrad.interpolate import Interp1D
from tests.integrate.judges import double

PLACE = 0.37


def from_table(x, w):
    knots, heights = double([-3, -w, 0, w, 3]), double([0, 0, w, 0, 0])
    return Interp1D(knots, heights, "linear", extrap="bound")(x.flatten()).view_as(x)


# Each has the area w².
SHAPES = {
    "relus": lambda x, w: (x + w).relu() - 2 * x.relu() + (x - w).relu(),
    "layer": lambda x, w: (x[..., None] - double([-w, 0, w])).relu() @ double([1, -2, 1]),
    "ramps": lambda x, w: x.clamp(0, w) - (x - w).clamp(0, w),
    "hat": lambda x, w: (w - x.abs()).relu(),
    "table": from_table,
    "window": lambda x, w: ((x > 0) & (x < w)).to(x) * w,
    "ball": lambda x, w: (x * x < w * w / 4).to(x) * w,
    "bucket": lambda x, w: double([0, w, 0])[torch.bucketize(x, double([0, w]))],
}


def flight(shape, width, height=1.0):
    """The first row flies freely, and the second sums what it meets."""
    return lambda t, y: torch.stack(
        [1 + 0 * y[0], height * SHAPES[shape](y[0] - PLACE, width) / width**2]
    )


def start(count, *near):
    """Only the particles in `near` reach the pulse."""
    places = torch.full((count,), -2.0, dtype=torch.float64)
    places[[*near]] = -0.1 * torch.arange(len(near), dtype=torch.float64)
    return torch.stack([places, 1 + 0 * places])


SOLVERS = {
    "solve_ivp": lambda fcn, y0: solve_ivp(fcn, [0, 1], y0)[1, 1] - 1,
    "adapter": lambda fcn, y0: odeint(fcn, y0, double([0, 1]))[1, 1] - 1,
}


@pytest.mark.pairwise
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("width", [2e-2, 1e-5])
@pytest.mark.parametrize(
    ("solver", "count"), [("solve_ivp", 3), ("solve_ivp", 100), ("adapter", 100)]
)
@pytest.mark.thinned
def test_the_particles_that_meet_it_gain_its_area(shape, width, solver, count):
    gains = SOLVERS[solver](flight(shape, width), start(count, 0, count - 1))
    assert gains.tolist() == pytest.approx([1, *[0] * (count - 2), 1], abs=1e-3)


def test_a_sample_stands_for_more_particles_than_are_looked_at():
    places = -torch.linspace(0, 0.3, 70, dtype=torch.float64)
    y0, fcn = torch.stack([places, 1 + 0 * places]), flight("relus", 1e-3)
    gains = solve_ivp(fcn, [0, 1], y0, rtol=1e-4)[1, 1] - 1
    assert gains.tolist() == pytest.approx([1] * 70, abs=0.02)


@pytest.mark.parametrize(("shape", "solver"), [("layer", "adapter"), ("window", "solve_ivp")])
def test_the_sample_includes_the_one_particle_that_a_mask_sets_apart(shape, solver):
    places = -torch.linspace(0, 0.3, 3000, dtype=torch.float64)
    y0, mask = torch.stack([places, 1 + 0 * places]), torch.arange(3000) == 1234
    gains = SOLVERS[solver](flight(shape, 1e-5, mask), y0)
    assert gains.tolist() == pytest.approx(mask.double().tolist(), abs=1e-3)


def test_the_sample_includes_the_narrowest_window():
    low = torch.linspace(0.3, 0.5, 3000, dtype=torch.float64)
    high = torch.where(torch.arange(3000) == 1234, low + 1e-5, low)

    def fcn(t, y):
        return torch.stack([1 + 0 * y[0], 1e5 * ((y[0] > low) & (y[0] < high)).to(y)])

    gains = SOLVERS["solve_ivp"](fcn, torch.stack([0 * low, 1 + 0 * low]))
    assert gains.tolist() == pytest.approx((1e5 * (high - low)).tolist(), abs=1e-3)


@pytest.mark.slow
def test_a_small_state_visits_every_knot_of_a_long_table():
    knots = torch.linspace(-0.1, 1.1, 100_001, dtype=torch.float64)
    table = Interp1D(
        knots,
        (torch.arange(100_001) == 43_210) / 1.2e-5 * (1 + 0 * knots),
        "linear",
        extrap="bound",
    )
    gain = SOLVERS["solve_ivp"](lambda t, y: torch.stack([1 + 0 * t, table(y[0])]), double([0, 1]))
    assert gain.item() == pytest.approx(1, abs=1e-3)


@pytest.mark.pairwise
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("mode", [grad, jacfwd])
@pytest.mark.parametrize("height", [0.0, 1.0])
@pytest.mark.thinned
def test_the_derivative_in_its_height(solver, mode, height):
    def gain(height):
        return SOLVERS[solver](flight("relus", 1e-3, height), start(40, 7))[7]

    assert mode(gain)(double(height)).item() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_each_entry_of_a_batch_meets_it_in_its_own_time(solver):
    gains = vmap(lambda y0: SOLVERS[solver](flight("relus", 1e-3), y0).sum())
    starts = torch.stack([start(40, 3), start(40), start(40, 5, 6)])
    assert gains(starts).tolist() == pytest.approx([1, 0, 2], abs=1e-3)


def test_an_oscillator_meets_it_on_every_swing():
    def fcn(t, y):
        return torch.stack([y[1], -y[0], SHAPES["relus"](y[0] - PLACE, 1e-4) * 1e8])

    gain = solve_ivp(fcn, [0, 4 * math.pi], double([0, 1, 1]))[1, 2] - 1
    assert gain.item() == pytest.approx(4 / math.sqrt(1 - PLACE**2), rel=1e-4)


def test_an_event_that_dips_between_three_kinks():
    def event(t, y):
        return 5e-7 - SHAPES["relus"](y - PLACE, 1e-6)

    found = solve_event(lambda t, y: 1 + 0 * y, 0, double(0.0), event, t_max=3)
    assert found.t.item() == pytest.approx(PLACE - 5e-7, rel=1e-9)
