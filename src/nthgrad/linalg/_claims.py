"""Probing what an operator says of itself: that it is linear, Hermitian, and broadcasts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._solvers.arguments import check_finite
from nthgrad._solvers.vectors import dot, epsilon, largest, norm, power_of_two, probe
from nthgrad.linalg._kinds import Matrix, _Sparse
from nthgrad.linalg._operator import LinearOperator


def probes(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return two columns with no pattern, for an operand `(*batch, size)`."""
    return probe((shape[-1], 2), like, 1).expand(*shape, 2)


def asymmetry(x: Tensor, image: Tensor) -> Tensor:
    """Estimate ‖A − Aᴴ‖ / ‖A‖ from the image of `probes`."""
    (u, v), (Au, Av) = x.unbind(-1), image.unbind(-1)
    unit = largest(image.flatten(-2))  # The squares may leave the dtype's range.
    gap = (dot(u, Av) - dot(Au, v)).abs() / unit
    return (gap / (norm(Au / unit) + norm(Av / unit))).nan_to_num(0)


def require_true_claims(function: str, name: str, A: LinearOperator) -> None:
    """Raise for a gap far beyond rounding. A smaller one may be the step of a finite difference."""
    is_stored = isinstance(A, Matrix)
    if 0 in A.shape or (is_stored and not A.is_hermitian):
        return
    x = probes((*A.shape[:-2], A.shape[-1]), torch.empty(0, dtype=A.dtype, device=A.device))
    image = (A._fullmatrix() @ x if is_stored else A.mm(x)).detach()

    def is_off(error: Tensor) -> bool:
        return bool(transforms.in_any_batch((error > epsilon(x) ** 0.25).any()))

    if not is_stored:
        # A preconditioner may be an inner iteration, which is linear only roughly.
        mix = [-0.6, 0.9j if x.is_complex() else 0.9]  # A conjugate is not linear.
        weights = x.new_tensor([0, 1] if name == "preconditioner" else mix)
        difference = A.mv(x @ weights).detach() - image @ weights
        if is_off(difference.abs() / largest(image.flatten(-2))):
            raise ValueError(
                f"{function}: {name}'s product with several vectors differs from its products with "
                "each, or with their sum. It must be linear, with no constant term. It must act on "
                "the last axis alone, as x.roll(1, -1) does, unlike x.roll(1)."
            )
    if A.is_hermitian and is_off(asymmetry(x, image)):
        raise ValueError(
            f"{function}: {name} has is_hermitian=True, but differs from its adjoint, the "
            "conjugate transpose. Leave that flag out, or pass the Hermitian part, (A + A.H) / 2."
        )


def require_true_adjoint(function: str, A: LinearOperator) -> None:
    """Raise unless uᴴ (A v) = (Aᴴ u)ᴴ v, as it may not where `rmv` is the user's."""
    if isinstance(A, Matrix | _Sparse) or 0 in A.shape or A.is_hermitian:
        return
    like = torch.empty(0, dtype=A.dtype, device=A.device)
    v = probes((*A.shape[:-2], A.shape[-1]), like)
    u = A.mm(v).detach().mT
    u = u / (unit := largest(u))
    try:
        error = dot(A.rmm(u.mT).detach().mT / unit, v.mT) / dot(u, u) - 1
    except NotImplementedError:  # It has none, and a small operator needs none.
        return
    if transforms.in_any_batch((error.abs() > epsilon(v) ** 0.25).any()):
        raise ValueError(
            f"{function}: A's rmv is not the product with its adjoint, the conjugate transpose. "
            "Correct it, or leave it out and autograd supplies it."
        )


def require_linear_at(
    function: str, X: Tensor, options: Mapping[str, Any], **operators: LinearOperator | None
) -> None:
    """Raise if a product is further from linear at the size of the columns X than at size 1."""
    for name, A in operators.items():
        if A is None or isinstance(A, Matrix | _Sparse) or not X.numel():
            continue
        x, tiny = X.detach(), torch.finfo(X.dtype).tiny
        size = power_of_two(largest(x.mT).mT.clamp(min=tiny))
        images = A.mm(torch.cat([x, x / size, 0.7 * (x / size)], -1)).detach()
        here, unit, near = images.tensor_split(3, -1)
        # `own` is the product's rounding, or the error of a finite difference.
        gap, own = (largest((image - unit).mT) for image in (here / size, near / 0.7))
        share = max(epsilon(x) ** 0.5, options.get("rtol") or 0)
        allowed = 30 * own + share * largest(unit.mT) + tiny / size.mT
        if transforms.in_any_batch((gap > allowed).any()):
            raise ValueError(
                f"{function}: {name}'s product must be linear, but is not for vectors of the "
                "result's size. Remove any clamp, threshold or power from it, or use rootfinder."
            )


def require_hermitian(function: str, name: str, error: float, like: Tensor) -> None:
    if error > epsilon(like) ** 0.5:
        raise ValueError(
            f"{function}: {name} must be Hermitian, but differs from its adjoint by {error:.2g} "
            "of its size. Pass (A + A.H) / 2 if you mean its Hermitian part."
        )


def check_hermitian_matrix(function: str, name: str, matrix: Tensor, is_flagged: bool) -> None:
    """For plain tensors."""
    check_finite(function, name, matrix)
    if not is_flagged and matrix.numel():
        matrix = matrix / largest(matrix.flatten(-2)).unsqueeze(-1)  # Its squares may underflow.
        error = torch.linalg.matrix_norm(matrix - matrix.mH) / torch.linalg.matrix_norm(matrix)
        require_hermitian(function, name, float(error.nan_to_num(0).max()), matrix)
