"""Fits and minima whose cost is level to rounding in some direction."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nthgrad.optimize import ConvergenceError, least_squares, minimize, rootfinder


def double(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize(
    ("dtype", "weight", "atol"), [(torch.float64, 1e-20, 1e-10), (torch.float32, 1e-7, 1e-4)]
)
def test_a_faint_penalty_picks_the_shortest_of_many_solutions(dtype, weight, atol):
    A, b = torch.randn(5, 12, dtype=dtype), torch.randn(5, dtype=dtype)
    found = least_squares(lambda y: torch.cat([A @ y - b, weight * y]), torch.ones_like(A[0]))
    assert_close(found, torch.from_numpy(np.linalg.pinv(A.numpy())) @ b, rtol=0, atol=atol)


@pytest.mark.parametrize("weight", [1e-10, 1e-25])
def test_small_residuals_count_beside_large_ones_that_do_not_vanish(weight):
    def residuals(y):
        total, gap = y[0] + y[1], y[0] - y[1]
        return torch.cat([total - double([2.9, 3.1]), weight * (gap + double([0.5, 1.5]))])

    assert_close(least_squares(residuals, double([5, 0])), double([1, 2]))


def test_small_residuals_lead_along_a_curve_in_each_problem_of_a_batch():
    def residuals(y):
        a, b = y.unbind(-1)
        return torch.stack([a * b - 2, double([1e-16, 1]) * (a * a - b + 1)], -1)

    found = least_squares(residuals, double([[1.5, 1]] * 2), batch_dims=1)
    assert_close(found, double([[1, 2]] * 2))


def test_a_least_cost_that_is_only_approached_raises():
    def residuals(y):
        return torch.stack([y[0] - y[1] - 1, 1 + (-y.sum()).exp()])

    with pytest.raises(ConvergenceError, match="still falls"):
        least_squares(residuals, double([0, 0]))


def test_a_level_floor_past_a_hinge_is_a_minimum():
    def residuals(y):
        return torch.stack([y[0] - y[1] - 1, 1 + (3 - y.sum()).relu()])

    assert_close(residuals(least_squares(residuals, double([0, 0]))), double([0, 1]))


def fitted(how, residuals, start):
    if how == "fit":
        return least_squares(residuals, start)
    return minimize(lambda y: residuals(y).square().sum(), start)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("how", ["fit", "minimum"])
def test_a_circle_that_bends_the_wrong_way_for_its_points_grows_for_ever(how, dtype):
    x = torch.linspace(-1, 1, 7, dtype=dtype)

    def residuals(y):
        return torch.hypot(x - y[0], x + 0.1 * x * x - y[1]) - y[2]

    with pytest.raises(ConvergenceError):
        fitted(how, residuals, torch.tensor([20, -20, 28], dtype=dtype))


# In float32 the fit can get so far that its cost is only rounding, and then it stands.
@pytest.mark.parametrize(
    ("how", "dtype"),
    [pytest.param("fit", torch.float64, marks=pytest.mark.slow), ("minimum", torch.float32)],
)
def test_a_valley_that_curves_as_it_falls_raises(how, dtype):
    t = torch.linspace(0, 1, 20, dtype=dtype)
    with pytest.raises(ConvergenceError):
        fitted(how, lambda y: y[0] * (1 - (-y[1] * t).exp()) - t, torch.ones(2, dtype=dtype))


@pytest.mark.slow
def test_a_fit_that_runs_away_until_its_residuals_are_rounding_raises():
    with pytest.raises(ConvergenceError, match="still falls"):
        least_squares(lambda y: y[0] - y[1] - 1 + double([0, 1]) * (-y.sum()).exp(), double([0, 0]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("how", ["fit", "minimum"])
def test_a_curved_valley_that_is_truly_level_has_a_minimum(how, dtype):
    t = torch.linspace(0, 1, 20, dtype=dtype)
    seen = 3 * t + 0.1 * (20 * t).cos()
    y = fitted(how, lambda y: y.prod() * t - seen, torch.tensor([0.1, 20], dtype=dtype))
    assert_close(y.prod(), seen @ t / (t @ t), rtol=1e-4, atol=0)


def test_a_fit_that_began_with_products_forms_its_jacobian_for_a_faint_penalty_or_raises():
    A, b = torch.randn(5, 300, dtype=torch.float64), torch.randn(5, dtype=torch.float64)
    given = (lambda y: torch.cat([A @ y - b, 1e-14 * y])), torch.ones_like(A[0])
    assert_close(least_squares(*given), torch.from_numpy(np.linalg.pinv(A.numpy())) @ b)
    with pytest.raises(ConvergenceError, match="firm penalty"):
        least_squares(*given, linear_solver="krylov")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("how", ["fit", "minimum"])
@pytest.mark.parametrize("size", [8, 100, 300])
def test_rounding_does_not_carry_y_away_along_a_level_floor(size, how, dtype):
    for rank, start in itertools.product((1, 2, 5), (0, 1)):
        A = torch.randn(12, rank, dtype=dtype) @ torch.randn(rank, size, dtype=dtype)
        b = torch.randn(12, dtype=dtype)
        y = fitted(how, lambda y, A=A, b=b: A @ y - b, torch.full_like(A[0], start))
        best = np.linalg.lstsq(A.double().numpy(), b.double().numpy(), rcond=1e-5)[0]
        error = A.double() @ (y.double() - torch.from_numpy(best))
        assert error.abs().max() < 1e4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("size", [30, 300])
def test_a_feature_that_separates_some_labels_has_no_best_weight(size):
    data, labels = torch.randn(8 * size, size) / size**0.5, torch.rand(8 * size).round()
    data[:, 0], data[:5, 0], labels[:5] = 0, 1, 1
    data = data @ torch.linalg.qr(torch.randn(size, size)).Q
    with pytest.raises(ConvergenceError):
        minimize(lambda w: F.binary_cross_entropy_with_logits(data @ w, labels), 0 * data[0])


@pytest.mark.on_tensors
def test_a_stiff_ring_whose_tilt_is_lost_in_the_rounding_of_the_gradient_raises():
    with pytest.raises(ConvergenceError, match="still falls"):
        minimize(lambda y: y[0] + 1e6 * (y.square().sum() - 1) ** 2, torch.tensor([1.1, 0.1]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("size", [6, 30])
@pytest.mark.thinned
def test_equations_that_contradict_each_other_have_no_root_far_away(size, dtype):
    for _ in range(4):
        A = torch.randn(size, size - 1, dtype=dtype) @ torch.randn(size - 1, size, dtype=dtype)
        b = torch.randn(size, dtype=dtype)
        y, status = rootfinder(lambda y, A=A, b=b: A @ y - b, 0 * b, return_status=True)
        assert not status.converged or (A.double() @ y.double() - b).norm() < 1e-3
