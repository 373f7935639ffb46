"""Linear algebra."""

from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private.dispatcher import Operator

_EXPANDED = 3  # Determinants up to this size are polynomials, and so right where they vanish.


def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Tensor:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    x: Tensor = torch.linalg.lu_solve(factors, pivots, b[..., None] if is_vector else b, left=left)
    return x[..., 0] if is_vector else x


def _by_minors(a: Tensor) -> Tensor:
    if not (size := a.shape[-1]):
        return a.sum((-2, -1)) + 1
    minors = (torch.cat([a[..., 1:, :n], a[..., 1:, n + 1 :]], -1) for n in range(size))
    terms: list[Tensor] = [
        (-1) ** n * a[..., 0, n] * _by_minors(minor) for n, minor in enumerate(minors)
    ]
    return sum(terms[1:], terms[0])


def det(a: Tensor) -> Tensor:
    """Turn the matrix so that its smallest singular values come last, and expand only those."""
    if (head := a.shape[-1] - _EXPANDED) <= 0:
        return _by_minors(a)
    u, _, vh = torch.linalg.svd(a.detach().nan_to_num(0, 0, 0))
    top, bottom = (u.mH @ a @ vh.mH).split([head, _EXPANDED], -2)
    rest = bottom[..., head:] - bottom[..., :head] @ solve(top[..., :head], top[..., head:])
    sign, size = slogdet(top[..., :head])
    result: Tensor = torch.linalg.det(u @ vh) * sign * size.exp() * _by_minors(rest)
    return result


def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    diagonal = factors.diagonal(0, -2, -1)
    swaps = (pivots != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1)
    if a.is_complex():
        logarithm = diagonal.log().sum(-1)
        return (1 - swaps % 2 * 2) * (1j * logarithm.imag).exp(), logarithm.real
    return (1 - swaps % 2 * 2) * diagonal.detach().sign().prod(-1), diagonal.abs().log().sum(-1)


def householder_product(vectors: Tensor, scales: Tensor) -> Tensor:
    product = identity = torch.eye(*vectors.shape[-2:], dtype=vectors.dtype, device=vectors.device)
    columns = vectors.tril(-1) + identity
    for place in reversed(range(scales.shape[-1])):
        column = columns[..., place, None]
        product = product - scales[..., place, None, None] * column @ (column.mH @ product)
    return product.expand_as(vectors)


def lstsq(operator: Operator, a: Tensor, b: Tensor, *options: Any, **driver: Any) -> Any:
    """PyTorch gives the residuals and the singular values no derivative."""
    x, residuals, rank, singular = operator(a, b, *options, **driver)
    if residuals.numel():
        errors = a @ x - b if x.ndim == a.ndim else (a @ x[..., None] - b[..., None])
        residuals = (errors * errors.conj()).real.sum(-2).view_as(residuals)
    if singular.numel():
        singular = torch.linalg.svdvals(a).expand_as(singular)
    return x, residuals, rank, singular
