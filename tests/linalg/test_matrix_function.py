import mpmath
import pytest
import scipy.linalg
import torch
from torch.func import jvp, vmap
from torch.testing import assert_close

from nthgrad import linalg
from nthgrad.linalg import LinearOperator, SingularError, matrix_function
from tests.derivatives import assert_same_derivatives, sequences
from tests.linalg.operators import hermitian, with_spectrum
from tests.linalg.test_eigen import derivative, exact_derivatives, to_mp

DOUBLE, COMPLEX = torch.float64, torch.complex128


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE, COMPLEX])
@pytest.mark.parametrize("name", ["sqrt", "log", "exp"])
def test_values(name, dtype):
    A = with_spectrum([0.5, 1, 1, 2], dtype)
    expected = getattr(scipy.linalg, f"{name}m")(A.to(COMPLEX).numpy())
    assert_close(
        matrix_function(A, name).to(COMPLEX),
        torch.tensor(expected),
        rtol=0,
        atol=100 * torch.finfo(dtype).eps,
    )


@pytest.mark.parametrize("f", ["sqrt", lambda x: x**0.5])
def test_the_square_root_at_the_identity(f):
    B = hermitian(torch.randn(3, 3, dtype=DOUBLE))
    assert_close(
        jvp(lambda A: matrix_function(A, f), (torch.eye(3, dtype=DOUBLE),), (B,))[1], B / 2
    )


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-8, 1e-4, 1e-2, 0.2])
@pytest.mark.parametrize("name", ["sqrt", "log", "tanh"])
def test_close_eigenvalues_to_fourth_order(name, gap):
    A = with_spectrum([0.3, 1, 1 + gap, 1 + 3 * gap])
    dA, P = hermitian(torch.randn(2, 4, 4, dtype=DOUBLE))

    def exact(t):
        values, Q = mpmath.eigh(to_mp(A) + t * to_mp(dA))
        return sum(getattr(mpmath, name)(values[i]) * (Q.T * to_mp(P) * Q)[i, i] for i in range(4))

    def loss(t):
        return (P * matrix_function(A + t * dA, getattr(torch, name))).sum()

    expected = exact_derivatives(exact)
    for modes in ("r", "rr", "frr", "rrrr"):
        assert derivative(loss, modes) == pytest.approx(expected[len(modes)], rel=1e-9)


@pytest.mark.parametrize("modes", [*sequences(1), *sequences(2), "ffr", "rrf", "rfrr"])
def test_a_complex_function_with_its_own_tensors(modes):
    def ours(H, t):
        return matrix_function(LinearOperator.m(H, True), lambda x: torch.exp(-1j * t * x))

    def series(H, t):
        total = term = torch.eye(3, dtype=COMPLEX)
        for k in range(1, 25):
            term = term @ hermitian(H) * (-1j * t / k)
            total = total + term
        return total

    inputs = with_spectrum([-1, 1, 1], COMPLEX), torch.tensor(0.7, dtype=DOUBLE)
    assert_same_derivatives(ours, series, inputs, modes)


@pytest.mark.parametrize("f", ["sqrt", "log"])
def test_batches_and_batched_gradients(f):
    A = torch.stack([with_spectrum([1, 1, 2.0]), with_spectrum([1, 2, 3.0])])

    def function(A):
        return matrix_function(hermitian(A), f)

    slope = torch.func.grad(lambda A: function(A).sin().sum())
    assert_close(vmap(slope)(A), slope(A))
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, A.requires_grad_(), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, A, **options)


def test_a_kink_between_eigenvalues():
    A = with_spectrum([-1, -1, 1e-4, 2]).requires_grad_()
    assert torch.autograd.gradcheck(lambda A: matrix_function(hermitian(A), torch.relu), A)


def test_single_precision_derivatives():
    A, dA = with_spectrum([1, 1, 1.001, 1.1, 3]), hermitian(torch.randn(5, 5, dtype=DOUBLE))
    single = derivative(lambda t: matrix_function((A + t * dA).float(), "exp").sum(), "rr")
    expected = derivative(lambda t: torch.matrix_exp(A + t * dA).sum(), "rr")
    assert single == pytest.approx(expected, rel=1e-4)


def test_a_tiny_eigenvalue_that_is_exact_keeps_its_root():
    diagonal = torch.tensor([1e-30, 1], dtype=DOUBLE)
    assert_close(
        matrix_function(diagonal.diag(), "sqrt"), diagonal.sqrt().diag(), rtol=1e-14, atol=0
    )


@pytest.mark.parametrize("seed", range(8))
def test_the_square_root_of_a_singular_matrix(seed):
    torch.manual_seed(seed)
    thin = torch.randn(5, 2, dtype=DOUBLE)
    X = matrix_function(thin @ thin.T, "sqrt")
    assert_close(X @ X, thin @ thin.T)
    with pytest.raises(linalg.SingularError, match="no derivative"):
        matrix_function((thin @ thin.T).requires_grad_(), "sqrt").sum().backward()


def test_too_large_a_table_is_refused():
    A = torch.eye(330, requires_grad=True)
    (slope,) = torch.autograd.grad(matrix_function(A, "exp").sum(), A, create_graph=True)
    with pytest.raises(ValueError, match=r"order 2 needs n\^3"):
        slope.sum().backward()


@pytest.mark.parametrize(
    ("message", "A", "f"),
    [
        ("must be Hermitian", torch.ones(2, 2).triu(), "exp"),
        ("not at the eigenvalue -1", -torch.eye(2), "log"),
        ("fcn must be one of", torch.eye(2), "cbrt"),
        ("fcn must return the shape", torch.eye(2), torch.sum),
        ("each element alone", torch.eye(2), lambda x: x.softmax(-1)),
    ],
)
def test_bad_input(message, A, f):
    with pytest.raises(ValueError, match=message):
        matrix_function(A, f)


@pytest.mark.parametrize("fcn", [torch.reciprocal, lambda x: x.abs().log()])
def test_a_pole_at_an_eigenvalue_that_is_only_rounding(fcn):
    with pytest.raises(SingularError, match="only rounding"):
        matrix_function(with_spectrum([0, 1, 2.0]), fcn)
    exact = torch.tensor([1e-30, 1], dtype=torch.float64)
    assert_close(matrix_function(exact.diag(), fcn), fcn(exact).diag())


@pytest.mark.parametrize("ulps", [1, 3, 1000])
@pytest.mark.parametrize(("name", "rate"), [("log", 1), ("sin", 3000.3)])
def test_eigenvalues_a_few_roundings_apart(name, rate, ulps):
    A = torch.tensor([1, 1 + ulps * 2.0**-52], dtype=DOUBLE).diag()

    def corner(t):
        moved = A + t * torch.ones_like(A)
        return matrix_function(moved, lambda x: getattr(torch, name)(rate * x))[0, 1]

    # At equal eigenvalues the corner is (f(1 + 2t) − f(1)) / 2.
    for order in (1, 2, 3):
        slope = mpmath.diff(lambda x: getattr(mpmath, name)(rate * x), 1, order)
        expected = float(slope) * 2 ** (order - 1)
        assert derivative(corner, "r" * order) == pytest.approx(expected, rel=1e-7)
