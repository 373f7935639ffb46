"""Singular triplets. Their derivatives are those of eigenpairs of H = [[0, A], [Aᴴ, 0]].

H has the eigenvalues ±σ with the vectors (u, ±v)/√2. Unlike AᴴA, it keeps small σ accurate.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private.results import NamedResults
from nthgrad._core.private.transforms import isolated
from nthgrad._implicit.values import Values, compute
from nthgrad._solvers.arguments import check_finite
from nthgrad._solvers.control import Status, exact
from nthgrad._solvers.linear import eigen, scaling, triplets
from nthgrad._solvers.vectors import epsilon, largest, power_of_two, probe
from nthgrad.linalg import _clusters, _operands
from nthgrad.linalg._claims import require_linear_at, require_true_adjoint
from nthgrad.linalg._kinds import Matrix
from nthgrad.linalg._operands import Operands, as_operator
from nthgrad.linalg._operator import LinearOperator
from nthgrad.linalg._spectral_options import TOO_MANY_COPIES, Request, goes_dense, read_request
from nthgrad.linalg._subspace import Spectrum, eigenpairs

_UNDEFINED = (
    "a singular value of zero has no derivative, like |x| at 0: leave it out with k. Or else "
    + TOO_MANY_COPIES
)


class SingularTriplets(NamedResults):
    """What `svd` returns.

    Attributes:
        U: Shape `(..., m, k)`.
        S: Falling singular values, `(..., k)`. With `return_blocks`, the blocks.
        Vh: Shape `(..., k, n)`.
        status: Only with `return_status`.
    """

    U: Tensor
    S: Tensor
    Vh: Tensor
    status: Status


@isolated
def svd(
    A: LinearOperator | Tensor,
    k: int | None = None,
    mode: str = "largest",
    *,
    method: str | None = None,
    cluster_tol: float | None = None,
    return_blocks: bool = False,
    return_status: bool = False,
    derivative_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Return `k` singular triplets of A, `(..., m, n)`, from the "largest" or "smallest" end.

    Differentiable to any order where the singular values are not zero. Repeated ones, and the
    other arguments, are as in `symeig`; the blocks are Uᴴ A V.

    Returns:
        The named tuple `SingularTriplets`.

    >>> nthgrad.linalg.svd(torch.tensor([[3.0, 0.0, 0.0], [0.0, 0.0, 4.0]])).S
    tensor([4., 3.])
    """
    A = as_operator("svd", "A", A)
    flags, rank = (return_blocks, return_status), min(A.shape[-2:])
    request = read_request(
        "svd", A, k, mode, method, cluster_tol, flags, derivative_options, options
    )
    require_true_adjoint("svd", given := A)
    if goes_dense(method, _operands.is_dense(A), rank, request.wanted) or 0 in A.shape:
        A = Matrix(_operands.dense_matrix("svd", A), False)
        found = compute(functools.partial(_decompose, request), A.matrix)
    else:
        found = _iterate(A, request)
    operands = Operands("svd", _zeros(A, sum(A.shape[-2:])), A=_Augmented(A))
    sigma, X, status = eigenpairs(operands, found, request, _UNDEFINED, request.is_lowest)
    U, V = (math.sqrt(2) * X).split([*A.shape[-2:]], -2)
    require_linear_at("svd", V, options, A=given)
    return SingularTriplets(U, sigma, V.mH, *status)


def _zeros(A: LinearOperator, size: int) -> Tensor:
    return torch.zeros((*A.shape[:-2], size, 1), dtype=A.dtype, device=A.device)


def _decompose(request: Request, values: Values) -> list[Tensor]:
    check_finite("svd", "A", values.tensors[0])
    A = values.expanded(0)
    U, sigma, Vh = torch.linalg.svd(A, full_matrices=False)
    uncertainty = functools.cache(lambda: _clusters.dense_uncertainty(A, None, U, sigma, Vh.mH))
    labels = _clusters.dense_labels(sigma, request.cluster_tol, uncertainty)
    if (is_zero := sigma <= 10 * epsilon(sigma) * largest(sigma)).any():
        is_zero &= sigma <= 4 * uncertainty()
    return [*_spectrum(U, sigma, Vh.mH, labels, is_zero, request.is_lowest), *exact(sigma).status]


def _iterate(A: LinearOperator, request: Request) -> tuple[Tensor, ...]:
    """Find eigenvectors of the smaller of AᴴA and A Aᴴ, and decompose A on their span."""
    count, is_lowest, tolerance, _, return_status, control = request
    is_wide = A.shape[-2] < A.shape[-1]
    tall = A.H if is_wide else A
    short = _zeros(A, tall.shape[-1])
    down, up = Operands("svd", short, A=tall), Operands("svd", _zeros(A, tall.shape[-2]), A=tall.H)
    split, sign = len(down.tensors), 1 if is_lowest else -1

    def job(values: Values) -> list[Tensor]:
        times = values.lift(lambda x, _, *tensors: down.times("A", x, tensors[:split]))
        back = values.lift(lambda x, _, *tensors: up.times("A", x, tensors[split:]))

        like = values.expanded(0).mT
        # The square of A's size may leave the dtype's range.
        unit = power_of_two(largest(times(probe(like.shape[-1:], like).expand_as(like).mT).mT))

        scaled = triplets.Tall(lambda x: times(x) / unit, lambda x: back(x) / unit)

        def gram(x: Tensor) -> Tensor:
            return sign * scaled.back(scaled.times(x.mT)).mT

        own = control
        if "atol" in control.options:
            own = replace(
                own, options={**own.options, "atol": own.get("atol") / unit.max().item() ** 2}
            )
        pairs = eigen.lowest(gram, None, lambda x: x, like, count, tolerance, own)
        outcome, scale = pairs.outcome, pairs.scale.sqrt()
        found = scaled.on_span(outcome.solution.mT)
        if control.options.keys().isdisjoint(("rtol", "atol")) and outcome.converged.any():
            share = scaling.each_tolerance(control.default_tolerance(like))
            found, is_met = scaled.refine(found, count, is_lowest, scale, share)
            outcome = outcome.without(~is_met)
        if not return_status:
            control.conclude(outcome)
        U, V = (found.V, found.U) if is_wide else (found.U, found.V)
        sigma, errors, scale = (
            t * unit[..., 0] for t in (found.sigma, scaled.errors(found), scale)
        )
        labels = eigen.cluster_labels(sigma, eigen.cluster_gap(tolerance, scale, errors))
        known = _spectrum(U, sigma, V, labels, sigma <= 10 * epsilon(sigma) * scale, is_lowest)
        is_cut = eigen.cut_cluster(known.labels, count, pairs.is_whole)
        return [*known._replace(undefined=known.undefined | is_cut), *outcome.status]

    return compute(job, short, *down.tensors, *up.tensors)


def _spectrum(
    U: Tensor, sigma: Tensor, V: Tensor, labels: Tensor, is_zero: Tensor, is_lowest: bool
) -> Spectrum:
    """Return the pairs of H: those for σ from the wanted end, then those for −σ."""
    if is_lowest:
        U, sigma, V = U.flip(-1), sigma.flip(-1), V.flip(-1)
        labels, is_zero = labels[..., -1:] - labels.flip(-1), is_zero.flip(-1)
    vectors = torch.cat([torch.cat([U, U], -1), torch.cat([V, -V], -1)], -2) / math.sqrt(2)
    labels = torch.cat([labels, labels + sigma.shape[-1]], -1)
    values = torch.cat([sigma, -sigma], -1)
    return Spectrum(values, vectors, vectors.clone(), labels, torch.cat([is_zero, is_zero], -1))


class _Augmented(LinearOperator):
    """H, which is never formed: for a tall A it would be far larger."""

    def __init__(self, A: LinearOperator) -> None:
        size = sum(A.shape[-2:])
        super().__init__((*A.shape[:-2], size, size), True, A.dtype, A.device)
        self._A = A

    def _is_own_adjoint(self) -> bool:
        return isinstance(self._A, Matrix)

    def _mm(self, x: Tensor) -> Tensor:
        u, v = x.split(list(self._A.shape[-2:]), -2)
        return torch.cat([self._A.mm(v), self._A.rmm(u)], -2)
