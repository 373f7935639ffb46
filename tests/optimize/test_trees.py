"""Unknowns, bounds and residuals in dicts, tuples and lists, and complex fits."""

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.func import functional_call, vmap
from torch.testing import assert_close

from nthgrad import linalg
from nthgrad.optimize import equilibrium, least_squares, minimize, rootfinder
from tests.derivatives import assert_same_derivatives

A = torch.tensor([2.0, 3.0], dtype=torch.float64)
START = {"root": torch.ones_like(A), "rest": (A[0], [torch.ones(1, 1, dtype=A.dtype)])}


def equations(y, a):
    total, (square,) = y["rest"]
    return {"rest": (total - y["root"].sum(), [square - total**2]), "root": y["root"] ** 2 - a}


def leaves(y):
    return y["root"], y["rest"][0], y["rest"][1][0]


def by_steps(y, a):
    total = y["root"].sum()
    return {"root": (y["root"] + a / y["root"]) / 2, "rest": (total, [total.view(1, 1) ** 2])}


SOLVERS = {
    "root": lambda a: rootfinder(equations, START, (a,)),
    "fixed point": lambda a: equilibrium(by_steps, START, (a,), method="newton"),
    "fit": lambda a: least_squares(equations, START, (a,)),
    "minimum": lambda a: minimize(
        lambda y: sum(r.square().sum() for r in leaves(equations(y, a))), START, bounds=(0, None)
    ),
}


def exact(a):
    return a.sqrt(), a.sqrt().sum(), a.sqrt().sum().view(1, 1) ** 2


@pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
def test_nested_unknowns(solver):
    assert_same_derivatives(lambda a: leaves(solver(a)), exact, [A], "rf")
    both = torch.stack([A, 2 * A])
    assert_close(leaves(vmap(solver)(both)), vmap(exact)(both))


def test_each_tensor_has_its_own_bounds_and_problems():
    limit = torch.tensor(2.5, dtype=A.dtype, requires_grad=True)
    y, status = minimize(
        lambda y: (y["a"] - A) ** 2 + (y["b"] + A[:, None]).square().sum(-1),
        {"a": 0 * A, "b": A.new_zeros(2, 3)},
        bounds=({"b": [-9, -1, -9], "a": None}, limit),
        batch_dims=1,
        return_status=True,
    )
    assert status.converged.tolist() == [True, True]
    assert_close(y, {"a": A.clamp(max=2.5), "b": -A.new_tensor([[2, 1, 2], [3, 1, 3]])})
    assert torch.autograd.grad(y["a"].sum(), limit)[0] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rootfinder(lambda y: y, {}), "y0 must hold tensors of one precision, got none"),
        (lambda: rootfinder(lambda y: y, [A, 1.0]), "y0 must be a tensor"),
        (lambda: rootfinder(lambda y: y, [A, A.float()]), "one precision"),
        (
            lambda: rootfinder(lambda y: y[:1], [A, A]),
            r"form of y0, a list with the entries .0, 1.",
        ),
        (lambda: rootfinder(lambda y: y[::-1], [A, A[0]]), "shapes and dtypes of y0"),
        (lambda: rootfinder(lambda y: y, [A, A[0]], batch_dims=1), "share their first 1 axes"),
        (lambda: minimize(sum, {"a": A}, bounds=({"b": 0}, 1)), "bounds must have the form of y0"),
    ],
)
def test_bad_trees(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


OMEGA = torch.logspace(-1, 1, 15, dtype=torch.float64)
SEEN = (2 - 1j) / (1 + 0.7j * OMEGA) + (9j * OMEGA).exp() / 20 + (OMEGA == 1)


@pytest.mark.parametrize("loss", ["linear", "cauchy"])
def test_a_complex_gain_beside_a_real_time(loss):
    def cost(p):
        z = np.abs((p[0] + 1j * p[1]) / (1 + 1j * p[2] * OMEGA.numpy()) - SEEN.numpy()) ** 2
        return (z if loss == "linear" else np.log1p(z / 0.01)).sum()

    start = {"gain": SEEN[0], "time": OMEGA[7]}
    y = least_squares(
        lambda y: y["gain"] / (1 + 1j * y["time"] * OMEGA) - SEEN, start, loss=loss, f_scale=0.1
    )
    best = scipy.optimize.minimize(cost, [2, -1, 0.7], method="Nelder-Mead", tol=1e-12).x
    assert [y["gain"].real, y["gain"].imag, y["time"]] == pytest.approx(best, 1e-6)


@pytest.mark.parametrize("modes", ["f", "rr"])
def test_a_complex_linear_fit_has_the_derivatives_of_its_formula(modes):
    def basis(time):
        return torch.stack([1 / (1 + 1j * time * OMEGA), 1j * OMEGA], -1)

    def formula(time, seen):
        return (basis(time).mH @ basis(time)).inverse() @ basis(time).mH @ seen

    def fit(time, seen):
        return least_squares(lambda y: basis(time) @ y - seen, 0 * SEEN[:2])

    assert_same_derivatives(fit, formula, [OMEGA[6], SEEN], modes)


def test_the_hessian_in_a_models_parameters():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1))
    weights = dict(model.double().named_parameters())

    def loss(weights):
        return functional_call(model, weights, A).square().sum()

    blocks = torch.func.hessian(loss)(weights)
    rows = [
        torch.cat([block.reshape(weights[name].numel(), -1) for block in row.values()], 1)
        for name, row in blocks.items()
    ]
    (hessian,) = linalg.hess(loss, [weights])
    assert_close(hessian.fullmatrix(), torch.cat(rows))
    swap = linalg.jac(lambda pair: (pair[1], 2 * pair[0]), [(A, A[0])], 0)
    assert swap.fullmatrix().tolist() == [[0, 0, 1], [2, 0, 0], [0, 2, 0]]
