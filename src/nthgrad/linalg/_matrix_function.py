"""Functions of Hermitian matrices.

With A = Q diag(λ) Qᴴ and D = Qᴴ δA Q, the Daleckii–Krein series has no gap in a denominator:

    Qᴴ f(A + δA) Q = Σ_k Σ f[λ_a, λ_b, …, λ_z] D_ab D_bc … D_yz,    with k factors D.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._core.arguments import check_callable, check_choice
from nthgrad._core.private.transforms import isolated
from nthgrad._implicit.closure import Closure
from nthgrad._implicit.expansion import StandIn, expansion
from nthgrad._implicit.linearization import Linearization
from nthgrad._implicit.root import root, wants_derivatives
from nthgrad._implicit.values import Values, compute, examine
from nthgrad._solvers.control import Control, SingularError
from nthgrad._solvers.vectors import epsilon, largest
from nthgrad.linalg import _clusters, _divided_differences, _operands
from nthgrad.linalg._claims import check_hermitian_matrix
from nthgrad.linalg._operator import LinearOperator, hermitian_part

_NAME = "matrix_function"
_NAMED = {"sqrt": torch.sqrt, "log": torch.log, "exp": torch.exp}
_TABLE_ENTRIES = 2**25


@isolated
def matrix_function(A: LinearOperator | Tensor, fcn: str | Callable[[Tensor], Tensor]) -> Tensor:
    """Return Q fcn(λ) Qᴴ for Hermitian A = Q diag(λ) Qᴴ, of shape `(..., n, n)`.

    Differentiable to any order, in A and in the tensors that `fcn` uses, also at repeated and
    nearly repeated eigenvalues. Order k in A needs nᵏ⁺¹ ≤ 2²⁵, except for the square root.

    Args:
        A: Flagged Hermitian, or Hermitian within rounding. An operator is made dense.
        fcn: "sqrt", "log", "exp", or a smooth function that acts on each element of a real
            tensor `(..., any length)`. Its values may be complex.

    >>> nthgrad.linalg.matrix_function(torch.tensor([[5.0, 4.0], [4.0, 5.0]]), "sqrt")
    tensor([[2.0000, 1.0000],
            [1.0000, 2.0000]])
    """
    A = _operands.as_square(_NAME, A)
    if isinstance(fcn, str):
        check_choice(_NAME, "fcn", fcn, _NAMED)
        fcn = _NAMED[fcn]
    check_callable(_NAME, "fcn", fcn)
    given, is_flagged = _operands.dense_matrix(_NAME, A), A.is_hermitian
    if not given.numel():
        return given.clone()

    def decompose(values: Values) -> tuple[Tensor, Tensor]:
        check_hermitian_matrix(_NAME, "A", values.tensors[0], is_flagged)
        eigenvalues, Q = torch.linalg.eigh(matrix := hermitian_part(values.expanded(0)))
        if fcn is torch.sqrt:  # Rounding can push the zeros of a semidefinite matrix below zero.
            noise = Q.shape[-1] * epsilon(Q) * largest(eigenvalues)
            # Or above it. But a small one that is no cancellation of larger terms is real.
            terms = (Q.abs() * (matrix.abs() @ Q.abs())).sum(-2)
            is_zero = (eigenvalues >= -noise) & (eigenvalues <= Q.shape[-1] * epsilon(Q) * terms)
            eigenvalues = eigenvalues.masked_fill(is_zero, 0)
        return eigenvalues, Q

    eigenvalues, Q = compute(decompose, given)
    closure = Closure(_NAME, fcn)
    result = closure.observe(eigenvalues)
    if not isinstance(result, Tensor) or result.shape != eigenvalues.shape:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(
            f"{_NAME}: fcn must return the shape it is given, {tuple(eigenvalues.shape)}, "
            f"got {got}."
        )
    examine(functools.partial(_check_values, closure), eigenvalues, *closure.tensors)
    if fcn is torch.sqrt:
        return _square_root(hermitian_part(given), result, Q)
    examine(functools.partial(_check_zeros, closure), eigenvalues, Q, given, *closure.tensors)
    if not wants_derivatives(Q):
        return _from_eigenbasis(torch.diag_embed(result), Q)
    closure.remember(eigenvalues)
    expand = functools.partial(_series, closure, A.shape[-1])
    matrix = expansion(expand, hermitian_part(given), eigenvalues, Q, *closure.tensors)
    return matrix + closure.leak_guard(eigenvalues) if closure.exports else matrix


def _check_values(closure: Closure, values: Values) -> None:
    f = values.lift(lambda x, _, *tensors: closure.evaluate([x], tensors))
    points = values.expanded(0)
    results = f(points)
    if not results.isfinite().all():
        raise ValueError(
            f"{_NAME}: fcn must be finite on the spectrum of A, but is not at the eigenvalue "
            f"{points[~results.isfinite()][0]:.6g}."
        )
    again = f(torch.cat([points.flip(-1), points[..., :1]], -1))[..., :-1].flip(-1)
    if (largest(again - results) > epsilon(points) ** 0.5 * largest(results)).any():
        raise ValueError(f"{_NAME}: fcn must act on each element alone, but it mixes them.")


def _check_zeros(closure: Closure, values: Values) -> None:
    """An eigenvalue that may be 0 is only rounding, and so is its reciprocal or logarithm."""
    points, Q, A = map(values.expanded, range(3))
    if (points.abs() <= epsilon(points) ** 0.5 * largest(points)).any():
        error = _clusters.dense_uncertainty(hermitian_part(A), None, Q, points, Q)
        f = values.lift(lambda x, _, _Q, _A, *tensors: closure.evaluate([x], tensors))
        results = f(points)
        moved = f(torch.where(points.abs() <= error, points + error.copysign(points), points))
        if (largest(moved - results) > epsilon(points) ** 0.25 * largest(results)).any():
            raise SingularError(
                f"{_NAME}: A is singular to working precision, and fcn is so steep at 0 that its "
                "value there is only rounding. Add a small multiple of the identity to A."
            )


def _from_eigenbasis(matrix: Tensor, Q: Tensor) -> Tensor:
    dtype = torch.promote_types(matrix.dtype, Q.dtype)
    return Q.to(dtype) @ matrix.to(dtype) @ Q.to(dtype).mH


def _series(closure: Closure, size: int, order: int) -> StandIn:
    if order and size ** (order + 1) > _TABLE_ENTRIES:
        raise ValueError(
            f"{_NAME}: a derivative of order {order} needs n^{order + 1} ≤ 2^25, got n = {size}. "
            "For larger matrices, apply fcn to the result of symeig."
        )
    closure.require_unchanged()

    def stand_in(A: Tensor, eigenvalues: Tensor, Q: Tensor, *tensors: Tensor) -> Tensor:
        D = Q.mH @ (A - A.detach()) @ Q
        tables = _divided_differences.tables(
            lambda x: closure.elsewhere([x], tensors), eigenvalues, order
        )
        total = torch.diag_embed(next(tables))
        for k, term in enumerate(tables, 1):
            term = term * D.reshape(*D.shape, *[1] * (k - 1))
            for rest in reversed(range(k - 1)):  # Sum over the second axis of points.
                factor = D.reshape(*D.shape[:-2], 1, size, size, *[1] * rest)
                term = (term * factor).sum(-2 - rest)
            total = total + term
        return _from_eigenbasis(total, Q)

    return stand_in


def _square_root(A: Tensor, roots: Tensor, Q: Tensor) -> Tensor:
    """The root of X² − A, whose Jacobian multiplies by √λ_a + √λ_b in the eigenbasis."""

    def linear(jacobian: Linearization, stack: Tensor, _transposed: bool) -> Tensor:
        roots, Q = jacobian.lift(lambda _, _A, *constants: constants)(jacobian.y)
        if not roots.all():
            raise SingularError(f"{_NAME}: the square root has no derivative at a singular A.")
        return _from_eigenbasis(Q.mH @ stack @ Q / (roots.unsqueeze(-1) + roots.unsqueeze(-2)), Q)

    X = (Q * roots.unsqueeze(-2)) @ Q.mH
    return root(
        lambda X, A, *_: X @ X - A,
        X,
        [A, roots, Q],
        converged=torch.ones(A.shape[:-2], dtype=torch.bool, device=A.device),
        linear=linear,
        control=Control(_NAME, None, is_derivative=True),
    )
