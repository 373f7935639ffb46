"""`return_status` reports each problem of a batch, in place of raising."""

import pytest
import torch
from torch.func import grad, vmap

from nthgrad import integrate

ONE = torch.ones((), dtype=torch.float64)


def test_an_integrals_status():
    def area(power):
        return integrate.quad(lambda x: x**power, 0, 1, maxiter=5, return_status=True)

    value, status = vmap(area)(torch.tensor([2.0, -1.0]).double())
    assert status.converged.tolist() == [True, False]
    assert value[0].item() == pytest.approx(1 / 3)
    assert status.residual[0] < 1e-10 < status.residual[1]
    assert grad(lambda p: area(p)[0])(5 * ONE).item() == pytest.approx(-1 / 36)
    with pytest.raises(TypeError, match="return_status needs an adaptive method"):
        integrate.quad(torch.sin, 0, 1, n=5, return_status=True)


@pytest.mark.parametrize("options", [{}, {"method": "stiff"}, {"method": "rk4", "max_step": 0.02}])
def test_an_odes_status(options):
    def solve(y0):
        return integrate.solve_ivp(lambda t, y: y * y, [0, 1], y0, return_status=True, **options)

    y, status = vmap(solve)(torch.tensor([0.5, 2.0]).double())
    assert status.converged.tolist() == [True, False]
    assert status.iterations[0] > 5
    assert y[0, 1].item() == pytest.approx(1, 1e-5)


@pytest.mark.parametrize("t_max", [0.5, 1.0])
def test_an_events_status(t_max):
    (t, _), status = integrate.solve_event(
        lambda t, y: y, 0, ONE, lambda t, y: y - 2, t_max=t_max, return_status=True
    )
    assert status.converged == (t_max == 1) == t.isfinite()
