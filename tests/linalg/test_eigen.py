import functools

import mpmath
import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad import linalg
from nthgrad.linalg import LinearOperator, lsymeig, svd, symeig, usymeig
from tests.derivatives import sequences
from tests.linalg.operators import MatrixFree, Tridiagonal, hermitian, with_spectrum

DOUBLE, COMPLEX = torch.float64, torch.complex128
METHODS = ["dense", "lobpcg", "davidson"]
ZERO = torch.zeros((), dtype=DOUBLE)


def derivative(function, modes):
    for mode in modes:
        function = (jacfwd if mode == "f" else jacrev)(function)
    return function(ZERO).item()


def exact_derivatives(function):
    with mpmath.workdps(30):
        return [float(value) for value in mpmath.diffs(function, 0, 4)]


def to_mp(tensor):
    return mpmath.matrix(tensor.tolist())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE, torch.complex64, COMPLEX])
@pytest.mark.parametrize("solver", [lsymeig, usymeig])
def test_generalised_pairs(method, dtype, solver):
    A = hermitian(torch.randn(2, 1, 30, 30, dtype=dtype))
    M = hermitian(torch.randn(2, 30, 30, dtype=dtype)) / 10 + torch.eye(30)
    values, X = solver(MatrixFree(A), 3, MatrixFree(M), method=method)
    tolerance = {"rtol": 0, "atol": 3e3 * torch.finfo(dtype).eps}
    expected = torch.tensor(scipy.linalg.eigh(A[1, 0], M[0], eigvals_only=True))
    assert_close(values[1, 0], expected[:3] if solver is lsymeig else expected[-3:], **tolerance)
    assert_close(A @ X, M @ X * values.unsqueeze(-2), **tolerance)
    assert_close(X.mH @ M @ X, torch.eye(3, dtype=dtype).expand(2, 2, 3, 3), **tolerance)
    assert_close(X, solver(A, 3, M)[1], rtol=0, atol=10 * tolerance["atol"])


@functools.cache
def split_cluster(dtype, size):
    """A triple eigenvalue after a single one, a perturbation that splits it, and exact answers."""
    torch.manual_seed(3)
    A = with_spectrum([-1, 1, 1, 1, *range(3, size - 1)], dtype)
    dA, dM, P = (hermitian(torch.randn(size, size, dtype=dtype)) for _ in range(3))
    mp_A, mp_dA, mp_dM, mp_P = map(to_mp, (A, dA, dM, P))

    def loss(t):
        inverse = mpmath.cholesky(mpmath.eye(size) + t * mp_dM / 4) ** -1
        values, Q = mpmath.eigh(inverse * (mp_A + t * mp_dA) * inverse.H)
        X = (inverse.H * Q)[:, 1:4]
        sums = values[0] + sum(values[1:4]) + sum(value**2 for value in values[1:4])
        return sums + sum((X.H * mp_P * X)[i, i] for i in range(3)).real

    return A, dA, dM, P, exact_derivatives(loss)


@pytest.mark.parametrize(
    ("method", "dtype", "size", "mixes"),
    [
        ("dense", DOUBLE, 6, [*sequences(1), *sequences(2), *sequences(3), "rrrr", "frfr"]),
        ("dense", COMPLEX, 6, ["r", "fr", "rrf", "ffff"]),
        ("lobpcg", DOUBLE, 18, ["r", "ff", "rfrr"]),
    ],
)
def test_a_cluster_that_splits(method, dtype, size, mixes):
    A, dA, dM, P, expected = split_cluster(dtype, size)

    def loss(t):
        operators = MatrixFree(A + t * dA, True), MatrixFree(torch.eye(size) + t * dM / 4, True)
        blocks, X = lsymeig(operators[0], 4, operators[1], method=method, return_blocks=True)
        X, block = X[:, 1:], blocks[1:, 1:]
        return (blocks.trace() + (block @ block).trace() + (X.mH @ P @ X).trace()).real

    for modes in mixes:
        assert derivative(loss, modes) == pytest.approx(expected[len(modes)], rel=1e-9)


def test_a_clusters_values_sum_to_the_trace_at_every_order():
    A, dA = with_spectrum([2, 2, 2.0]), hermitian(torch.randn(3, 3, dtype=DOUBLE))
    t = ZERO.clone().requires_grad_()
    value = symeig(A + t.exp() * dA - dA)[0].sum()
    for _ in range(4):
        (value,) = torch.autograd.grad(value, t, create_graph=True)
        assert_close(value, dA.trace())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [DOUBLE, COMPLEX])
@pytest.mark.thinned
def test_gradcheck_of_vectors_with_their_phases(method, dtype):
    A, M = hermitian(torch.randn(2, 9, 9, dtype=dtype)).unbind()

    def pairs(A, M):
        return usymeig(
            MatrixFree(A, True), 1, MatrixFree(M / 9 + torch.eye(9), True), method=method
        )

    inputs = A.requires_grad_(), M.requires_grad_()
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(pairs, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(pairs, inputs, **options)


@pytest.mark.parametrize("method", ["dense", "lobpcg"])
@pytest.mark.parametrize("later", [None, "dense"])
def test_each_entry_of_a_batch_has_its_own_clusters(method, later):
    rest = range(4, 24)
    batch = torch.stack(
        [with_spectrum([*v, *rest]) for v in ([0, 0, 2, 2], [0, 1, 2, 2], [0, 1, 2, 3])]
    )
    P = hermitian(torch.randn(24, 24, dtype=DOUBLE))

    def loss(A):
        X = lsymeig(A, 2, method=method, derivative_options={"method": later})[1]
        return (X * (P @ X)).sum()

    values, Q = torch.linalg.eigh(batch)
    low, high = Q[..., :2], Q[..., 2:]
    weights = high.mT @ P @ low / (values[:, None, :2] - values[:, 2:, None])
    expected = 2 * hermitian(high @ weights @ low.mT)
    assert_close(grad(loss)(batch), expected)
    assert_close(vmap(grad(loss))(batch), expected)


def test_a_cluster_beyond_the_last_wanted_one_may_be_cut():
    batch = torch.stack([with_spectrum([0, 0, 3.0]), with_spectrum([0, 2, 2.0])]).requires_grad_()
    lsymeig(batch, 1)[0][1].sum().backward()
    lowest = torch.linalg.eigh(batch[1]).eigenvectors[:, :1]
    assert_close(batch.grad, torch.stack([0 * batch[0], lowest @ lowest.T]))


@pytest.mark.parametrize(
    "loss",
    [
        lambda A: symeig(A)[0][0],
        lambda A: symeig(A, 1)[0].sum(),
        lambda A: symeig(A)[1][0, 0],
        lambda A: vmap(symeig)(A[None])[1][0, 0, 0],
        lambda A: svd(A)[0][:, 2].sum(),
    ],
)
def test_a_loss_that_depends_on_the_basis_raises(loss):
    with pytest.raises(linalg.BasisWarning, match="depends on the basis"):
        loss(with_spectrum([1, 1, 3.0]).requires_grad_()).backward()


@pytest.mark.parametrize("modes", ["f", "ff", "rf", "rr"])
def test_a_mode_that_cannot_see_the_loss_raises(modes):
    flip = torch.tensor([[0.0, 1.0], [1.0, 0.0]], dtype=DOUBLE)

    def squares(t):
        return symeig(torch.eye(2) + t * flip)[0].square().sum()

    def by_blocks(t):
        return symeig(torch.eye(2) + t * flip, return_blocks=True)[0].square().sum()

    with pytest.raises(linalg.ClusterWarning, match="return_blocks=True"):
        derivative(squares, modes)
    assert derivative(by_blocks, modes) == pytest.approx(4 * (len(modes) - 1))
    assert derivative(squares, "r") == pytest.approx(0)


@pytest.mark.parametrize("modes", ["rrr", "fff", "rfr"])
def test_a_derivative_that_a_gap_has_emptied_raises(modes):
    A, B = with_spectrum([1, 1 + 1e-13, 3]), hermitian(torch.randn(3, 3, dtype=DOUBLE))

    def squares(t, chosen=slice(None), **options):
        return symeig(A + t * B, **options)[0][chosen].square().sum()

    with pytest.raises(RuntimeError, match=r"no digit of a derivative of order 3"):
        derivative(squares, modes)
    assert derivative(squares, modes[0]) == pytest.approx(2 * (A * B).sum().item())
    joined = functools.partial(squares, chosen=..., cluster_tol=1e-9, return_blocks=True)
    assert derivative(joined, modes) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("unit", [1e-23, 1e23])
def test_an_operator_whose_squares_leave_single_precision(unit):
    diagonal = torch.arange(1.0, 81).requires_grad_()
    A = MatrixFree((diagonal * unit).diag(), True)
    for value, place in ((symeig(A, 1)[0], 0), (svd(A, 1).S, 79)):
        assert value.item() == pytest.approx((place + 1) * unit, 1e-5, 0)
        (slopes,) = torch.autograd.grad(value / unit, diagonal, retain_graph=True)
        assert_close(slopes, torch.eye(80)[place])


@pytest.mark.parametrize("modes", ["rr", "ff"])
@pytest.mark.parametrize("top", [1e5, 1e9])
def test_small_values_beside_a_large_one_are_distinct(top, modes):
    def matrix(t):
        return torch.tensor([1, 2, top]).diag() + t.float() * torch.eye(3)[[1, 0, 2]]

    assert derivative(lambda t: symeig(matrix(t))[0][0], modes) == pytest.approx(-2)
    assert derivative(lambda t: svd(matrix(t))[1][2], modes) == pytest.approx(-2)


def test_the_ground_state_of_a_long_chain_in_single_precision():
    def slope(decompose, dtype):
        potential = torch.zeros(1000, dtype=dtype, requires_grad=True)
        beside = -torch.ones(999, dtype=dtype)
        values, X = decompose((2 + potential).diag() + beside.diag(1) + beside.diag(-1))
        return [
            torch.autograd.grad(t, potential, retain_graph=True)[0]
            for t in (values[0], X[:300, 0].square().sum())
        ]

    for got, exact in zip(
        slope(symeig, torch.float32), slope(torch.linalg.eigh, DOUBLE), strict=True
    ):
        assert (got - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_noise_in_place_of_zeros_is_still_a_cluster(dtype):
    Q = torch.linalg.qr(torch.randn(4, 4, dtype=dtype)).Q
    A = Q.T @ (Q @ torch.tensor([0, 0, 1, 2.0], dtype=dtype).diag() @ Q.T) @ Q
    with pytest.raises(linalg.BasisWarning):
        symeig(hermitian(A).requires_grad_())[0][0].backward()


def test_cluster_tol_decides():
    A = with_spectrum([1, 1 + 1e-6, 3.0]).requires_grad_()
    (slope,) = torch.autograd.grad(symeig(A)[0][0], A)
    assert_close(slope, torch.autograd.grad(torch.linalg.eigvalsh(A)[0], A)[0])
    with pytest.raises(linalg.BasisWarning):
        symeig(A, cluster_tol=1e-5)[0][0].backward()


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize("method", [None, "davidson"])
def test_a_large_operator_stays_matrix_free(method, dtype):
    diagonal = (2 + 0.1 * torch.arange(400, dtype=dtype)).requires_grad_()
    state = torch.get_rng_state()
    values, X = lsymeig(Tridiagonal(diagonal), 4, method=method)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(X, lsymeig(Tridiagonal(diagonal), 4, method=method)[1])
    exact, Q = scipy.linalg.eigh_tridiagonal(diagonal.detach().double(), -torch.ones(399).double())
    assert_close(values, torch.tensor(exact[:4], dtype=dtype))
    slope = torch.tensor((Q[:, :4] ** 2).sum(1), dtype=dtype)
    tolerance = 1e3 * torch.finfo(dtype).eps
    assert_close(torch.autograd.grad(values.sum(), diagonal)[0], slope, rtol=0, atol=tolerance)


def test_a_preconditioner_a_status_and_an_error():
    diagonal = torch.logspace(0.5, 4, 300, dtype=DOUBLE)
    A, jacobi = Tridiagonal(diagonal), (1 / diagonal).diag()
    assert lsymeig(A, 2, preconditioner=jacobi, maxiter=100, return_status=True)[2].converged
    assert not lsymeig(A, 2, maxiter=100, return_status=True)[2].converged
    with pytest.raises(linalg.ConvergenceError, match=r"residual is .* after 100 iterations"):
        lsymeig(A, 2, maxiter=100)


def test_a_value_repeated_beyond_the_block():
    scale = torch.tensor(2.0, dtype=DOUBLE, requires_grad=True)
    A = LinearOperator.from_function(lambda x: scale * x, (300, 300), dtype=DOUBLE)
    blocks, _ = lsymeig(A, 2, return_blocks=True)
    assert blocks.diag().tolist() == pytest.approx([2, 2])
    with pytest.raises(linalg.SingularError, match="copy"):
        blocks.trace().backward()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mode", ["largest", "smallest"])
@pytest.mark.parametrize(("shape", "dtype"), [((2, 20, 14), DOUBLE), ((14, 20), COMPLEX)])
def test_singular_triplets(method, mode, shape, dtype):
    A, weights = torch.randn(2, *shape, dtype=dtype).unbind()
    wanted = slice(2) if mode == "largest" else slice(-2, None)

    def loss(U, sigma, Vh):
        return (weights * (U * sigma.unsqueeze(-2) ** 2 @ Vh)).real.sum()

    def reference(A):
        U, sigma, Vh = torch.linalg.svd(A, full_matrices=False)
        return loss(U[..., wanted], sigma[..., wanted], Vh[..., wanted, :])

    def ours(A):
        return loss(*svd(MatrixFree(A), 2, mode, method=method))

    assert_close(*(torch.func.grad_and_value(f)(A) for f in (ours, reference)))


def test_repeated_singular_values_to_fourth_order():
    A = torch.linalg.qr(torch.randn(4, 3, dtype=DOUBLE)).Q @ with_spectrum([3, 3, 1.0])
    dA, P = torch.randn(2, 4, 3, dtype=DOUBLE)

    def exact(t):
        U, sigma, Vh = mpmath.svd(to_mp(A) + t * to_mp(dA))
        return sum(sigma[i] + (U.T * to_mp(P) * Vh.T)[i, i] for i in range(2))

    def loss(t):
        U, blocks, Vh = svd(A + t * dA, 2, return_blocks=True)
        return blocks.trace() + (P * (U @ Vh)).sum()

    expected = exact_derivatives(exact)
    for modes in ("r", "f", "rr", "rf", "frr", "rrrr", "ffff", "rffr"):
        assert derivative(loss, modes) == pytest.approx(expected[len(modes)], rel=1e-9)


def test_small_and_zero_singular_values():
    A = torch.tensor([[1, 0, 0], [0, 1e-9, 0], [0, 0, 0]], dtype=DOUBLE, requires_grad=True)
    sigma = svd(A)[1]
    assert_close(sigma, A.diagonal(), rtol=1e-14, atol=0)
    assert_close(
        torch.autograd.grad(sigma[1], A, retain_graph=True)[0], A.new_tensor([0, 1, 0]).diag()
    )
    with pytest.raises(linalg.SingularError, match="zero has no derivative"):
        sigma.sum().backward()


def test_compile_breaks_the_graph():
    A = with_spectrum([1, 2, 3.0]).requires_grad_()
    torch.compile(lambda A: symeig(A)[0].sum() + svd(A)[1].sum(), backend="aot_eager")(A).backward()
    assert_close(A.grad, 2 * torch.eye(3, dtype=DOUBLE))


EYE = torch.eye(30)
SKEWED = EYE + torch.ones(30, 30).triu()


@pytest.mark.parametrize("method", ["dense", "lobpcg"])
@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("A must be Hermitian", functools.partial(symeig, SKEWED, 1)),
        ("M must be positive definite", functools.partial(symeig, EYE, 1, M=-EYE)),
        ("NaN", functools.partial(symeig, EYE / 0, 1)),
        ("NaN", functools.partial(svd, EYE / 0, 1)),
        ("k must be from 1 to 30, got 31", functools.partial(symeig, EYE, 31)),
        ("A must have rows and columns", functools.partial(svd, EYE[:0])),
        ("mode must be one of", functools.partial(svd, EYE, 1, "top")),
        (r"M must have shape \(..., 30, 30\)", functools.partial(symeig, EYE, M=EYE[:2, :2])),
        ("cluster_tol must be", functools.partial(symeig, EYE, cluster_tol=-1)),
    ],
)
def test_bad_input(method, message, call):
    with pytest.raises(ValueError, match=message):
        call(method=method)
