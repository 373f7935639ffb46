"""Finishing a fit along the directions in which its cost is level to rounding."""

import math

from torch import Tensor

from nthgrad._solvers.control import Outcome
from nthgrad._solvers.linear import tall
from nthgrad._solvers.nonlinear.box import Box, inside
from nthgrad._solvers.nonlinear.marquardt import Slopes
from nthgrad._solvers.nonlinear.verdict import ROUNDINGS, has_faded
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, epsilon, length
from nthgrad.optimize import _polish
from nthgrad.optimize._fit import Fit

_UNFINISHED = (
    "The fit is too ill-conditioned to be finished. Add a penalty on the unknowns, pass "
    "linear_solver='dense' if they are many, or give a tolerance of your own."
)
_ENDLESS = (
    "The cost only approaches its least value as some unknowns grow without bound, so the data do "
    "not determine them. Use a simpler model, bounds, or a penalty on the unknowns."
)
_MOST_STEPS = 32
_FARTHEST = 1e3  # Times y's size. Small rows that ask for more are tails, and not in other units.


def finished(fit: Fit, start: Tensor, found: Outcome, box: Box | None) -> tuple[Outcome, str]:
    """Also return what to advise, if this has taken back some row's verdict."""
    if (end := _polish.polished(fit, found, box)) is None:
        return found, ""
    y, is_unfinished, is_exact = end
    is_solved, is_endless = found.converged.unsqueeze(-1) | is_exact, is_exact & False
    if fit.matrix is not None and (rows := is_solved & ~_polish.is_sound(fit.matrix)).any():
        is_endless = rows & _is_endless(fit, fit.matrix, start, y, box)
        y, is_open = _by_small_rows(fit, y, rows & ~is_endless, box)
        is_unfinished = is_unfinished | is_open
    is_refused = (is_solved & is_unfinished) | is_endless
    outcome = found._replace(solution=y, converged=(is_solved & ~is_refused)[:, 0])
    return outcome, "" if not is_refused.any() else _ENDLESS if is_endless.any() else _UNFINISHED


def _ceiling(fit: Fit, matrix: Tensor, y: Tensor) -> Tensor:
    """Return the highest cost that rounding could give a point which is as good as y."""
    r, share = fit.residuals(y), ROUNDINGS * epsilon(y)
    noise = share * length((matrix * y.unsqueeze(-2)).abs().sum(-1))
    return fit.cost(r) * (1 + share) + noise * (length(fit.weights(r) * r) + noise)


def _is_endless(fit: Fit, matrix: Tensor, start: Tensor, y: Tensor, box: Box | None) -> Tensor:
    """Mark the rows whose cost has only faded, along a direction that JᵀJ has lost by now."""
    _, sigma, Vh, lengths = tall.balanced_svd(matrix)
    seen = Vh * (sigma > math.sqrt(epsilon(y)) * sigma[..., :1]).unsqueeze(-1)
    felt = (((y - start) * lengths).unsqueeze(-2) @ seen.mT @ seen).squeeze(-2) / lengths
    origin, ceiling = start + felt, _ceiling(fit, matrix, y)

    def excess(z: Tensor) -> Tensor:
        over = (fit.cost(fit.residuals(own := inside(box, z))) - ceiling).clamp(min=0)
        return over.where((own == z).all(-1, keepdim=True), math.nan)

    try:
        first = excess(origin)
        has_fallen = first > epsilon(y) ** 0.25 * (fit.cost(fit.residuals(start)) - ceiling).abs()
        return has_faded(excess, origin, first, y, has_fallen)
    except OUTSIDE_DOMAIN:
        return ceiling < 0


def _by_small_rows(fit: Fit, y: Tensor, rows: Tensor, box: Box | None) -> tuple[Tensor, Tensor]:
    """Let residuals in tiny units, such as a faint penalty's, settle what the others leave open.

    Also mark the rows in which they never stop asking for steps that the cost cannot feel.
    """

    def steps(z: Tensor, r: Tensor) -> tuple[Tensor, Tensor, Slopes]:
        slopes = fit.slopes(z, weights := fit.weights(r))
        assert slopes.matrix is not None
        free = slopes.matrix if box is None else slopes.matrix * ~box.touches(z).unsqueeze(-2)
        return *tall.in_layers(free, weights * r), slopes

    first, second, slopes = steps(y, r := fit.residuals(y))
    units, z = slopes.lengths, y
    size, reach = length(y * units), length(second * units)
    short = math.sqrt(epsilon(y)) * size
    rows = going = rows & (reach > short) & (reach < _FARTHEST * size)
    if not rows.any():
        return y, rows
    assert slopes.matrix is not None
    ceiling = _ceiling(fit, slopes.matrix, y)
    for _turn in range(_MOST_STEPS):
        z, r = _polish.moved(fit, z, r, (first + second).where(going, 0), box)
        if not (going := going & ((last := length((first + second) * units)) > short)).any():
            break
        first, second, _ = steps(z, r)
    # Towards a multiple root, steps shrink only slowly.
    rows, going = rows & (fit.cost(r) <= ceiling), going & (last > reach / 10)
    return z.where(rows & ~going, y), rows & going
