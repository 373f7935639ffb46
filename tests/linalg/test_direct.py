"""`LinearOperator.sparse`, and the solve that factors it."""

import pytest
import scipy.sparse.linalg
import torch
from torch.func import hessian, vmap
from torch.testing import assert_close

from nthgrad.linalg import LinearOperator, SingularError, solve, symeig
from tests.derivatives import assert_same_derivatives

INDICES = torch.tensor([[0, 1, 2, 0, 0, 2, 1], [0, 1, 2, 2, 2, 1, 0]])  # One place comes twice.
VALUES = torch.tensor([3, -4, 5, 1, 0.5, -2, 1], dtype=torch.float64)
B = torch.tensor([[1, 2], [0, -1], [3, 1]], dtype=torch.float64)


def sparse(values, **options):
    return LinearOperator.sparse(INDICES, values, (3, 3), **options)


def symmetric(values):
    both = torch.cat([INDICES, INDICES.flip(0)], 1)
    return LinearOperator.sparse(both, values.repeat(2) / 2, (3, 3), is_hermitian=True)


def dense(values):
    units = torch.eye(3, dtype=values.dtype)
    return units[INDICES[0]].T @ (values[..., None] * units[INDICES[1]])


def exact(matrix, b):
    return torch.linalg.inv(matrix) @ b


@pytest.mark.parametrize("method", ["direct", "gmres", None])
@pytest.mark.parametrize("modes", ["", "r", "f", "rf", "frr"])
def test_a_solves_derivatives(method, modes):
    assert_same_derivatives(
        lambda v, b: solve(sparse(v), b, method=method),
        lambda v, b: exact(dense(v), b),
        [VALUES, B],
        modes,
    )


@pytest.mark.parametrize("modes", ["", "rf"])
def test_eigenvalues(modes):
    assert_same_derivatives(
        lambda v: symeig(symmetric(v), 2)[0],
        lambda v: torch.linalg.eigvalsh((dense(v) + dense(v).T) / 2)[:2],
        [VALUES],
        modes,
    )


@pytest.mark.parametrize("modes", ["", "rr"])
def test_complex_sums_adjoints_and_shifts(modes):
    def ours(v, e):
        A = sparse(v * (1 + 0.3j)).H - v[0] * sparse(v, is_hermitian=False) / 9
        return torch.view_as_real(solve(A, B, e, symmetric(v.cos()), method="direct"))

    def expected(v, e):
        A, M = dense(v * (1 + 0.3j)).mH - v[0] * dense(v) / 9, dense(v.cos()) / 2
        columns = [exact(A - e[j] * (M + M.T), B[:, j] + 0j) for j in range(2)]
        return torch.view_as_real(torch.stack(columns, 1))

    assert_same_derivatives(ours, expected, [VALUES, B[0] / 3], modes)


def test_one_factorisation_for_each_matrix(monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(
        scipy.sparse.linalg, "splu", lambda *a, **k: calls.append(0) or splu(*a, **k)
    )
    stack = torch.stack([VALUES, VALUES + 0.2])
    got = vmap(hessian(lambda v: solve(sparse(v), B, method="direct").sin().sum()))(stack)
    assert_close(got, vmap(hessian(lambda v: exact(dense(v), B).sin().sum()))(stack))
    assert len(calls) == 2
    assert_close(solve(sparse(stack), B, method="direct"), exact(dense(stack), B))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_singular_matrix_is_refused_and_uneven_units_are_not(dtype):
    edges = torch.arange(499).repeat(2, 1) + torch.arange(2)[:, None]
    indices = torch.cat([edges, edges.flip(0), edges[[0, 0]], edges[[1, 1]]], 1)
    k, b = 0.1 + torch.rand(499, dtype=dtype), torch.zeros(500, dtype=dtype)
    floating = LinearOperator.sparse(indices, torch.cat([-k, -k, k, k]), (500, 500))
    with pytest.raises(SingularError):
        solve(floating, b, method="direct")
    assert not solve(floating, b, method="direct", return_status=True)[1].converged

    units = torch.tensor([1e-12, 1, 1e12], dtype=dtype)
    uneven = sparse(VALUES.to(dtype) * units[INDICES[0]] / units[INDICES[1]])
    x = solve(uneven, B.to(dtype) * units[:, None], method="direct")
    assert_close(x / units[:, None], exact(dense(VALUES), B).to(dtype))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LinearOperator.sparse(INDICES, VALUES, (3, 2)), r"inside \(3, 2\), .* entry 2"),
        (lambda: LinearOperator.sparse(INDICES - 1, VALUES, (3, 3)), "must lie inside"),
        (lambda: LinearOperator.sparse(INDICES.T, VALUES, (3, 3)), r"shape \(2, count\)"),
        (lambda: LinearOperator.sparse(INDICES * 1.0, VALUES, (3, 3)), "dtype int64"),
        (lambda: sparse(VALUES[1:]), r"values must have shape \(7\)"),
        (lambda: solve(sparse(VALUES) @ sparse(VALUES), B, method="direct"), "needs a sparse A"),
        (lambda: solve(sparse(VALUES / 0), B, method="direct"), "A must be finite"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
