"""Products and running totals, taken in pairs. PyTorch's derivatives divide by each factor."""

from collections.abc import Callable

import torch
from torch import Tensor


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """Return the running totals along the first axis, in linear work and logarithmic depth."""
    if len(x) < 2:
        return x
    odd = _scan(combine, combine(x[:-1:2], x[1::2]))
    even = torch.cat([x[:1], combine(odd[: (len(x) - 1) // 2], x[2::2])])
    return torch.cat([torch.stack([even[: len(odd)], odd], 1).flatten(0, 1), even[len(odd) :]])


def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _scan(torch.mul, torch.atleast_1d(x).to(dtype).movedim(dim, 0)).movedim(0, dim)


def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(torch.logaddexp, torch.atleast_1d(x).movedim(dim, 0)).movedim(0, dim)


def prod(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    factors = (x.flatten() if dim is None else torch.atleast_1d(x).movedim(dim, 0)).to(dtype)
    while len(factors) > 1:
        half = len(factors) // 2
        factors = torch.cat([factors[:half] * factors[half : 2 * half], factors[2 * half :]])
    return factors[0] if len(factors) else factors.sum(0) + 1
