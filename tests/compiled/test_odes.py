"""ODEs and events in kernels, against closed forms and SciPy."""

import math
from unittest import mock

import numpy as np
import pytest
import scipy.integrate
import torch
from torch.testing import assert_close

import nthgrad
from nthgrad.compat.torchdiffeq import odeint
from nthgrad.integrate import ConvergenceError, solve_event, solve_ivp
from nthgrad.integrate._ode import ivp as ivp_module
from nthgrad.interpolate import Interp1D
from tests.compiled.kernels import assert_matches, compiling, in_kernel, only_kernels  # noqa: F401
from tests.derivatives import nested

TS = [0, 0.4, 0.4, 1.3, 2]


def ivp(*given, **options):
    return in_kernel(solve_ivp(*given, return_status=True, **options))


def event(*given, **options):
    return in_kernel(solve_event(*given, return_status=True, **options))


def spring(y0, k, ts=TS, **options):
    return ivp(lambda t, y: torch.stack([y[1], -k * y[0]]), ts, y0, **options)[:, 0]


def swing(y0, k, ts=TS):
    angle = k.sqrt() * (torch.tensor(ts) - ts[0])
    return y0[0] * angle.cos() + y0[1] / k.sqrt() * angle.sin()


@pytest.mark.parametrize(
    ("method", "modes"),
    [("rk45", m) for m in ("", "f", "r", "rr", "fr", "rfr")]
    + [("tsit5", "r"), ("rk23", "f"), ("stiff", ""), ("stiff", "rf")],
)
def test_a_spring(method, modes):
    solver = lambda y0, k: spring(y0, k, method=method)  # noqa: E731
    assert_matches(solver, swing, [[1, 0.5], 3], modes, 1e-5)


def test_time_runs_backwards():
    ts = [3, 2.5, -1]
    assert_matches(lambda *x: spring(*x, ts), lambda *x: swing(*x, ts), [[1, 0.5], 3], "r")


@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_fixed_steps_and_their_derivatives_are_exact(method):
    def answer(k):
        z = -k / 4
        factor = 1 + z if method == "euler" else sum(z**n / math.factorial(n) for n in range(5))
        return factor ** torch.tensor([0, 4, 6])

    def solver(k):
        return ivp(
            lambda t, y: -k * y, [0, 1, 1.5], torch.tensor(1.0), method=method, max_step=0.25
        )

    for modes in ("", "rr"):
        assert_matches(solver, answer, [0.7], modes, 1e-14)


def test_plain_autograd_nests_and_batches():
    y0, k = torch.tensor([1, 0.5]), torch.tensor([3.0])
    with only_kernels():
        found = torch.autograd.functional.hessian(
            lambda k: spring(y0, k[0]).sum(), k, vectorize=True
        )
        with torch.autograd.forward_ad.dual_level():
            dual = spring(y0, torch.autograd.forward_ad.make_dual(k, torch.ones(1))[0])
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
    assert_close(found, torch.func.hessian(lambda k: swing(y0, k[0]).sum())(k), rtol=1e-6, atol=0)
    assert_close(tangent, torch.func.jacfwd(swing, 1)(y0, k[0]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("threads", [1, 3])
def test_each_entry_of_nested_vmaps_has_its_own_times(threads, set_threads):
    set_threads(threads)
    rates, ends = torch.linspace(0.1, 3, 37), torch.tensor([0.5, 2, -1])

    def one(rate, end):
        return ivp_status(lambda t, y: -rate * y, torch.stack([0 * end, end]), torch.ones(()))

    def ivp_status(*given):
        states, status = solve_ivp(*given, return_status=True)
        return states[1].where(status.compiled, math.nan)

    def table(function):
        return torch.func.vmap(torch.func.vmap(function, (0, None)), (None, 0))(rates, ends)

    exact = (-rates * ends[:, None]).exp()
    with only_kernels():
        assert_close(table(one), exact, rtol=1e-6, atol=0)
        assert_close(table(torch.func.grad(one)), -ends[:, None] * exact, rtol=1e-6, atol=0)


def test_a_tuple_in_float32():
    k, one = torch.tensor(3.0).float().requires_grad_(), torch.ones(2).float()
    x, v = ivp(lambda t, y: (y[1], -k * y[0]), [0, 2], (one, 0 * one))
    assert x.dtype == torch.float32
    assert v.shape == (2, 2)
    exact = (2 * k.sqrt()).cos()
    assert_close(x[1, 0], exact, rtol=1e-4, atol=0)
    assert_close(*(torch.autograd.grad(y, k) for y in (x[1, 0], exact)), rtol=1e-3, atol=0)


@pytest.mark.parametrize("unit", [1e-15, 1e15])
def test_no_default_has_units(unit):
    units = torch.tensor([unit, 1 / unit])

    def chain(t, y):
        return torch.stack([-y[0], y[0] / unit**2 - 2 * y[1]]) / unit

    found = ivp(chain, [0, unit], units * torch.tensor([1, 0]))[1] / units
    assert_close(
        found, torch.tensor([math.exp(-1), math.exp(-1) - math.exp(-2)]), rtol=1e-6, atol=0
    )


def test_a_state_that_sinks_and_grows_again():
    found = ivp(lambda t, y: 60 * (t - 1) * y, [0, 2], torch.tensor(1.0))[1]
    assert_close(found, torch.tensor(1.0), rtol=1e-4, atol=0)


def test_a_state_that_starts_as_a_high_power():
    found = ivp(lambda t, y: torch.cat([torch.ones(1), y[:-1]]), [0, 2], torch.zeros(8))[1]
    assert_close(
        found, torch.tensor([2**n / math.factorial(n) for n in range(1, 9)]), rtol=1e-6, atol=0
    )


def test_a_pulse_of_a_thousandth_is_seen():
    def field(t, y, place):
        return (-math.pi * ((t - place) / 1e-3) ** 2).exp() * 1e3 + 0 * y

    def one(place):
        states, status = solve_ivp(field, [0, 1], torch.tensor(1.0), (place,), return_status=True)
        return states[1].where(status.compiled, math.nan)

    assert_close(
        torch.func.vmap(one)(torch.rand(200) * 0.9 + 0.05),
        torch.full((200,), 2.0),
        rtol=1e-5,
        atol=0,
    )


@pytest.mark.parametrize("modes", ["", "r", "ff"])
@pytest.mark.parametrize("width", [0.5, 1e-6])
def test_repeated_doses_move_with_their_lag(modes, width):
    def solver(lag, rate):
        def field(t, y):
            return torch.where((t - lag) % 2 < width, 1 / width, 0) - rate * y

        return ivp(field, [0, 6], torch.tensor(0.0))[1]

    def answer(lag, rate):
        starts = lag + torch.tensor([0, 2, 4])
        return ((rate * (starts - 6)).exp() * (rate * width).expm1() / (rate * width)).sum()

    assert_matches(solver, answer, [0.7, 0.4], modes, 1e-5)


@pytest.mark.parametrize("method", ["rk45", "stiff"])
def test_a_square_wave(method):
    found = ivp(lambda t, y: (t.sin() > 0.999).to(y), [0, 20], torch.tensor(0.0), method=method)
    assert_close(found[1].item(), 3 * 2 * math.acos(0.999), rtol=1e-9, atol=0)


@pytest.mark.parametrize("modes", ["", "f", "rr", "ffr"])
def test_a_jump_in_the_state(modes):
    """y grows at the rate a up to the level c, and from there at the rate 1."""

    def solver(a, c):
        return ivp(lambda t, y: torch.where(y < c, a * y, y), [0, 2], torch.tensor(1.0))[1]

    assert_matches(solver, lambda a, c: c * (2 - c.log() / a).exp(), [1.5, 2], modes, 1e-5)


def test_a_stiff_reaction_matches_scipy():
    def robertson(t, y, stack=torch.stack):
        slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return stack([-slow, slow - fast, fast])

    ts, options = [0, 1, 1e3, 1e5], {"rtol": 1e-11, "atol": 1e-20, "args": (np.array,)}
    peer = scipy.integrate.solve_ivp(robertson, (0, 1e5), [1, 0, 0], "LSODA", ts, **options)
    found = ivp(robertson, ts, torch.tensor([1.0, 0, 0]), method="stiff")
    assert_close(found, torch.tensor(peer.y.T), rtol=1e-6, atol=0)


def test_an_atol_for_each_element_is_used():
    def steps(atol):
        status = solve_ivp(
            lambda t, y: y.flip(0) * torch.tensor([1, -1]),
            [0, 9],
            torch.ones(2),
            atol=atol,
            return_status=True,
        )[1]
        assert status.compiled
        return status.iterations

    assert steps([1e-2, 1e-2]) < steps([1e-2, 1e-12]) / 2


@pytest.mark.parametrize("modes", ["", "r", "rf"])
def test_a_ball_bounces(modes):
    def solver(height, g, keep):
        t, y = 0.0, torch.stack([height, 0 * height])
        for _ in range(3):
            t, y = event(
                lambda t, y: torch.stack([y[1], -g]), t, y, lambda t, y: y[0], t_max=math.inf
            )
            y = torch.stack([y[0], -keep * y[1]])
        return t, y[1]

    def answer(height, g, keep):
        first = (2 * height / g).sqrt()
        return first * (1 + 2 * keep + 2 * keep**2), g * first * keep**3

    assert_matches(solver, answer, [10, 9.81, 0.8], modes, 1e-9)


@pytest.mark.parametrize(("direction", "expected"), [(0, 1), (1, 1), (-1, 2)])
def test_two_zeros_close_together_within_a_step(direction, expected):
    def gap(t, y):
        return (y - 1e-3) * (2e-3 - y)

    t, _ = event(
        lambda t, y: 1 + 0 * y, -50, torch.tensor(-50.0), gap, t_max=1e3, direction=direction
    )
    assert t.item() == pytest.approx(expected * 1e-3, abs=1e-12)


@pytest.mark.parametrize(
    "gap",
    [lambda t, y: 1 / (y - 1), lambda t, y: (y + 0.5) % 1.5 - 2 + 3 * (y > 1), lambda t, y: y + 1],
)
def test_a_pole_a_jump_or_no_zero_is_left_to_tensors(gap):
    def outcome():
        found, status = solve_event(
            lambda t, y: 1 + 0 * y, 0, torch.tensor(0.0), gap, t_max=1.4, return_status=True
        )
        return found.t, status.converged, status.compiled

    with nthgrad.backend("portable"):
        expected = outcome()
    assert_close(outcome(), expected, equal_nan=True)


def test_an_entry_that_blows_up_goes_to_tensors_alone():
    starts = torch.tensor([0.2, 3.0, 0.4], requires_grad=True)

    def solve(y0, **options):
        return solve_ivp(lambda t, y: y * y, [0, 1], y0, **options)

    states, status = torch.func.vmap(lambda y0: solve(y0, return_status=True))(starts)
    assert status.compiled.tolist() == status.converged.tolist() == [True, False, True]
    assert_close(states[::2, 1], (starts / (1 - starts))[::2], rtol=1e-6, atol=0)
    assert states[1, 1].isnan()
    with pytest.raises(ConvergenceError, match="blows up"):
        torch.func.vmap(solve)(starts)


@pytest.mark.parametrize("modes", ["r", "f", "rr"])
def test_a_derivative_that_the_kernel_is_unsure_of_goes_to_tensors(modes):
    """The second entry starts on a kink."""

    def solver(starts):
        return torch.func.vmap(
            lambda y: solve_ivp(lambda t, y: 1 + y * y.abs(), [0, 0.5], y, rtol=1e-6)[1]
        )(starts)

    starts = [torch.tensor([0.3, 0.0, 0.6])]
    found, expected = (
        nested(solver, starts, modes),
        nested(lambda y: (y.atan() + 0.5).tan(), starts, modes),
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_derivative_in_the_times_goes_to_tensors():
    ts = torch.tensor([0.0, 2], requires_grad=True)
    (slopes,) = torch.autograd.grad(ivp(lambda t, y: -y, ts, torch.tensor(1.0))[1], ts)
    assert_close(slopes, math.exp(-2) * torch.tensor([1.0, -1]), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "ts", [[0, 2, 1], [0, 3, 1, 2], [0, math.nan, 1], [0, math.inf], [math.nan, 1]]
)
@pytest.mark.parametrize("method", ["rk45", "rk4"])
def test_bad_times_get_the_usual_error(ts, method):
    with pytest.raises(ValueError, match="ts must be finite"):
        solve_ivp(lambda t, y: -y, ts, torch.tensor(1.0), method=method)


def test_maxiter_is_kept():
    with pytest.raises(ConvergenceError, match="maxiter"):
        solve_ivp(lambda t, y: -y, [0, 9], torch.tensor(1.0), maxiter=5)


@pytest.mark.parametrize("modes", ["", "r"])
def test_a_year_of_rain_from_a_table(modes):
    days, rain = torch.arange(366.0), torch.rand(366) * (torch.rand(366) < 0.1)
    table = Interp1D(days, rain, "linear")

    def solver(gain):
        return ivp(lambda t, y: gain * table(t), [0, 365], torch.tensor(0.0))[1]

    assert_matches(solver, lambda gain: gain * torch.trapezoid(rain), [2], modes, 1e-12)


def test_a_list_of_doses_and_its_derivative():
    def solver(doses):
        return ivp(lambda t, y: doses[(t / 24).long()], [0, 70], torch.tensor(0.0))[1]

    assert_matches(
        solver, lambda doses: doses @ torch.tensor([24.0, 24, 22]), [[1, 5, 2]], "r", 1e-12
    )


def test_an_index_outside_its_table_is_pytorchs_error():
    with pytest.raises(IndexError):
        solve_ivp(lambda t, y: torch.tensor([1.0, 2])[t.long()], [0, 3], torch.tensor(0.0))


def test_the_torchdiffeq_adapter_uses_kernels():
    def solver(k):
        with mock.patch.object(ivp_module, "_on_tensors", side_effect=AssertionError):
            return odeint(lambda t, y: k * t * t, torch.tensor(0.0), torch.tensor([0.0, 3]))[1]

    assert_matches(solver, lambda k: 9 * k, [2], "r")


@pytest.mark.parametrize("never", [lambda t: t > math.inf, lambda t: 1e-20 * t + 1 > 1 + 0 * t])
def test_a_switch_that_never_comes_hides_no_other(never):
    found = solve_ivp(lambda t, y: (t > 5).to(y) + never(t), [0, 9], torch.tensor(0.0))
    assert found[1].item() == pytest.approx(4)


def test_a_window_of_the_state_that_is_narrower_than_any_step():
    def field(t, y):
        return torch.stack([1 + 0 * t, ((y[0] > 0.25) & (y[0] < 0.25 + 2**-37)) * 2.0**37])

    assert solve_ivp(field, [0, 1], torch.zeros(2))[1, 1].item() == pytest.approx(1, 1e-3)


def test_a_jump_that_a_root_hides_is_left_to_tensors():
    place = torch.tensor(0.3, requires_grad=True)
    y = solve_ivp(
        lambda t, y: (t - place) / torch.hypot(t - place, 0 * t), [0, 1], torch.tensor(0.0)
    )
    with pytest.raises(ConvergenceError, match="jump or kink"):
        y[1].backward()


def test_a_trial_step_that_leaves_the_domain_is_shortened():
    """y = (1 − t / 2)² comes so near to 0 that a long step's stages fall below it."""
    end = ivp(lambda t, y: -y.sqrt() + 0 * y.log(), [0, 1.999], torch.tensor(1.0), rtol=1e-3)[1]
    assert end.item() == pytest.approx(0.0005**2, abs=1e-4)
