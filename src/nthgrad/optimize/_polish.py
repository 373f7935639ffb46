"""Ending a fit with Gauss–Newton steps from J itself, in the directions that JᵀJ has lost."""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.control import Outcome
from nthgrad._solvers.linear import tall
from nthgrad._solvers.nonlinear.box import Box, inside
from nthgrad._solvers.nonlinear.marquardt import Slopes
from nthgrad._solvers.nonlinear.monitor import PATIENCE
from nthgrad._solvers.nonlinear.verdict import ROUNDINGS
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, epsilon, largest, length, typical
from nthgrad.optimize._fit import Fit

_MOST_STEPS, _TRUSTED_STEPS = 64, 3
_GAIN = 0.05  # The share of the residuals that a step must promise to remove.


class Polished(NamedTuple):
    y: Tensor
    is_unfinished: Tensor  # No step could be found there, or the next one promises much.
    is_exact: Tensor  # The residuals are only rounding, so no point is better.


def polished(fit: Fit, found: Outcome, going: Tensor, box: Box | None) -> Polished:
    """Return the best point of each row that is `going`."""
    y, has_failed = found.solution, ~found.converged.unsqueeze(-1)
    is_unfinished = is_exact = is_midway = going & False
    best, least = y, fit.cost(r := fit.residuals(y))
    is_best = is_trusted = going = going & least.isfinite()
    count, idle = fit.budget, torch.zeros_like(least)
    for turn in range(_MOST_STEPS):
        slopes = fit.slopes(y, weights := fit.weights(r))
        step, is_open = _step(slopes, y, before := weights * r, box, count)
        if (is_open := is_open & going).any() and fit.prefers_matrix():
            continue
        foretold, is_unfinished = slopes.times(step), is_unfinished | is_open
        size = length(y * slopes.lengths)
        is_rounding = length(before) < (noise := ROUNDINGS * epsilon(y) * size)
        is_long = length(step * slopes.lengths) > math.sqrt(epsilon(y)) * size
        is_promising = is_long & (length(foretold) > _GAIN * length(before)) & ~is_rounding
        may_be_exact = is_best & going & has_failed & is_rounding
        if slopes.matrix is not None and may_be_exact.any():
            is_exact = is_exact | (may_be_exact & _is_exact(slopes.matrix, y, before))
            has_failed = has_failed & ~is_exact
        is_midway = is_midway & ~(is_best & going & ~is_promising)

        y, r = moved(fit, y, r, step.where(going, 0), box)
        cost = fit.cost(r)
        # The cost may be too coarse to show the gain of a step that acts as J foretells.
        is_trusted = is_trusted & (length(weights * r - before - foretold) < length(foretold) / 100)
        gains = going & (is_trusted | (cost < (1 - _GAIN**2) ** 2 * least))
        # Nor does it show a residual in small units, beside the rounding of others.
        is_best = gains | (may_be_exact & has_failed & (length(weights * r) < noise))
        best, least = y.where(is_best, best), cost.where(is_best, least)
        is_midway = is_promising.where(is_best, is_midway)
        # A long step leaves a curved valley, and later ones lead back in, further down.
        idle, is_trusted = (idle + 1) * ~gains, is_trusted & (turn < _TRUSTED_STEPS)
        goes_on = (is_trusted & is_long) | is_promising | (is_best & has_failed)
        if not (going := going & goes_on & ~is_open & (idle < PATIENCE)).any():
            break
    return Polished(best, is_unfinished | is_midway, is_exact)


def is_close(fit: Fit, start: Tensor, y: Tensor) -> Tensor:
    """Mark the rows whose residuals have all but vanished, so that J alone gives Newton's step.

    The Hessian has J's condition number squared, and steps from it can chase rounding for minutes.
    """
    return fit.cost(fit.residuals(y)) < epsilon(y) * fit.cost(fit.residuals(start))


def _is_exact(matrix: Tensor, y: Tensor, r: Tensor) -> Tensor:
    """Mark the rows whose residuals are each within rounding, and determine y.

    They are as small where y has run away, as along exp(−y), but there it has no effect on them.
    """
    scaled = matrix.nan_to_num(0, 0, 0) * typical(y).unsqueeze(-2)
    rank = tall.is_resolved(torch.linalg.svdvals(scaled)).sum(-1, keepdim=True)
    terms = (matrix * y.unsqueeze(-2)).abs().sum(-1)
    return (rank == y.shape[-1]) & (r.abs() <= ROUNDINGS * epsilon(y) * terms).all(-1, keepdim=True)


def moved(fit: Fit, y: Tensor, r: Tensor, step: Tensor, box: Box | None) -> tuple[Tensor, Tensor]:
    """Return the next point and its residuals. A step that leaves fcn's domain is cut short."""
    step = step.nan_to_num(0, 0, 0)
    while (moves := largest((new := inside(box, y + step)) - y) > 0).any():
        is_inside = torch.zeros_like(y[:, :1], dtype=torch.bool)
        with contextlib.suppress(*OUTSIDE_DOMAIN):
            is_inside = fit.cost(new_r := fit.residuals(new)).isfinite()
            if (is_inside | ~moves).all():
                return new, new_r
        step = step.where(is_inside, step / 4)
    return y, r


def is_sound(matrix: Tensor) -> Tensor:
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
        times, transposed, units = slopes.balanced(held)
        step, is_open = tall.by_products(times, transposed, r, ROUNDINGS * noise, count)
        return units * step, is_open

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
