"""Under `vmap`, entries with their own times or events share their steps."""

import math

import pytest
import torch
from torch.func import vmap
from torch.testing import assert_close

from nthgrad.integrate import solve_event, solve_ivp
from tests.integrate.judges import assert_derivatives

ONE = torch.ones((), dtype=torch.float64)
# Forwards, backwards, with a repeated time, and with no length.
TIMES = ONE.new_tensor([[0, 0.3, 1], [2, 1.9, 0.5], [-1, 0.7, 0.7], [1, 1, 1]])
RATES = ONE.new_tensor([0.5, 1, 1.5, 2])


@pytest.mark.parametrize(
    ("modes", "options"),
    [("f", {}), ("rr", {}), ("r", {"adjoint": True}), ("r", {"method": "stiff"})],
)
def test_each_entry_has_its_own_times(modes, options):
    def solver(ts, rate):
        return solve_ivp(lambda t, y: -rate * t * y, ts, rate, **options)

    def exact(ts, rate):
        return rate * (-rate * (ts**2 - ts[0] ** 2) / 2).exp()

    assert_derivatives(vmap(solver), vmap(exact), [TIMES, RATES], modes, 1e-5)


@pytest.mark.parametrize("modes", ["f", "r"])
def test_with_switches(modes):
    def level(ts, mark):
        def inflow(t, y):
            return torch.where(y < mark, 2.0, 1.0).to(y) + (t > 2 + mark)

        return solve_ivp(inflow, ts, 0 * ONE)[-1]

    def exact(ts, mark):
        return ts[1] - ts[0] + mark / 2 + ts[1] - 2 - mark

    given = [ONE.new_tensor([[0, 3], [1, 7]]), ONE.new_tensor([0.3, 0.8])]
    assert_derivatives(vmap(level), vmap(exact), given, modes, 1e-6)


def counted(solver, count):
    calls = []

    def fall(t, y):
        calls.append(None)
        return torch.stack([y[1], -y[0]])

    own = torch.linspace(0.2, 0.7, count).double().requires_grad_()
    found = vmap(lambda x: solver(fall, x))(own)
    return len(calls), found, torch.autograd.grad(found.sum(), own)[0], own.detach()


def at_own_time(fall, x):
    return solve_ivp(fall, torch.stack([0 * x, 5 * x]), ONE.new_tensor([1, 0]))[1, 0]


def at_own_level(fall, x):
    return solve_event(fall, x, ONE.new_tensor([1, 0]), lambda t, y: y[0] + x, t_max=math.inf).t


@pytest.mark.parametrize(
    ("solver", "exact", "slope"),
    [
        (at_own_time, lambda x: (5 * x).cos(), lambda x: -5 * (5 * x).sin()),
        (at_own_level, lambda x: x + (-x).acos(), lambda x: 1 + (1 - x * x).rsqrt()),
    ],
)
@pytest.mark.on_tensors
def test_calls_do_not_grow_with_the_entries(solver, exact, slope):
    calls, found, gradient, own = counted(solver, 12)
    assert calls < 2 * counted(solver, 2)[0]
    assert_close((found, gradient), (exact(own), slope(own)), rtol=0, atol=1e-5)


def test_more_entries_than_one_group():
    _, found, gradient, own = counted(at_own_time, 70)
    assert_close((found, gradient), ((5 * own).cos(), -5 * (5 * own).sin()), rtol=0, atol=1e-5)


def test_no_entry_is_taken_beyond_its_own_span():
    def solver(ts):
        return solve_ivp(lambda t, y: (ts[1] - t).sqrt() * (ts[1] - t), ts, 0 * ONE)[1]

    ts = ONE.new_tensor([[0.1, 0.3], [0, 7]])
    assert_close(vmap(solver)(ts), 0.4 * ts.diff()[:, 0] ** 2.5, rtol=1e-5, atol=0)


def test_an_entry_that_fails_after_its_event_or_has_none():
    def emptied(level):
        def event(t, y):
            return y - level

        return solve_event(
            lambda t, y: y * y, 0, 1 / level.abs().sqrt(), event, t_max=9, **options
        ).t

    options = {"rtol": 1e-5, "on_failure": lambda _: None}
    found = vmap(emptied)(ONE.new_tensor([4, 25, -1]))
    assert_close(found, ONE.new_tensor([1.75, 4.96, math.nan]), rtol=1e-4, atol=0, equal_nan=True)


def test_a_fast_entry_that_has_had_its_event_does_not_hold_back_a_slow_one():
    def half_life(rate):
        found, status = solve_event(
            lambda t, y: -rate * y, 0, ONE, lambda t, y: y - 0.5, t_max=1e4, return_status=True
        )
        return found.t, status.iterations

    rates = ONE.new_tensor([1e4, 1e-3])
    times, steps = vmap(half_life)(rates)
    assert_close(times, math.log(2) / rates, rtol=1e-6, atol=0)
    assert steps.max() < 200


@pytest.mark.on_tensors
def test_times_that_float32_cannot_resolve():
    def filled(ts):
        return solve_ivp(lambda t, y: (t - ts[0] < 90).float(), ts, torch.zeros(()))[1]

    ts = ONE.new_tensor([[0, 600], [1000, 1900]])
    assert vmap(filled)(ts + 1.7e9).tolist() == pytest.approx([90, 90], 1e-4)
    with pytest.raises(ValueError, match="float32 cannot resolve"):
        vmap(filled)(ts + ONE.new_tensor([[0], [1.7e9]]))
