import math

import mpmath
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad.optimize import equilibrium, minimize, rootfinder
from tests.derivatives import assert_same_derivatives, sequences

DOUBLE = torch.float64
MIX = torch.tensor([[2.0, 0.5], [-0.3, 1.0]], dtype=DOUBLE)
ONES = torch.ones(2, dtype=DOUBLE)
A = torch.tensor([2.0, 3.0], dtype=DOUBLE)

# Each is the cube root. The mixing makes the Jacobian unsymmetric.
CUBE_ROOTS = {
    "root": lambda a, **kw: rootfinder(lambda y: MIX @ (y**3 - a), ONES, **kw),
    "params": lambda a, **kw: rootfinder(lambda y, a: MIX @ (y**3 - a), ONES, (a,), **kw),
    "equilibrium": lambda a, **kw: equilibrium(lambda y: y - 0.1 * MIX @ (y**3 - a), ONES, **kw),
    "minimum": lambda a, **kw: minimize(lambda y: (y**4 / 4 - a * y).sum(), ONES, **kw),
}
each_solver = pytest.mark.parametrize("solver", CUBE_ROOTS.values(), ids=CUBE_ROOTS)


def cube_root(a):
    return a ** (1 / 3)


@each_solver
@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.thinned
def test_every_mix_of_modes(solver, order):
    for modes in sequences(order):
        assert_same_derivatives(lambda a: solver(a, x_rtol=1e-14), cube_root, [A], modes)


def test_sixth_derivative_of_keplers_equation():
    e = torch.tensor(0.4, dtype=DOUBLE, requires_grad=True)
    value = rootfinder(lambda y: y - e * y.sin() - 1, torch.ones((), dtype=DOUBLE))
    with mpmath.workdps(40):
        for order in range(1, 7):
            (value,) = torch.autograd.grad(value, e, create_graph=True)
            anomaly = lambda e: mpmath.findroot(lambda y: y - e * mpmath.sin(y) - 1, 1)  # noqa: E731
            assert value.item() == pytest.approx(float(mpmath.diff(anomaly, 0.4, order)), rel=1e-11)


@each_solver
def test_gradcheck_with_batched_gradients(solver):
    a = A.clone().requires_grad_()
    batched = {"check_batched_grad": True}
    assert gradcheck(solver, a, check_forward_ad=True, check_batched_forward_grad=True, **batched)
    assert gradgradcheck(solver, a, check_fwd_over_rev=True, **batched)


@each_solver
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorised_jacobian_keeps_its_graph(solver, strategy):
    def slope(function):
        a = A.clone().requires_grad_()
        if strategy == "forward-mode":
            return torch.autograd.functional.jacobian(
                function, a, vectorize=True, strategy=strategy
            )
        jacobian = torch.autograd.functional.jacobian(function, a, True, vectorize=True)
        return torch.autograd.grad(jacobian.square().sum(), a)

    assert_close(slope(solver), slope(cube_root))


@each_solver
@pytest.mark.parametrize(
    "transform",
    [
        vmap,
        lambda f: vmap(f, 1),
        lambda f: vmap(hessian(f)),
        lambda f: vmap(jacrev(jacrev(f))),
        lambda f: jacfwd(jacfwd(vmap(f))),
        lambda f: grad(lambda a: vmap(vmap(f))(torch.stack([a, 2 * a, 3 * a])).square().sum()),
    ],
)
def test_transforms(solver, transform):
    batch = torch.stack([A, 1.5 * A])
    assert_close(transform(solver)(batch), transform(cube_root)(batch))


@each_solver
def test_plain_forward_mode_builds_no_graph(solver):
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(solver(forward_ad.make_dual(A, ONES))).tangent
    assert_close(tangent, A ** (-2 / 3) / 3)
    assert not tangent.requires_grad


@pytest.mark.parametrize("modes", ["r", "f", "rf", "fr", "rrr", "ffrf"])
def test_complex_roots_need_not_be_holomorphic(modes):
    def solver(a, b):
        return rootfinder(lambda z: (3 * z + b * z.conj()) ** 2 - a, torch.ones_like(a))

    def closed_form(a, b):
        return (3 * a.sqrt() - b * a.sqrt().conj()) / (9 - b * b.conj())

    inputs = torch.tensor([[2 + 1j, 3 - 1j], [0.5j, 1 - 0.2j]], dtype=torch.complex128)
    assert_same_derivatives(solver, closed_form, inputs, modes)


def test_complex_minimum():
    a = torch.tensor([1 + 2j, -3j], dtype=torch.complex128)

    def solver(a):
        return minimize(lambda z: torch.vdot(z * a - 1, z * a - 1).real, torch.zeros_like(a))

    assert_same_derivatives(solver, torch.reciprocal, [a], "rf")


@pytest.mark.parametrize("method", [None, "dense", "gmres", "bicgstab"])
@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_a_large_equilibrium_matches_unrolling(method, dtype):
    W, x = torch.randn(30, 30, dtype=dtype) / math.sqrt(50), torch.randn(10, 30, dtype=dtype)

    def solved(W):
        options = {"derivative_options": {"method": method}}
        if dtype == DOUBLE:  # The default for a large equilibrium is only 3e-8.
            options["x_rtol"] = 1e-10
            options["derivative_options"] |= {} if method == "dense" else {"rtol": 1e-10}
        return equilibrium(lambda z: torch.tanh(z @ W + x), torch.zeros_like(x), **options)

    def unrolled(W):
        z = x
        for _ in range(120):
            z = torch.tanh(z @ W + x)
        return z

    def curvature(function):
        return torch.func.jvp(grad(lambda W: function(W).sin().sum()), (W,), (W.T,))[1]

    expected = curvature(unrolled)
    tolerance = (1e-4 if dtype == torch.float32 else 1e-8) * expected.abs().max()
    assert_close(curvature(solved), expected, rtol=0, atol=tolerance)


def test_separate_problems_along_batch_dims():
    a = torch.logspace(-30, 30, 1000, dtype=DOUBLE).reshape(10, 100)

    def solver(a):
        return rootfinder(lambda y: y.sinh() - a, a.asinh().detach() * 0.9, batch_dims=2)

    assert_close(solver(a), a.asinh(), rtol=1e-14, atol=0)
    assert_close(grad(lambda a: solver(a).sum())(a), (1 + a**2).rsqrt(), rtol=1e-13, atol=0)


def test_a_linear_system_with_a_zero_diagonal():
    def residual(x, r):
        a, b, c, d, e, f = x
        return torch.stack([a - b - r * d, e + f, a - b - 1, c + d, c + e, b])

    def solver(r):
        return rootfinder(residual, torch.zeros(6, dtype=DOUBLE), [r])

    r = torch.tensor(1.0, dtype=DOUBLE)
    assert solver(r).tolist() == pytest.approx([1, 0, -1, 1, 1, -1])
    assert jacrev(solver)(r).tolist() == pytest.approx([0, 0, 1, -1, -1, 1])


def test_the_start_has_no_derivative_and_is_left_alone():
    start = ONES.clone().requires_grad_()
    assert not rootfinder(lambda y: y**3 - A, start).requires_grad
    rootfinder(lambda y: y - 1, ONES).add_(1)
    assert ONES.tolist() == [1, 1]


def test_a_nan_cotangent_spreads_within_its_problem():
    a = A.clone().requires_grad_()
    rootfinder(lambda y: y - 2 * a, ONES, batch_dims=1).backward(ONES.new_tensor([math.nan, 1]))
    assert_close(a.grad, ONES.new_tensor([math.nan, 2]), equal_nan=True)


@each_solver
def test_inference_mode(solver):
    with torch.inference_mode():
        assert_close(solver(A * 2), cube_root(A * 2))


def test_checkpointing():
    a = A.clone().requires_grad_()
    torch.utils.checkpoint.checkpoint(CUBE_ROOTS["root"], a, use_reentrant=False).sum().backward()
    assert_close(a.grad, A ** (-2 / 3) / 3)


@each_solver
def test_compile_breaks_the_graph(solver):
    a = A.clone().requires_grad_()
    torch.compile(lambda a: (solver(a * a) ** 3).sum(), backend="aot_eager")(a).backward()
    assert_close(a.grad, 2 * A)
