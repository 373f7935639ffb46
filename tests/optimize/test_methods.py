import subprocess
import sys

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nthgrad import optimize
from nthgrad.optimize import equilibrium, minimize, rootfinder
from tests.memory import peak_bytes
from tests.optimize import mgh

DOUBLE = torch.float64
ONES = torch.ones(2, dtype=DOUBLE)
ROOT_METHODS = [None, "newton", "broyden1", "broyden2", "linearmixing", "anderson"]
each_dtype = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (DOUBLE, 1e-9)]
)


@each_dtype
@pytest.mark.parametrize("method", ROOT_METHODS)
@pytest.mark.parametrize("size", [5, 300])
def test_roots_and_fixed_points(method, dtype, tolerance, size):
    W, b = torch.randn(size, size, dtype=DOUBLE) / size**0.5 / 2, torch.randn(size, dtype=DOUBLE)
    expected = b
    for _ in range(200):
        expected = torch.tanh(W @ expected + b)
    W, b, expected = W.to(dtype), b.to(dtype), expected.to(dtype)
    y = equilibrium(lambda y: torch.tanh(W @ y + b), 0 * b, method=method)
    assert (y - expected).norm() < max(tolerance, 1e-7 if size > 256 else 0) * expected.norm()
    for y in (
        rootfinder(lambda y: 1e9 * (torch.tanh(W @ y + b) - y), 0 * b, method=method),
        rootfinder(lambda y: 1e-9 * (y - torch.tanh(W @ y + b)), expected, method=method),
    ):
        assert (y - expected).norm() < tolerance * expected.norm()


@each_dtype
@pytest.mark.parametrize("method", [*ROOT_METHODS[:4], "lbfgs", "gd", "adam"])
@pytest.mark.parametrize("size", [4, 300])
def test_minima(method, dtype, tolerance, size):
    c = torch.rand(size, dtype=dtype) + 0.5
    y = minimize(lambda y: (y.exp() + y * y / 2 - c * y).sum(), torch.ones_like(c), method=method)
    expected = c - torch.tensor(scipy.special.lambertw(c.exp().double().numpy()).real, dtype=dtype)
    assert (y - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("problem", mgh.SYSTEMS.values(), ids=mgh.SYSTEMS)
def test_the_default_solves_the_standard_systems(problem):
    assert problem.residuals(rootfinder(problem.residuals, problem.x0())).norm() < 1e-10


@pytest.mark.parametrize("problem", mgh.SUMS_OF_SQUARES.values(), ids=mgh.SUMS_OF_SQUARES)
def test_the_default_finds_minima_that_scipy_cannot_lower(problem):
    y = minimize(problem.squares, problem.x0())
    result = scipy.optimize.least_squares(lambda x: problem.residuals(torch.tensor(x)), y.numpy())
    assert problem.squares(y) <= 2 * result.cost * (1 + 1e-9) + 1e-20
    assert torch.linalg.eigvalsh(torch.func.hessian(problem.squares)(y))[0] > -1e-8


def test_a_stiff_boundary_value_problem():
    size = 600

    def bratu(u):
        return F.pad(u, (1, 1)).diff(n=2) * (size + 1) ** 2 + u.exp()

    u = rootfinder(bratu, torch.zeros(size, dtype=DOUBLE))
    theta = scipy.optimize.brentq(lambda t: t - 2**0.5 * np.cosh(t / 4), 0, 3)
    assert u.max().item() == pytest.approx(2 * np.log(np.cosh(theta / 4)), rel=1e-5)


def test_a_repelling_fixed_point():
    y = equilibrium(lambda y: 3.9 * y * (1 - y), 0.6 * ONES)
    assert_close(y, ONES - 1 / 3.9)


@pytest.mark.parametrize("scale", [1e-150, 1e-20, 1e20, 1e150])
def test_the_scale_of_the_unknown_does_not_matter(scale):
    y = rootfinder(lambda y: (y / scale) ** 2 - 2, scale * ONES)
    assert_close(y / scale, 2**0.5 * ONES, rtol=1e-14, atol=0)


@pytest.mark.parametrize("method", [None, "broyden1", "anderson"])
def test_steps_that_leave_the_domain_are_shortened(method):
    assert_close(rootfinder(lambda y: y.log() + 3, 5 * ONES, method=method), (-3 * ONES).exp())


def test_a_start_with_a_singular_jacobian():
    assert_close(rootfinder(lambda y: y * y - 4, 0 * ONES).abs(), 2 * ONES)


def test_minimize_leaves_a_saddle():
    y = minimize(lambda y: y[0] ** 2 + (y[1] ** 2 - 1) ** 2, ONES.new_tensor([1, 0]))
    assert_close(y.abs(), ONES.new_tensor([0, 1]))


def test_a_function_outside_autograd():
    def black_box(y):
        return torch.from_numpy(np.cos(y.detach().numpy()) - y.detach().numpy())

    assert_close(rootfinder(black_box, ONES, method="broyden1"), 0.7390851332151607 * ONES)
    with pytest.raises(ValueError, match="'broyden1' needs no derivative"):
        rootfinder(black_box, ONES)


@pytest.mark.parametrize("method", ROOT_METHODS)
def test_no_root_raises(method):
    message = r"did not converge: the residual is 1\S* after \d+ iterations.*try a closer y0"
    with pytest.raises(optimize.ConvergenceError, match=message):
        rootfinder(lambda y: y * y + 1, 0.7 * ONES[:1], method=method)


@pytest.mark.parametrize("method", [None, "lbfgs", "gd"])
def test_no_minimum_raises(method):
    with pytest.raises(optimize.ConvergenceError):
        minimize(lambda y: y.sum(), ONES, method=method, maxiter=30)


def test_a_status_in_place_of_the_error():
    a = torch.tensor([4.0, -1.0], dtype=DOUBLE, requires_grad=True)
    y, status = rootfinder(lambda y: y * y - a, ONES, batch_dims=1, maxiter=20, return_status=True)
    assert status.converged.tolist() == [True, False]
    assert status.iterations.tolist() == [20, 20]
    assert_close(status.residual, (y * y - a).abs())
    assert torch.autograd.grad(y[0], a, retain_graph=True)[0].tolist() == [0.25, 0]
    with pytest.raises(optimize.ConvergenceError, match="did not converge has no derivative"):
        y.sum().backward()


def test_a_derivatives_solve_can_fail_too():
    def gradient(**options):
        a, scales = torch.ones(50, requires_grad=True), torch.logspace(0, 3, 50)
        options = {"method": "gmres", "maxiter": 2, **options}
        rootfinder(lambda y: scales * y - a, a, derivative_options=options).sum().backward()

    with pytest.raises(optimize.ConvergenceError, match=r"derivative did not.*after 2 iterations"):
        gradient()
    with pytest.warns(optimize.ConvergenceWarning):
        gradient(on_failure="warn")
    statuses = []
    gradient(on_failure=statuses.append)
    assert [status.iterations.item() for status in statuses] == [2]


def test_a_singular_jacobian_has_no_derivative():
    a = torch.ones(1, dtype=DOUBLE, requires_grad=True)
    y = rootfinder(lambda y: (y.sum() - a).expand(2), ONES / 2)
    with pytest.raises(optimize.SingularError, match="Jacobian at the solution is singular"):
        y[0].backward()


def test_tolerances_and_progress(capsys):
    seen = []
    options = {"method": "linearmixing", "alpha": 0.5, "f_tol": 1e-3}
    y = rootfinder(lambda y: 2 - y, ONES[:1], progress=lambda *step: seen.append(step), **options)
    assert seen == [(count, 0.5**count) for count in range(1, 11)]
    assert y.item() == 2 - 0.5**10
    equilibrium(torch.cos, ONES, progress=True)
    assert capsys.readouterr().out.startswith("equilibrium: iteration 1, residual")


@pytest.mark.parametrize("method", ["broyden1", "anderson", "linearmixing"])
def test_memory_does_not_grow_with_the_iterations(method):
    a = torch.logspace(-4, 0, 2000, dtype=DOUBLE).requires_grad_()

    def peak(count):
        def job():
            options = {"method": method, "maxiter": count, "return_status": True}
            options |= {"history": 10} if method == "broyden1" else {}  # Full in both runs.
            assert rootfinder(lambda y: a * y - 1, 0 * a, **options)[1].iterations == count

        return peak_bytes(job)

    assert peak(120) <= 1.2 * peak(15)


def test_empty_problems():
    assert rootfinder(lambda y: y - 1, torch.ones(0, 3), batch_dims=1).shape == (0, 3)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "one of 'newton'.*got 'hybr'", lambda: rootfinder(abs, ONES, method="hybr")),
        (TypeError, "no option 'tol'. It takes maxiter", lambda: rootfinder(abs, ONES, tol=1)),
        (ValueError, "maxiter must be a positive", lambda: minimize(sum, ONES, maxiter=0)),
        (TypeError, "maxiter must be a positive", lambda: minimize(sum, ONES, maxiter=True)),
        (TypeError, "f_tol must be a finite", lambda: minimize(sum, ONES, f_tol="1e-3")),
        (TypeError, "y0 must be a dense tensor", lambda: rootfinder(abs, ONES.to_sparse())),
        (
            TypeError,
            "derivative_options.*'f'",
            lambda: minimize(sum, ONES, derivative_options={"f": 1}),
        ),
        (TypeError, "fcn must be callable", lambda: rootfinder(ONES, ONES)),
        (TypeError, "y0 must be a tensor", lambda: rootfinder(abs, 1.0)),
        (TypeError, "got torch.int64", lambda: rootfinder(abs, ONES.long())),
        (TypeError, "params must be a tuple", lambda: rootfinder(abs, ONES, ONES)),
        (ValueError, "batch_dims must be from 0 to 1", lambda: rootfinder(abs, ONES, batch_dims=2)),
        (ValueError, r"shape of y0, \(2,\), got \(\)", lambda: equilibrium(sum, ONES)),
        (TypeError, "dtype of y0", lambda: rootfinder(lambda y: y.float(), ONES)),
        (ValueError, "must return one value", lambda: minimize(abs, ONES)),
        (ValueError, r"fcn\(y0\) must be finite", lambda: rootfinder(torch.log, -ONES)),
        (ValueError, "y0 must be finite", lambda: rootfinder(abs, ONES / 0)),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_neither_dynamo_nor_scipy_is_imported():
    program = """
import sys, torch, nthgrad.compat.xitorch
a = torch.ones(4, requires_grad=True)
nthgrad.optimize.rootfinder(lambda y: y**3 - 2 * a, a).sum().backward()
nthgrad.linalg.symeig(a.cumsum(0).diag())[1].sum().backward()
print({"torch._dynamo", "scipy"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_step_lost_in_rounding_ends_the_line_search():
    for a in torch.randn(20, 3, dtype=DOUBLE):
        points = []

        def objective(y, a=a, points=points):
            points.append(y)
            return (y.cosh() - a * y).sum()

        with torch.no_grad():
            assert_close(minimize(objective, 0 * a), a.asinh())
        assert len(points) < 30


@pytest.mark.parametrize("method", ["lbfgs", "broyden1", "anderson"])
@pytest.mark.parametrize("history", [np.int64(3), 10**12])
def test_any_whole_number_serves_as_a_history(method, history):
    y = minimize(lambda y: (y.cosh() - y).sum(), ONES, method=method, history=history)
    assert_close(y, ONES.asinh())
