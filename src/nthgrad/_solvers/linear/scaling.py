"""The sizes of a linear map's rows and columns, from its products with random signs."""

import torch
from torch import Tensor

from nthgrad._solvers.vectors import Product, epsilon, largest, or_one, power_of_two, signs

UNEVEN = 100  # Rows or columns that differ in size by less are taken as they are.
_ROUNDS = 12


def each_tolerance(tolerance: float) -> float:
    """Return what one equation may miss by, when all of them together meet `tolerance`."""
    return min(300 * tolerance, max(1e-4, tolerance))


def sizes_of(x: Tensor) -> Tensor:
    """Return a positive size for each element, of at least ε² of the largest."""
    size = x.abs()
    top = size.amax(-1, keepdim=True)
    return torch.add(size, or_one(top), alpha=epsilon(x) ** 2)


def row_sizes(product: Product, units: Tensor, seed: int = 0, count: int = 3) -> Tensor:
    """Estimate |A| `units`. A row of zeros gets the size of the largest."""
    sizes = sum(product(units * signs(units, seed + i)).abs() for i in range(count)) / count
    assert isinstance(sizes, Tensor)
    top = largest(sizes.nan_to_num(0, 0))
    return torch.where((sizes > 0) & sizes.isfinite(), sizes, or_one(top))


def is_uneven(sizes: Tensor) -> Tensor:
    """Mark the rows whose sizes lie far apart. Zeros do not count."""
    top = largest(sizes)
    return top > UNEVEN * sizes.where(sizes > 0, top).amin(-1, keepdim=True)


def balance(
    product: Product, adjoint: Product | None, like: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Return r and c that even out the rows and columns of diag(r) A diag(c), unless they are even.

    For a Hermitian map, give `product` as its own `adjoint`, and r equals c.
    """
    ones = torch.ones_like(like)
    rows = columns = ones.real
    for attempt in range(_ROUNDS):
        across = rows * row_sizes(product, columns * ones, 6 * attempt, 3 if attempt else 6)
        down = across
        if adjoint is not None and adjoint is not product:
            try:
                down = columns * row_sizes(adjoint, rows * ones, 6 * attempt, 3 if attempt else 6)
            except RuntimeError:  # An operator outside autograd has no adjoint.
                adjoint = None
        if not attempt and not (is_uneven(across) | is_uneven(down)).any():
            return None
        if adjoint is None:
            return 1 / across, columns
        rows, columns = rows * across.rsqrt(), columns * down.rsqrt()
    return rows, columns


def own_units(sizes: Tensor) -> Tensor:
    """Return a column u for which no `sizes[i, j]` · u[j] / u[i] stands out from the others.

    That is the leading eigenvector, and this much squaring carries it along any chain of elements.
    """
    size = sizes.shape[-1]
    diagonal = largest(sizes.diagonal(0, -2, -1)).clamp(min=1).unsqueeze(-1)
    paths = sizes / diagonal + sizes.new_ones(size).diag()
    for _ in range(size.bit_length()):
        paths = paths @ paths
        paths = paths / paths.amax((-2, -1), keepdim=True)
    return power_of_two(paths.sum(-1, keepdim=True))
