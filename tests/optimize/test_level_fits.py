"""Fits whose cost is level to rounding in some direction."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nthgrad.optimize import ConvergenceError, least_squares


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
