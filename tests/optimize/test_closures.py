import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close

import nthgrad
from nthgrad import linalg
from nthgrad.optimize import equilibrium, minimize, rootfinder
from tests.derivatives import assert_same_derivatives, sequences

DOUBLE = torch.float64
ONES = torch.ones(2, dtype=DOUBLE)
A = torch.tensor([2.0, 3.0], dtype=DOUBLE)


def plain_derivatives(function):
    a = A.clone().requires_grad_()
    results = [function(a)]
    for _ in range(3):
        results += torch.autograd.grad(results[-1].square().sum(), a, create_graph=True)
    return results


def assert_is(function, reference):
    assert_close(plain_derivatives(function), plain_derivatives(reference))
    for modes in sequences(2):
        assert_same_derivatives(function, reference, [A], modes)
    batch = torch.stack([A, A + 1])
    assert_close(*(vmap(grad(lambda a, f=f: f(a).sum()))(batch) for f in (function, reference)))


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


def test_the_branch_at_the_root_decides():
    def solver(a):
        doubled = 2 * a
        return rootfinder(lambda y: y - 5 if y.sum() < 3 else y - doubled, ONES)

    assert_same_derivatives(solver, lambda a: 2 * a, [A], "r")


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


class OldProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        ctx.save_for_forward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, cotangent):
        x, y = ctx.saved_tensors
        return cotangent * y, cotangent * x

    @staticmethod
    def jvp(ctx, dx, dy):
        x, y = ctx.saved_tensors
        return dx * y + dy * x


class OnceProduct(OldProduct):
    backward = staticmethod(torch.autograd.function.once_differentiable(OldProduct.backward))


def test_an_old_style_function_works_with_params():
    def solver(a):
        return rootfinder(lambda y, a: OldProduct.apply(y, a) - 1, ONES, [a])

    assert_close(plain_derivatives(solver), plain_derivatives(torch.reciprocal))


def through_old_function(a):
    return rootfinder(lambda y: OldProduct.apply(y, a) - 1, ONES)


def through_transform(a):
    return rootfinder(lambda y: y - vmap(torch.sin)(a), ONES)


def through_grad(a):
    return rootfinder(lambda y: y - grad(lambda b: b.sin().sum())(a), ONES)


def test_a_captured_tensor_may_go_straight_into_a_function():
    assert_close(plain_derivatives(through_old_function), plain_derivatives(torch.reciprocal))
    with forward_ad.dual_level():
        root = through_old_function(forward_ad.make_dual(A, ONES))
        assert_close(forward_ad.unpack_dual(root).tangent, -(A**-2))


@pytest.mark.parametrize(
    "call",
    [
        lambda: through_transform(A.clone().requires_grad_()),
        lambda: through_grad(A.clone().requires_grad_()),
        lambda: torch.func.jacrev(through_transform)(A),
        lambda: torch.func.jacfwd(through_transform)(A),
        lambda: torch.func.jacrev(through_grad)(A),
        lambda: torch.func.jacfwd(through_grad)(A),
        lambda: vmap(through_transform)(A.expand(2, 2)),
    ],
)
def test_a_tensor_that_cannot_be_captured_raises(call):
    with pytest.raises(RuntimeError, match="Pass that tensor in params"):
        call()


def test_once_differentiable_has_a_second_derivative():
    a = A.clone().requires_grad_()
    y = rootfinder(lambda y, a: OnceProduct.apply(y, a) + y - 1, ONES, [a])
    (slope,) = torch.autograd.grad(y.sum(), a, create_graph=True)
    assert_close(slope, -((1 + A) ** -2))
    assert_close(torch.autograd.grad(slope.sum(), a)[0], 2 * (1 + A) ** -3)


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
