import math
from functools import partial

import pytest
import scipy.integrate
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad.integrate import ConvergenceError, solve_ivp
from tests.derivatives import nested
from tests.integrate.judges import assert_derivatives, double
from tests.integrate.stiff_problems import PUBLISHED, robertson

stiff = partial(solve_ivp, method="stiff")
RATES = 0.04, 3e7, 1e4


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_values(name):
    field, end, start, expected = PUBLISHED[name]
    found = stiff(field, [0, end], double(start), rtol=1e-6, atol=1e-14)[1]
    assert_close(found, double(expected), rtol=1e-6, atol=0)


def test_an_explicit_method_names_the_stiff_one():
    field, end, start, _ = PUBLISHED["ROBER"]
    with pytest.raises(ConvergenceError, match="try method='stiff'"):
        solve_ivp(field, [0, end], double(start), maxiter=300)


def relaxing(ts, y0, rate, gain, **options):
    """A fast component follows gain · sin t, and feeds a slow one."""

    def field(t, y):
        lag = 1e6 * rate * (gain * t.sin() - y[0]) + gain * t.cos()
        return torch.stack([lag, y[0] * y[1]])

    return stiff(field, ts, y0, **options)[1:]


def relaxing_exactly(ts, y0, rate, gain):
    start, later = ts[0], ts[1:]
    rush = (y0[0] - gain * start.sin()) / (1e6 * rate)
    slow = y0[1] * (gain * (start.cos() - later.cos()) + rush).exp()
    return torch.stack([gain * later.sin(), slow], -1)


@pytest.mark.parametrize(
    ("options", "modes"),
    [
        *(({}, modes) for modes in ("", "f", "r", "rr")),
        ({"adjoint": True}, "r"),
        pytest.param({"adjoint": True}, "fr", marks=pytest.mark.slow),
        ({"linear_solver": "krylov"}, "r"),
        *(pytest.param({}, modes, marks=pytest.mark.slow) for modes in ("ff", "rf", "frr")),
    ],
)
@pytest.mark.thinned
def test_derivatives_in_everything(options, modes):
    arguments = double([0.2, 0.6, 1.0]), double([0.5, 1.0]), double(1.3), double(0.8)
    assert_derivatives(
        partial(relaxing, **options, rtol=1e-6), relaxing_exactly, arguments, modes, 1e-5
    )


def test_outputs_between_long_steps_are_accurate():
    arguments = torch.linspace(0, 30, 500).double(), double([0, 1.0]), double(1e3), double(0.1)
    assert_close(relaxing(*arguments), relaxing_exactly(*arguments), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("transform", "adjoint"), [(jacfwd, False), (jacrev, False), (jacrev, True)]
)
def test_robertsons_sensitivities_against_a_complex_step(transform, adjoint):
    def by_scipy(rates):
        def field(t, y):
            return robertson(t, torch.from_numpy(y), rates).numpy()

        found = scipy.integrate.solve_ivp(
            field, [0, 40], [1 + 0j, 0, 0], "BDF", rtol=1e-9, atol=1e-14
        )
        return torch.from_numpy(found.y[:, -1])

    def ours(rates):
        return stiff(robertson, [0, 40], double([1, 0, 0]), (rates,), adjoint=adjoint, rtol=1e-6)[1]

    rates = double(RATES)
    along = rates * double([1, -2, 0.5])
    expected = by_scipy(rates + 1e-9j * along).imag / 1e-9
    assert_close(transform(ours)(rates) @ along, expected, rtol=1e-5, atol=0)


def test_a_batch_with_its_own_rates_against_scipy():
    def last(rates):
        return stiff(robertson, [0, 1e3], double([1, 0, 0]), (rates,))[1]

    def by_scipy(rates):
        def field(t, y):
            return robertson(t, torch.from_numpy(y), rates).numpy()

        return (
            scipy.integrate.solve_ivp(field, [0, 1e3], [1, 0, 0], "LSODA", rtol=1e-10, atol=1e-14)
            .y[:, -1]
            .tolist()
        )

    rates = double(RATES) * double([[1, 1, 1], [30, 0.1, 2], [0.01, 5, 1]])
    assert_close(vmap(last)(rates), double([*map(by_scipy, rates)]), rtol=1e-6, atol=1e-9)


def test_single_precision_and_complex_states():
    k = torch.tensor([-1e5 + 3e4j, -1 + 2j])
    found = stiff(lambda t, y: k * (y - 1), [0, 2], torch.zeros_like(k))[1]
    assert_close(found, 1 - (2 * k).exp(), rtol=0, atol=1e-5)


class Heat:
    """On a square grid, where sines diagonalise the Laplacian."""

    def __init__(self, side):
        x = torch.arange(1, side + 1).double() / (side + 1)
        self.scale = (side + 1) ** 2
        self.sines = (2 / (side + 1)) ** 0.5 * torch.sin(math.pi * (side + 1) * x[:, None] * x)
        decay = self.scale * (2 - 2 * torch.cos(math.pi * x))
        self.decay = decay[:, None] + decay
        self.start = ((x[:, None] - 0.4) ** 2 + (x - 0.5) ** 2 < 0.04).double()

    def field(self, t, u, rate):
        u = F.pad(u, (1, 1, 1, 1))
        return rate * self.scale * (u[1:-1].diff(n=2, dim=1) + u[:, 1:-1].diff(n=2, dim=0))

    def filtered(self, u, gains):
        return self.sines @ (self.sines @ u @ self.sines * gains) @ self.sines

    def preconditioner(self, t, u, h, r):
        return self.filtered(r, 1 / (1 + h * self.decay))

    def solve(self, rate, **options):
        return stiff(self.field, [0, 0.1], self.start, (rate,), rtol=1e-4, **options)[1]

    def exactly(self, rate):
        return self.filtered(self.start, torch.exp(-0.1 * rate * self.decay))


@pytest.mark.parametrize("is_preconditioned", [False, True])
@pytest.mark.slow
def test_a_heat_equation_with_ten_thousand_unknowns(is_preconditioned):
    heat, rate = Heat(100), double(1.0).requires_grad_()
    found = heat.solve(rate, preconditioner=heat.preconditioner if is_preconditioned else None)
    exact = heat.exactly(rate)
    assert_close(found, exact, rtol=0, atol=1e-6)
    assert_close(
        *(torch.autograd.grad(u.square().sum(), rate) for u in (found, exact)), rtol=3e-4, atol=0
    )


@pytest.mark.parametrize("modes", ["f", "rr"])
def test_a_preconditioner_serves_derivatives_too(modes):
    heat, calls = Heat(5), []

    def preconditioner(*given):
        calls.append(None)
        return heat.preconditioner(*given)

    ours = partial(heat.solve, preconditioner=preconditioner)
    assert_derivatives(ours, heat.exactly, [double(1.0)], modes, 1e-4)
    assert len(calls) > 100


def test_a_preconditioner_outside_pytorch_and_a_poor_one():
    heat, rate = Heat(4), double(1.0).requires_grad_()
    for preconditioner in (
        lambda t, u, h, r: torch.from_numpy(r.numpy() / (1 + 99 * h.item())),
        lambda t, u, h, r: -r.T,
    ):
        found = heat.solve(rate, preconditioner=preconditioner).sum()
        assert_close(
            torch.autograd.grad(found, rate)[0],
            grad(lambda a: heat.exactly(a).sum())(rate),
            rtol=1e-3,
            atol=0,
        )


def test_a_blow_up_raises():
    with pytest.raises(ConvergenceError, match=r"stopped at t = (1\.0|0\.99|1 ).*blows up"):
        stiff(lambda t, y: y * y, [0, 2], double(1.0), rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"linear_solver": "lu"},
            ValueError,
            "linear_solver must be 'dense', 'sparse' or 'krylov'",
        ),
        ({"preconditioner": 3}, TypeError, "preconditioner must be callable"),
        (
            {"preconditioner": lambda t, y, h, r: h},
            ValueError,
            "preconditioner must return the shape",
        ),
        ({"preconditioner": max, "method": "rk45"}, TypeError, "needs method='stiff'"),
        ({"linear_solver": "dense", "method": "rk45"}, TypeError, "no option 'linear_solver'"),
        ({"derivatives": "steps"}, ValueError, "derivatives, with method 'stiff', must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=f"solve_ivp: .*{message}"):
        stiff(torch.mul, [0, 1], torch.ones(2), **options)


@pytest.mark.slow
def test_a_second_derivative_that_is_all_noise_comes_to_an_end():
    """All but one mode have died out by the first time asked for, and so have their derivatives."""
    spectrum = double([29450, 352, 116, 206, 81455, 44, 202, 2.1])
    units = double([129, 3.3e-5, 17, 4e-6, 96, 1.6e-3, 4.3e-5, 931])
    basis = torch.eye(8) + 0.1 * torch.arange(64.0).double().square().sin().view(8, 8)
    inverse = basis.inverse()

    def solver(times, y0, rates, target):
        def field(_, y):
            return -units * (basis @ (rates * spectrum * (inverse @ (y / units - target))))

        return stiff(field, times, y0 * units, atol=4e-15)[1:] / units

    def answer(times, y0, rates, target):
        decay = torch.exp(-(times[1:, None] - times[0]) * rates * spectrum)
        return target + (decay * (inverse @ (y0 - target))) @ basis.T

    spread = torch.arange(8.0).double().sin().abs()
    arguments = double([0, 0.83, 1]), 3 + spread, 2 - spread, 1 + spread.flip(0)
    assert_derivatives(solver, answer, arguments, "fr", 2e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_moving_times_that_repeat_or_nearly_do(sign):
    def states(ts):
        return solve_ivp(lambda t, y: -sign * y, ts, double(1.0), method="stiff")[1:]

    ts = sign * double([0, 0, 0.3, 0.1 * 3, 0.7, 1, 1])
    expected = nested(lambda ts: (sign * (ts[0] - ts[1:])).exp(), [ts], "fr")
    assert_close(nested(states, [ts], "fr"), expected, rtol=1e-5, atol=1e-5)


def test_an_output_on_a_switch_leaves_later_ones_alone():
    def last(ts):
        return solve_ivp(lambda t, y: (t < 1).to(y) - y, ts, double(0.0), method="stiff")[2]

    assert torch.func.grad(last)(double([0, 1, 2]))[1].abs() < 1e-6


def test_a_gradient_in_very_uneven_units_takes_few_steps():
    torch.manual_seed(0)
    basis, units = torch.eye(4) + torch.randn(4, 4).double() / 6, double([1e9, 1e9, 1e-10, 1e9])
    matrix = -basis @ double([1, 30, 1e5, 1e3]).diag() @ basis.inverse()

    def total(y0):
        def field(t, y):
            return units * (matrix @ (y / units))

        return (solve_ivp(field, [0, 1], y0 * units, method="stiff", maxiter=2000)[1] / units).sum()

    slopes = torch.func.grad(total)(torch.ones(4).double())
    assert_close(slopes, matrix.matrix_exp().sum(0), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("adjoint", [False, True])
def test_a_gradient_does_not_resolve_what_has_died_away(adjoint):
    def count_calls(ts, rates):
        calls = []
        y = solve_ivp(
            lambda t, y: calls.append(t) or -rates * y,
            ts,
            torch.ones(3).double(),
            method="stiff",
            adjoint=adjoint,
        )
        forwards = len(calls)
        return torch.autograd.grad(y.sum(), [ts, rates]), len(calls) / forwards

    ts, rates = double([0, 0.6, 1]).requires_grad_(), double([1, 300, 1e5]).requires_grad_()
    slopes, cost = count_calls(ts, rates)
    exact = (-(ts - ts[0])[:, None] * rates).exp().sum()
    assert_close(slopes, torch.autograd.grad(exact, [ts, rates]), rtol=1e-5, atol=1e-6)
    assert cost < 6


def test_moving_times_of_a_state_too_large_for_matrices():
    rates, ts = torch.linspace(1, 2, 49).double(), double([0, 0.7e-9, 1e-9]).requires_grad_()
    y = solve_ivp(lambda t, y: -1e9 * rates * y, ts, 1e12 * torch.ones(49).double(), method="stiff")
    exact = 1e12 * (-1e9 * (ts - ts[0])[:, None] * rates).exp()
    slopes = (torch.autograd.grad(each.sum(), ts) for each in (y, exact))
    assert_close(*slopes, rtol=1e-5, atol=0)


def test_switches_at_one_time_move_apart_in_tiny_units_of_time():
    def last(places, end):
        def field(t, y):
            return (1e10 * t < places).to(y) * 1e10

        ts = torch.stack([0 * end, end]) / 1e10
        return solve_ivp(field, ts, double([0, 0]), method="stiff")[1] @ double([1, 3])

    slopes, _ = torch.func.grad(last, (0, 1))(double([0.5, 0.5]), double(1.0))
    assert_close(slopes, double([1, 3]), rtol=1e-5, atol=0)
