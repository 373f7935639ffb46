"""Solutions at which the Jacobian or the Hessian is singular, where rounding decides the path."""

import pytest
import torch

from nthgrad.optimize import SingularError, minimize, rootfinder
from tests.optimize import mgh

POWELL = mgh.SYSTEMS["Powell singular"]
START = POWELL.x0()
# A reflection, which spreads the singular directions over all the unknowns.
MIX = torch.eye(4, dtype=torch.float64) - torch.outer(*[torch.arange(1.0, 5).double()] * 2) / 15
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def solve_nearby(solver, function, start, maxiter=100):
    """Solve from eight starts that differ by a few ulps. Returns y, and which converged."""
    ulps = torch.randint(-4, 5, (8, len(start))).to(start) * torch.finfo(start.dtype).eps
    y, status = solver(
        torch.vmap(function), start * (1 + ulps), batch_dims=1, maxiter=maxiter, return_status=True
    )
    return y, status.converged


def assert_found(y, converged, solution, power=2):
    """A term yᵖᵒʷᵉʳ in the Jacobian is lost in rounding at y = ε^(1 / power)."""
    assert converged.all()
    assert (y - solution).abs().max() < 20 * torch.finfo(y.dtype).eps ** (1 / power)


@each_dtype
@pytest.mark.parametrize("name", ["Powell singular", "extended Powell"])
@pytest.mark.parametrize(
    ("factor", "solution", "lowest"), [(1, 0, 0), (1e-8, 0, 0), (1, 1e-3, 0), (1, 0, 1)]
)
def test_a_flat_minimum(name, factor, solution, lowest, dtype):
    problem = mgh.SYSTEMS[name]
    start = problem.x0(factor).to(dtype)
    found = solve_nearby(minimize, lambda y: problem.squares(y - solution) + lowest, start)
    assert_found(*found, solution)


def test_a_flatter_minimum():
    powers = torch.tensor([2, 2, 6, 6])
    found = solve_nearby(minimize, lambda y: (MIX @ y).pow(powers).sum(), START, maxiter=1000)
    assert_found(*found, 0, power=4)


@each_dtype
def test_a_triple_root(dtype):
    mix, powers = MIX.to(dtype), torch.tensor([1, 1, 3, 3])
    found = solve_nearby(rootfinder, lambda y: mix @ (mix @ y).pow(powers), START.to(dtype))
    assert_found(*found, 0)


@each_dtype
def test_a_slope_that_only_fades_has_no_minimum(dtype):
    def fading(y):
        return (y[0] - y[1]) ** 2 + (-y[0] - y[1]).exp()

    assert not solve_nearby(minimize, fading, START[:2].to(dtype), maxiter=200)[1].any()


@pytest.mark.parametrize("unit", [1e-6, 1e-4, 1e-2])
def test_a_triple_root_whose_residual_underflows(unit):
    def equations(y, a):
        return torch.cat([unit * (y[:1] ** 3 - a), 1e3 * (y[1:] - 1.3 + 0.1 * y[1:].sin() - a)])

    with pytest.raises(SingularError):
        torch.func.grad(lambda a: rootfinder(equations, torch.ones(3), (a,))[0])(torch.zeros(()))


def test_a_stiff_unknown_does_not_excuse_the_others():
    def objective(y):
        return 1e20 * (y[0] - 1e-9) ** 2 + mgh.SYSTEMS["Rosenbrock"].squares(1e9 * y[1:]) * 1e-18

    y, converged = solve_nearby(minimize, objective, START.new_tensor([3, -1.2, 1]) * 1e-9)
    assert converged.all()
    assert (y * 1e9 - 1).abs().max() < 1e-6


def test_a_tiny_saddle_is_left():
    def objective(y):
        return (1e6 * y[0] - 1) ** 2 + ((1e6 * y[1]) ** 2 - 1) ** 2

    y, converged = solve_nearby(minimize, objective, START.new_tensor([2e-6, 0]))
    assert converged.all()
    assert (y.abs() * 1e6 - 1).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [2, 3, 6])
def test_rounding_does_not_hide_a_missing_equation(size, dtype):
    a = torch.ones(size - 1, dtype=dtype, requires_grad=True)
    for _ in range(40):
        left, right = torch.randn(2, size, size - 1, dtype=dtype)
        # As if several operations had rounded each element.
        noise = 1 + 2 * torch.finfo(dtype).eps * torch.randn(size, size, dtype=dtype)
        tensors = left @ right.T * noise, left @ (a - 1)
        y = rootfinder(lambda y, A, b: A @ y - b, torch.zeros(size, dtype=dtype), tensors)
        with pytest.raises(SingularError):
            y[0].backward()


@each_dtype
@pytest.mark.on_tensors
@pytest.mark.parametrize("factor", [1, 1e-3, 10])
def test_a_double_root_at_zero_beside_linear_equations_has_no_derivative(factor, dtype):
    def total(a):
        start = (factor * START).to(dtype)
        return rootfinder(lambda y: POWELL.residuals(y) - a, start).sum()

    with pytest.raises(SingularError):
        torch.func.grad(total)(torch.zeros((), dtype=dtype))
