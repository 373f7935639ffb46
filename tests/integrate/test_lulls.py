"""Solutions that all but stop, and then speed up, which enlarges their errors."""

import math

import pytest
import torch
from scipy.special import ellipj, ellipkm1

from nthgrad._compiled import choice
from nthgrad.integrate import ConvergenceError, solve_event, solve_ivp


def number(value, **options):
    return torch.tensor(value, dtype=torch.float64, **options)


@pytest.fixture(params=["tensors", "kernels"])
def _each_path(request, monkeypatch):
    monkeypatch.setattr(choice, "PATIENCE", 0 if request.param == "kernels" else math.inf)


def passage(gap):
    """Return the time in which y′ = gap + (y − 2)² goes from 1 to 3."""
    return 2 * (1 / gap.sqrt()).atan() / gap.sqrt()


@pytest.mark.usefixtures("_each_path")
def test_a_pendulum_that_nearly_reaches_the_top():
    lack = 1e-6  # Of the energy that would take it there.
    k, end = math.sqrt(1 - lack), 2 * ellipkm1(lack) + 1
    y = solve_ivp(lambda t, y: torch.stack([y[1], -y[0].sin()]), [0, end], number([0, 2 * k]))
    assert y[1, 0].item() == pytest.approx(-2 * math.asin(k * ellipj(1, k * k)[0]), rel=1e-5)


@pytest.mark.usefixtures("_each_path")
@pytest.mark.parametrize("method", ["rk45", "stiff"])
def test_a_narrow_passage_and_its_gradient(method):
    gap = number(1e-5, requires_grad=True)
    time = passage(gap)
    y = solve_ivp(lambda t, y: gap + (y - 2) ** 2, [0, time.item()], number(1.0), method=method)
    delay = torch.autograd.grad(time, gap)[0].item()
    assert y[1].item() == pytest.approx(3, rel=1e-5)
    assert torch.autograd.grad(y[1], gap)[0].item() == pytest.approx(-(1 + 1e-5) * delay, rel=1e-5)


@pytest.mark.usefixtures("_each_path")
def test_the_time_of_an_event_after_one():
    gap = number(1e-9)
    found = solve_event(
        lambda t, y: gap + (y - 2) ** 2, 0, number(1.0), lambda t, y: y - 3, t_max=1e6
    )
    assert found[0].item() == pytest.approx(passage(gap).item(), rel=1e-5)


@pytest.mark.on_tensors
def test_one_that_the_precision_cannot_resolve_raises_unless_a_tolerance_is_given():
    gap = torch.tensor(1e-6)
    given = (lambda t, y: gap + (y - 2) ** 2), [0, passage(gap).item()], torch.tensor(1.0)
    with pytest.raises(ConvergenceError, match="all but stops"):
        solve_ivp(*given)
    assert solve_ivp(given[0], [0, 3000], given[2], rtol=1e-6)[1] > 2


@pytest.mark.parametrize("method", ["rk45", "stiff"])
def test_coming_to_rest_takes_no_repeat(method):
    given = (lambda t, y: 1 - y**3), [0, 100], number(3.0)
    usual, own = (
        solve_ivp(*given, method=method, return_status=True, rtol=rtol)[1] for rtol in (None, 1e-7)
    )
    assert usual.iterations == own.iterations


@pytest.mark.slow
@pytest.mark.usefixtures("_each_path")
def test_chaos_after_one_is_not_refused():
    def lorenz96(t, y):
        return (y.roll(-1) - y.roll(2)) * y.roll(1) - y + 8

    end = solve_ivp(lorenz96, [0, 25], number([8.03, 8, 8, 8, 8, 8, 8, 8]))[1]
    assert (end - 8).norm() > 1
    assert end.norm() < 8 * 8**0.5  # The attractor lies within this ball.
