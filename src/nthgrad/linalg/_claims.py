"""Probing what an operator says of itself: that it is Hermitian, and that it broadcasts."""

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._solvers.vectors import dot, epsilon, largest, probe
from nthgrad.linalg._operator import LinearOperator, Matrix


def require_true_claims(function: str, name: str, A: LinearOperator) -> None:
    """Raise for a gap far beyond rounding. A smaller one may be the step of a finite difference."""
    is_stored = isinstance(A, Matrix)
    if 0 in A.shape or (is_stored and not A.is_hermitian):
        return
    shape, like = (*A.shape[:-2], A.shape[-1], 2), torch.empty(0, dtype=A.dtype, device=A.device)
    x = probe(shape[-2:], like, 1).expand(shape)
    image = (A._fullmatrix() @ x if is_stored else A.mm(x)).detach()
    size, slack = largest(image.flatten(-2)), epsilon(like) ** 0.25

    def is_off(difference: Tensor, bound: Tensor) -> bool:
        return bool(transforms.in_any_batch((difference.abs() > slack * bound).any()))

    (u, v), (Au, Av) = x.unbind(-1), image.unbind(-1)
    if not is_stored and is_off(A.mv(v).detach() - Av, size):
        raise ValueError(
            f"{function}: {name}'s product with several vectors differs from its products with "
            "each. It must act on the last axis alone, as x.roll(1, -1) does, unlike x.roll(1)."
        )
    if A.is_hermitian and is_off(dot(u, Av) - dot(Au, v), size * A.shape[-1] ** 0.5):
        raise ValueError(
            f"{function}: {name} has is_hermitian=True, but differs from its adjoint, the "
            "conjugate transpose. Leave that flag out, or pass the Hermitian part, (A + A.H) / 2."
        )
