"""Steep fronts and narrow pulses, which steps, nodes and samples could pass over."""

import contextlib
import math

import pytest
import torch
from torch.testing import assert_close

from nthgrad._compiled import choice
from nthgrad.compat import torchdiffeq
from nthgrad.integrate import mcquad, quad, solve_event, solve_ivp
from nthgrad.optimize import ConvergenceError
from tests.integrate.judges import derivative, double

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")


@pytest.mark.parametrize("path", ["tensors", "checkpoints", "kernel"])
@pytest.mark.parametrize(("width", "height"), [(1e-5, 1), (1e-6, 1e-3), (1e-7, 1), (1e-8, 1)])
def test_a_steep_front_moves_like_a_jump(path, width, height, monkeypatch):
    monkeypatch.setattr(choice, "PATIENCE", 0 if path == "kernel" else math.inf)

    def level(mark):
        def inflow(t, y):
            return 1 + height * torch.sigmoid((mark - y) / width)

        return solve_ivp(inflow, [0, 1], double(0.0), adjoint=path == "checkpoints")[1]

    assert derivative(level, 0.6123) == pytest.approx(height / (1 + height), rel=2e-5)


def by_default(fcn, start, times):
    return solve_ivp(fcn, times, start)


@pytest.mark.parametrize("odeint", [by_default, torchdiffeq.odeint, torchdiffeq.odeint_adjoint])
@pytest.mark.parametrize("width", [1e-4, 1e-6, 1e-8])
def test_a_steep_front_in_one_element_of_many(odeint, width):
    def level(mark):
        def inflow(t, y):
            return 1 + torch.sigmoid((mark - y) / width)

        start = torch.cat([double([0]), torch.ones(99).double()])
        return odeint(inflow, start, double([0, 1]))[1, 0]

    assert derivative(level, 0.6123) == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("width", [1e-9, 1e-10, 1e-11])
def test_a_front_that_is_too_steep_to_follow(width):
    def level(mark):
        return solve_ivp(lambda t, y: 1 + ((mark - y) / width).sigmoid(), [0, 1], double(0.0))[1]

    with contextlib.suppress(ConvergenceError):
        assert derivative(level, 0.8) == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("others", [0, 70])
@pytest.mark.parametrize("height", [1e-3, 1e-6])
@pytest.mark.parametrize("width", [3e-4, 3e-5, 1e-6])
def test_a_front_too_low_for_a_step_to_fail(others, height, width):
    def level(mark):
        def inflow(t, y):
            return torch.cat([1 + height * ((mark - y[:1]) / width).sigmoid(), -y[1:]])

        return solve_ivp(inflow, [0, 1], double([0.01] + [1] * others))[1, 0]

    assert derivative(level, 0.6123) == pytest.approx(height / (1 + height), rel=1e-3)


def test_a_division_is_not_judged_by_an_earlier_one_that_rounded():
    def level(mark):
        return solve_ivp(lambda t, y: 1 + ((mark - y) / 1e-6).sigmoid(), [0, 1], double(0.0))[1]

    quad(lambda x: torch.div(x, 0.3, rounding_mode="floor"), double(0.0), 1)
    assert derivative(level, 0.6123) == pytest.approx(0.5, rel=2e-5)


@pytest.mark.parametrize("place", [0.3, 0.6123, 0.77])
def test_a_steep_softmax_in_a_kernel(place, monkeypatch):
    """Ten times steeper, the rounding of y reaches the tolerance, and some places are refused."""
    monkeypatch.setattr(choice, "PATIENCE", 0)

    def level(mark):
        def inflow(t, y):
            return 1 + (torch.stack([mark, y]) * 1e7).softmax(0)[0]

        return solve_ivp(inflow, [0, 1], double(0.0))[1]

    assert derivative(level, place) == pytest.approx(0.5, rel=2e-5)


@pytest.mark.parametrize(
    ("field", "order"), [(lambda d: (1 / d).atan(), 1), (lambda d: d.cos().acos(), 2)]
)
def test_a_kernel_hands_on_a_jump_between_smooth_operations(field, order, monkeypatch):
    monkeypatch.setattr(choice, "PATIENCE", 0)
    with pytest.raises(ConvergenceError):
        derivative(
            lambda a: solve_ivp(lambda t, y: field(t - a), [0, 1], double(0.0))[1], 0.37, order
        )


PULSES = {  # Of the distance from their middles. Each has the area 1/2.
    "bell": lambda d: torch.exp(-4 * math.pi * d * d),
    "window": lambda d: torch.sigmoid(200 * d + 50) - torch.sigmoid(200 * d - 50),
    "band": lambda d: (d.abs() < 0.25).double(),
    "tent": lambda d: (1 - 2 * d.abs()).relu(),
    "fraction": lambda d: 1 / (1 + (d * (2**1.5 * math.pi / 2)) ** 4),
    "number": lambda d: math.exp(-4 * math.pi * d[0].item() ** 2) + 0 * d,
}


@pytest.mark.parametrize("name", PULSES)
def test_a_pulse_through_a_large_state(name):
    def field(t, y):
        return torch.stack([torch.ones_like(y[0]), PULSES[name](y[0] - 37)])

    area = solve_ivp(field, [0, 100], torch.zeros(2, 100, dtype=torch.float64))[1, 1]
    assert_close(area, torch.full_like(area, 0.5), rtol=1e-4, atol=0)


@pytest.mark.parametrize("place", [0.66, 0.69, 0.72, 0.75, 0.78, 0.81])
@pytest.mark.parametrize("width", [0.01, 0.013])
def test_a_layer_that_a_loose_tolerance_would_blur(place, width):
    def field(t, y):
        return torch.stack([1 + 0 * t, PULSES["bell"]((y[0] - place) / width / 2) / width])

    found = solve_ivp(field, [0, 1], double([0, 1]), method="stiff", rtol=3e-5)[1, 1]
    assert found.item() == pytest.approx(2, rel=1e-2)


def test_a_pulse_in_time_whose_height_grows_with_the_state():
    def field(t, y):
        height = math.prod([y[0] / 100] * 10)
        return torch.stack([torch.ones_like(t), 1 + height * torch.exp(-math.pi * (t - 100) ** 2)])

    assert solve_ivp(field, [0, 168], double([0, 0]))[1, 1].item() == pytest.approx(169, abs=1e-3)


def test_a_look_ahead_that_float32_cannot_resolve():
    def field(t, y):
        return 1e3 + 0 * t.cos()

    t, _ = solve_event(field, 1.0, torch.tensor(1e-9), lambda t, y: y - 500, t_max=math.inf)
    assert t.item() == pytest.approx(1.5, rel=1e-5)


def test_an_event_that_dips_in_a_large_state():
    def event(t, y):
        return 0.5 - torch.exp(-(((y[0] - 50) / 0.2) ** 2))

    t, _ = solve_event(lambda t, y: 1 + 0 * y, 0, torch.zeros(100).double(), event, t_max=100)
    assert t.item() == pytest.approx(50 - 0.2 * math.sqrt(math.log(2)))


@pytest.mark.parametrize(("end", "copies"), [(math.inf, 1), (1000, 100)])
def test_a_peak_of_no_height_in_an_integral(end, copies):
    def area(height):
        def function(x):
            return (height * torch.exp(-math.pi * (x - 300) ** 2 / 4) + (-x / 50).exp()).expand(
                copies
            )

        return quad(function, double(0.0), end)[0]

    assert derivative(area, 0.0) == pytest.approx(2)


@pytest.mark.parametrize("gap", [1e-5, 1e-7])
def test_a_hidden_jump_beyond_the_outermost_node_of_a_piece(gap):
    area = quad(lambda x: 2 + ((x - 0.5 - gap) * 1e12).tanh(), double(0.0), 1)
    assert area.item() == pytest.approx(2 - 2 * gap, rel=1e-10)


@pytest.mark.parametrize("height", [1e-4, 1e-7])
def test_a_low_front_between_the_nodes_is_found(height):
    def area(a):
        return quad(lambda x: 1 + height * ((x - a) * 1e6).tanh(), double(0.0), 1)

    assert derivative(area, 0.37) == pytest.approx(-2 * height, rel=1e-8, abs=0)


def test_a_front_that_no_node_or_sample_meets_is_refused():
    def area(a):
        return quad(lambda x: 1 + 1e-4 * ((x - a) * 1e18).tanh(), double(0.0), 1)

    def mean(a):
        return mcquad(lambda x: ((x - a) * 1e8).sigmoid(), lambda x: -x * x / 2, double(0.0))

    for function in (area, mean):
        with pytest.raises(RuntimeError, match="would miss"):
            derivative(function, 0.37)
