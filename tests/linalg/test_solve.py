import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

from nthgrad import linalg
from nthgrad.linalg import LinearOperator, solve
from tests.derivatives import assert_same_derivatives, sequences
from tests.linalg.operators import MatrixFree, Tridiagonal, hermitian, with_spectrum

DOUBLE, COMPLEX = torch.float64, torch.complex128
METHODS = ["dense", "cg", "bicgstab", "gmres"]


def ours(method):
    def solver(A, B, E, M):
        options = {} if method == "dense" else {"rtol": 30 * torch.finfo(B.dtype).eps}
        A, M = (MatrixFree(matrix, method == "cg") for matrix in (A, M))
        return solve(A, B, E, M, method=method, **options)

    return solver


def by_inverse(method):
    def solver(A, B, E, M):
        A, M = (hermitian(matrix) if method == "cg" else matrix for matrix in (A, M))
        shifted = A.unsqueeze(-3) - E[..., None, None] * M.unsqueeze(-3)
        return (torch.linalg.inv(shifted) @ B.mT.unsqueeze(-1)).squeeze(-1).mT

    return solver


def problem(method, dtype=DOUBLE, size=3, batches=((),) * 4):
    shapes = (size, size), (size, 2), (2,), (size, size)
    A, B, E, M = (torch.rand(b + s, dtype=dtype) for b, s in zip(batches, shapes, strict=True))
    A, M = (hermitian(matrix) if method == "cg" else matrix for matrix in (A, M))
    identity = torch.eye(size)
    return A + size * identity, B, -(E.real if method == "cg" else E), M / size + identity


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE, torch.complex64, COMPLEX])
def test_values_broadcast(method, dtype):
    inputs = problem(method, dtype, 20, ((2, 1), (3,), (4, 1, 1), (3,)))
    assert_close(ours(method)(*inputs), by_inverse(method)(*inputs))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [DOUBLE, COMPLEX])
def test_derivatives(method, dtype):
    inputs = problem(method, dtype)
    mixes = [*sequences(4), *sequences(1)] if method == "dense" else ["rfr", "frrf"]
    for modes in mixes[:: 1 if dtype == DOUBLE else 4]:
        assert_same_derivatives(ours(method), by_inverse(method), inputs, modes)


@pytest.mark.parametrize("method", METHODS)
def test_gradcheck_and_vmap(method):
    inputs = [tensor.requires_grad_() for tensor in problem(method)]
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(ours(method), inputs, check_forward_ad=True, **options)
    assert gradgradcheck(ours(method), inputs, **options)
    inputs = problem(method, batches=((3,), (), (3,), ()))
    axes = (0, None, 0, None)
    assert_close(*(vmap(jacrev(f(method), (0, 1)), axes)(*inputs) for f in (ours, by_inverse)))


def test_a_real_operator_with_complex_shifts():
    A, B, E, M = problem("gmres")
    expected = by_inverse("gmres")(A, B.to(COMPLEX), 1j * E, M)
    for method in ("dense", "gmres"):
        assert_close(ours(method)(A, B, 1j * E, M), expected)


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize("shift", [2.0, 1.7])
def test_a_large_operator_stays_matrix_free(dtype, shift):
    """The Laplacian is ill-conditioned, and indefinite once shifted."""
    diagonal, b = torch.full((200,), shift, dtype=dtype), torch.randn(200, dtype=dtype)
    bands = torch.stack([-torch.ones(200), diagonal, -torch.ones(200)]).double()
    expected = torch.tensor(scipy.linalg.solve_banded((1, 1), bands, b.double()))
    error = (solve(Tridiagonal(diagonal), b) - expected).norm() / expected.norm()
    assert error < (1e-3 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_preconditioner_saves_iterations_in_derivatives_too(method):
    diagonal = torch.logspace(0.5, 5, 300, dtype=DOUBLE)
    b = torch.ones_like(diagonal)

    def total(diagonal):
        jacobi = LinearOperator.from_function(lambda x: x / diagonal, (300, 300), dtype=DOUBLE)
        return solve(
            Tridiagonal(diagonal), b, method=method, preconditioner=jacobi, maxiter=30
        ).sum()

    dense = diagonal.diag() - b[1:].diag(1) - b[1:].diag(-1)
    assert_close(grad(total)(diagonal), -(torch.linalg.solve(dense, b) ** 2))
    with pytest.raises(linalg.ConvergenceError, match=r"after 30 iterations.*preconditioner"):
        solve(Tridiagonal(diagonal), b, method=method, maxiter=30)


@pytest.mark.parametrize("method", ["bicgstab", "gmres"])
def test_a_permutation_does_not_break_down(method):
    shift = LinearOperator.from_function(lambda x: x.roll(1, -1), (6, 6), dtype=DOUBLE)
    b = torch.eye(6, dtype=DOUBLE)
    assert_close(solve(shift, b, method=method), b.roll(-1, 0))


@pytest.mark.parametrize("method", METHODS)
def test_zero_tiny_and_huge_columns(method):
    A, scales = with_spectrum([1, 2, 3.0]), torch.tensor([0, 1e-200, 1e200], dtype=DOUBLE)
    X = solve(A, A.sum(1, keepdim=True) * scales, method=method)
    assert_close(X, scales.expand(3, 3), rtol=1e-9, atol=0)


def test_bad_scaling_is_not_singularity():
    A, scales = with_spectrum([1, 2, 3.0]), torch.tensor([1e-12, 1, 1e12], dtype=DOUBLE)
    for matrix, x in ((A * scales, 1 / scales), (A * scales[:, None], scales**0)):
        assert_close(solve(matrix, matrix @ x), x, rtol=1e-9, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_singular_systems(dtype):
    thin = torch.randn(30, 29, dtype=dtype)
    for A in (torch.zeros(2, 2), torch.arange(1.0, 10).reshape(3, 3), thin @ thin.T):
        A, b = A.to(dtype), torch.randn(len(A), dtype=dtype)
        with pytest.raises(linalg.SingularError, match="A is singular"):
            solve(A, b)
        assert not solve(A, b, return_status=True)[1].converged
        for method in METHODS[1:]:
            with pytest.raises(linalg.ConvergenceError, match="may be singular"):
                solve(A, b, method=method)


@pytest.mark.parametrize("derivative", [torch.func.grad, torch.func.jacfwd])
@pytest.mark.parametrize("method", ["gmres", "bicgstab"])
def test_a_singular_system_that_has_a_solution_has_no_derivative(method, derivative):
    def total(t):
        A = torch.stack([1 + 0 * t, 1 + 0 * t, t, 0 * t]).reshape(2, 2)
        return solve(A, torch.tensor([1.0, 0.0], dtype=DOUBLE), method=method).sum()

    with pytest.raises(linalg.SingularError):
        derivative(total)(torch.zeros((), dtype=DOUBLE))


@pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab"])
def test_each_unknown_has_its_own_digits(method):
    """The solution falls by a factor of 2.6 at each step away from the source."""
    A, b = Tridiagonal(torch.full((200,), 3.0, dtype=DOUBLE)), torch.eye(200, dtype=DOUBLE)[0]
    exact = ((3 - 5**0.5) / 2) ** torch.arange(1, 31, dtype=DOUBLE)
    assert_close(solve(A, b, method=method)[:30], exact, rtol=1e-6, atol=0)


def test_a_product_whose_rounding_is_spread_over_all_equations():
    kernel = torch.fft.rfft(torch.tensor([3, -1, *[0] * 253, -1], dtype=DOUBLE))
    A = linalg.LinearOperator.from_function(
        lambda x: torch.fft.irfft(kernel * torch.fft.rfft(x)), (256, 256), dtype=DOUBLE
    )
    assert solve(A, torch.eye(256, dtype=DOUBLE)[0])[0].item() == pytest.approx(5**-0.5)


def test_an_absolute_tolerance_does_not_swallow_a_small_cotangent():
    slope = grad(lambda b: 1e-12 * solve(2 * torch.eye(2), b, method="cg", atol=1e-4).sum())
    assert_close(1e12 * slope(torch.ones(2)), torch.full((2,), 0.5))


def test_autocast_leaves_solvers_in_full_precision():
    A, b = with_spectrum([1, 2, 3.0]).float(), torch.randn(3, requires_grad=True)
    with torch.autocast("cpu"):
        solve(A, b).sum().backward()
    assert_close(b.grad, A.inverse().sum(0))


def test_inference_mode():
    with torch.inference_mode():
        d = torch.arange(3.0, 103)
        A = LinearOperator.from_function(lambda x: d * x, (100, 100))
        assert_close(solve(A, d), d / d, rtol=1e-3, atol=0)
        assert_close(linalg.svd(A, 1)[1], d[-1:])
        assert_close(linalg.hess(lambda x: (x**3).sum(), [d], 0).mv(d), 6 * d * d)


def test_a_nan_in_an_operator():
    with pytest.raises(linalg.ConvergenceError, match="met a NaN"):
        solve(Tridiagonal(torch.full((100,), torch.nan)), torch.ones(100))


def test_compile_breaks_the_graph():
    inputs = problem("dense")
    A = inputs[0].requires_grad_()
    compiled = torch.compile(lambda *x: solve(*x).sum(), backend="aot_eager")
    expected = torch.autograd.grad(by_inverse("dense")(*inputs).sum(), A)
    assert_close(torch.autograd.grad(compiled(*inputs), A), expected)


EYE = torch.eye(2)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "A must be a LinearOperator or a tensor", lambda: solve(abs, EYE)),
        (ValueError, "A must be square", lambda: solve(EYE[:1], EYE)),
        (ValueError, r"B must have shape \(..., 2, k\)", lambda: solve(EYE, EYE[:1])),
        (TypeError, "B must have the precision of A", lambda: solve(EYE, EYE.double())),
        (ValueError, "a shift for each column", lambda: solve(EYE, EYE, torch.ones(3))),
        (TypeError, "B must be a dense tensor", lambda: solve(EYE, EYE.to_sparse())),
        (ValueError, "needs E", lambda: solve(EYE, EYE, M=EYE)),
        (ValueError, "must broadcast", lambda: solve(EYE.expand(3, 2, 2), EYE.expand(2, 2, 2))),
        (ValueError, "A must be finite", lambda: solve(EYE / 0, EYE)),
        (ValueError, "B must be finite", lambda: solve(EYE, EYE / 0, method="cg")),
        (ValueError, "method must be one of 'dense'", lambda: solve(EYE, EYE, method="lu")),
        (TypeError, "no option 'restart'", lambda: solve(EYE, EYE, method="cg", restart=3)),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_two_nearly_equal_rows_in_a_long_band_with_uneven_units(dtype):
    for place in range(0, 99, 5):
        band = (torch.eye(100) + 0.2 * torch.randn(100, 100).tril(1).triu(-1)).double()
        band[place + 1] = band[place] + 0.001 * band[place + 1]
        rows, columns = 2.0 ** torch.randint(-20, 20, (2, 100)).double()
        b = torch.randn(100, dtype=torch.float64)
        x = linalg.solve((rows[:, None] * band * columns).to(dtype), (rows * b).to(dtype))
        expected = torch.linalg.solve(band, b)
        assert (x * columns - expected).norm() < 3e5 * torch.finfo(dtype).eps * expected.norm()
