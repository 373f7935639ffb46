import numpy as np
import pytest
import scipy.optimize
import torch
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

from nthgrad.optimize import ConvergenceError, SingularError, least_squares, minimize
from tests.derivatives import assert_same_derivatives
from tests.optimize import mgh

TIMES = torch.linspace(0, 4, 12, dtype=torch.float64)
SEEN = 3 * (-0.8 * TIMES).exp() + 0.5 + 0.2 * (7 * TIMES).sin() + (TIMES == 0)
START = torch.ones(3, dtype=torch.float64)
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def misfit(y, seen=SEEN):
    return y[..., :1] * (-y[..., 1:2] * TIMES.to(y)).exp() + y[..., 2:] - seen


def by_scipy(start=START, **options):
    def jacobian(y):
        return jacrev(misfit)(torch.tensor(y)).numpy()

    def residuals(y):
        return misfit(torch.tensor(y)).numpy()

    return torch.tensor(
        scipy.optimize.least_squares(residuals, start, jacobian, **TIGHT, **options).x
    )


@pytest.mark.parametrize("loss", ["linear", "soft_l1", "huber", "cauchy", "arctan"])
@pytest.mark.parametrize("linear_solver", ["dense", "krylov"])
@pytest.mark.parametrize("bounds", [None, (0, [9, 1, 9]), ([0, 0, 0.7], np.inf)])
def test_it_finds_what_scipy_does(loss, linear_solver, bounds):
    options = {"loss": loss, "f_scale": 0.3, "bounds": bounds or (-np.inf, np.inf)}
    got = least_squares(misfit, START, linear_solver=linear_solver, **options | {"bounds": bounds})
    start = 0.9 * got + 0.1 if loss == "arctan" else START  # That loss has several minima here.
    assert_close(got, by_scipy(start, **options), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", mgh.SUMS_OF_SQUARES)
def test_published_minima(name):
    problem = mgh.SUMS_OF_SQUARES[name]
    found = problem.squares(least_squares(problem.residuals, problem.x0()))
    assert any(abs(found - low) <= 1e-8 + 1e-5 * low for low in problem.minima)


@pytest.mark.parametrize("modes", ["r", "f", "rr", "rf"])
def test_derivatives_in_the_data_the_scale_and_a_bound(modes):
    def fitted(seen, scale, floor):
        bounds = [0, 0, floor[0]], None
        return least_squares(misfit, START, (seen,), loss="cauchy", f_scale=scale, bounds=bounds)

    def by_newton(seen, scale, floor):
        """From the solution, a few unrolled steps have its derivatives."""

        def cost(y):
            return (misfit(torch.cat([y, floor]), seen) / scale).square().log1p().sum()

        y = solution[:2]
        for _ in range(3):
            y = y - jacrev(grad(cost))(y).inverse() @ grad(cost)(y)
        return torch.cat([y, floor])

    solution = by_scipy(loss="cauchy", f_scale=0.3, bounds=([0, 0, 0.8], np.inf))
    given = SEEN, torch.tensor(0.3, dtype=torch.float64), torch.tensor([0.8], dtype=torch.float64)
    assert_same_derivatives(fitted, by_newton, given, modes)


def test_the_derivative_has_the_residuals_curvature():
    """The point of a circle that is nearest to p is at p's angle. Gauss–Newton's slope is 1."""

    def angle(height):
        p = torch.stack([3 + 0 * height, height])
        return least_squares(lambda a: torch.stack([a.cos(), a.sin()]) - p, 0.3 + 0 * height)

    assert_close(grad(angle)(torch.tensor(0.0).double()).item(), 1 / 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batches(dtype):
    seen, start = (SEEN * torch.tensor([[1.0], [2.0], [0.1]])).to(dtype), START.to(dtype)
    expected = (by_scipy() * torch.tensor([[1, 1, 1], [2, 1, 2], [0.1, 1, 0.1]])).to(dtype)
    mapped = vmap(lambda row: least_squares(misfit, start, (row,)))(seen)
    assert_close(mapped, expected, rtol=2e-5, atol=0)
    assert_close(
        least_squares(misfit, start.expand(3, 3), (seen,), batch_dims=1), mapped, rtol=2e-5, atol=0
    )


@pytest.mark.parametrize(
    "residuals",
    [
        lambda y, seen: (y[0] + y[1]) * TIMES + y[2] - seen,
        lambda y, seen: y[0] * y[1] * (-y[2] * TIMES).exp() - seen,
        lambda y, seen: y[0] * TIMES + y[2] - seen,
        lambda y, seen: misfit(y, seen)[:2],
    ],
)
def test_a_fit_that_leaves_parameters_open_has_a_value_but_no_derivative(residuals):
    seen = SEEN.clone().requires_grad_()
    y = least_squares(residuals, START, (seen,))
    assert grad(lambda y: residuals(y, SEEN).square().sum())(y.detach()).abs().max() < 1e-8
    with pytest.raises(SingularError):
        y[0].backward()


def test_a_fit_that_runs_away_fails():
    with pytest.raises(ConvergenceError):
        least_squares(lambda y: (-y).exp(), START)
    assert not least_squares(misfit, START, maxiter=1, return_status=True)[1].converged
    assert least_squares(lambda y: y * y - 4, 0 * START).abs().tolist() == pytest.approx([2] * 3)


def test_a_large_fit_forms_no_jacobian():
    truth = torch.linspace(0, 1, 100_000, dtype=torch.float64).requires_grad_()
    y = least_squares(lambda y: torch.cat([y.exp() - truth.exp(), (y - truth).diff()]), 0 * truth)
    assert_close(y, truth)
    assert_close(torch.autograd.grad(y.square().sum(), truth)[0], 2 * truth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "l2"}, "loss must be one of"),
        ({"f_scale": 0}, "f_scale must be one positive number"),
        ({"f_scale": -torch.ones(())}, "f_scale must be one positive number"),
        ({"fcn": lambda y: y[:2], "batch_dims": 1}, r"residuals of shape \(3, ...\), got \(2,\)"),
        ({"fcn": lambda y: y.float()}, "dtype of y0"),
        ({"fcn": lambda y: y / 0}, "must be finite"),
        ({"y0": START + 0j, "bounds": (0, 1)}, "y0 must be real"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        least_squares(**{"fcn": misfit, "y0": START, **options})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_product_of_parameters_is_refused_however_it_rounds(dtype):
    for start in 0.5 + torch.rand(12, 3, dtype=dtype):
        seen = SEEN.to(dtype).clone().requires_grad_()
        y = least_squares(
            lambda y, s: y[0] * y[1] * (-y[2] * TIMES.to(y)).exp() - s, start, (seen,)
        )
        with pytest.raises(SingularError):
            y[0].backward()


def test_curvature_alone_can_determine_a_parameter():
    def residuals(y, a):
        return torch.stack([y.sum() - a, (y[0] - y[1]) ** 2 + 1])

    start, a = torch.tensor([0.3, 0.1]).double(), torch.tensor(1.0).double()
    assert_close(grad(lambda a: least_squares(residuals, start, (a,))[0])(a).item(), 0.5)


@pytest.mark.parametrize("is_fit", [True, False])
def test_a_spare_scale_does_not_keep_the_solver_wandering(is_fit):
    def ratio(y):
        return y[0] / (y[1] + y[2] * TIMES) - SEEN

    best = scipy.optimize.least_squares(lambda y: ratio([1, *y.tolist()]).numpy(), [1, 1], **TIGHT)
    for start in 0.5 + torch.rand(10, 3, dtype=torch.float64):
        if is_fit:
            y = least_squares(ratio, start, maxiter=80)
        else:
            y = minimize(lambda y: ratio(y).square().sum(), start, maxiter=40)
        assert_close(y[1:] / y[0], torch.tensor(best.x), rtol=1e-6, atol=0)


def test_a_flat_start_says_so():
    years = torch.arange(2000, 2021, dtype=torch.float64)

    def residuals(y):
        return y[0] * (y[1] * (years - y[2])).sigmoid() - 5 * ((years - 2010) / 2).sigmoid()

    with pytest.raises(ConvergenceError, match="do not change with some unknowns"):
        least_squares(residuals, START)
    assert_close(
        least_squares(residuals, START * START.new_tensor([1, 1, 2005])),
        START.new_tensor([5, 0.5, 2010]),
    )


def test_a_power_law_through_zero():
    x = torch.arange(6, dtype=torch.float64)
    assert_close(
        least_squares(lambda y: (x / y[0]) ** y[1] - (x / 2) ** 1.5, START[:2]), x[[4, 3]] / 2
    )


def test_a_polynomial_of_degree_eleven():
    x = torch.linspace(0, 1, 50, dtype=torch.float64)
    powers, seen = x[:, None] ** torch.arange(12), (3 * x).sin() + (50 * x * x).sin() / 100
    inverse = torch.from_numpy(np.linalg.pinv(powers.numpy()))

    def fit(seen):
        return least_squares(lambda y: powers @ y - seen, torch.zeros_like(powers[0]))

    assert_close(fit(seen), inverse @ seen, rtol=1e-6, atol=1e-7)
    rows = inverse.abs().amax(1, keepdim=True)
    assert_close(jacrev(fit)(seen) / rows, inverse / rows, rtol=0, atol=1e-6)
