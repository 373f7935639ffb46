import math

import pytest
import scipy.optimize
import torch
from torch.func import vmap
from torch.testing import assert_close

from nthgrad.optimize import SingularError, covariance, least_squares
from tests.derivatives import assert_same_derivatives

TIMES = torch.linspace(0, 4, 12, dtype=torch.float64)
SEEN, SIGMA = 3 * (-0.8 * TIMES).exp() + 0.1 * (7 * TIMES).sin(), 0.1 + TIMES / 20
ONES = torch.ones(2, dtype=torch.float64)


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("unit", [1, 1e-15])
def test_it_is_that_of_curve_fit(absolute, unit):
    def residuals(y):
        return (y["height"] / unit * (-y["rate"] * TIMES).exp() - SEEN) / SIGMA

    def model(t, height, rate):
        return height * math.e ** (-rate * t)

    y = least_squares(residuals, {"height": unit * ONES[0], "rate": ONES[1]})
    _, expected = scipy.optimize.curve_fit(
        model,
        TIMES.numpy(),
        SEEN.numpy(),
        sigma=SIGMA.numpy(),
        absolute_sigma=absolute,
        xtol=1e-14,
        ftol=1e-14,
    )
    units = ONES.new_tensor([unit, 1])
    found = covariance(residuals, y, absolute=absolute) / units / units[:, None]
    assert_close(found, torch.from_numpy(expected), rtol=1e-5, atol=0)


def of_a_line(x, seen):
    def residuals(y, seen):
        return y[0] + y[1] * x - seen

    return covariance(residuals, least_squares(residuals, ONES, (seen,)), (seen,))


def by_formula(x, seen):
    basis = torch.stack([x**0, x], -1)
    inverse = (basis.T @ basis).inverse()
    return inverse * (basis @ inverse @ basis.T @ seen - seen).square().sum() / (len(x) - 2)


@pytest.mark.parametrize("modes", ["r", "ff", "rf", "frr"])
def test_derivatives_through_the_fit_and_a_closure(modes):
    assert_same_derivatives(of_a_line, by_formula, [TIMES, SEEN], modes)


def test_a_batch_and_plain_autograd():
    x, seen = TIMES.clone().requires_grad_(), torch.stack([SEEN, SEEN**2])
    found, expected = (vmap(f, (None, 0))(x, seen) for f in (of_a_line, by_formula))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(c.sum(), x) for c in (found, expected)))
    assert not of_a_line(TIMES, SEEN).requires_grad


def test_a_complex_unknown_has_two_rows():
    seen = torch.complex(SEEN, SIGMA)
    expected = seen.var() / 2 / len(seen) * torch.eye(2)
    assert_close(covariance(lambda y: y - seen, seen.mean()), expected.double())


@pytest.mark.parametrize(
    "residuals",
    [
        lambda y: y[0] * y[1] * TIMES - SEEN,
        lambda y: y[0] * TIMES - SEEN,
        lambda y: y - SEEN[:2],
        lambda y: y[0] * TIMES + (y[1] - 1).sqrt() - SEEN,
    ],
)
def test_unknowns_that_the_data_leave_open(residuals):
    with pytest.raises(SingularError, match="covariance"):
        covariance(residuals, ONES)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_slope_that_goes_around_autograd():
    with pytest.raises(RuntimeError, match="goes around autograd"):
        covariance(lambda y: y[0] * TIMES + y[1] * math.exp(y[1]) - SEEN, ONES)
