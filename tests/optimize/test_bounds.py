import math

import pytest
import scipy.optimize
import torch
from torch.func import grad, hessian, jacfwd, vmap
from torch.testing import assert_close

from nthgrad.optimize import ConvergenceError, SingularError, least_squares, minimize
from tests.derivatives import assert_same_derivatives


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def by_minimize(residuals, y0, **options):
    return minimize(lambda y: residuals(y).square().sum(), y0, **options)


both = pytest.mark.parametrize("solve", [by_minimize, least_squares])


@both
@pytest.mark.parametrize("modes", ["r", "f", "rf", "frr"])
def test_derivatives_follow_the_bounds_that_hold(solve, modes):
    def ours(a, low, high):
        return solve(lambda y: y.exp() - a, torch.zeros(3).double(), bounds=(low, high))

    given = tensor([0.5, 2, 9]), tensor(0.1), tensor([1, math.inf, 1.5])
    assert_same_derivatives(ours, lambda a, low, high: a.log().clamp(low, high), given, modes)


@both
@pytest.mark.parametrize("size", [5, 300])
def test_nonnegative_least_squares(solve, size):
    A, b = torch.randn(2 * size, size).double(), torch.randn(2 * size).double()
    expected = torch.tensor(scipy.optimize.nnls(A, b)[0])
    got = solve(lambda y: A @ y - b, torch.ones(size).double(), bounds=(0, None))
    assert_close(got, expected)
    assert torch.equal(got == 0, expected == 0)


@pytest.mark.parametrize("method", [None, "newton", "lbfgs", "gd", "adam", "fit"])
def test_the_function_is_never_called_outside(method):
    def residuals(y, a):
        assert ((y >= 0.25) & (y <= 1)).all()
        return torch.stack([y[0] - a, y[1] - y[0] * y[0] * a / 4, y[2] + a])

    def solved(a):
        given, bounds = (tensor([-5, 9, 0.5]), (a,)), (0.25, 1)
        if method == "fit":
            return least_squares(residuals, *given, bounds=bounds)
        return minimize(
            lambda *y: residuals(*y).square().sum(), *given, bounds=bounds, method=method
        )

    a = tensor(1.0 + 1e-7).requires_grad_()  # Then y[1] is just inside its bound.
    a = a + 1 if method in ("gd", "adam") else a
    y = solved(a)
    assert_close(y, torch.stack([a**0, a / 4, a**0 / 4]))
    assert_close(torch.autograd.grad(y.sum(), a)[0], tensor(0.25))


@both
@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize("bound", [0.0, 0.3])
@pytest.mark.parametrize("transform", [grad, jacfwd])
def test_a_bound_with_no_force_on_it_has_no_derivative(solve, start, bound, transform):
    def solved(a):
        def residuals(y):
            return torch.stack([y[0].exp() - a.exp() + y[1] - 2, y[1] - 2])

        return solve(residuals, tensor([start, start]), bounds=(bound, None))[0]

    assert_close(solved(tensor(bound)), tensor(bound))
    with pytest.raises(SingularError, match="no force"):
        transform(solved)(tensor(bound))
    assert_close([transform(solved)(tensor(bound + d)).item() for d in (-1e-6, 1e-6)], [0.0, 1.0])


@both
def test_each_entry_of_a_batch_has_its_own_bounds(solve):
    def solved(high):
        return solve(lambda y: y - 2, tensor(0.0), bounds=(-1, high)) ** 3

    assert_close(vmap(hessian(solved))(tensor([1, 3, -1])), tensor([6, 0, -6]))


def test_a_corner_that_is_no_minimum_is_left():
    y = minimize(lambda y: y @ y - 3 * y.prod(), tensor([0, 0]), bounds=(0, 2))
    assert y.tolist() == [2, 2]
    assert minimize(lambda y: -y.sum(), tensor([0, 0]), bounds=(0, [1, 2])).tolist() == [1, 2]
    with pytest.raises(ConvergenceError):
        minimize(lambda y: -y.log().sum(), tensor([1.0]), bounds=(0.5, None))


@both
@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((1, [2, 0]), "low ≤ high, .* got 1 and 0"),
        ((math.nan, 1), "low ≤ high"),
        ((math.inf, None), "finite number between"),
        ((0, torch.ones(3)), r"shape of y0, \(2,\), got shape \(3,\)"),
        (1, "must be a pair"),
    ],
)
def test_bad_bounds_are_refused_before_any_call(solve, bounds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve(lambda y: pytest.fail("it was called"), tensor([0, 0]), bounds=bounds)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_unknowns_in_tiny_units_stay_on_their_bounds(dtype):
    for _ in range(5):
        B = torch.eye(30, dtype=dtype) + 0.05 * torch.randn(30, 30, dtype=dtype)
        wish, units = torch.randn(30, dtype=dtype), 10 ** (-12 * torch.rand(30, dtype=dtype))
        best = scipy.optimize.lsq_linear(B.double(), wish.double(), (-0.5, 0.5), "bvls").x
        y = minimize(
            lambda y, B, wish, units: (B @ (y / units) - wish).square().sum(),
            0 * units,
            (B, wish, units),
            bounds=(-units / 2, units / 2),
        )
        assert_close(y / units, torch.tensor(best, dtype=dtype), rtol=0, atol=1e-4)
