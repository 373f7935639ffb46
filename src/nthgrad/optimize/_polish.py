"""Ending a fit with Gauss–Newton steps from J itself, in the directions that JᵀJ has lost."""

import math

import torch
from torch import Tensor

from nthgrad._solvers.linear import tall
from nthgrad._solvers.nonlinear.box import Box
from nthgrad._solvers.nonlinear.marquardt import Slopes
from nthgrad._solvers.nonlinear.verdict import ROUNDINGS
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, epsilon, length, or_one
from nthgrad.optimize._fit import Fit

UNFINISHED = (
    "The fit is too ill-conditioned for products with its Jacobian to finish it. Add a penalty on "
    "the unknowns, pass linear_solver='dense', or give a tolerance of your own."
)
_POLISHES = 4
_ROUNDS = 2  # Products that a step may take, for each unknown and each one that the fit took.
_GAIN = 0.05  # The share of the residuals that a step must promise to remove.


def polished(fit: Fit, y: Tensor, rows: Tensor, box: Box | None) -> tuple[Tensor, Tensor]:
    """Return the best point for each of `rows`, and those in which no step could be finished."""
    going = rows if fit.matrix is None else rows & ~_is_sound(fit.matrix)
    is_unfinished = going & False
    if not going.any():
        return y, is_unfinished
    best, is_trusted, least = y, going, fit.cost(r := fit.residuals(y))
    count = _ROUNDS * (y.shape[-1] + fit.products)
    for left in reversed(range(2 * _POLISHES)):
        slopes = fit.slopes(y, weights := fit.weights(r))
        step, is_open = _step(slopes, y, before := weights * r, box, count)
        if (is_open := is_open & going).any() and left and fit.prefers_matrix():
            continue
        foretold, is_unfinished = slopes.times(step), is_unfinished | is_open
        y = torch.where(going, y + step if box is None else box.project(y + step), y)
        try:
            cost = fit.cost(r := fit.residuals(y))
        except OUTSIDE_DOMAIN:
            break
        # The cost may be too coarse to show the gain of a step that acts as J foretells.
        is_trusted = is_trusted & (length(weights * r - before - foretold) < length(foretold) / 100)
        is_better = going & (is_trusted | (cost < (1 - _GAIN**2) ** 2 * least))
        best, least = y.where(is_better, best), cost.where(is_better, least)
        # A long step leaves a curved valley, and later ones lead back in, further down.
        is_long = length(step * slopes.lengths) > math.sqrt(epsilon(y)) * length(y * slopes.lengths)
        is_promising = is_long & (length(foretold) > _GAIN * length(before)) & cost.isfinite()
        is_trusted &= left > _POLISHES
        if not (going := going & ((is_trusted & is_long) | is_promising) & ~is_open).any():
            break
    return best, is_unfinished


def _is_sound(matrix: Tensor) -> Tensor:
    """Mark the Jacobians of which JᵀJ keeps half the digits."""
    unit = matrix / length(matrix.mT).mT
    normal = unit.mT @ unit
    normal.diagonal(0, -2, -1).sub_(math.sqrt(epsilon(matrix)))
    is_definite: Tensor = torch.linalg.cholesky_ex(normal).info == 0
    return is_definite.unsqueeze(-1)


def _step(
    slopes: Slopes, y: Tensor, r: Tensor, box: Box | None, count: int
) -> tuple[Tensor, Tensor]:
    """An unknown that meets its bound stops there, and the others are solved again."""
    noise = epsilon(y) * length(slopes.lengths * y)

    def solve(r: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
        if slopes.matrix is not None:
            return tall.by_svd(slopes.matrix * ~held.unsqueeze(-2), r) * ~held, noise < 0
        free = ~held / or_one(slopes.lengths)
        products = (lambda v: slopes.times(free * v)), (lambda u: free * slopes.transposed(u))
        step, is_open = tall.by_products(*products, r, ROUNDINGS * noise, count)
        return free * step, is_open

    if box is None:
        return solve(r, torch.zeros_like(y, dtype=torch.bool))
    # Along a lost direction, the force on a bound is only rounding.
    gradient, step = slopes.transposed(r), torch.zeros_like(y)
    is_firm = tall.is_resolved(gradient.abs(), slopes.lengths * (length(r) + noise / epsilon(y)))
    held = box.blocks(y, -gradient) & is_firm
    while True:
        more, is_open = solve(r + slopes.times(step), held)
        room = (torch.where(more > 0, box.high, box.low) - y - step) / more
        room = room.where(more != 0, math.inf).clamp(min=0)
        share = room.amin(-1, True).clamp(max=1)
        step, stops = step + share * more, (room <= share) & (share < 1)
        if not stops.any():
            return step, is_open
        held = held | stops
