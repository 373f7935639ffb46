"""Distances between rows. Where a distance is zero, its derivatives count as zero too."""

import math

import torch
from torch import Tensor

from nthgrad._core.private import transforms

_MOST_DIRECT_ROWS = 25  # Beyond these, PyTorch too gets Euclidean distances from a product.


def _power(x: Tensor, exponent: float) -> Tensor:
    is_zero = x <= 0
    return x.masked_fill(is_zero, 1).pow(exponent).masked_fill(is_zero, 0)


def _norm(differences: Tensor, p: float, axes: int | list[int] = -1) -> Tensor:
    if p == 0 or not differences.numel():
        return ((differences != 0) + 0 * differences).sum(axes)
    if p == math.inf:
        return differences.abs().amax(axes)
    powers = differences**p if p % 2 == 0 else _power(differences.abs(), p)
    return _power(powers.sum(axes), 1 / p)


def vector_norm(
    x: Tensor, p: float = 2, axes: list[int] | None = None, keepdim: bool = False, **_: object
) -> Tensor:
    sizes = x.abs() if x.is_complex() else x
    return _norm(sizes, p, axes or [*range(x.ndim)])


def is_smooth_norm(x: Tensor, p: float = 2, *_: object, **__: object) -> bool:
    return 1 < p < math.inf and transforms.tangents_flow()


def cdist(a: Tensor, b: Tensor, p: float = 2.0, mode: int | None = None) -> Tensor:
    is_large = max(a.shape[-2], b.shape[-2]) > _MOST_DIRECT_ROWS
    if p != 2 or mode == 2 or not (mode == 1 or is_large):
        return _norm(a.unsqueeze(-2) - b.unsqueeze(-3), p)
    sizes = (a * a).sum(-1, True) + (b * b).sum(-1).unsqueeze(-2)
    squares = sizes - 2 * a @ b.mT
    is_rounding = squares < 4 * torch.finfo(a.dtype).eps * sizes
    return _power(squares.masked_fill(is_rounding, 0), 0.5)


def pdist(a: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(len(a), len(a), 1, device=a.device)
    return _norm(a[first] - a[second], p)
