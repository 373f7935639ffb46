"""A small residual does not make a small error."""

import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

from nthgrad.linalg import ConvergenceError, LinearOperator, solve, svd
from nthgrad.optimize import equilibrium, minimize, rootfinder
from tests.linalg.operators import MatrixFree

SIZE, DOUBLE = 300, torch.float64
ZIGZAG = (-1) ** torch.arange(SIZE, dtype=DOUBLE)


def operator(product, dtype=DOUBLE, is_hermitian=True):
    return LinearOperator.from_function(
        product, (SIZE, SIZE), is_hermitian=is_hermitian, dtype=dtype, vectorized=True
    )


def nearly_mean(share):
    """Keeps the mean, and `share` of the rest. It takes 1 + ZIGZAG to 1 + share · ZIGZAG."""
    return lambda x: x.mean(-1, True) + share * (x - x.mean(-1, True))


@pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab"])
@pytest.mark.parametrize(("dtype", "share"), [(DOUBLE, 2**-37), (torch.float32, 2**-18)])
def test_a_direction_that_the_operator_all_but_erases(dtype, share, method):
    x = solve(operator(nearly_mean(share), dtype), (1 + share * ZIGZAG).to(dtype), method=method)
    assert_close(x.double(), 1 + ZIGZAG, rtol=0, atol=5 * torch.finfo(dtype).eps / share)


def test_a_tolerance_of_ones_own_bounds_the_residual_alone():
    A = operator(nearly_mean(1e-12))
    assert solve(A, 1 + 1e-12 * ZIGZAG, rtol=1e-8, return_status=True)[1].iterations == 1


@pytest.mark.parametrize(
    "solver",
    [
        lambda f, b: solve(operator(f), b),
        lambda f, b: rootfinder(lambda y: f(y) - b, 0 * ZIGZAG),
        lambda f, b: equilibrium(lambda y: y - 0.7 * (f(y) - b), 0 * ZIGZAG),
        lambda f, b: minimize(lambda y: y @ (f(y) / 2 - b), 0 * ZIGZAG),
    ],
)
def test_the_same_in_a_derivative(solver):
    b = torch.ones(SIZE, dtype=DOUBLE, requires_grad=True)
    (slope,) = torch.autograd.grad(solver(nearly_mean(3e-11), b), b, 1 + 3e-11 * ZIGZAG)
    assert_close(slope, 1 + ZIGZAG, rtol=0, atol=1e-3)


@pytest.mark.parametrize("is_hermitian", [False, True])
def test_no_digit_is_left_of_a_hilbert_system(is_hermitian):
    matrix = torch.tensor(scipy.linalg.hilbert(100))
    with pytest.raises(ConvergenceError, match="ill-conditioned"):
        solve(MatrixFree(matrix, is_hermitian), matrix @ (2 + ZIGZAG[:100]))


@pytest.mark.parametrize("dtype", [DOUBLE, torch.float32])
def test_a_laplacian_with_no_fixed_end_has_many_solutions(dtype):
    ring = operator(lambda x: 2 * x - x.roll(1, -1) - x.roll(-1, -1), dtype)
    expected = torch.randn(SIZE, dtype=dtype)
    difference = solve(ring, ring.mv(expected)) - expected
    assert difference.std() < 1e4 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("size", "share"), [(SIZE, 1e-9), (SIZE, 1e-11), (10, 1e-11)], ids=["large", "slower", "small"]
)
def test_an_equilibrium_with_a_direction_that_hardly_moves(size, share):
    f, b = nearly_mean(share), 1 + share * ZIGZAG[:size]
    y = equilibrium(lambda y: y - 0.7 * (f(y) - b), 0 * b)
    assert_close(y, 1 + ZIGZAG[:size], rtol=0, atol=1e-14 / share)


def test_an_equilibrium_keeps_a_conserved_sum():
    start = 2 + ZIGZAG
    assert_close(equilibrium(nearly_mean(0.5), start), 2 + 0 * start)


def with_singular_values(values, rows, dtype):
    U, V = (
        torch.linalg.qr(torch.randn(n, len(values), dtype=dtype)).Q for n in (rows, len(values))
    )
    return U * values @ V.mH


@pytest.mark.parametrize("dtype", [DOUBLE, torch.complex128])
@pytest.mark.parametrize("rows", [80, 100])
@pytest.mark.parametrize(
    ("mode", "values"),
    [
        ("smallest", [*range(78, 0, -1), 1e-6, 1e-9]),
        ("smallest", [*range(79, 0, -1), 0]),
        ("largest", [100, *(1e-8 * 0.8**k for k in range(79))]),
    ],
)
@pytest.mark.thinned
def test_singular_values_whose_squares_are_lost_in_rounding(mode, values, rows, dtype):
    values = torch.tensor(values, dtype=DOUBLE)
    matrix = with_singular_values(values, rows, dtype)
    U, S, Vh = svd(MatrixFree(matrix), 2, mode)
    assert_close(S, values[:2] if mode == "largest" else values[-2:], rtol=1e-7, atol=1e-12)
    assert_close(U.mH @ matrix, S[:, None] * Vh, rtol=0, atol=1e-11 + 1e-7 * S[0].item())
