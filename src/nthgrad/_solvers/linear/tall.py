"""The least ‖J s + r‖ from J itself, since JᵀJ loses J's small directions to rounding."""

import math

import torch
from torch import Tensor

from nthgrad._solvers.vectors import Product, dot, epsilon, length, norm, or_one, quotient

_ROUNDINGS = 32


def balanced_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return U, σ and Vᵀ of the matrix with columns of length 1, and their lengths before."""
    lengths = or_one(length(matrix.mT).mT)
    U, sigma, Vh = torch.linalg.svd((matrix / lengths).nan_to_num(0, 0, 0), full_matrices=False)
    return U, sigma, Vh, lengths.squeeze(-2)


def is_resolved(sigma: Tensor, top: Tensor | None = None) -> Tensor:
    """Mark the singular values that are more than the rounding of the `top` one."""
    return sigma > 1000 * epsilon(sigma) * (sigma[..., :1] if top is None else top)


def by_svd(matrix: Tensor, r: Tensor) -> Tensor:
    U, sigma, Vh, lengths = balanced_svd(matrix)
    along = torch.where(is_resolved(sigma), (r.unsqueeze(-2) @ U).squeeze(-2) / sigma, 0)
    return -(along.unsqueeze(-2) @ Vh).squeeze(-2) / lengths


def in_layers(matrix: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    """Return the step that J's large rows determine, and one that only its small rows can.

    The second is along directions to which the large rows are blind, so their rounding is left out.
    """
    matrix = matrix.nan_to_num(0, 0, 0)
    lengths = or_one(length(matrix.mT).mT)
    matrix, steps, eps = matrix / lengths, [], epsilon(matrix)
    rows = sizes = length(matrix)
    while sizes.any():  # Each layer takes at least one direction, and one row.
        top = sizes.amax(-2, keepdim=True)
        is_large, matrix, r = sizes > eps**0.25 * top, matrix / or_one(top), r / or_one(top[..., 0])
        _, sigma, Vh = torch.linalg.svd(matrix * is_large, full_matrices=False)
        seen = Vh * is_resolved(sigma).unsqueeze(-1)
        own = matrix @ seen.mT
        along = by_svd(own, r)
        steps.append((along.unsqueeze(-2) @ seen).squeeze(-2) / lengths.squeeze(-2))
        r, matrix = r + (own @ along.unsqueeze(-1))[..., 0], matrix - own @ seen
        rows = rows / or_one(top)
        is_left = ~is_large & (length(matrix) > math.sqrt(eps) * rows)
        matrix, r = matrix.where(is_left, 0), r.where(is_left[..., 0], 0)
        sizes = length(matrix)
    zero = torch.zeros_like(lengths.squeeze(-2))
    return sum(steps[:1], zero), sum(steps[1:], zero)


def by_products(
    times: Product, transposed: Product, r: Tensor, noise: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Return s, and the rows that `count` steps of CGLS (Hestenes and Stiefel) did not finish.

    J's columns are about 1 long. A residual below `noise` is only rounding.
    """
    size = or_one(length(r))
    r, noise, top = -r / size, noise / size, torch.ones_like(size)
    direction = downhill = transposed(r)
    s, rho, is_open = torch.zeros_like(downhill), dot(downhill, downhill), size > 0
    for _ in range(count):
        left = norm(r)
        is_open &= (left > noise) & (rho.sqrt() > _ROUNDINGS * epsilon(r) * top * left)
        if not is_open.any():
            break
        image = times(direction)
        top = top.maximum(sigma := quotient(norm(image), norm(direction)))
        is_open &= is_resolved(sigma, top)
        alpha = quotient(rho, dot(image, image)) * is_open
        s, r = s + alpha * direction, r - alpha * image
        previous, rho = rho, dot(downhill := transposed(r), downhill)
        direction = downhill + quotient(rho, previous) * is_open * direction
    return s * size, is_open
