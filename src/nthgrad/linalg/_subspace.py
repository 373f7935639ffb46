"""Derivatives of eigenpairs. Each cluster is an invariant subspace, which is a root:

    A X − M X Λ = 0,    1 − W₀ᴴ X = 0 inside the clusters,    Λ = 0 outside them,

with W₀ = M₀ X₀ held fixed. Λ has a full block for each cluster, so the equations stay regular
when a perturbation splits one. The unknown is X stacked on Λ, and its Jacobian is Hermitian.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._core.undefined import undefined as undefined_term
from nthgrad._implicit.calculus import for_each
from nthgrad._implicit.linearization import Linearization
from nthgrad._implicit.root import root, wants_derivatives
from nthgrad._solvers.control import Control, SingularError, Status
from nthgrad._solvers.linear import dense, krylov
from nthgrad._solvers.vectors import epsilon, length, or_one, probe
from nthgrad.linalg._basis_check import watch_basis
from nthgrad.linalg._operands import Operands
from nthgrad.linalg._operator import hermitian_part
from nthgrad.linalg._spectral_options import Request

_DEEPEST = 4  # The highest order whose rounding is foreseen.
_PIVOT_SHARE = 0.7309  # No ratio that a symmetric problem is likely to have between two entries.


class Spectrum(NamedTuple):
    """Known eigenpairs, the wanted ones first. All of it is constant."""

    values: Tensor  # (*batch, known)
    vectors: Tensor  # (*batch, size, known), M-orthonormal
    weighted: Tensor  # M times the vectors
    labels: Tensor  # (*batch, known): equal within a cluster, and rising
    undefined: Tensor  # (*batch, known): pairs that have no derivative to be found


def eigenpairs(
    operands: Operands, found: Sequence[Tensor], request: Request, why_undefined: str, flips: bool
) -> tuple[Tensor, Tensor, list[Status]]:
    """Return the wanted values or blocks, their vectors, and the status if that is wanted too.

    `operands` holds A, M and P, and `found` a spectrum and a status. `flips` reverses the order.
    """
    spectrum, status = Spectrum(*found[:5]), Status(*found[5:])
    count, control = request.wanted, request.control.derived
    size, labels = spectrum.vectors.shape[-2], spectrum.labels
    # A cluster that `count` cuts is solved whole.
    is_needed = labels <= labels[..., count - 1 : count]
    width = int(transforms.in_any_batch(is_needed.reshape(-1, labels.shape[-1]).any(0)).sum())
    same = (labels.unsqueeze(-1) == labels[..., None, :width]) & is_needed[..., None, :width]
    within = same[..., :width, :]
    has_cluster = bool(transforms.in_any_batch(within.sum(-1) > 1).any())
    X = spectrum.vectors[..., :width]
    blocks = torch.diag_embed(spectrum.values[..., :width]).to(X.dtype)

    if is_tracked := wants_derivatives(X):
        operands.prepare_derivatives(X)
        y = root(
            functools.partial(_residual, operands),
            torch.cat([X, blocks], -2),
            [*spectrum[:3], same, spectrum.undefined[..., None, :width], *operands.tensors],
            converged=status.converged,
            linear=functools.partial(_solve, operands, control, why_undefined),
            control=control,
            require_unchanged=operands.require_unchanged,
        )
        y = operands.guarded(y, X)
        if request.cluster_tol is None:
            y = _refusing_close_values(control.caller, y, spectrum, count)
        X, blocks = y[..., :size, :], y[..., size:, :]
        X, blocks = _orthonormalise(X, operands.live("M", X), blocks, within, has_cluster)
    phases = _phases(X)
    X, blocks = X * phases, hermitian_part(phases.mH * blocks * phases) * within
    values = blocks.diagonal(0, -2, -1).real
    if has_cluster and is_tracked:
        is_wanted = torch.arange(width, device=X.device) < count
        same = within & (is_wanted | is_wanted[:, None])
        values, X = watch_basis(control.caller, same, values, X, request.return_blocks)
    values, X, blocks = values[..., :count], X[..., :count], blocks[..., :count, :count]
    if flips:
        values, X, blocks = values.flip(-1), X.flip(-1), blocks.flip(-1, -2)
    return blocks if request.return_blocks else values, X, [status] * request.return_status


def _refusing_close_values(caller: str, y: Tensor, spectrum: Spectrum, count: int) -> Tensor:
    """Each order after the first divides rounding by a gap once more, until nothing is left."""
    values, labels, width = spectrum.values, spectrum.labels, y.shape[-1]
    gaps = values.diff().abs() / values[..., 1:].abs().maximum(values[..., :-1].abs())
    gaps = torch.where(labels.diff() == 0, 1, gaps.nan_to_num(1))
    if not transforms.in_any_batch((gaps ** (_DEEPEST - 1) < 10 * epsilon(values)).any()):
        return y
    ones = torch.ones_like(values[..., :1])
    nearest = torch.cat([ones, gaps], -1).minimum(torch.cat([gaps, ones], -1))[..., None, :width]
    is_wanted, is_refused = torch.arange(width, device=y.device) < count, nearest < 0
    for order in range(2, _DEEPEST + 1):
        is_lost = (nearest ** (order - 1) < 10 * epsilon(values)) & is_wanted & ~is_refused
        if transforms.in_any_batch(is_lost.any()):
            message = (
                f"{caller}: two values are so close that rounding may leave no digit of a "
                f"derivative of order {order}. Use matrix_function, or join them by cluster_tol "
                "and use return_blocks=True. To go on as they are, pass cluster_tol=0."
            )
            # One number that moves with all of those columns.
            motion = (y * is_lost * (2 + probe(y.shape[-2:], y))).sum((-2, -1), keepdim=True)
            mask = is_lost.any(-1, keepdim=True)
            y = y + undefined_term(motion, mask, order, message) * is_lost
            is_refused = is_refused | is_lost
    return y


def _orthonormalise(
    X: Tensor, MX: Tensor, blocks: Tensor, within: Tensor, has_cluster: bool
) -> tuple[Tensor, Tensor]:
    """With Xᴴ M X = L Lᴴ, return X L⁻ᴴ and Lᴴ Λ L⁻ᴴ."""
    if not has_cluster:
        return X * (X.conj() * MX).real.sum(-2, keepdim=True).rsqrt(), blocks
    identity = torch.eye(X.shape[-1], dtype=X.dtype, device=X.device)
    upper = torch.linalg.cholesky(torch.where(within, hermitian_part(X.mH @ MX), identity)).mH
    inverse = torch.linalg.solve_triangular(upper, identity, upper=True)
    return X @ inverse, upper @ blocks @ inverse


def _phases(X: Tensor) -> Tensor:
    """Return the factors that make each column's first large entry real and positive."""
    sizes = X.detach().abs()
    is_large = sizes >= _PIVOT_SHARE * sizes.amax(-2, keepdim=True)
    pivots = (X * (is_large & (is_large.cumsum(-2) == 1))).sum(-2, keepdim=True)
    if not X.is_complex():
        return pivots.detach().sign()
    return pivots.conj() * (pivots.real**2 + pivots.imag**2).rsqrt()


def _residual(
    operands: Operands,
    y: Tensor,
    _values: Tensor,
    _vectors: Tensor,
    weighted: Tensor,
    same: Tensor,
    _undefined: Tensor,
    *tensors: Tensor,
) -> Tensor:
    width = y.shape[-1]
    X, blocks, within = y[..., :-width, :], y[..., -width:, :], same[..., :width, :]
    AX, MX = (operands.hermitian_times(name, X, tensors) for name in "AM")
    identity = torch.eye(width, dtype=y.dtype, device=y.device)
    gauge = torch.where(within, identity - weighted[..., :width].mH @ X, blocks)
    whole = torch.cat([AX - MX @ (blocks * within), gauge], -2)
    # A column that only another entry of the batch needs stays as it is.
    return torch.where(same.any(-2, keepdim=True), whole, y)


def _solve(
    operands: Operands,
    control: Control,
    why_undefined: str,
    jacobian: Linearization,
    stack: Tensor,
    _transposed: bool,
) -> Tensor:
    """Solve in the known eigenvectors V by dividing by gaps, and iterate in the rest."""
    constants = jacobian.lift(lambda _, *tensors: tensors[:5])(jacobian.y)
    values, V, W, same, undefined = constants
    if (undefined & (stack != 0)).any():
        raise SingularError(f"{control.caller}: {why_undefined}")
    width, is_active = stack.shape[-1], same.any(-2, keepdim=True)
    R, S = stack[..., :-width, :] * is_active, stack[..., -width:, :]
    gaps = values.unsqueeze(-1) - values[..., None, :width]
    along = V.mH @ R
    given = torch.nn.functional.pad(S, (0, 0, 0, V.shape[-1] - width))
    weights = torch.where(same, -given, along / or_one(gaps))
    blocks = torch.where(same[..., :width, :], (gaps * weights - along)[..., :width, :], S)
    X = V @ weights
    if V.shape[-1] < V.shape[-2]:
        rest = (R - W @ along).mT
        rest = rest * (length(rest) > 30 * epsilon(rest) * length(R.mT))
        if rest.any():
            X = X + _solve_outside(operands, control, jacobian, rest, values[..., :width], V, W).mT
    return torch.where(is_active, torch.cat([X, blocks], -2), stack)


def _solve_outside(
    operands: Operands,
    control: Control,
    jacobian: Linearization,
    rows: Tensor,
    values: Tensor,
    V: Tensor,
    W: Tensor,
) -> Tensor:
    """Solve (A − λ M) z = r for each row, with z M-orthogonal to V and r orthogonal to V."""

    times_A, times_M, times_P = (
        operands.on_rows(name, jacobian.lift, rows[0], caller=control.caller * (name != "P"))
        for name in "AMP"
    )
    shifts = values.unsqueeze(-1)
    V_rows, W_rows = V.mT.contiguous(), W.mT.contiguous()

    def inside(z: Tensor) -> Tensor:
        return z - z @ W_rows.mH @ V_rows

    def outside(r: Tensor) -> Tensor:
        return r - r @ V_rows.mH @ W_rows

    def product(z: Tensor) -> Tensor:
        return outside(torch.addcmul(times_A(z), shifts, times_M(z), value=-1))

    def precondition(r: Tensor) -> Tensor:
        return inside(times_P(outside(r)))

    rows = outside(rows)
    if control.method == "dense":
        identity = torch.eye(V.shape[-2], dtype=V.dtype, device=V.device)
        identity = identity.expand(*V.shape[:-1], -1)
        A, M = (times(identity).mT.unsqueeze(-3) for times in (times_A, times_M))
        # Lifting the known eigenvalues above all the shifts makes each system regular.
        known = (
            4 * A.abs().sum(-1).amax(-1)[..., None, None] / M.abs().amax() + 4 * shifts.abs().amax()
        )
        matrices = A - shifts.unsqueeze(-1) * M + known * (W @ W.mH).unsqueeze(-3)
        return inside(dense.solve(matrices, rows.unsqueeze(-1))[0].squeeze(-1))
    is_plain = "M" not in operands and "P" not in operands
    outcome, _ = krylov.solve(
        functools.partial(for_each, product),
        rows,
        control,
        hermitian=True,
        precondition=(lambda r: r) if is_plain else functools.partial(for_each, precondition),
    )
    control.conclude(outcome)
    return inside(outcome.solution)
