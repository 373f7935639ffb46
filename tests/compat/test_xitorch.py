"""Calls in the styles of both generations of xitorch, judged by gradcheck and by PyTorch."""

import itertools
import warnings

import pytest
import scipy.sparse.linalg
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from nthgrad.compat import xitorch
from nthgrad.compat.xitorch import LinearOperator, get_bcasted_dims
from nthgrad.compat.xitorch.grad import hess, jac
from nthgrad.compat.xitorch.linalg import lsymeig, solve, svd, symeig, usymeig
from nthgrad.compat.xitorch.optimize import equilibrium, minimize, rootfinder
from tests.linalg.operators import hermitian

DOUBLE = torch.float64
BROYDEN = {"method": "broyden1", "f_tol": 1e-9, "alpha": -0.5}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def leaf(*shape, scale=1.0, plus=0):
    return (scale * torch.rand(shape, dtype=DOUBLE) + plus).requires_grad_()


def check_twice(function, *inputs, fast_mode=False):
    assert gradcheck(function, inputs, fast_mode=fast_mode)
    assert gradgradcheck(function, inputs, fast_mode=fast_mode)


class Editable(xitorch.EditableModule):
    def __init__(self, weight, gains):
        super().__init__()
        self.weight, self.state = weight, {"gains": [gains]}

    def forward(self, y, bias=0.0):
        return torch.tanh(y @ self.weight + self.state["gains"][0]) / 2 + bias

    def getparamnames(self, methodname, prefix=""):
        return [prefix + "weight", prefix + "state['gains'][0]"]


class Network(Editable, nn.Module):
    pass


@pytest.mark.parametrize("kind", [Editable, Network])
@pytest.mark.parametrize("task", ["root", "root with params", "equilibrium", "minimum"])
def test_optimisers(kind, task):
    def solver(weight, gains, y0, bias):
        f = kind(weight, gains).forward
        if task == "root":
            y = rootfinder(lambda y: f(y, bias) + y, y0, **BROYDEN)
            residual = f(y, bias) + y
        elif task == "root with params":
            y = rootfinder(lambda y, b, c: f(y, b) + y + c, y0, (bias, 0.0), fwd_options=BROYDEN)
            residual = f(y, bias) + y
        elif task == "equilibrium":
            y = equilibrium(f, y0, [bias], f_tol=1e-9, alpha=-0.5)
            residual = f(y, bias) - y
        else:
            energy = lambda y: (f(y, bias).square() + y.square()).sum()  # noqa: E731
            y = minimize(energy, y0, max_niter=50, **BROYDEN)
            residual = torch.func.grad(energy)(y)
            assert torch.linalg.eigvalsh(hess(energy, (y,), idxs=0).fullmatrix())[0] > 0
        assert residual.norm() < 1e-9
        return y

    weight, gains, bias = (nn.Parameter(leaf(*shape)) for shape in ((3, 3), (2, 3), (2, 3)))
    check_twice(solver, weight, gains, torch.randn(2, 3, dtype=DOUBLE), bias, fast_mode=True)


EVERY_OPTION = {
    **{"max_niter": 20000, "min_eps": 1e-9, "verbose": False, "max_rank": 20, "uv0": None},
    **{"line_search": "armijo", "msize": 3, "lmbda": 1e-4, "feat_ndims": 1, "step": 0.01},
    **{"gamma": 0.5, "posdef": True, "resid_calc_every": 5, "v_init": "randn", "eps": 1e-12},
}


@pytest.mark.parametrize(
    "method", [None, "broyden1", "Broyden2", "linearmixing", "anderson_acc", "lbfgs", "gd", "adam"]
)
def test_every_method_accepts_every_known_option(method):
    start, options = torch.zeros(2, dtype=DOUBLE), {"method": method, **EVERY_OPTION}
    found = [minimize(lambda y: (y * y / 2 - y.sin()).sum(), start, **options)]
    if method not in ("gd", "adam"):
        found.append(equilibrium(torch.cos, start, **options))
        found.append(rootfinder(lambda y: y.cos() - y, start, **options))
    for y in found:
        assert_close(y, start + 0.7390851332151607)


SOLVE_METHODS = ["exactsolve", "custom_exactsolve", "cg", "bicgstab", "gmres"]


@pytest.mark.parametrize("method", [*SOLVE_METHODS, "scipy_gmres", "broyden1", "lbfgs"])
@pytest.mark.parametrize("is_hermitian", [False, True])
def test_solve(method, is_hermitian):
    def solver(A, B):
        options = {
            "fwd_options": {"method": method, **EVERY_OPTION},
            "bck_options": {"method": method},
        }
        return solve(A=LinearOperator.m(A, is_hermitian=is_hermitian), B=B, **options)

    for own, other in itertools.product([(), (2,), (2, 1)], repeat=2):
        A = hermitian(leaf(*own, 2, 2, scale=0.1, plus=torch.eye(2))).detach().requires_grad_()
        X = solver(A, B := leaf(*other, 2, 1))
        assert list(X.shape) == [*get_bcasted_dims(own, other), 2, 1]
        assert_close(A @ X, B.expand_as(X))
    check_twice(solver, A, B, fast_mode=True)


def test_a_detected_flag_does_not_symmetrise_the_gradient():
    A = hermitian(leaf(3, 3, plus=torch.eye(3))).detach().requires_grad_()
    assert LinearOperator.m(A + 1e-15 * A.triu()).is_hermitian
    assert not LinearOperator.m(A + 1e-3 * A.triu()).is_hermitian
    options = {"fwd_options": {"method": "gmres"}}
    check_twice(lambda A, B: solve(LinearOperator.m(A), B, **options), A, leaf(2, 3, 1))


@pytest.mark.parametrize("method", SOLVE_METHODS)
def test_solve_with_shifts_and_a_metric(method):
    def solver(A, M, B, E):
        A, M = LinearOperator.m(A), LinearOperator.m(hermitian(M))
        X = solve(A=A, B=B, E=E, M=M, method=method, min_eps=1e-9, bck_options={"method": method})
        assert_close(A.mm(X) - M.mm(X @ E.diag_embed()), B.expand_as(X))
        return X

    A, M = (
        leaf(2, 3, 3, scale=0.1, plus=torch.eye(3)),
        leaf(2, 1, 3, 3, scale=0.1, plus=torch.eye(3) / 2),
    )
    check_twice(solver, A, M, leaf(2, 3, 2), leaf(2, 2), fast_mode=True)


EIGEN_METHODS = ["exacteig", "custom_exacteig", "davidson"]


@pytest.mark.parametrize("method", EIGEN_METHODS)
@pytest.mark.parametrize("neig", [2, 3])
@pytest.mark.parametrize("batches", [((), None), ((2,), None), ((2, 1), (2,))])
def test_eigenpairs(method, neig, batches):
    def pairs(*matrices):
        A, *M = (LinearOperator.m(hermitian(matrix), True) for matrix in matrices)
        values, X = lsymeig(A, neig=neig, M=M[0] if M else None, method=method)
        assert values.shape == (*get_bcasted_dims(*(m.shape[:-2] for m in matrices)), neig)
        assert_close(A.mm(X), (M[0].mm(X) if M else X) * values.unsqueeze(-2))
        return values, X

    inputs = [leaf(*batch, 3, 3, plus=2 * torch.eye(3)) for batch in batches if batch is not None]
    check_twice(pairs, *inputs, fast_mode=True)


@pytest.mark.parametrize(("offset", "has_metric"), [(0, False), (-4, False), (0, True)])
def test_a_loss_of_a_repeated_eigenvalues_projector(offset, has_metric):
    def loss(levels, rotation, other, weights):
        Q, R = (torch.linalg.qr(matrix).Q for matrix in (rotation, other))
        A = LinearOperator.m(Q.T * levels[[0, 1, 1, 2, 2]] @ Q)
        M = LinearOperator.m(R.T @ R) if has_metric else None
        options = {"method": "custom_exacteig", "bck_options": {"method": "exactsolve"}}
        X = symeig(A, M=M, neig=3, **options)[1][:, 1:]
        return (weights @ X * X).sum()

    levels = (torch.arange(1, 4, dtype=DOUBLE) + offset).requires_grad_()
    check_twice(loss, levels, leaf(5, 5), leaf(5, 5).detach(), leaf(5, 5))


@pytest.mark.parametrize("method", EIGEN_METHODS)
@pytest.mark.parametrize("shape", [(4, 3), (2, 1, 3, 4)])
def test_singular_values_rise(method, shape):
    def triplets(A):
        return svd(LinearOperator.m(A, is_hermitian=False), k=3, method=method)

    U, sigma, Vh = triplets(A := leaf(*shape))
    assert_close(sigma, torch.linalg.svdvals(A).flip(-1))
    assert_close(U @ sigma.diag_embed() @ Vh, A)
    check_twice(triplets, A, fast_mode=True)


@pytest.mark.parametrize("index", [0, 1])
def test_jacobians_of_a_method(index):
    def products(u, weight, gains, y, bias):
        operators = jac(Editable(weight, gains).forward, (y, bias))
        assert [operator.shape for operator in operators] == [(3, 3), (3, 3)]
        return operators[index].rmv(u), operators[index].mv(u)

    check_twice(products, leaf(3), leaf(3, 3), leaf(3), leaf(3), leaf(3))
    assert len(jac(torch.mul, (leaf(2), torch.ones(2, dtype=DOUBLE)))) == 1


class Diagonal(LinearOperator):
    def __init__(self, entries):
        super().__init__(shape=(len(entries),) * 2, is_hermitian=True, dtype=entries.dtype)
        self.entries = entries

    def _mv(self, x):
        return self.entries * x

    def _getparamnames(self, prefix=""):
        return [prefix + "entries"]


def test_a_subclass_and_its_algebra():
    entries = torch.arange(1, 101, dtype=DOUBLE).requires_grad_()
    A, ones = Diagonal(entries), torch.ones(100, 1, dtype=DOUBLE)
    combined = (2 * A).matmul(A.H, is_hermitian=True) - A
    assert isinstance(combined, LinearOperator)
    combined.check(warn=False)
    values, _ = usymeig(combined, 2, method="davidson", nguess=4, **EVERY_OPTION)
    assert values.tolist() == pytest.approx([2 * 99**2 - 99, 2 * 100**2 - 100])
    X = solve(A, ones, method="cg", precond=Diagonal(1 / entries), max_niter=1)
    assert_close(torch.autograd.grad(X.sum(), entries)[0], -(entries**-2))
    found, _ = scipy.sparse.linalg.cg(A.scipy_linalg_op(), ones.numpy(), rtol=1e-12)
    assert_close(torch.tensor(found), 1 / entries)


def test_check_finds_a_product_that_is_not_linear():
    class Squaring(Diagonal):
        def _mv(self, x):
            return self.entries * x * x

    with (
        pytest.warns(UserWarning, match="slow"),
        pytest.raises(AssertionError, match="mv disagrees"),
    ):
        Squaring(leaf(3)).check()


def test_assertparams():
    module = Editable(leaf(3, 3), leaf(3))
    module.assertparams(module.forward, leaf(3))
    module.spare = leaf(3)
    module.getparamnames = lambda methodname, prefix="": ["weight", "spare"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        module.assertparams(module.forward, leaf(3))
    assert [str(item.message).split("forward ")[1] for item in caught] == [
        "does not include: state['gains'][0]",
        "has excess parameters: spare",
    ]


def test_it_warns_where_xitorch_does():
    class WithAdjoint(Diagonal):
        _rmv = Diagonal._mv

    A, B = LinearOperator.m(leaf(9, 9)), leaf(9, 1)
    with pytest.warns(xitorch.ConvergenceWarning):
        rootfinder(lambda y: y * y + 1, torch.ones(1), maxiter=20)
    with pytest.warns(xitorch.ConvergenceWarning):
        solve(A, B, method="bicgstab", max_niter=1)
    with pytest.warns(UserWarning, match="M is ignored"):
        assert_close(solve(A, B, M=A), solve(A, B))
    with pytest.warns(UserWarning, match="never called"):
        WithAdjoint(leaf(2))
    with pytest.raises(xitorch.MathWarning):
        symeig(Diagonal(leaf(2, scale=0, plus=1)))[1][0].sum().backward()


def test_errors_have_xitorchs_type():
    A = LinearOperator.m(leaf(2, 2))
    for call, message in (
        (lambda: symeig(A), "must be Hermitian"),
        (lambda: solve(A, leaf(3, 1)), "B must have shape"),
        (lambda: A.mv(leaf(3)), "x must have shape"),
        (lambda: solve(A, leaf(2, 1), method="lu"), "method must be one of"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
    with pytest.raises(TypeError, match="no option 'tolerance'"):
        solve(A, leaf(2, 1), tolerance=1)


def test_a_false_hermitian_flag_raises():
    matrix = torch.tensor([[2.0, 1.0], [0.0, 3.0]])
    with pytest.raises(RuntimeError, match="is_hermitian=True, but differs"):
        LinearOperator.m(matrix, True)
    A = LinearOperator.m(matrix)
    with pytest.raises(RuntimeError, match="is_hermitian=True, but differs"):
        symeig(A.matmul(A, is_hermitian=True))
