"""Hermitian eigenproblems: finding the pairs. `_subspace` gives them their derivatives."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private.results import NamedResults
from nthgrad._core.private.transforms import isolated
from nthgrad._implicit.values import Values, compute
from nthgrad._solvers.control import Status, exact
from nthgrad._solvers.linear import eigen
from nthgrad.linalg import _clusters, _operands
from nthgrad.linalg._claims import check_hermitian_matrix, require_linear_at
from nthgrad.linalg._kinds import Matrix
from nthgrad.linalg._operands import Operands
from nthgrad.linalg._operator import LinearOperator, hermitian_part
from nthgrad.linalg._shapes import broadcast
from nthgrad.linalg._spectral_options import TOO_MANY_COPIES, Request, goes_dense, read_request
from nthgrad.linalg._subspace import Spectrum, eigenpairs


class Eigenpairs(NamedResults):
    """What `symeig` returns.

    Attributes:
        eigenvalues: Rising, of shape `(..., k)`. With `return_blocks`, the blocks.
        eigenvectors: M-orthonormal columns `(..., n, k)`, whose first large entry is positive.
        status: Only with `return_status`.
    """

    eigenvalues: Tensor
    eigenvectors: Tensor
    status: Status


@isolated
def symeig(
    A: LinearOperator | Tensor,
    k: int | None = None,
    mode: str = "smallest",
    M: LinearOperator | Tensor | None = None,
    *,
    method: str | None = None,
    cluster_tol: float | None = None,
    preconditioner: LinearOperator | Tensor | None = None,
    return_blocks: bool = False,
    return_status: bool = False,
    derivative_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Solve A X = M X diag(λ) for Hermitian A and positive definite M.

    Differentiable to any order. At repeated eigenvalues that holds for losses of a cluster's
    projector, its eigenvalue sum and its block; other losses have no derivative there.

    Args:
        A: Shape `(..., n, n)`, flagged Hermitian or Hermitian within rounding.
        k: How many pairs. None means all.
        mode: "smallest" or "largest": the end of the spectrum.
        M: Shape `(..., n, n)`. None means the identity.
        method: "dense", "lobpcg" or "davidson". The default is "dense" for matrices and small
            operators, else "lobpcg".
        cluster_tol: Neighbours this close, relative to the largest eigenvalue, are repeated.
            By default, only those that rounding cannot tell apart are.
        preconditioner: A definite approximate inverse of A − λ M, for the iterative methods.
        return_blocks: Return Xᴴ A X, `(..., k, k)`, in place of its diagonal.
        return_status: Return a status too, and do not raise when there is no convergence.
        derivative_options: `method` and options for the linear solves behind derivatives.
        **options: `rtol`, `atol`, `maxiter`, `block_size`, `progress` and `on_failure`.

    Returns:
        The named tuple `Eigenpairs`.

    >>> nthgrad.linalg.symeig(torch.tensor([[2.0, 1.0], [1.0, 2.0]]), 1)
    Eigenpairs(eigenvalues=tensor([1.]), eigenvectors=tensor([[ 0.7071],
            [-0.7071]]))
    """
    A = _operands.as_square("symeig", A)
    M = _operands.as_companion("symeig", "M", M, A)
    P = _operands.as_preconditioner("symeig", preconditioner, A, method)
    flags, size = (return_blocks, return_status), A.shape[-1]
    request = read_request(
        "symeig", A, k, mode, method, cluster_tol, flags, derivative_options, options
    )
    given = {name: B for name, B in (("A", A), ("M", M), ("preconditioner", P)) if B is not None}
    batch = broadcast("symeig", **{name: B.shape[:-2] for name, B in given.items()})
    is_complex = any(B.dtype.is_complex for B in given.values())
    like = torch.zeros(
        (*batch, size, 1), dtype=A.dtype.to_complex() if is_complex else A.dtype, device=A.device
    )

    is_cheap = P is None and _operands.is_dense(A, M)
    if goes_dense(method, is_cheap, size, request.wanted) or 0 in batch:
        operands, found = _dense_spectrum(A, M, like, request)
    else:
        operands = Operands("symeig", like, A=A, M=M, P=P)
        found = compute(partial(_iterate, operands, request), like, *operands.tensors)
    values, X, status = eigenpairs(operands, found, request, TOO_MANY_COPIES, not request.is_lowest)
    require_linear_at("symeig", X, options, A=A, M=M)
    return Eigenpairs(values, X, *status)


def lsymeig(
    A: LinearOperator | Tensor,
    k: int | None = None,
    M: LinearOperator | Tensor | None = None,
    **options: Any,
) -> Any:
    """Return `symeig`'s smallest pairs."""
    return symeig(A, k, "smallest", M, **options)


def usymeig(
    A: LinearOperator | Tensor,
    k: int | None = None,
    M: LinearOperator | Tensor | None = None,
    **options: Any,
) -> Any:
    """Return `symeig`'s largest pairs, still in rising order."""
    return symeig(A, k, "largest", M, **options)


def _dense_spectrum(
    A: LinearOperator, M: LinearOperator | None, like: Tensor, request: Request
) -> tuple[Operands, tuple[Tensor, ...]]:
    given = {"A": A} if M is None else {"A": A, "M": M}
    matrices = [_operands.dense_matrix("symeig", B).to(like.dtype) for B in given.values()]
    shape = (*like.shape[:-1], A.shape[-1])

    def job(values: Values) -> list[Tensor]:
        for (name, B), matrix in zip(given.items(), values.tensors, strict=True):
            check_hermitian_matrix("symeig", name, matrix, B.is_hermitian)
        matrix = hermitian_part(values.expanded(0))
        if M is None:
            eigenvalues, vectors = torch.linalg.eigh(matrix)
            metric, weighted = None, vectors
        else:
            metric = hermitian_part(values.expanded(1))
            factor, info = torch.linalg.cholesky_ex(metric)
            eigen.require_definite("symeig", info)
            half = torch.linalg.solve_triangular(factor, matrix, upper=False)
            reduced = torch.linalg.solve_triangular(factor, half.mH, upper=False)
            eigenvalues, basis = torch.linalg.eigh(reduced)
            vectors = torch.linalg.solve_triangular(factor.mH, basis, upper=True)
            weighted = factor @ basis
        if not request.is_lowest:
            eigenvalues, vectors, weighted = (t.flip(-1) for t in (eigenvalues, vectors, weighted))
        labels = _clusters.dense_labels(
            eigenvalues,
            request.cluster_tol,
            lambda: _clusters.dense_uncertainty(matrix, metric, vectors, eigenvalues, vectors),
        )
        spectrum = Spectrum(eigenvalues, vectors, weighted.clone(), labels, labels < 0)
        return [*spectrum, *exact(eigenvalues).status]

    found = compute(job, *(matrix.expand(shape) for matrix in matrices))
    operators = {name: Matrix(m, True) for name, m in zip(given, matrices, strict=True)}
    return Operands("symeig", like, **operators), found


def _iterate(operands: Operands, request: Request, values: Values) -> list[Tensor]:
    count, is_lowest, tolerance, _, return_status, control = request
    like, sign = values.expanded(0).mT, 1 if is_lowest else -1

    times_A, times_M = (operands.on_rows(name, values.lift, like, caller="symeig") for name in "AM")
    pairs = eigen.lowest(
        times_A if is_lowest else lambda x: -times_A(x),
        times_M if "M" in operands else None,
        operands.on_rows("P", values.lift, like),
        like,
        count,
        tolerance,
        control,
    )
    if not return_status:
        control.conclude(pairs.outcome)
    vectors = pairs.outcome.solution.mT
    labels = eigen.cluster_labels(
        pairs.values, eigen.cluster_gap(tolerance, pairs.scale, pairs.errors)
    )
    undefined = eigen.cut_cluster(labels, count, pairs.is_whole)
    weighted = times_M(vectors.mT).mT.clone()
    return [sign * pairs.values, vectors, weighted, labels, undefined, *pairs.outcome.status]
