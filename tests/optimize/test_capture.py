"""A solver finds the tensors that its function uses."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close

import nthgrad
from nthgrad import linalg
from nthgrad.optimize import equilibrium, minimize, rootfinder
from tests.derivatives import assert_same_derivatives
from tests.optimize.closures import (
    DOUBLE,
    ONES,
    A,
    assert_is,
    plain_derivatives,
)


class Holder:
    def __init__(self, a):
        self.nested = {"a": [a]}

    def residual(self, y):
        return y * y - self.nested["a"][0]


def with_autograd(y, a, prepare=lambda y: y):
    with torch.enable_grad():
        y = prepare(y)
        return torch.autograd.grad((y**3 / 3 - a * y).sum(), y)[0]


def start_tracking(y):
    y = y.detach().clone()
    y.requires_grad = True
    return y


SQUARE_ROOTS = {
    "method": lambda a: rootfinder(Holder(a).residual, ONES),
    "partial": lambda a: rootfinder(functools.partial(lambda y, a: y * y - a, a=a), ONES),
    "nested params": lambda a: rootfinder(lambda y, p, k: y**k - p["a"], ONES, ({"a": a}, 2)),
    "parameter and closure": lambda a: rootfinder(lambda y, b: 2 * y * y - a - b, ONES, [a]),
    "dependent tensors": lambda a: (lambda b: rootfinder(lambda y: y * y + a - b, ONES))(2 * a),
    "start in the closure": lambda a: rootfinder(lambda y: y * y - a, a),
    "keyword and list": lambda a: rootfinder(
        lambda y: torch.sub(y * y, other=torch.cat([a])), ONES
    ),
    "from_numpy": lambda a: rootfinder(lambda y: y * y * torch.from_numpy(np.ones(2)) - a, ONES),
    "autograd": lambda a: rootfinder(lambda y: with_autograd(y, a), ONES),
    "requires_grad_": lambda a: rootfinder(with_autograd, ONES, (a, torch.Tensor.requires_grad_)),
    "detached leaf": lambda a: rootfinder(with_autograd, ONES, (a, start_tracking)),
    "func.grad": lambda a: rootfinder(grad(lambda y: (y**3 / 3 - a * y).sum()), ONES),
    "inner root": lambda a: rootfinder(lambda y: rootfinder(lambda z: z**3 - y**6, ONES) - a, ONES),
    "inner minimum": lambda a: rootfinder(
        lambda y: minimize(lambda z: (y * z * z / 2 - a * z).sum(), ONES) - y, ONES
    ),
    "inner solve": lambda a: equilibrium(lambda y: (y + linalg.solve(y.diag(), a)) / 2, ONES),
    "inner eigenvalue": lambda a: rootfinder(
        lambda y: linalg.symeig((y * y - a + A).diag())[0] - A, A.sqrt()
    ),
}


@pytest.mark.parametrize("solver", SQUARE_ROOTS.values(), ids=SQUARE_ROOTS)
@pytest.mark.thinned
def test_every_tensor_gets_its_derivatives(solver):
    assert_is(solver, torch.sqrt)


def test_our_own_kernels_inside():
    image = torch.linspace(-1, 1, 16, dtype=DOUBLE).reshape(1, 1, 4, 4)

    def solver(sample, image):
        def residual(p):
            return p - 0.2 * sample(image, p.reshape(1, 1, 1, 2), align_corners=True).sum() - 0.1

        return rootfinder(residual, 0 * ONES)

    ours, theirs = (functools.partial(solver, f) for f in (nthgrad.grid_sample, F.grid_sample))
    assert_close(*(torch.autograd.functional.jacobian(f, image) for f in (ours, theirs)))
    assert torch.autograd.gradgradcheck(ours, image.requires_grad_(), check_fwd_over_rev=True)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2, dtype=DOUBLE)

    def forward(self, x):
        return equilibrium(lambda z: self.linear(z) / 2 + x, x * 0)


def test_modules_also_under_functional_call():
    def closed_form(weight, bias):
        return torch.linalg.inv(torch.eye(2) - weight / 2) @ (bias / 2 + A)

    layer = Layer()
    own = list(layer.parameters())
    expected = torch.autograd.grad(closed_form(*own).sum(), own)
    assert_close(torch.autograd.grad(layer(A).sum(), own), expected)
    copies = {name: value.detach().requires_grad_() for name, value in layer.named_parameters()}
    functional_call(layer, copies, (A,)).sum().backward()
    assert_close([copy.grad for copy in copies.values()], list(expected))
    assert all(value.grad is None for value in own)


def test_functional_call_may_lend_another_dtype():
    class Scaled(torch.nn.Linear):
        def forward(self, y0):
            return rootfinder(lambda y: y * self.bias - 1, y0)

    bias = torch.tensor([2.0], dtype=torch.float64, requires_grad=True)
    layer = Scaled(1, 1, dtype=torch.float32)
    functional_call(layer, {"bias": bias}, (torch.ones_like(bias),)).backward()
    assert_close(bias.grad, -(bias**-2))


@pytest.mark.parametrize("size", [3, 300])
def test_an_equilibrium_of_a_function_that_ignores_y(size):
    def fixed(a):
        return equilibrium(lambda y: a.sin(), torch.zeros_like(a)).sum()

    a = torch.linspace(0, 1, size, dtype=torch.float64)
    _, product = torch.func.jvp(torch.func.grad(fixed), (a,), (torch.ones_like(a),))
    assert_close(product, -a.sin())


def test_the_branch_at_the_root_decides():
    def solver(a):
        doubled = 2 * a
        return rootfinder(lambda y: y - 5 if y.sum() < 3 else y - doubled, ONES)

    assert_same_derivatives(solver, lambda a: 2 * a, [A], "r")


def test_a_captured_tensor_may_be_differentiated_inside():
    def solver(a):
        x = A.clone().requires_grad_()
        return rootfinder(lambda y: torch.autograd.grad((y * x * x).sum(), x)[0] - a, ONES)

    assert_close(plain_derivatives(solver), plain_derivatives(lambda a: a / (2 * A)))


def test_a_sparse_matrix_in_the_closure():
    matrix = torch.tensor([[2.0, 1.0], [0.0, 3.0]], dtype=DOUBLE)
    sparse = matrix.to_sparse()
    results = plain_derivatives(lambda a: rootfinder(lambda y: sparse @ y - a, ONES))
    assert_close(results, plain_derivatives(lambda a: matrix.inverse() @ a))


def test_a_slope_that_goes_around_autograd_is_noticed():
    a = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    y = rootfinder(lambda y: 2 * y + math.exp(y) - a, torch.zeros_like(a))
    assert (2 * y + y.exp()).item() == pytest.approx(2)
    with pytest.raises(RuntimeError, match="around autograd"):
        y.backward()
    with pytest.raises(ValueError, match="around autograd"):
        minimize(lambda y: (y - a) ** 2 + math.sin(y) / 9, torch.zeros_like(a))


def test_a_compiled_function_runs_as_it_is_written():
    def never(*_):
        raise AssertionError

    a = torch.tensor(4.0, dtype=torch.float64, requires_grad=True)
    y = rootfinder(torch.compile(lambda y: y * y - a, backend=never), torch.ones_like(a))
    (slope,) = torch.autograd.grad(y, a, create_graph=True)
    assert torch.autograd.grad(slope, a)[0].item() == pytest.approx(-1 / 32)
