"""Points that pass for a minimum or a root, and are none."""

import math

import pytest
import torch
from scipy.optimize import lsq_linear
from torch.testing import assert_close

from nthgrad.optimize import ConvergenceError, equilibrium, least_squares, minimize, rootfinder

DOUBLE = torch.float64
ZEROS = torch.zeros(2, dtype=DOUBLE)


def peano(y):
    """Rises from 0 along every line. Its minima are −4/27, at y₀² = 2/3 and y₁ = 4/3."""
    return (y[1] - y[0] ** 2) * (y[1] - 3 * y[0] ** 2) + y[0] ** 6 + y[2:].square().sum()


@pytest.mark.parametrize("size", [2, 300])
@pytest.mark.parametrize("start", [0, -1])
@pytest.mark.parametrize(("is_moved", "unit"), [(False, 1), (False, 1e-5), (True, 1)])
@pytest.mark.thinned
def test_a_saddle_whose_way_down_is_curved(size, start, is_moved, unit):
    turn, centre = torch.eye(size, dtype=DOUBLE), torch.zeros(size, dtype=DOUBLE)
    if is_moved:
        turn, centre = torch.linalg.qr(torch.randn_like(turn)).Q, torch.rand_like(centre)
    y = minimize(lambda y: peano((y / unit - centre) @ turn), unit * (centre + start * turn[:, 1]))
    assert peano((y / unit - centre) @ turn).item() == pytest.approx(-4 / 27)


def test_the_same_in_a_fit_and_within_bounds():
    y = least_squares(lambda y: torch.stack([y[1] - 2 * y[0] ** 2, 1 - y[0] ** 4]), ZEROS)
    assert y.abs().tolist() == pytest.approx([1, 2])
    assert minimize(peano, ZEROS, bounds=(0, 0.5))[1].item() == 0.5


def test_a_way_down_among_flat_ways_up():
    y = minimize(lambda y: y[0] ** 6 - y[0] ** 4 + 100 * y[1] ** 4, ZEROS)
    assert y[0].item() ** 2 == pytest.approx(2 / 3)


def test_a_flat_minimum_in_a_curved_valley_stays():
    def solver(a):
        return minimize(lambda y: (y[1] - 2 * y[0] ** 2) ** 2 + a * y[0] ** 4 + y[0] ** 6, ZEROS)[1]

    found = torch.func.vmap(solver)(torch.tensor([-1, 1], dtype=DOUBLE))
    assert_close(found, torch.tensor([4 / 3, 0], dtype=DOUBLE))


def near_miss(y):
    """Comes within 0.01 of zero, where 1e-10 of y is 0.17."""
    return (y - 1.7e9).cos() + 1.01


@pytest.mark.parametrize(
    ("function", "start", "method"),
    [
        (lambda y: (y - 1) ** 2 + 1e-24, 3, None),
        (lambda y: (y - 1).abs() + 1e-12, 3, None),
        (near_miss, 1.7e9 + 2, None),
        (near_miss, 1.7e9 + 2, "broyden1"),
    ],
)
def test_a_near_miss_is_no_root(function, start, method):
    with pytest.raises(ConvergenceError):
        rootfinder(function, ZEROS[0] + start, method=method)


def test_a_near_miss_is_no_fixed_point():
    with pytest.raises(ConvergenceError):
        equilibrium(lambda y: y + near_miss(y), ZEROS[0] + 1.7e9 + 2)


@pytest.mark.parametrize("function", [lambda y: (y * y - 2) ** 2, lambda y: (y * y - 2).abs()])
def test_a_function_that_only_touches_zero_has_a_root(function):
    assert rootfinder(function, ZEROS[0] + 3).item() == pytest.approx(math.sqrt(2), rel=1e-13)


@pytest.mark.parametrize("method", ["newton", "broyden1", "anderson", "minimize"])
def test_a_nearly_level_direction_is_right_or_raises(method):
    expected = torch.randn(300, dtype=DOUBLE) + 1
    weights = torch.linspace(1, 2, 300, dtype=DOUBLE)

    def slope(y):
        """Keeps only 1e-11 of the mean error."""
        error = y - expected
        rest = weights * (error - error.mean())
        return rest - rest.mean() + 1e-11 * error.mean()

    if method == "minimize":
        y, status = minimize(lambda y: slope(y) @ (y - expected), 0 * expected, return_status=True)
    else:
        y, status = rootfinder(slope, 0 * expected, method=method, return_status=True)
    assert not status.converged or (y - expected).abs().max() < 1e-3


@pytest.mark.parametrize("size", [30, 300])
def test_a_fit_with_a_direction_that_its_gradient_loses(size):
    Q = torch.linalg.qr(torch.randn(size, size, dtype=DOUBLE)).Q
    weights, expected = 1 + torch.rand(size, dtype=DOUBLE), torch.randn(size, dtype=DOUBLE)
    weights[0] = 1e-9

    def model(y):
        return Q @ (weights * ((y + y.tanh() / 10) @ Q))

    y, status = least_squares(lambda y: model(y) - model(expected), 0 * Q[0], return_status=True)
    assert not status.converged or (y - expected).abs().max() < 1e-4


def with_a_weak_direction(size, spread):
    """Return y ↦ D Q y, for a reflection Q. D spans `spread`, and has one element of 1e-9."""
    normal = torch.nn.functional.normalize(torch.randn(size, dtype=DOUBLE), dim=0)
    weights = torch.logspace(0, -math.log10(spread), size, dtype=DOUBLE)
    weights[1] = 1e-9
    return lambda y: weights * (y - 2 * normal * (normal @ y))


@pytest.mark.parametrize(
    ("size", "spread", "options"),
    [
        (8, 1e3, {"loss": "soft_l1"}),
        (8, 1e3, {"bounds": (-9, 9)}),
        (300, 1e3, {}),
        (3000, 3, {}),
        (3000, 3, {"loss": "cauchy", "bounds": (-9, 9)}),
    ],
)
def test_every_kind_of_fit_finds_a_weak_direction(size, spread, options):
    model, expected = with_a_weak_direction(size, spread), torch.randn(size, dtype=DOUBLE)
    y = least_squares(lambda y: model(y) - model(expected), 0 * expected, **options)
    assert_close(y, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"loss": "soft_l1"}, {"bounds": (-9, 9)}])
def test_an_exact_fit_stands_where_its_gradient_is_only_rounding(options):
    for _ in range(4):
        model, expected = with_a_weak_direction(8, 3), torch.randn(8, dtype=DOUBLE)
        y = least_squares(lambda y, f, x: f(y) - f(x), 0 * expected, (model, expected), **options)
        assert_close(y, expected, rtol=0, atol=1e-6)


def weak_logarithm(y):
    return torch.stack([y[0] - y[1], 1e-9 * (1000 * (y[0] + y[1])).log()])


def test_a_step_along_a_weak_direction_stays_in_the_domain():
    y = least_squares(weak_logarithm, torch.tensor([2.0, 2.1], dtype=DOUBLE))
    assert_close(y, torch.full_like(y, 5e-4))


def test_a_fit_that_is_still_gaining_at_its_last_step_says_so(monkeypatch):
    monkeypatch.setattr("nthgrad.optimize._polish._MOST_STEPS", 2)
    with pytest.raises(ConvergenceError, match="too ill-conditioned"):
        least_squares(weak_logarithm, torch.tensor([2.0, 2.1], dtype=DOUBLE))


def test_a_weak_direction_stops_at_a_bound():
    model, free = with_a_weak_direction(8, 1e3), 1 + torch.rand(8, dtype=DOUBLE)
    matrix, high = torch.func.jacfwd(model)(free), free + 9
    high[1] = free[1] - 0.3
    expected = lsq_linear(matrix, model(free), (-9, high), method="bvls", tol=1e-30, max_iter=50).x
    y = least_squares(lambda y: model(y) - model(free), 0 * free, bounds=(-9, high))
    assert_close(y, torch.from_numpy(expected), rtol=0, atol=1e-4)


def test_a_fit_that_products_cannot_finish_says_so(monkeypatch):
    monkeypatch.setattr("nthgrad.optimize._fit.Fit.budget", 0)
    model, expected = with_a_weak_direction(3000, 3), torch.randn(3000, dtype=DOUBLE)
    with pytest.raises(ConvergenceError, match="too ill-conditioned"):
        least_squares(lambda y: model(y) - model(expected), 0 * expected)


@pytest.mark.parametrize(("size", "weakest"), [(120, 1e-7), (120, 1e-10), (300, 1e-9)])
def test_a_large_minimum_at_the_end_of_a_curved_and_nearly_level_valley(size, weakest):
    Q = torch.linalg.qr(torch.randn(size, size, dtype=DOUBLE)).Q
    weights, expected = 1 + torch.rand(size, dtype=DOUBLE), torch.randn(size, dtype=DOUBLE)
    weights[0] = weakest

    def objective(y):
        return weights @ (Q @ (y - expected + (y.tanh() - expected.tanh()) / 10)).square()

    assert_close(minimize(objective, 0 * expected), expected, rtol=0, atol=1e-13 / weakest)


@pytest.mark.parametrize("size", [8, 40])
@pytest.mark.parametrize("seed", range(4))
def test_a_minimum_on_a_level_and_curved_floor_stands(size, seed):
    torch.manual_seed(seed)
    data = torch.randn(size, size, dtype=DOUBLE)

    def misfit(factors):
        return (factors[:size] @ factors[size:].T - data).square().sum()

    least = misfit(minimize(misfit, torch.randn(2 * size, 3, dtype=DOUBLE)))
    assert_close(least, torch.linalg.svdvals(data)[3:].square().sum())
