"""Whether a point solves each equation, whatever the units of the equations and the unknowns.

Each f is compared with the size of its *terms*, which is what a small relative change of the
unknowns does to it, and with its *noise*. Both take only values of f, so they serve functions
outside autograd too.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from nthgrad._solvers.linear.scaling import sizes_of
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, epsilon, largest, signs

Residual = Callable[[Tensor], Tensor]
_Lanes = TypeVar("_Lanes")  # A tensor, or a kernel's vector.

ROUNDINGS = 8  # An equation holds if it is within so many of its own rounding errors.
_PROBES = 4
_HALVINGS = 24


# These two are the whole test. They use only arithmetic, so vector lanes can share them.
def is_negligible(error: _Lanes, size: Any, rtol: Any, floor: Any) -> _Lanes:
    is_met: _Lanes = error <= rtol * size + floor
    return is_met


def holds(f: _Lanes, terms: Any, noise: Any, share: Any) -> _Lanes:
    size: _Lanes = abs(f)  # type: ignore[arg-type]
    return is_negligible(size, terms, share, ROUNDINGS * noise)


def shortfall(
    residual: Residual, y: Tensor, f: Tensor, units: Tensor, share: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Mark the equations of `rows` that do not hold. Also return the sizes of their terms."""
    # A step far longer than `share` would take the curve of y² + 0.001 for a slope.
    step = (ROUNDINGS * share).clamp(max=math.sqrt(epsilon(y)))
    sizes = terms(residual, y, f, units, (f.abs() / share).where(rows, 0), step)
    if (is_short := ~holds(f, sizes, 0, share) & rows).any():
        is_short &= ~holds(f, sizes, noise(residual, y, f, units, is_short), share)
    return is_short, sizes


def terms(
    residual: Residual,
    y: Tensor,
    f: Tensor,
    units: Tensor,
    enough: Tensor | None = None,
    step: Tensor | None = None,
) -> Tensor:
    """Estimate |J| `units`, or stop at a lower bound that is `enough` for each equation."""
    step = y.new_full((), math.sqrt(epsilon(y))) if step is None else step
    total = torch.zeros_like(f)
    for seed in range(_PROBES):
        # The second goes against the first, in case a kink or the domain's edge is on one side.
        direction = signs(y, max(0, seed - 1)) * (-step if seed == 1 else step)
        change = residual(torch.addcmul(y, units, direction)).sub(f).abs_().nan_to_num_(0, 0)
        total.addcdiv_(change, step, value=1 / _PROBES)
        if enough is not None and (total >= enough).all():
            break
    return total


def noise(residual: Residual, y: Tensor, f: Tensor, units: Tensor, wanted: Tensor) -> Tensor:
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
    for _ in range(_HALVINGS):
        if not (one & (change >= small)).any():
            break
        new = change_by(shift * (middle := (low + high) / 2))
        change = change.minimum(new).where(new > 0, change)
        has_changed = (one & (new > 0)).any(-1, keepdim=True)
        low, high = low.where(has_changed, middle), middle.where(has_changed, high)
    return change


def keeps_its_sign(residual: Residual, y: Tensor, f: Tensor, units: Tensor, rows: Tensor) -> Tensor:
    """Mark the `rows` with an equation that stays on one side of zero around y: a near miss."""
    is_kept = rows & (f != 0)
    for seed, sign in itertools.product(range(_PROBES), (1, -1)):
        if sign > 0 and not is_kept.any():
            break
        with contextlib.suppress(*OUTSIDE_DOMAIN):
            is_kept &= ~(residual(y + sign * units * signs(y, seed)) * f.sign() <= 0)
    return is_kept.any(-1, keepdim=True)


def has_run_away(
    residual: Residual,
    origin: tuple[Tensor, Tensor],
    y: Tensor,
    f: Tensor,
    sizes: Tensor,
    rows: Tensor,
    is_minimum: bool,
) -> Tensor:
    """Mark the `rows` that hold only because y has gone so far from `origin`, the start and its f.

    An equation's terms can die away, as in exp(−y). Or rounding can swallow the whole of it, as it
    does y = y + 1 from 2²⁴ on in float32.
    """
    start, first, eps = origin[0], origin[1].abs(), epsilon(y)
    bound, is_false = eps**0.25 * first, torch.zeros_like(rows)
    flat, is_unmet = (sizes < bound) & rows, (first > 0) & rows
    is_far = is_unmet.any(-1, keepdim=True) & (largest(y) > ROUNDINGS * largest(start))
    is_far &= not is_minimum  # A bound ends a gradient with a jump.
    if not (flat | is_far).any():
        return is_false
    top = largest(y).maximum(largest(start))
    units = torch.where(y.abs() > eps**2 * top, y.abs(), top)
    if (flat := flat & (terms(residual, y, f, units, bound * flat) < bound)).any():
        is_false = _has_faded(residual, start, first, y, flat)
    lost = ROUNDINGS * noise(residual, y, f, sizes_of(y), is_unmet & is_far)
    if (is_far := is_far & (lost >= first).all(-1, keepdim=True)).any():
        halfway = residual(start.lerp(y, 0.5)).abs()
        is_false = is_false | (is_far & ((lost >= halfway) | ~is_unmet).all(-1, keepdim=True))
    return is_false


def is_at_jump(
    residual: Residual, first: Tensor, y: Tensor, f: Tensor, units: Tensor, rows: Tensor
) -> Tensor:
    """Mark the `rows` with an f that a jump has passed off as noise. Rounding is everywhere."""
    share = epsilon(y) ** 0.25
    is_large: Tensor = (f.abs() > share * first.abs()) & (first != 0) & rows
    if is_large.any():
        aside = y + share * units * signs(y)
        is_large &= f.abs() > share * terms(residual, aside, residual(aside), units * ROUNDINGS)
    return is_large.any(-1, keepdim=True)


def _has_faded(residual: Residual, start: Tensor, first: Tensor, y: Tensor, flat: Tensor) -> Tensor:
    """Mark the rows in which a `flat` equation only faded on the way from `start` to y.

    exp(−y) is zero from y = 746 on, and tiny long before. max(0, 1 − y) is tiny only next to 1.
    """
    end = residual(y).abs()
    try:
        flat = flat & (residual(start.lerp(y, 1.1)).abs() <= end)
    except OUTSIDE_DOMAIN:  # The domain ends at this solution.
        flat = torch.zeros_like(flat)
    if not flat.any():
        return flat.any(-1, keepdim=True)
    one = flat & (flat.cumsum(-1) == 1)

    def is_before(share: Tensor) -> Tensor:
        return (one & (residual(start.lerp(y, share)).abs() > end)).any(-1, keepdim=True)

    before = residual(start.lerp(y, 0.8 * last_share(is_before, one.any(-1, keepdim=True), y)))
    return largest(before * one) < math.sqrt(epsilon(y)) * largest(first * one)


def last_share(is_before: Callable[[Tensor], Tensor], rows: Tensor, like: Tensor) -> Tensor:
    """Return how much of some way `is_before` a place. That may be tiny, so halve logarithms."""
    low = torch.full_like(like[..., :1], torch.finfo(like.dtype).tiny)
    high = torch.ones_like(low)
    for _ in range(_HALVINGS):
        marks = is_before(middle := low.sqrt() * high.sqrt())
        low, high = torch.where(marks, middle, low), torch.where(marks, high, middle)
        if (high - low < 0.01 * high)[rows].all():
            break
    return low
