"""Conjugate gradients: for linear systems, for steps downhill, and to find a flat direction."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nthgrad._solvers.vectors import Product, dot, length, norm, quotient


def iterate(
    product: Product,
    precondition: Product,
    r: Tensor,
    x: Tensor,
    goal: Tensor,
    count: int,
    flat: tuple[float, Tensor] | None = None,
) -> Iterator[Tensor]:
    """Add to x in place, and yield the norm of the residual r after each iteration.

    With `flat`, a row stops at a direction whose curvature is at most that share of the largest.
    The step along it is then added to the given tensor, and not to x.
    """
    direction = precondition(r).clone()
    rho, active, top = dot(r, direction), norm(r) > goal, torch.zeros_like(goal)
    for _ in range(count):
        image = product(direction)
        curvature = dot(direction, image)
        alpha = quotient(rho, curvature) * active
        if flat is not None:
            top = top.maximum(quotient(norm(image), norm(direction)))
            is_flat = active & (curvature.real <= flat[0] * top * dot(direction, direction).real)
            flat[1].addcmul_(alpha.abs().masked_fill(alpha == 0, 1) * is_flat, direction)
            alpha = alpha * ~is_flat
        x.addcmul_(alpha, direction)
        r.addcmul_(alpha, image, value=-1)
        yield (estimate := norm(r))
        active = (estimate > goal) & (alpha != 0)
        if not active.any():
            return
        z = precondition(r)
        previous, rho = rho, dot(r, z)
        direction = torch.addcmul(z, quotient(rho, previous) * active, direction)


def descend(
    product: Product, b: Tensor, rtol: Tensor | float, count: int, flat: float = 0
) -> tuple[Tensor, Tensor]:
    """Solve while the curvature is above `flat`. Also return the step along which it is not."""
    size, x, last = length(b), torch.zeros_like(b), torch.zeros_like(b)
    goal = torch.zeros_like(size) + rtol
    for _ in iterate(product, lambda r: r, quotient(b, size), x, goal, count, (flat, last)):
        pass
    return x * size, last * size
