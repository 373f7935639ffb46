"""A solve that reports success has solved each equation, and a minimum is one."""

import pytest
import torch
from torch.func import grad, jacfwd, jvp
from torch.testing import assert_close

from nthgrad.optimize import ConvergenceError, SingularError, equilibrium, minimize, rootfinder

DOUBLE = torch.float64
ONE = torch.ones(1, dtype=DOUBLE)
DESCENTS = [None, "newton", "lbfgs", "gd", "adam"]


def weights(size, first, dtype=torch.float32):
    return torch.tensor([first] + [1] * (size - 1), dtype=dtype)


@pytest.mark.parametrize("method", [*DESCENTS, "broyden1", "anderson"])
@pytest.mark.parametrize("size", [2, 101, 300])
def test_a_light_unknown_is_not_hidden(method, size):
    w = weights(size, 1e-6)
    y = minimize(lambda y: (w * (y - 1) ** 2).sum(), torch.zeros(size), method=method)
    assert_close(y, torch.ones(size), rtol=2e-4, atol=0)


@pytest.mark.parametrize("method", [None, "broyden1", "broyden2", "linearmixing", "anderson"])
def test_a_small_unknown_is_found_to_its_own_digits(method):
    a = weights(5, 1e-11, DOUBLE)
    y = rootfinder(lambda y: (y / a) ** 3 * a + y - 10 * a, 3 * a, method=method)
    assert_close(y / a, 2 * torch.ones_like(a))


def test_a_function_outside_autograd_has_each_equation_solved():
    w = weights(4, 1e-12, DOUBLE)
    y = rootfinder(lambda y: w * (y.detach() - 1), 0 * w, method="broyden1")
    assert_close(y, torch.ones_like(w))


@pytest.mark.parametrize("later", [None, "gmres", "bicgstab", "cg"])
def test_a_light_equation_has_its_tangent(later):
    w, a = weights(300, 1e-6), torch.ones(300)

    def solution(a):
        return rootfinder(lambda y: w * (y - a), 0 * w, derivative_options={"method": later})

    assert_close(jvp(solution, (a,), (a,)), (a, a), rtol=2e-4, atol=0)


def test_a_light_equation_without_a_root_raises():
    with pytest.raises(ConvergenceError):
        rootfinder(lambda y: torch.stack([y[0] - 1, 1e-14 * (y[1] ** 2 + 1)]), ONE.repeat(2) / 2)


@pytest.mark.parametrize("options", [{}, {"f_tol": 1e-9}])
@pytest.mark.parametrize("method", DESCENTS)
def test_a_maximum_is_left(method, options):
    y = minimize(lambda y: ((y * y - 1) ** 2).sum(), 0 * ONE, method=method, **options)
    assert_close(y.abs(), ONE)


def test_a_stationary_point_suits_the_root_finders():
    assert minimize(lambda y: ((y * y - 1) ** 2).sum(), 0 * ONE, method="broyden1") == 0


@pytest.mark.parametrize(("size", "factors"), [(4, 2), (3, 3), (80, 2)])
def test_a_factorisation_from_zeros(size, factors):
    torch.manual_seed(0)
    left, right = torch.randn(2, size, 2, dtype=DOUBLE)
    target = left @ right.T

    def error(y):
        product = y[0] @ y[1].T if factors == 2 else y[0] @ y[2, :2] @ y[1].T
        return (product - target).square().sum()

    assert error(minimize(error, torch.zeros(factors, size, 2, dtype=DOUBLE))) < 1e-12


def test_a_saddle_is_left_without_second_derivatives():
    class Well(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            ctx.save_for_backward(y)
            return (y * y - 1).square().sum()

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, cotangent):
            (y,) = ctx.saved_tensors
            return cotangent * 4 * y * (y * y - 1)

    assert_close(minimize(Well.apply, 0 * ONE, method="lbfgs").abs(), ONE)


@pytest.mark.parametrize("method", [None, "lbfgs"])
@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize(
    "objective", [lambda y: -y.log(), lambda y: (-y).exp(), lambda y: y**3, lambda y: 1 / y]
)
def test_no_minimum_raises(objective, dtype, method):
    with pytest.raises(ConvergenceError):
        minimize(lambda y: objective(y).sum(), ONE.to(dtype), method=method)


def test_a_function_that_only_rounds_to_zero_has_no_root():
    with pytest.raises(ConvergenceError):
        rootfinder(lambda y: 1 - y.tanh(), ONE)


def test_a_floor_that_is_truly_flat_is_a_minimum():
    assert minimize(lambda y: (3 - y).relu().square().sum(), ONE) >= 3 - 1e-9


@pytest.mark.parametrize("function", [lambda y: y.exp() - 1, lambda y: (y + 1e3).sqrt() - 1e3**0.5])
def test_a_root_at_zero_among_terms_that_cancel(function):
    assert rootfinder(function, ONE).abs() < 1e-12


@pytest.mark.parametrize("derivative", [grad, jacfwd])
@pytest.mark.parametrize("later", [None, "dense", "gmres", "bicgstab"])
@pytest.mark.parametrize(
    "residual",
    [
        lambda y, a: y**3 - a**3,
        lambda y, a: (y - 0.3) ** 2 - a,
        lambda y, a: y.cos() - 1 + a,
        lambda y, a: y**3 - 6 * y * y + 12 * y - 8 - a,
    ],
)
def test_a_multiple_root_has_no_slope(residual, later, derivative):
    def solution(a):
        return rootfinder(lambda y: residual(y, a), ONE, derivative_options={"method": later})[0]

    with pytest.raises(SingularError):
        derivative(solution)(0 * ONE[0])


def test_a_kink_at_the_root_is_not_singular():
    def solution(a):
        return rootfinder(lambda y: y + 3 * y.relu() - a, ONE, method="broyden1").sum()

    assert grad(solution)(0 * ONE).item() in (1, 0.25)


def test_a_singular_problem_may_be_left_out_of_the_loss():
    a = torch.tensor([0.0, 2.0], dtype=DOUBLE, requires_grad=True)
    y = rootfinder(lambda y: y**3 - a**3, ONE.repeat(2), batch_dims=1)
    assert_close(torch.autograd.grad(y[1], a)[0], a.new_tensor([0, 1]))


def test_the_default_equilibrium_follows_plain_iteration_through_training():
    torch.manual_seed(0)
    layer, u = torch.nn.Linear(48, 48, bias=False), torch.randn(128, 48)
    target, optimiser = torch.randn(128, 48), torch.optim.Adam(layer.parameters(), 1e-2)
    compared = 0
    for _ in range(40):
        with torch.no_grad():
            plain = torch.zeros_like(u)
            for _ in range(400):
                plain = torch.tanh(layer(plain) + u)
            if (torch.tanh(layer(plain) + u) - plain).abs().max() > 1e-6:
                break
        z = equilibrium(lambda z: torch.tanh(layer(z) + u), torch.zeros_like(u))
        assert_close(torch.tanh(layer(z) + u), z, rtol=0, atol=1e-4)
        optimiser.zero_grad()
        (z - 3 * target).square().mean().backward()
        optimiser.step()
        compared += 1
    assert compared >= 8


def test_plain_iteration_succeeds_where_the_others_get_lost():
    def creeping(y):
        return y - 0.02 * y.sign() * y.abs().clamp(max=1) * (1.1 + (40 * y).sin())

    assert equilibrium(lambda y: 1 + creeping(y.detach() - 1), 9 * ONE).item() == pytest.approx(1)


@pytest.mark.parametrize("method", [None, "lbfgs", "gd"])
def test_a_slope_with_no_bottom_is_refused_soon(method):
    calls = []

    def slope(y):
        calls.append(None)
        return -4e6 * y.sum()

    with pytest.raises(ConvergenceError):
        minimize(slope, torch.full((1,), 1e-5, dtype=torch.float64), method=method)
    assert len(calls) < 10_000


@pytest.mark.parametrize(("dtype", "weight"), [(torch.float32, 1e-8), (torch.float64, 1e-14)])
@pytest.mark.parametrize(
    "level",
    [lambda y: y.relu() - 1, lambda y: y.clamp(-2, 2) - 1, lambda y: (9 * y).tanh() - 0.5],
    ids=["relu", "clamp", "tanh"],
)
def test_a_light_equation_on_a_level_stretch_is_not_taken_for_solved(level, dtype, weight):
    def equations(y):
        return torch.stack([y[0] + 0.1 * y[0] ** 3 - 1, weight * level(y[1])])

    start = torch.tensor([0, -7], dtype=dtype)
    y, status = rootfinder(equations, start, method="broyden1", return_status=True, maxiter=60)
    assert status.converged == (level(y[1]).abs() < 1e-4)


@pytest.mark.parametrize(("options", "bound"), [({"rtol": 1e-3}, 2e-2), ({"atol": 1e-3}, 1e-3)])
def test_a_roots_tolerance_bounds_its_error(options, bound):
    def solve(**more):
        return rootfinder(
            lambda y: y - 20,
            torch.zeros(()).double(),
            method="linearmixing",
            alpha=-0.5,
            return_status=True,
            **more,
        )

    y, status = solve(**options)
    assert bound / 10 < abs(y - 20) <= bound
    assert status.iterations < solve()[1].iterations


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_makes_no_fixed_point(dtype):
    with pytest.raises(ConvergenceError):
        equilibrium(
            lambda y: y.relu() + 1 / (1 + y * y) + 1, torch.zeros(1, dtype=dtype), maxiter=400
        )
    with pytest.raises(ConvergenceError):
        equilibrium(
            lambda y: torch.nn.functional.softplus(y) + 1, torch.zeros(1, dtype=dtype), maxiter=400
        )


def test_a_minimum_at_a_kink_is_given_up_soon():
    with pytest.raises(ConvergenceError, match="must be smooth") as raised:
        minimize(lambda y: (y - 1) ** 2 / 2 + 2 * y.abs(), torch.tensor(3.0, dtype=torch.float64))
    assert raised.value.status.iterations < 100


@pytest.mark.parametrize("method", [None, "broyden1", "anderson"])
def test_a_jump_across_zero_is_no_root(method):
    def stepped(y):
        return y - 1 + torch.where(y > 1, 0.5, -0.4)

    with pytest.raises(ConvergenceError):
        rootfinder(stepped, 3 * ONE, method=method, maxiter=300)
    with pytest.raises(ConvergenceError):
        equilibrium(lambda y: y - stepped(y), 3 * ONE, method=method, maxiter=300)
