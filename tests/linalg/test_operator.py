import pytest
import torch
from torch.testing import assert_close

from nthgrad.linalg import ConvergenceError, LinearOperator, hess, jac, solve, svd, symeig
from tests.derivatives import assert_same_derivatives
from tests.linalg.operators import MatrixFree

DOUBLE, COMPLEX = torch.float64, torch.complex128


class Subclass(LinearOperator):
    def __init__(self, matrix):
        super().__init__(matrix.shape, dtype=matrix.dtype)
        self.matrix = matrix

    def _mv(self, x):
        return (self.matrix * x.unsqueeze(-2)).sum(-1)


def from_function(matrix):
    def mv(x):
        assert x.shape == (*matrix.shape[:-2], matrix.shape[-1])
        return (matrix @ x.unsqueeze(-1)).squeeze(-1)

    return LinearOperator.from_function(mv, matrix.shape, dtype=matrix.dtype)


each_kind = pytest.mark.parametrize("make", [LinearOperator.m, Subclass, from_function])


@each_kind
@pytest.mark.parametrize("dtype", [DOUBLE, COMPLEX])
@pytest.mark.parametrize(("own", "other"), [((), ()), ((), (2,)), ((2, 1), (5,)), ((3,), ())])
def test_products_broadcast(make, dtype, own, other):
    matrix = torch.randn(*own, 3, 4, dtype=dtype)
    A = make(matrix)
    x, y = torch.randn(*other, 4, 4, dtype=COMPLEX), torch.randn(*other, 3, 2, dtype=DOUBLE)
    assert_close(A.mm(x), matrix.to(COMPLEX) @ x)
    assert_close(A.mv(x[..., 0]), (matrix.to(COMPLEX) @ x)[..., 0])
    assert_close(A.rmm(y), matrix.mH @ y.to(dtype))
    assert_close(A.rmv(y[..., 0]), (matrix.mH @ y.to(dtype))[..., 0])
    assert_close(A.fullmatrix(), matrix)
    assert not A.rmm(y).requires_grad


@each_kind
def test_algebra(make):
    def expression(a, b, c, adjoint):
        return (adjoint(a) @ b * 2j - c * (adjoint(b) @ a)) / 3 + -(adjoint(a) @ a)

    def ours(a, b, c):
        return expression(make(a), make(b), c, lambda A: A.H).H.fullmatrix()

    inputs = [torch.randn(shape, dtype=COMPLEX) for shape in ((2, 3, 4), (3, 4), ())]
    assert_same_derivatives(ours, lambda *x: expression(*x, torch.adjoint).mH, inputs, "rf")


def test_a_hermitian_flag_means_the_hermitian_part():
    matrix = torch.randn(3, 3, dtype=COMPLEX)
    A = LinearOperator.m(matrix, is_hermitian=True)
    assert_close(A.mm(torch.eye(3, dtype=DOUBLE)), (matrix + matrix.mH) / 2)
    assert (A + 2 * A).is_hermitian
    assert not (1j * A).is_hermitian


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrices(layout):
    matrix = (torch.rand(80, 80, dtype=DOUBLE) < 0.05) + 8 * torch.eye(80, dtype=DOUBLE)
    b = torch.randn(80, dtype=DOUBLE)
    sparse = matrix.to_sparse(layout=layout).requires_grad_()
    (slope,) = torch.autograd.grad(solve(sparse, b).sum(), sparse)
    expected = torch.func.grad(lambda A: torch.linalg.solve(A, b).sum())(matrix)
    assert_close(slope.to_dense(), expected * (matrix != 0))


def model(x, weight, power):
    return (weight @ x.flatten()).sin() ** power


@pytest.mark.parametrize("modes", ["", "r", "f", "rr", "fr"])
def test_jacobians_and_hessians(modes):
    inputs = [torch.randn(shape, dtype=DOUBLE) for shape in ((2, 2), (3, 4), (4,), (3,))]

    def ours(x, weight, v, u):
        J, by_weight = jac(model, (x, weight, 2))
        H = hess(lambda x: model(x, weight, 2).sum(), [x], 0)
        return J.mv(v), J.rmv(u), by_weight.fullmatrix(), H.mv(v), H.fullmatrix()

    def theirs(x, weight, v, u):
        J, by_weight = (j.flatten(1) for j in torch.func.jacrev(model, (0, 1))(x, weight, 2))
        H = torch.func.hessian(lambda x: model(x, weight, 2).sum())(x).reshape(4, 4)
        return J @ v, u @ J, by_weight, H @ v, H

    assert_same_derivatives(ours, theirs, inputs, modes)
    assert not any(result.requires_grad for result in ours(*inputs))


def test_solvers_differentiate_through_a_hessian_operator():
    def energy(x, c):
        return (c * x.cosh()).sum() + x.diff().square().sum()

    def run(x, c, make, **options):
        H = make(lambda x: energy(x, c), x)
        krylov = {"method": "cg", "rtol": 1e-14} if options else {}
        return solve(H, c, **krylov), symeig(H, 1, **options)[1]

    def ours(x, c):
        return run(x, c, lambda f, x: hess(f, [x], 0), method="lobpcg")

    def dense(x, c):
        return run(x, c, lambda f, x: torch.func.hessian(f)(x))

    inputs = 1 + torch.rand(2, 9, dtype=DOUBLE)
    assert_same_derivatives(ours, dense, inputs, "fr")
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    assert_close(*(torch.autograd.grad(sum(f(*leaves)).sum(), leaves) for f in (ours, dense)))


EYE = LinearOperator.m(torch.eye(2))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"\(\*batch, rows, columns\)", lambda: LinearOperator.m(torch.ones(2))),
        (ValueError, r"\(\*batch, n, n\)", lambda: LinearOperator.m(torch.ones(2, 3), True)),
        (TypeError, "must define _mv", lambda: LinearOperator((2, 2))),
        (ValueError, r"shape \(..., 2\), got \(3,\)", lambda: EYE.mv(torch.ones(3))),
        (TypeError, "precision", lambda: EYE.mv(torch.ones(2).double())),
        (ValueError, "do not fit", lambda: EYE + LinearOperator.m(torch.eye(3))),
        (TypeError, "needs another LinearOperator", lambda: EYE - 1),
        (TypeError, "a factor must be", lambda: EYE * torch.ones(2)),
        (
            ValueError,
            "into one of 2",
            lambda: LinearOperator.from_function(torch.diff, (2, 2)).fullmatrix(),
        ),
        (ValueError, "one real number", lambda: hess(torch.sin, [torch.ones(2)])),
        (ValueError, "idxs must be from", lambda: jac(torch.sin, [torch.ones(2)], 1)),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_products_with_no_vectors():
    def longer(x):
        return torch.cat([x, x[:1]])

    for A in (LinearOperator.from_function(longer, (3, 2)), jac(longer, [torch.ones(2)], 0)):
        assert A.mm(torch.ones(2, 0)).shape == (3, 0)
        assert A.mv(torch.ones(0, 2)).shape == (0, 3)
        assert A.rmm(torch.ones(3, 0)).shape == (2, 0)


@pytest.mark.parametrize("size", [4, 70])
@pytest.mark.parametrize("wrap", [LinearOperator.m, MatrixFree])
def test_a_false_flag_is_refused(wrap, size):
    half = torch.randn(size, size, dtype=torch.complex128)
    with pytest.raises(ValueError, match="is_hermitian=True, but differs from its adjoint"):
        solve(wrap(half + half.T, True), half[0])


@pytest.mark.parametrize("size", [4, 70])
def test_a_product_that_does_not_broadcast_is_refused(size):
    A = LinearOperator.from_function(lambda x: 3 * x - x.roll(1), (size, size), vectorized=True)
    with pytest.raises(ValueError, match="must act on the last axis alone"):
        solve(A, torch.ones(size, 2))


@pytest.mark.parametrize("size", [4, 70])
@pytest.mark.parametrize(
    ("product", "scale"),
    [
        (lambda x: x + 1e-9 * x**2, 1e4),
        (lambda x: x + x.clamp(-1e3, 1e3) / 2, 1e4),
        (lambda x: x + torch.nn.functional.hardshrink(x, 1e-6) / 2, 1e-7),
    ],
)
def test_a_product_must_be_linear_at_the_size_of_the_solution(product, scale, size):
    A = LinearOperator.from_function(product, (size, size), dtype=torch.float64)
    b = torch.ones(size, dtype=torch.float64)
    assert_close(product(solve(A, b)), b)
    with pytest.raises((ValueError, ConvergenceError), match=r"is not for vectors|not converge"):
        solve(A, scale * b)


def test_a_product_must_be_linear_at_the_size_of_the_eigenvectors():
    d = torch.arange(1, 5, dtype=torch.float64)
    A = LinearOperator.from_function(lambda x: d * x.clamp(-9, 9), (4, 4), dtype=d.dtype)
    with pytest.raises(ValueError, match="must be linear, but is not for vectors"):
        symeig(A, M=1e-6 * d.diag())


def test_a_false_flag_survives_sums_and_multiples():
    A = LinearOperator.m(torch.tensor([[2.0, 1.0], [0.0, 2.0]]), True)
    with pytest.raises(ValueError, match="is_hermitian=True, but differs"):
        solve(2 * A + A, torch.ones(2))


def test_a_conjugate_is_not_linear():
    A = LinearOperator.from_function(lambda x: 2 * x + x.conj(), (3, 3), dtype=torch.complex64)
    with pytest.raises(ValueError, match="must be linear"):
        solve(A, 1j * torch.ones(3))


def test_a_false_adjoint_is_refused():
    W = torch.randn(2, 3)
    A = LinearOperator.from_function(lambda x: W @ x, (2, 3), rmv=lambda x: 2 * x @ W)
    with pytest.raises(ValueError, match="rmv is not the product with its adjoint"):
        svd(A)


def test_a_slightly_indefinite_metric_is_refused():
    d = torch.arange(1, 101, dtype=torch.float64)
    with pytest.raises(ValueError, match="M must be positive definite"):
        symeig(MatrixFree(d.diag(), True), 1, M=MatrixFree((d / d).where(d < 100, -1e-6).diag()))
