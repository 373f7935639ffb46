"""Finishing a fit along the directions in which its cost is level to rounding."""

import math

import torch
from torch import Tensor

from nthgrad._solvers.control import Outcome
from nthgrad._solvers.linear import tall
from nthgrad._solvers.nonlinear.box import Box, touches
from nthgrad._solvers.nonlinear.marquardt import Slopes
from nthgrad._solvers.nonlinear.monitor import PATIENCE, SLOW
from nthgrad._solvers.nonlinear.verdict import ROUNDINGS
from nthgrad._solvers.vectors import epsilon, largest, length, probe, quotient
from nthgrad.optimize import _polish
from nthgrad.optimize._fit import Fit

_UNFINISHED = (
    "The fit is too ill-conditioned to be finished. Add a firm penalty on the unknowns, pass "
    "linear_solver='dense' if they are many, or give a tolerance of your own."
)
_TRIALS = 3  # Products with J. One alone may miss the size of a residual.
_FARTHEST = 1e3  # Times y's size. Small rows that ask for more are tails, and not in other units.


def finished(
    fit: Fit, start: Tensor, found: Outcome, box: Box | None
) -> tuple[Outcome, Tensor, str]:
    """Also mark the rows that were nearly level, and advise if a verdict has been taken back."""
    rows = is_solved = found.converged.unsqueeze(-1)
    if fit.matrix is not None:  # Newton's method may have gone on, far from where that was formed.
        is_stale = ((found.solution - fit.point).abs() > fit.point.abs() / 2).any(-1, keepdim=True)
        rows = ~_polish.is_sound(fit.matrix) | is_stale
    if not rows.any():
        return found, rows, ""
    y, is_unfinished, is_exact = _polish.polished(fit, found, rows, box)
    if (rows := rows & (is_solved := is_solved | is_exact)).any():
        is_open = rows & _needs_small_rows(fit, y, box) if fit.matrix is None else rows
        if fit.matrix is not None or (is_open.any() and fit.turn_to_matrix()):
            y, is_open = _by_small_rows(fit, start, y, rows, box)
        is_unfinished = is_unfinished | is_open
    outcome = found._replace(solution=y, converged=(is_solved & ~is_unfinished)[:, 0])
    return outcome, rows, _UNFINISHED if (is_solved & is_unfinished).any() else ""


def _needs_small_rows(fit: Fit, y: Tensor, box: Box | None) -> Tensor:
    """Mark the rows in which residuals that products cannot feel see what the others do not."""
    count, eps, trials = fit.budget, epsilon(y), probe((_TRIALS, *y.shape), y)
    slopes = fit.slopes(y, weights := fit.weights(r := fit.residuals(y)))
    times, transposed, _ = slopes.balanced(touches(box, y))
    sizes = torch.stack([times(v).abs() for v in trials]).amax(0)
    is_large, reach = sizes >= math.sqrt(eps) * largest(sizes), sizes * length(y * slopes.lengths)
    asks = ~is_large & ((weights * r).abs() < _FARTHEST * reach) & (r != 0)
    if asks.any():
        even = quotient(is_large, sizes)
        products = (lambda v: even * times(v)), (lambda u: transposed(even * u))
        seen, _ = tall.by_products(*products, even * times(trials[0]), y.new_tensor(eps), count)
        asks &= times(trials[0] + seen).abs() > eps**0.25 * sizes
    return asks.any(-1, keepdim=True)


def _by_small_rows(
    fit: Fit, start: Tensor, y: Tensor, rows: Tensor, box: Box | None
) -> tuple[Tensor, Tensor]:
    """Let residuals in tiny units, such as a faint penalty's, settle what the others leave open.

    Also mark the rows in which they never stop asking for steps that the cost cannot feel.
    """

    def steps(z: Tensor, r: Tensor) -> tuple[Tensor, Tensor, Slopes]:
        slopes, held = fit.slopes(z, weights := fit.weights(r)), touches(box, z)
        assert slopes.matrix is not None
        return *tall.in_layers(slopes.matrix * ~held.unsqueeze(-2), weights * r), slopes

    first, second, slopes = steps(y, r := fit.residuals(y))
    units, eps, z = slopes.lengths, epsilon(y), y
    size, reach = length(y * units), length(second * units)
    short = math.sqrt(eps) * size
    rows = going = rows & (reach > short) & (reach < _FARTHEST * size)
    if not rows.any():
        return y, rows
    # The highest cost that rounding could give a point which is as good as y.
    share = ROUNDINGS * eps
    assert slopes.matrix is not None
    noise = share * length((slopes.matrix * y.unsqueeze(-2)).abs().sum(-1))
    ceiling = fit.cost(r) * (1 + share) + noise * (length(fit.weights(r) * r) + noise)
    least, idle = torch.full_like(size, math.inf), torch.zeros_like(size)
    for _turn in range(SLOW):
        z, r = _polish.moved(fit, z, r, (first + second).where(going, 0), box)
        last = length((first + second) * units).where(going, least)
        least, idle = least.fmin(last), (idle + 1) * ~(last < least)
        if not (going := going & (last > short) & (idle < PATIENCE)).any():
            break
        first, second, _ = steps(z, r)
    # Rounding can stop the steps towards a multiple root from shrinking any further.
    is_open = ~(least < eps ** (1 / 3) * size.maximum(length(start * units)))
    rows = rows & (fit.cost(r) <= ceiling)
    return z.where(rows & ~is_open, y), rows & is_open
