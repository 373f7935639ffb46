"""Peaks, pulses and fronts that are far narrower than any grid of points."""

import math

import mpmath
import pytest
import torch
from torch.func import grad, jacfwd, vmap

from nthgrad.compat.torchdiffeq import odeint, odeint_adjoint
from nthgrad.integrate import ConvergenceError, quad, solve_event, solve_ivp
from nthgrad.interpolate import Interp1D
from tests.compiled.kernels import at_once, in_kernel
from tests.integrate.judges import derivative, double

ROOT_PI, PLACE, ZERO = math.sqrt(math.pi), 0.37, double(0.0)


def bell(u):
    return torch.exp(-u * u)


# Each with its area.
SHAPES = {
    "bell": (bell, ROOT_PI),
    "far from zero": (lambda u: torch.exp(-u.square() - 40) * math.exp(40), ROOT_PI),
    "in place": (lambda u: (u * u).neg_().exp_(), ROOT_PI),
    "overflowing": (lambda u: 1 / u.cosh(), math.pi),
    "two fronts": (lambda u: (u + 9).sigmoid() - (u - 9).sigmoid(), 18),
    "divisor": (lambda u: 1 / (1 + u**8), math.pi / 4 / math.sin(math.pi / 8)),
    "power": (lambda u: (1 + u * u) ** -20, ROOT_PI * math.gamma(19.5) / math.gamma(20)),
    "cusp": (lambda u: torch.exp(-u.abs()), 2),
    "cap": (lambda u: (1 - u * u).clamp(min=0) ** 2, 16 / 15),
    "largest": (lambda u: torch.stack([1 - u * u, 0 * u]).amax(0), 4 / 3),
    "curved kink": (lambda u: torch.nn.functional.elu(-u * u) + 1, ROOT_PI),
    "touched kink": (lambda u: torch.exp(-(u * u).clamp(min=0)), ROOT_PI),
    "angle": (lambda u: torch.atan2(1 + 0 * u, u).sin() ** 8, 5 * math.pi / 16),
}


def peak(shape, width):
    return lambda x: SHAPES[shape][0]((x - PLACE) / width) / width


def particle(pulse):
    """The first element flies freely, and the second sums what it meets."""
    return lambda t, y: torch.stack([1 + 0 * y[0], pulse(y[0])])


@pytest.mark.parametrize("shape", SHAPES)
def test_quad_finds_a_peak_on_a_slope(shape):
    area = quad(lambda x: x + peak(shape, 2e-6)(x), ZERO, 1)
    assert area.item() == pytest.approx(0.5 + SHAPES[shape][1], rel=1e-9)


@pytest.mark.parametrize(
    ("integrand", "a", "b"),
    [
        (lambda x: bell((x - 100) / 1e-3) * 1e3, -math.inf, math.inf),
        (lambda x: bell((x - 5) / 1e-4) * 1e4, 0, 1e10),
        (lambda x: bell((x - 0.5) / 1e-5) * 1e5, 0, 1),
        (lambda x: 0 * x + math.exp(-(((x - PLACE) / 1e-5) ** 2)) * 1e5, 0, 1),
        (lambda x: vmap(lambda c: bell((x - c) / 1e-5))(double([0.3, 0.6])).mean() * 1e5, 0, 1),
        (lambda x: grad(lambda x: torch.tanh((x - PLACE) / 1e-5))(x) * ROOT_PI / 2, 0, 1),
    ],
    ids=["infinite", "near an end", "in the middle", "math", "own vmap", "own grad"],
)
def test_quad_finds_it_anywhere_and_however_written(integrand, a, b):
    assert quad(integrand, double(a), b).item() == pytest.approx(ROOT_PI, rel=1e-9)


def test_each_entry_has_its_own_peak():
    areas = vmap(lambda c: quad(lambda x: bell((x - c) / 1e-5) * 1e5, ZERO, 1))
    assert areas(double([0.1, 0.42, 0.9])).tolist() == pytest.approx([ROOT_PI] * 3, rel=1e-9)


def test_more_peaks_than_the_first_look_has_points():
    sharpness, count = 1e10, 100
    each = mpmath.pi * mpmath.besseli(0, sharpness / 2) * mpmath.exp(-sharpness / 2)
    area = quad(
        lambda x: torch.exp(-sharpness * x.sin() ** 2), ZERO + 1, count * math.pi + 1, rtol=1e-7
    )
    assert area.item() == pytest.approx(count * float(each), rel=1e-6)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("count", [147, 216, 371])
def test_no_period_hides_between_the_points_of_the_search(count, size):
    def train(x):
        return torch.exp(1e6 * (x.sin() - 1)) * torch.ones(size)

    area = quad(train, ZERO + 0.3, 2 * math.pi * count + 0.3, rtol=1e-5)[0]
    each = 2 * mpmath.pi * mpmath.besseli(0, 1e6) * mpmath.exp(-1e6)
    assert area.item() == pytest.approx(count * float(each), rel=1e-5)


def test_the_sine_of_an_integer_is_no_wave():
    quad(torch.sin, ZERO, 1)  # Only a call on floats shows that `sin` is not linear.
    area = quad(lambda x: bell(100 * (x - torch.tensor(1).sin())), ZERO, 2)
    assert area.item() == pytest.approx(ROOT_PI / 100, rel=1e-9)


def test_a_pulse_in_each_period_of_a_remainder():
    def fcn(t, y):
        return bell((t % 1 - 0.5) * 1e4) * 1e4 / ROOT_PI + 0 * y

    assert solve_ivp(fcn, [0, 100], ZERO, rtol=1e-4)[1].item() == pytest.approx(100, rel=1e-2)


def test_too_many_peaks_raise_unless_they_have_died_away():
    def train(x):
        return torch.exp(-1e6 * x.sin() ** 2)

    with pytest.raises(ConvergenceError):
        quad(train, ZERO + 1, 5000 * math.pi, rtol=1e-4)
    area = quad(lambda x: train(x) * bell(x / 2), ZERO + 1, 5000 * math.pi, rtol=1e-4)
    expected = 1e-3 * ROOT_PI * sum(math.exp(-((n * math.pi / 2) ** 2)) for n in (1, 2, 3))
    assert area.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "train",
    [
        lambda x: (1e4 * x.sin() + 5).sigmoid() - (1e4 * x.sin() - 5).sigmoid(),
        lambda x: (1e9 * (x.sin() - 1) + 100).sigmoid(),
    ],
    ids=["between two fronts", "at each crest"],
)
def test_too_many_flat_topped_peaks_raise(train):
    with pytest.raises(ConvergenceError):
        quad(train, ZERO + 1, 20_000 * math.pi, rtol=1e-4)


def test_fronts_without_end_may_die_away():
    area = quad(lambda x: torch.exp(-x) * (1e5 * x.sin()).tanh(), ZERO, 1e5, rtol=1e-6)
    assert area.item() == pytest.approx(math.tanh(math.pi / 2), rel=1e-4)


def test_an_error_of_fcn_far_out_does_not_end_the_search():
    def fcn(x):
        if x < 2e-3 or x > 1 - 2e-3:
            math.log(x - 1e-9), math.log(1 - x - 1e-9)
        return x + peak("bell", 2e-6)(x)

    assert quad(fcn, ZERO, 1).item() == pytest.approx(0.5 + ROOT_PI, rel=1e-9)


def test_a_kernel_meets_every_pulse_of_a_long_train():
    def fcn(t, y):
        return torch.exp(-1e6 * t.sin() ** 2) + 0 * y

    with at_once():
        found = solve_ivp(fcn, [1, 700 * math.pi + 1], ZERO, return_status=True)
    assert in_kernel(found)[1].item() == pytest.approx(0.7 * ROOT_PI, rel=5e-4)


@pytest.mark.parametrize("size", [1, 100])
def test_a_peak_of_no_height_has_its_derivative(size):
    def area(height):
        return quad(lambda x: x * torch.ones(size) + height * peak("bell", 1e-5)(x), ZERO, 1)[0]

    assert derivative(area, 0.0) == pytest.approx(ROOT_PI, rel=1e-9)


def test_a_peak_that_rounding_hides_raises():
    with pytest.raises(ConvergenceError):
        quad(lambda x: bell((x - 100) / 1e-8), double(-math.inf), math.inf, maxiter=200)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_pulse_in_the_state(shape):
    end = solve_ivp(particle(peak(shape, 1e-6)), [0, 1], double([0, 0]))[1, 1]
    assert end.item() == pytest.approx(SHAPES[shape][1], rel=1e-4)


@pytest.mark.parametrize("width", [1e-5, 1e-6])
def test_a_spike_in_a_table_does_not_loosen_the_tolerance(width):
    """Held beyond its end, one of the table's lines grows far larger than the solution."""
    table = Interp1D(double([-2, -1, 0, 1, 2]), double([0, 0, 1, 0, 0]), "linear", extrap="bound")
    fcn = particle(lambda x: table((x - PLACE) / width) / width)
    assert solve_ivp(fcn, [0, 1], double([0, 0]), rtol=1e-6)[1, 1].item() == pytest.approx(1)


def test_a_kernel_refuses_a_pulse_that_rounding_hides():
    with at_once(), pytest.raises(ConvergenceError, match="too narrow"):
        solve_ivp(particle(peak("bell", 1e-15)), [0, 1], double([0, 0]))


@pytest.mark.parametrize("shape", ["bell", "two fronts", "divisor"])
def test_a_kernel_finds_it_too(shape):
    with at_once():
        found = solve_ivp(particle(peak(shape, 1e-6)), [0, 1], double([0, 0]), return_status=True)
    assert in_kernel(found)[1, 1].item() == pytest.approx(SHAPES[shape][1], rel=1e-5)


@pytest.mark.parametrize("method", ["rk45", "stiff"])
def test_a_pulse_in_time_when_going_backwards(method):
    end = solve_ivp(lambda t, y: peak("bell", 1e-8)(t) + 0 * y, [1, 0], ZERO, method=method)[1]
    assert end.item() == pytest.approx(-ROOT_PI, rel=1e-5)


def test_a_pulse_on_the_way_to_an_event():
    fcn = particle(peak("bell", 1e-6))
    found = solve_event(fcn, 0, double([0, 0]), lambda t, y: y[0] - 1, t_max=5)
    assert found.y[1].item() == pytest.approx(ROOT_PI, rel=1e-5)


def test_an_event_that_is_only_a_brief_dip():
    def event(t, y):
        return 0.5 - bell((y - PLACE) / 1e-7)

    found = solve_event(lambda t, y: 1 + 0 * y, 0, ZERO, event, t_max=5)
    assert found.t.item() == pytest.approx(PLACE - 1e-7 * math.sqrt(math.log(2)), rel=1e-12)


def test_each_barrier_delays_the_next():
    def slowed(t, y):
        return 1 / (1 + bell((y - double([0.3, 0.6, 0.9])) / 1e-4).sum() * 1e3)

    end = solve_ivp(slowed, [0, 2], ZERO, rtol=1e-10)[1]
    assert end.item() == pytest.approx(2 - 0.3 * ROOT_PI, rel=1e-5)


@pytest.mark.parametrize("mode", [grad, jacfwd])
def test_a_pulse_of_no_height_has_its_derivative(mode):
    def end(height):
        fcn = particle(lambda x: 1 + height * peak("bell", 1e-6)(x))
        return solve_ivp(fcn, [0, 1], double([0, 0]))[1, 1]

    assert mode(end)(ZERO).item() == pytest.approx(ROOT_PI, rel=1e-5)


def test_a_derivative_that_would_have_no_digits_left_raises():
    def end(speed, width):
        def fcn(t, y):
            return torch.stack([speed + 0 * y[0], peak("bell", width)(y[0])])

        return solve_ivp(fcn, [0, 1], double([0, 0]))[1, 1]

    assert derivative(lambda speed: end(speed, 1e-4), 1.0) == pytest.approx(-ROOT_PI, rel=1e-4)
    with pytest.raises(ConvergenceError, match="too narrow"):
        derivative(lambda speed: end(speed, 1e-9), 1.0)


@pytest.mark.parametrize("solver", [odeint, odeint_adjoint])
@pytest.mark.parametrize("shape", ["bell", "cap"])
def test_the_adapter_finds_a_pulse_in_a_large_state(solver, shape):
    places = -torch.linspace(0, 0.3, 17, dtype=torch.float64)
    start = torch.stack([places, 0 * places])
    ends = solver(particle(peak(shape, 1e-4)), start, double([0, 1]))[1, 1]
    assert ends.tolist() == pytest.approx([SHAPES[shape][1]] * 17, rel=1e-4)


@pytest.mark.parametrize("solver", [odeint, odeint_adjoint])
@pytest.mark.parametrize("width", [1e-2, 1e-6])
def test_the_adapter_follows_a_low_front_in_a_large_state(solver, width):
    """Each element gains 1e-6 for as long as it is below the mark."""

    def end(mark):
        def fcn(t, y):
            return 1 + 1e-6 * torch.sigmoid((mark - y) / width)

        return solver(fcn, torch.zeros(40, dtype=torch.float64), double([0, 1]))[1, 0]

    assert derivative(end, PLACE) == pytest.approx(1e-6, rel=1e-3)


def test_the_adapter_searches_from_inside_a_transform():
    def end(height):
        fcn = particle(lambda x: 1 + height * peak("bell", 1e-5)(x))
        return odeint(fcn, torch.full((2, 17), 0.01).double(), double([0, 1]))[1, 1, 0]

    assert grad(end)(ZERO).item() == pytest.approx(ROOT_PI, rel=1e-4)


def test_a_network_still_has_its_steps_differentiated():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8), torch.nn.Tanh()
    network, start, ts = torch.nn.Sequential(*layers), torch.randn(64, 8), torch.tensor([0.0, 1.0])
    options = {"rtol": 1e-4, "atol": 1e-5, "norm": "rms"}
    slopes = [
        torch.autograd.grad(end[1].square().sum(), layers[0].weight)[0]
        for way in ("auto", "steps")
        for end in [solve_ivp(lambda t, y: network(y), ts, start, derivatives=way, **options)]
    ]
    assert torch.equal(*slopes)
