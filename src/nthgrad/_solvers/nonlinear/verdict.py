"""Whether a point solves each equation, whatever the units of the equations and the unknowns.

The methods stop on norms, to which an equation or an unknown in small units adds nothing. Here
each f is compared with what a small relative change of the unknowns does to it. That takes only
values of f, so it serves functions outside autograd too.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._solvers.vectors import epsilon, largest, signs

Residual = Callable[[Tensor], Tensor]

PROBES = 4
ROUNDINGS = 8  # An equation holds if it is within so many of its own rounding errors.


def sensitivity(residual: Residual, y: Tensor, f: Tensor, units: Tensor, enough: Tensor) -> Tensor:
    """Sum `PROBES` estimates of |J| `units`, or fewer once that is `enough` for each equation."""
    step, total = math.sqrt(epsilon(y)), torch.zeros_like(f)
    for seed in range(PROBES):
        # The second goes against the first, in case a kink or the domain's edge is on one side.
        direction = signs(y, max(0, seed - 1)) * (-step if seed == 1 else step)
        change = residual(torch.addcmul(y, units, direction)).sub(f).abs_().nan_to_num_(0, 0)
        if ((total := total.add_(change, alpha=1 / step)) >= enough).all():
            break
    return total


def rounding(residual: Residual, y: Tensor, f: Tensor, units: Tensor, wanted: Tensor) -> Tensor:
    """Return the first change that each `wanted` equation makes as y moves further and further.

    Where its terms cancel, as in exp(y) − 1 near 0, that is far above ε |J| |y|.
    """

    def change_by(shift: Tensor) -> Tensor:
        return (residual(y + shift) - f).abs().nan_to_num(0, 0)

    change = torch.zeros_like(f)
    # Both ways, since a bound or a kink can leave an equation level on one side.
    for rung, sign in itertools.product(range(16), (2, -2)):
        shift = sign * 16.0**rung * epsilon(y) * units * signs(y, rung)
        new = change_by(shift).masked_fill_(change > 0, 0)
        if rung > 2:
            new = _least_change(change_by, shift, new, (f * wanted).abs() / ROUNDINGS)
        if not (wanted & ((change := change + new) == 0)).any():
            break
    return change


def _least_change(change_by: Residual, shift: Tensor, change: Tensor, small: Tensor) -> Tensor:
    """Close in on where an equation starts to change, until its change is `small`.

    Rounding changes it by a whole jump, however close. At the end of a level stretch, as in
    max(y, 0) − 1 for y < 0, the change shrinks to nothing.
    """
    is_large = (change >= small) & (small > 0)
    one = is_large & (is_large.cumsum(-1) == 1)
    low, high = torch.zeros_like(change[..., :1]), torch.ones_like(change[..., :1])
    for _ in range(24):
        if not (one & (change >= small)).any():
            break
        new = change_by(shift * (middle := (low + high) / 2))
        change = change.minimum(new).where(new > 0, change)
        has_changed = (one & (new > 0)).any(-1, keepdim=True)
        low, high = low.where(has_changed, middle), middle.where(has_changed, high)
    return change


def has_faded(residual: Residual, start: Tensor, first: Tensor, y: Tensor, flat: Tensor) -> Tensor:
    """Mark the rows in which a `flat` equation only faded on the way from `start` to y.

    exp(−y) is zero from y = 746 on, and tiny long before. max(0, 1 − y) is tiny only next to 1.
    """
    end = residual(y).abs()
    try:
        flat = flat & (residual(start.lerp(y, 1.1)).abs() <= end)
    except (ArithmeticError, RuntimeError, ValueError):  # The domain ends at this solution.
        flat = torch.zeros_like(flat)
    if not flat.any():
        return flat.any(-1, keepdim=True)
    one = flat & (flat.cumsum(-1) == 1)
    # y may lie very far beyond the place where it faded, so this halves logarithms.
    low, high = torch.full_like(y[..., :1], torch.finfo(y.dtype).tiny), torch.ones_like(y[..., :1])
    for _ in range(20):
        middle = low.sqrt() * high.sqrt()
        is_before = (one & (residual(start.lerp(y, middle)).abs() > end)).any(-1, keepdim=True)
        low, high = torch.where(is_before, middle, low), torch.where(is_before, high, middle)
        if (high - low < 0.01 * high)[one.any(-1)].all():
            break
    before = residual(start.lerp(y, 0.8 * low))
    return largest(before * one) < math.sqrt(epsilon(y)) * largest(first * one)
