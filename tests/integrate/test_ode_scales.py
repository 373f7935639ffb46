"""ODEs in any units, and inputs that are short beside the span."""

import math

import pytest
import scipy.integrate
import torch
from torch.func import grad, jacfwd, vmap
from torch.testing import assert_close

from nthgrad.integrate import solve_event, solve_ivp
from nthgrad.integrate._ode import path
from nthgrad.integrate._ode.approach import Curve
from nthgrad.integrate._ode.stepping.stepper import Step
from nthgrad.interpolate import Interp1D
from tests.integrate.judges import double

each_kind = pytest.mark.parametrize("method", ["rk45", "stiff"])


@each_kind
def test_a_nanomolar_concentration(method):
    y = solve_ivp(lambda t, y: -1e6 * y * y, [0, 1e5], double(1e-9), method=method)
    assert y[1].item() == pytest.approx(1e-9 / 101, 1e-6, 0)


@each_kind
def test_growth_from_a_trace(method):
    y = solve_ivp(lambda t, y: y * (1 - y), [0, 27, 1000], double(1e-12), method=method)
    assert_close(y[1:], double([1 / (1 + 1e12 * math.exp(-27)), 1]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("options", [{}, {"adjoint": True}, {"derivatives": "steps"}])
def test_what_sinks_out_of_sight_may_come_back(options):
    def last(y0):
        def field(t, y):
            return torch.stack([torch.ones_like(t), (y[0] - 10) * y[1]])

        return solve_ivp(field, [0, 20], torch.stack([0 * y0, y0]), **options)[1, 1]

    y0 = double(2.0).requires_grad_()
    y = last(y0)  # On the way it is e⁻⁵⁰ of that.
    assert_close((y, *torch.autograd.grad(y, y0)), (y0, double(1.0)), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("method", "dtype", "unit"),
    [("rk45", torch.float64, 1e15), ("stiff", torch.float64, 1e15), ("rk45", torch.float32, 1e6)],
)
def test_each_element_of_a_chain_has_its_own_units(method, dtype, unit):
    units = torch.tensor([1, 1 / unit, unit, 1, 1 / unit, unit, 1 / unit], dtype=dtype)

    def last(rate):
        def field(t, y):
            z = y / units
            return rate * unit * units * (torch.cat([0 * z[:1], z[:-1]]) - z)

        y0 = units * (torch.arange(7) == 0)
        return solve_ivp(field, [0, 3 / unit], y0, method=method)[1] / units

    def poisson(rate):
        k = torch.arange(7, dtype=dtype)
        return (k * (3 * rate).log() - 3 * rate - (k + 1).lgamma()).exp()

    rate, rtol = torch.tensor(1.3, dtype=dtype), 2e-4 if dtype == torch.float32 else 5e-6
    for transform in (lambda f: f, jacfwd, lambda f: grad(lambda k: f(k)[-1])):
        assert_close(transform(last)(rate), transform(poisson)(rate), rtol=rtol, atol=0)


def test_an_element_that_is_only_rounding_stays_cheap():
    def field(t, y):
        return torch.stack([-y[0], y[0].exp().log() - y[0]])

    y = solve_ivp(field, [0, 3], double([0.7, 0]), maxiter=200)[1]
    assert_close(y, double([0.7 * math.exp(-3), 0]), rtol=1e-6, atol=1e-14)

    def clock(t, y):
        return torch.stack([torch.ones_like(t), (0.4 + y[0]).exp().log() - (0.4 + y[0])])

    assert solve_ivp(clock, [0, 1], double([0, 0]), maxiter=200)[1, 1].abs() < 1e-14


@pytest.mark.parametrize("form", [double, lambda pair: tuple(map(double, pair))])
@pytest.mark.on_tensors
def test_atol_for_each_element(form):
    def steps(atol):
        def field(t, y):
            slopes = -y[0], -30 * y[1]
            return torch.stack(slopes) if isinstance(y, torch.Tensor) else slopes

        return solve_ivp(field, [0, 1], form([1.0, 1.0]), atol=atol, return_status=True)[
            1
        ].iterations

    assert steps(form([1e-12, 1e-2])) < steps(form([1e-2, 1e-12])) / 3
    assert steps([1e-12, 1e-12]) == steps(1e-12)
    for bad in ([1e-3] * 3, [1e-3, -1.0]):
        with pytest.raises(ValueError, match="atol must"):
            steps(bad)


@each_kind
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.thinned
def test_one_rainy_day(method, direction):
    days = torch.arange(101).double()

    def last(amount):
        rain = Interp1D(direction * days, amount * (days == 40), "linear")
        ts = [0, 100 * direction]
        return solve_ivp(
            lambda t, y: direction * (rain(t) - y / 100), ts, double(1.0), method=method
        )[1]

    gain = math.exp(-0.6) * 2e4 * (math.cosh(0.01) - 1)
    amount = double(10.0).requires_grad_()
    (y := last(amount)).backward()
    assert (y.item(), amount.grad.item()) == pytest.approx((1 / math.e + 10 * gain, gain), 1e-7)


def normal(t, mean, width):
    return torch.exp(-(((t - mean) / width) ** 2) / 2) / width / math.sqrt(2 * math.pi)


@pytest.mark.parametrize("options", [{}, {"method": "stiff"}, {"derivatives": "steps"}])
@pytest.mark.parametrize(("start", "dose", "width"), [(1, 100, 0.25), (0, 1e-9, 0.03), (1, 0, 0.1)])
@pytest.mark.thinned
def test_a_smooth_dose(options, start, dose, width):
    dose = double(dose).requires_grad_()
    y = solve_ivp(
        lambda t, y: dose * normal(t, 100, width) - y / 100, [0, 168], double(start), **options
    )[1]
    gain = math.exp(-0.68 + (width / 100) ** 2 / 2)
    assert y.item() == pytest.approx(start * math.exp(-1.68) + dose.item() * gain, 1e-6, 0)
    assert torch.autograd.grad(y, dose)[0].item() == pytest.approx(gain, 1e-6)


def test_a_pulse_on_a_slope_that_acts_through_the_state():
    def field(m, t, y):
        return (t / 50) ** 2 - y / 9 - y * 30 * m.exp(-(((t - 61.3) / 0.04) ** 2))

    exact = scipy.integrate.solve_ivp(
        lambda t, y: field(math, t, y), [0, 70], [0], "DOP853", max_step=0.03, rtol=1e-10
    )
    y = solve_ivp(lambda t, y: field(torch, t, y), [0, 70], double(0.0))
    assert y[1].item() == pytest.approx(exact.y[0, -1], 1e-6)


def test_a_pulse_that_fills_one_gap_of_the_outputs():
    def field(t, y):
        return (2e4 * (t - 5.00005)).square().neg().exp() * 2e4

    y = solve_ivp(field, [0, 5, 5.0001, 100], double(1.0))
    assert y[-1].item() == pytest.approx(1 + math.sqrt(math.pi), 1e-6)


def test_each_entry_of_a_batch_has_its_own_doses():
    def last(time):
        return solve_ivp(
            lambda t, y: 1e3 * ((t - time).abs() < 5e-4) + normal(t, 2 * time, 0.05),
            [0, 99],
            0 * time,
        )[1]

    assert_close(vmap(last)(double([3.0, 17.0, 40.0])), double([2.0] * 3), rtol=1e-6, atol=0)


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "max_step": 0.05}])
def test_a_clock_that_single_precision_cannot_read(options):
    ts = [1.7e9, 1.7e9 + (30 if options else 600)]
    y = solve_ivp(lambda t, y: (t - 1.7e9 < 9) + 0 * y, ts, torch.zeros(()), **options)[1]
    assert y.dtype == torch.float32
    assert y.item() == pytest.approx(9, 2e-3 if options else 1e-5)


def test_an_event_on_such_a_clock():
    event = solve_event(
        lambda t, y: -y, 1.7e9, torch.ones(()), lambda t, y: y - 0.5, t_max=1.7e9 + 9
    )
    assert event.t.item() - 1.7e9 == pytest.approx(math.log(2), 1e-4)


@pytest.mark.parametrize("options", [{}, {"method": "stiff"}, {"adjoint": True}])
def test_the_function_is_called_only_inside_the_span(options):
    def field(t, y):
        assert 0 <= t <= 1e-4
        return -1e4 * y

    y0 = double(1.0).requires_grad_()
    solve_ivp(field, [0, 1e-4], y0, max_step=1e-5, **options)[1].backward()
    assert y0.grad.item() == pytest.approx(1 / math.e)


@each_kind
def test_a_switch_that_nothing_moves_needs_no_crossing(method, monkeypatch):
    monkeypatch.setattr(path, "Crossing", None)
    y = solve_ivp(lambda t, y: ((t - 0.5).abs() < 0.1).to(y), [0, 1], double(0.0), method=method)
    assert y[1].item() == pytest.approx(0.2)


def test_a_cut_far_beyond_a_short_step_stays_near_it():
    """In float32, a crossing is known only to within many such steps."""
    rounded = torch.tensor([[1.0], [4e-6], [-5e-6], [2e-6]])
    step = Step(21.0, 21 + 6e-7, rounded[0], rounded.sum(0), lambda: rounded)
    cut = Curve(step, None, torch.finfo(torch.float32).eps).until(21 + 3e-5)
    assert_close(cut.after, rounded[0], rtol=1e-3, atol=0)
    assert_close(cut.polynomial().sum(0), cut.after)
