"""Roots within bounds."""

import math

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from nthgrad.optimize import ConvergenceError, rootfinder
from tests.derivatives import assert_same_derivatives

ONE = torch.ones((), dtype=torch.float64)


def guarded(function, low, high):
    def call(y, *params):
        assert ((low <= y) & (y <= high)).all()
        return function(y, *params)

    return call


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("function", "bounds", "root"),
    [
        (torch.cos, (0, 3), math.pi / 2),
        (lambda y: y.log() + 60, (0, 1e30), math.exp(-60)),
        (lambda y: (1e4 * (y - 0.3)).tanh(), (-1e9, 1e12), 0.3),
        (lambda y: (y - 2).sign() * (y - 2).abs() ** 0.2, (0, 7), 2),
        (lambda y: (y - 1) ** 3, (-4, 3), 1),
        (lambda y: y.relu() - 1e-9, (-5, 1), 1e-9),
        (lambda y: y * (-y * y).exp(), (-5, 7), 0),
        (lambda y: y * y - 4, (2, 5), 2),
    ],
)
def test_a_change_of_sign_converges(function, bounds, root, dtype):
    fcn = guarded(function, *bounds)
    y, status = rootfinder(fcn, ONE.to(dtype), bounds=bounds, return_status=True)
    assert status.converged
    assert status.iterations < 150
    assert y.item() == pytest.approx(root, 100 * torch.finfo(dtype).eps, 1e-36)


@pytest.mark.parametrize(
    ("function", "bounds"),
    [
        (lambda y: y * y - 1, (-2, 2)),
        (torch.tan, (1, 2)),
        (torch.reciprocal, (-1, 2)),
        (lambda y: y + torch.where(y > 1, 0, -2), (0, 1e20)),
        (lambda y: y * (-y).exp(), (1, 1e4)),
        (lambda y: y * (y * y - 1).sqrt(), (-2, 3)),
    ],
)
def test_no_change_of_sign_a_pole_or_a_jump(function, bounds):
    with pytest.raises(ConvergenceError):
        rootfinder(guarded(function, *bounds), ONE, bounds=bounds)


@pytest.mark.parametrize("modes", ["r", "ff", "rfr"])
def test_derivatives_do_not_see_the_bracket(modes):
    def solver(a):
        return rootfinder(lambda y: y.sin() - a, ONE, bounds=(-a, 1 + a))

    assert_same_derivatives(solver, torch.asin, [ONE / 2], modes)


def test_each_problem_has_its_own_bracket():
    turns = math.pi * torch.arange(4).double()
    each = vmap(lambda low: rootfinder(torch.cos, ONE, bounds=(low, low + 3)))(turns)
    assert_close(each, turns + math.pi / 2)
    y, status = rootfinder(
        torch.cos, turns, bounds=(turns, turns + 0.3 + turns / 4), batch_dims=1, return_status=True
    )
    assert status.converged.tolist() == [False, False, True, True]
    assert_close(y[2:], each[2:])


def test_a_derivative_stays_inside_too():
    fcn, a = guarded(lambda y, a: y * y - a, 2, 5), (4 * ONE).requires_grad_()
    assert torch.autograd.grad(rootfinder(fcn, ONE, (a,), bounds=(2, 5)), a)[0] == 0.25


def test_several_unknowns_and_open_ends_take_newtons_steps():
    def solver(a):
        fcn = guarded(lambda y: torch.stack([y[0] * y[1] - a, y[0].sqrt() - y[1]]), 0, math.inf)
        return rootfinder(fcn, ONE.new_tensor([90, 0.1]), bounds=(0, None))[1]

    assert_close(solver(8 * ONE), 2 * ONE)
    assert_close(grad(solver)(8 * ONE), ONE / 12)
    with pytest.raises(ConvergenceError):
        rootfinder(lambda y: y + 1, ONE, bounds=(0, None))
