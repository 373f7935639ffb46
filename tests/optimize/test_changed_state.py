"""Functions that change, write in place or keep things between calls."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nthgrad import linalg
from nthgrad.optimize import equilibrium, minimize, rootfinder
from tests.optimize.closures import (
    DOUBLE,
    ONES,
    A,
    OldProduct,
    assert_is,
    plain_derivatives,
)


def test_a_loop_may_rebind_what_the_function_captured():
    def implicit_steps(rate):
        older = old = ONES
        for _ in range(3):
            new = rootfinder(lambda y: 3 * y - 4 * old + older + rate * y, old)  # noqa: B023
            older, old = old, new
        return old

    def explicit_steps(rate):
        older = old = ONES
        for _ in range(3):
            older, old = old, (4 * old - older) / (3 + rate)
        return old

    assert_is(implicit_steps, explicit_steps)


def test_a_loop_around_nested_solvers():
    def steps(a):
        old = a
        for _ in range(2):
            old = rootfinder(lambda y: rootfinder(lambda z: z * old - y, ONES) - a, ONES)  # noqa: B023
        return old

    assert_is(steps, lambda a: a**3)


@pytest.mark.on_tensors
def test_a_changed_number_raises_even_where_the_residual_is_the_same():
    a = torch.zeros(2, dtype=DOUBLE, requires_grad=True)
    roots = [rootfinder(lambda y: y - a[index], ONES) for index in range(2)]  # noqa: B023
    with pytest.raises(RuntimeError, match=r"has changed.*from 0 to 1.*params"):
        roots[0].sum().backward()


@pytest.mark.parametrize("make", [torch.tensor, torch.as_tensor, torch.from_numpy])
@pytest.mark.on_tensors
def test_a_changed_array_raises_even_where_the_residual_is_the_same(make):
    a = torch.zeros(2, dtype=DOUBLE, requires_grad=True)
    arrays = np.array([[1.0, 1e-7], [1.0, 3e-7]])
    roots = [rootfinder(lambda y: y - a * make(c), ONES) for c in arrays]  # noqa: B023
    assert torch.autograd.grad(roots[1].sum(), a)[0].tolist() == [1, 3e-7]
    with pytest.raises(RuntimeError, match=r"has changed.*array"):
        roots[0].sum().backward()


@pytest.mark.on_tensors
def test_a_changed_operation_raises_even_where_the_residual_is_the_same():
    a = torch.zeros(2, dtype=DOUBLE, requires_grad=True)
    roots = [rootfinder(lambda y: y - g(a), ONES) for g in (torch.sin, torch.square)]  # noqa: B023
    with pytest.raises(RuntimeError, match="square in place of sin"):
        roots[0].sum().backward()


def test_a_changed_matrix_function_or_operator_raises():
    M = A.diag().requires_grad_()
    results = [linalg.matrix_function(M, lambda x: g(x)) for g in (torch.sin, torch.exp)]  # noqa: B023
    assert_close(torch.autograd.grad(results[1].trace(), M)[0], A.exp().diag())
    for k in (1, 2):
        product = lambda x: x + k * (M - M.detach()) @ x  # noqa: B023, E731
        operator = linalg.LinearOperator.from_function(product, (2, 2), dtype=DOUBLE)
        results.append(linalg.solve(operator, ONES, method="gmres"))
    for result in results[::2]:
        with pytest.raises(RuntimeError, match="has changed"):
            result.sum().backward()


def test_random_numbers_raise():
    a = A.clone().requires_grad_()
    y = rootfinder(lambda y: y - a + 1e-7 * torch.randn_like(y), ONES, f_tol=1e-5)
    with pytest.raises(RuntimeError, match="free of randomness"):
        y.sum().backward()


def test_two_variables_may_come_to_name_one_tensor():
    def solver(a):
        first, second = a, a * a
        y = rootfinder(lambda y: y - first - 2 * second, ONES)
        first = second = ONES
        return y

    assert_is(solver, lambda a: a + 2 * a * a)


class Bookkeeper(nn.Module):
    """Counts its calls, logs every other one, and keeps the best point so far."""

    def __init__(self, a):
        super().__init__()
        self.a, self.log, self.best = a, [], torch.tensor(torch.inf)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("last", torch.zeros(2, dtype=DOUBLE))

    def forward(self, y):
        self.calls += 1
        value = ((y - self.a) ** 2).sum()
        if self.calls % 2:
            self.log.append((y.norm().item(), self.a.sum().item()))
        if value < self.best:
            self.best = value.detach()
        self.last[:] = y.detach()
        return value


def test_logging_and_counting_are_no_change():
    a = A.clone().requires_grad_()
    objective = Bookkeeper(a)
    y = minimize(objective, ONES)
    assert_close(objective.last, A)
    for _ in range(2):
        assert_close(torch.autograd.grad(y.sum(), a, retain_graph=True)[0], ONES)
    assert objective.calls >= 2 * len(objective.log) - 1 > 2


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_normalisation_keeps_its_own_books(wrap):
    layer = nn.Linear(2, 2, bias=False, dtype=DOUBLE)
    layer.weight.data = torch.tensor([[0.1, 0], [0, 4]], dtype=DOUBLE)
    layer, a = wrap(layer), A.clone().requires_grad_()
    y = equilibrium(lambda y: layer(y) / 2 + a, 0 * A)
    assert_close(torch.autograd.grad(y.sum(), a)[0], a.new_tensor([1 / (1 - 0.0125), 2]))


def test_writes_that_the_start_hides_still_raise():
    a = A.clone()
    with pytest.raises(RuntimeError, match="overwrites a tensor that it also reads"):
        rootfinder(lambda y: y * a.mul_(2) - 1, 0 * A)
    assert_close(a, A)


def through_a_buffer(y, a, buffer):
    return buffer.copy_(y * y).sub_(a)


IN_PLACE = {
    "argument": lambda a, y0: rootfinder(lambda y: y.pow_(2).sub_(a), y0),
    "fixed point": lambda a, y0: equilibrium(lambda y: y.add_(a / y.clone()).div_(2), y0),
    "objective": lambda a, y0: minimize(lambda y: (-3 * a * y.clone() + y.pow_(3)).sum(), y0),
    "parameter": lambda a, y0: rootfinder(
        lambda y, b: y * y - a - b.relu_(), y0, [y0.neg_()]
    ).abs(),
    "captured": lambda a, y0: rootfinder(lambda y: y * y - a * y0.clamp_(max=0).exp(), ONES),
    "a view": lambda a, y0: rootfinder(lambda y: y * y - a - y0[0].zero_() - 0 * y0, ONES),
    "scratch": lambda a, y0: rootfinder(lambda y: through_a_buffer(y, a, y0), ONES),
    "own array": lambda a, y0: rootfinder(
        lambda y: y * y - a * torch.from_numpy(np.zeros(2)).add_(1), y0
    ),
    "operator": lambda a, y0: linalg.solve(
        linalg.LinearOperator.from_function(
            lambda x: x.mul_(2), (2, 2), dtype=DOUBLE, device=y0.device
        ),
        2 * a.sqrt() * y0,
        method="gmres",
    ),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_function_may_work_in_place(name):
    def solver(a):
        y0 = ONES.clone()
        result = IN_PLACE[name](a, y0)
        assert y0.abs().tolist() == [1, 1]
        return result

    assert_close(plain_derivatives(solver), plain_derivatives(torch.sqrt))
    with torch.no_grad():
        assert_close(solver(A), A.sqrt())


@pytest.mark.parametrize("method", ["newton", "broyden1", "anderson"])
def test_a_function_that_feeds_on_its_own_writes_raises(method):
    a = A.clone()
    for function, params in [(lambda y: y - a.mul_(2), []), (lambda y, b: y - b.mul_(2), [a])]:
        with pytest.raises(RuntimeError, match="overwrites a tensor that it also reads"):
            rootfinder(function, ONES, params, method=method)
    assert_close(a, A)


def test_a_rebound_constant_inside_an_old_style_function_is_the_one_of_its_solve():
    a = torch.zeros(2, dtype=DOUBLE, requires_grad=True)
    roots = [rootfinder(lambda y: OldProduct.apply(y, c) - a, ONES) for c in (A, 2 * A)]  # noqa: B023
    roots[0].sum().backward()
    assert_close(a.grad, 1 / A)


@pytest.mark.on_tensors
def test_other_changed_state_raises():
    a, activation = A.clone().requires_grad_(), [torch.sin]
    y = rootfinder(lambda y: activation[0](y) + 2 * y - a, ONES)
    activation[0] = torch.cos
    with pytest.raises(RuntimeError, match="has changed"):
        y.sum().backward()


def test_a_function_may_start_an_inner_solve_from_its_last_result():
    def solver(a):
        last = [ONES]

        def residual(y):
            last[0] = rootfinder(lambda z: z - y * y, last[0])
            return last[0] - a

        return rootfinder(residual, ONES)

    assert_close(plain_derivatives(solver), plain_derivatives(torch.sqrt))


def test_a_function_that_computes_with_its_last_argument_is_told_so():
    a, seen = A.clone().requires_grad_(), [ONES]

    def objective(y):
        seen.append(y)
        return (y - a + 0 * seen[-2]).square().sum()

    with pytest.raises(RuntimeError, match="kept from an earlier call"):
        minimize(objective, ONES)
