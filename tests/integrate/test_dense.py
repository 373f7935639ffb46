import math

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from nthgrad.integrate import ConvergenceError, quad, solve_dense
from nthgrad.optimize import rootfinder
from tests.integrate.judges import assert_derivatives

ONE = torch.ones((), dtype=torch.float64)
TIMES = ONE.new_tensor([[1.7, 0.4], [0.9, 1.7]])


def decay(t, t0, y0, rate, t1=2, **options):
    return solve_dense(lambda t, y: -rate * t * y, t0, t1, y0, **options)(t)


def exact(t, t0, y0, rate):
    return y0 * (-rate * (t * t - t0 * t0) / 2).exp()


@pytest.mark.parametrize(
    ("modes", "options"),
    [("", {}), ("f", {}), ("rr", {}), ("fr", {}), ("r", {"method": "stiff"}), ("r", {"t1": -2})],
)
def test_values_and_derivatives_in_everything(modes, options):
    times = -TIMES if "t1" in options else TIMES
    arguments = [times, ONE / 5, 2 * ONE, 1.3 * ONE]
    assert_derivatives(lambda *a: decay(*a, **options), exact, arguments, modes, 1e-5)


def test_values_need_no_more_calls_and_a_slope_in_time_no_more_steps():
    calls = []

    def spring(t, y):
        calls.append(None)
        return {"x": y["v"], "v": -y["x"]}

    y = solve_dense(spring, 0, 9, {"x": 0 * ONE, "v": ONE})
    calls.clear()
    assert_close(y(TIMES), {"x": TIMES.sin(), "v": TIMES.cos()}, rtol=0, atol=1e-6)
    assert y([])["x"].shape == (0,)
    assert not calls
    assert grad(grad(lambda t: y(t)["x"]))(ONE).item() == pytest.approx(-math.sin(1), 1e-6)
    assert len(calls) < 10


@pytest.mark.parametrize("t", [-1e-9, 2.001, math.nan, [1, 3]])
def test_a_time_outside_the_span_raises(t):
    with pytest.raises(ValueError, match="between t0 and t1"):
        decay(t, 0, ONE, 1)


def test_the_end_is_inside_however_it_is_rounded():
    y = solve_dense(lambda t, y: y, 0, 0.1, torch.ones(()))
    assert_close(y(torch.linspace(0, 0.1, 3)), torch.linspace(0, 0.1, 3).exp())


def test_across_a_switch():
    def level(t, mark):
        return solve_dense(lambda t, y: torch.where(y < mark, 2.0, 1.0).to(y), 0, 2, 0 * ONE)(t)

    arguments = [ONE.new_tensor([0.2, 1.5]), 0.8 * ONE]
    assert_derivatives(level, lambda t, m: (2 * t).minimum(t + m / 2), arguments, "r", 1e-6)


@pytest.mark.parametrize("axes", [(0, None, None, None), (None, None, 0, 0), (0, 0, 0, 0)])
def test_batches(axes):
    pairs = [TIMES[1], TIMES[0] / 9, TIMES[0], 3 * TIMES[1]]
    given = [pair if axis == 0 else pair[0] for pair, axis in zip(pairs, axes, strict=True)]
    found, expected = (vmap(torch.func.grad_and_value(f, 3), axes)(*given) for f in (decay, exact))
    assert_close(found, expected, rtol=1e-5, atol=0)


def test_inside_other_solvers():
    rate = ONE.clone().requires_grad_()
    y = solve_dense(lambda t, y: -rate * y, 0, 2, ONE)
    half = rootfinder(lambda t: y(t) - 0.5, ONE, bounds=(0, 2))
    assert [half.item(), -torch.autograd.grad(half, rate)[0].item()] == pytest.approx(
        [math.log(2)] * 2, 1e-5
    )
    assert quad(y, 0 * ONE, 2, rtol=1e-6).item() == pytest.approx(1 - math.exp(-2), 1e-6)


def test_a_solution_that_blows_up():
    with pytest.raises(ConvergenceError, match="blows up"):
        solve_dense(lambda t, y: y * y, 0, 2, ONE, rtol=1e-4)
    y = solve_dense(lambda t, y: y * y, 0, 2, ONE, rtol=1e-4, on_failure=lambda _: None)
    assert_close(y([0.5, 1.5]), ONE.new_tensor([2, math.nan]), rtol=1e-3, atol=0, equal_nan=True)


def test_a_function_that_has_changed_has_no_derivative():
    factor, y0 = 1.0, ONE.clone().requires_grad_()
    y = solve_dense(lambda t, y: -factor * y, 0, 1, y0)
    factor = 2.0
    assert y(1).item() == pytest.approx(math.exp(-1), 1e-6)
    with pytest.raises(RuntimeError, match="has changed"):
        y(1).backward()
