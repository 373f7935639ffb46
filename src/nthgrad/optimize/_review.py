"""A last look at a solve that has converged, for what its gradient cannot show."""

import contextlib
import functools
import math

import torch
from torch import Tensor

from nthgrad._implicit.linearization import Jacobian, Linearization, Rows
from nthgrad._solvers.linear.tall import balanced_svd, is_resolved
from nthgrad._solvers.nonlinear.box import Box, inside, touches
from nthgrad._solvers.vectors import (
    OUTSIDE_DOMAIN,
    Product,
    epsilon,
    largest,
    length,
    probe,
    signs,
    typical,
)

FLAT_START = (
    "At y0 the residuals do not change with some unknowns, though elsewhere they do, so those have "
    "not been fitted. Start where the model responds to each, such as a peak within the data."
)
UNDERFLOW = (
    "fcn is exactly level around y0, where it has underflowed. Start nearer to the solution, or "
    "use logarithms, as of a likelihood."
)
_FAR = 0, -1, 0.1, 10, 1e-3, 1e3, 1e-6, 1e6  # Multiples of an unknown at which it might matter.


def is_level(residual: Product, y: Tensor) -> Tensor:
    """Mark the rows whose equations are exactly 0 on both sides of y."""
    try:
        sides = [residual(y + sign * typical(y) * signs(y) / 100) for sign in (-1, 1)]
    except OUTSIDE_DOMAIN:
        return torch.zeros_like(y[:, 0], dtype=torch.bool)
    return (torch.cat(sides, -1) == 0).all(-1)


def is_flat_start(residuals: Product, start: Tensor, y: Tensor, box: Box | None) -> Tensor:
    """Mark the rows in which an unknown has stayed put on a plateau, as in a sigmoid's far tail."""
    root = math.sqrt(epsilon(y))
    is_flat = ((y - start).abs() <= root * start.abs()) & ~touches(box, y)
    if not is_flat.any():
        return is_flat.any(-1)
    r, sizes = residuals(y), torch.where(y != 0, y, largest(y).clamp(min=1))

    # One product rules out most. The loop is for those that respond only at second order.
    with contextlib.suppress(RuntimeError):
        slopes = Jacobian(residuals, y).times(signs(r).expand(1, *r.shape), transposed=True)[0]
        is_flat &= ~((slopes * sizes).abs() > 100 * root * length(r) * r.shape[-1] ** 0.5)

    def responds(moved: Tensor) -> Tensor:
        try:
            change = residuals(inside(box, moved)) - r
        except OUTSIDE_DOMAIN:
            change = 0 * r
        return largest(change.nan_to_num(0, 0, 0)) > root * largest(r)

    for place in is_flat.any(0).nonzero()[:, 0].tolist():
        moved = y.clone()
        moved[:, place] += sizes[:, place] / 100
        is_flat[:, place : place + 1] &= ~responds(moved)
    is_flat &= largest(r) > root * largest(residuals(start))  # A perfect fit needs no more.
    if not is_flat.any():
        return is_flat.any(-1)
    far = (responds(torch.where(is_flat, factor * sizes, y)) for factor in _FAR)
    return functools.reduce(torch.logical_or, far)[:, 0]


def determines(matrix: Tensor) -> bool:
    """Whether each Jacobian is finite, and has independent columns beyond its rounding."""
    if not matrix.numel():
        return True
    return bool(is_resolved(balanced_svd(matrix)[1]).all() & matrix.isfinite().all())


def linear_factors(residuals: Product, y: Tensor) -> Tensor | None:
    """Return F with (JᵀJ)⁻¹ = FᵀF, if the residuals are linear in y and determine it.

    JᵀJ is then the whole Hessian, and F has only the root of its condition number.
    """
    here = Jacobian(residuals, y)
    weights = probe((1, *here.value.shape), y)
    # The slopes of a linear function are the same everywhere, to the last digit.
    for distance in (1e-2, 1e4):
        try:
            there = Jacobian(residuals, y + distance * (y.abs() + 1) * probe(y.shape, y, 1))
        except OUTSIDE_DOMAIN:
            return None
        if not torch.equal(*(J.times(weights, transposed=True) for J in (here, there))):
            return None
    _, sigma, Vh, lengths = balanced_svd(here.columns(y).mT)
    if sigma.shape != y.shape or not is_resolved(sigma).all():
        return None
    return Vh / sigma.unsqueeze(-1) / lengths.unsqueeze(-2)


def divide(factors: Tensor, jacobian: Linearization, stack: Tensor) -> Tensor:
    rows = Rows(jacobian.y, jacobian.batch_dims)
    return rows.unpack((rows.pack(stack).unsqueeze(-2) @ factors.mT @ factors).squeeze(-2))
