"""Problems whose unknowns differ in size by up to thirty orders of magnitude."""

import math

import pytest
import torch
from torch.testing import assert_close

from nthgrad.optimize import (
    ConvergenceError,
    SingularError,
    equilibrium,
    least_squares,
    minimize,
    rootfinder,
)
from tests.integrate.judges import assert_derivatives


def scattered(count, low=-1.0, high=1.0, step=2):
    """Numbers in no order, from the multiples of a square root."""
    return low + (high - low) * (torch.arange(1, count + 1).double().square() * step**0.5 % 1)


def coupling(size):
    matrix = scattered(size * size, step=3).view(size, size)
    return matrix / (2 * torch.linalg.matrix_norm(matrix, 2))


def all_apart(count):
    return 10 ** scattered(count, -6, 6, step=5)


def one_apart(count, place, usual, other):
    return torch.full((count,), usual, dtype=torch.float64).index_fill(
        0, torch.tensor(place), other
    )


def test_a_large_fixed_point_with_one_unknown_apart():
    units, C = one_apart(257, 38, 1.4e-6, 22), coupling(257)
    best = 1 + 0.4 * -0.14 * scattered(257).sin()

    def function(y):
        z = y / units
        return units * (best + 0.3 * (z - best) + C @ (z.tanh() - best.tanh()))

    found = equilibrium(function, 0 * units, method="broyden1") / units
    assert_close(found, best, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("units", "method", "gap", "start", "at_zero", "coupled", "step"),
    [
        (all_apart(101), "gd", math.inf, 1, True, True, 7),
        (all_apart(257), None, 1.5, 3, True, False, 7),
        (one_apart(101, 94, 1.5e-6, 2e5), None, 1.5, 0, False, True, 13),
    ],
)
def test_bounds_hold_two_unknowns_in_three(units, method, gap, start, at_zero, coupled, step):
    """The slope pushes each of those against its upper or its lower bound, in float32."""
    size, units = len(units), units.float()
    B = (torch.eye(size) + coupled * coupling(size).tril()).float()
    sides = torch.arange(size) % 3 - 1
    push = torch.linalg.solve(B.T, -sides * scattered(size, 0.1, 1.1, step).float())

    def best(p):
        return (1 + 0.4 * p.sin()) * (sides == 0 if at_zero else 1)

    def solver(p):
        def objective(y):
            d = y / units - best(p)
            r = B @ d + push
            return 300 * (r @ r / 2 + (1 + d * d).sqrt().sum())

        low = (units * (best(p) - min(gap, 9) * (sides >= 0))).where((sides < 0) | (gap < 9), -gap)
        high = (units * (best(p) + min(gap, 9) * (sides <= 0))).where((sides > 0) | (gap < 9), gap)
        y0 = start * units * scattered(size, -2, 2, step + 12).float()
        return minimize(objective, y0, bounds=(low, high), method=method) / units

    for modes in ("", "r"):
        assert_derivatives(solver, best, [scattered(size).float()], modes, 2e-3)


def test_a_leap_far_beyond_where_the_function_has_faded():
    def objective(y):
        z = y / 0.841995239
        return 4.0409832 * (-z[0]).exp() + 364.2258606 * (z[1] - 1.3).square()

    with pytest.raises(ConvergenceError):
        minimize(objective, torch.full((2,), 0.841995239))


def scaled(a, b):
    return a * b.exp()


@pytest.mark.parametrize(
    ("units", "misfit", "together", "dtype"),
    [
        ([1.5e-6, 1.1], 1, scaled, torch.float64),
        ([1.8e-6, 0.55, 1.8e-6], 1, scaled, torch.float64),
        ([2.7e-3, 7.6, 505, 1.1e5], 0.1, scaled, torch.float64),
        ([9e-3, 1.9e5, 1.3e-3, 1.1e-5], 0, scaled, torch.float64),
        ([3.7e5] * 102, 0.1, scaled, torch.float32),
        ([735] * 102, 0, scaled, torch.float64),
        ([4.7e-3] * 258, 0.1, torch.mul, torch.float64),
    ],
)
def test_a_minimum_in_a_curved_valley_has_no_derivative(units, misfit, together, dtype):
    """The first two unknowns count only together, so they can slide along the valley's floor."""
    units = torch.tensor(units, dtype=dtype)
    best = scattered(len(units) - 1, 1, 2).to(dtype).requires_grad_()

    def what_counts(y):
        z = y / units
        return torch.cat([together(z[:1], z[1:2]), z[2:]])

    def objective(y):
        d = what_counts(y) - best
        r = d + 0.3 * d.tanh()
        return torch.cat([r + misfit, r - misfit]).square().sum()

    y = minimize(objective, units * scattered(len(units), 0.5, 1.5, 11).to(dtype))
    assert_close(what_counts(y), best, rtol=0, atol=2e-3 if dtype == torch.float32 else 2e-5)
    with pytest.raises((SingularError, ConvergenceError)):
        (y[0] / units[0]).backward()


@pytest.mark.parametrize(("dtype", "decades"), [(torch.float64, 15), (torch.float32, 6)])
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("solver", [rootfinder, equilibrium, minimize, least_squares])
def test_rescaling_unknowns_and_equations_rescales_the_answer(solver, start, dtype, decades):
    units, weights = 10 ** (decades * torch.tensor([[-1, 0, 1, 1], [1, -1, 0, -1]], dtype=dtype))
    best, C = scattered(4, 1.5, 2).to(dtype), coupling(4).to(dtype)

    def function(y):
        z = y / units
        d = z - best + C @ (z.tanh() - best.tanh())
        if solver is minimize:  # From zeros, this starts on a maximum.
            return weights @ (z * z - best * best) ** 2
        return {rootfinder: weights * d, equilibrium: y - units * d, least_squares: d}[solver]

    found = (solver(function, start * units) / units).abs()
    assert_close(found, best, rtol=1e-7 if dtype == torch.float64 else 2e-4, atol=0)
