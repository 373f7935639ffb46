"""Line searches, with a step length of its own for each row. They move the monitor."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._solvers.nonlinear.box import inside
from nthgrad._solvers.nonlinear.monitor import Monitor
from nthgrad._solvers.nonlinear.problem import Problem
from nthgrad._solvers.vectors import dot, epsilon, length, quotient

_SUFFICIENT = 1e-4  # The share of the promised fall that a step must make.
_ATTEMPTS = 40
SHORTER = 0.4
_FLATTER = 0.9  # The share of its first slope that may be left at a step's end.


def has_fallen(norm: Any, before: Any, fraction: Any) -> Any:
    """Whether ‖f‖ has fallen by enough, for this fraction of a step. Kernels share this."""
    return norm < (1 - _SUFFICIENT * fraction) * before


def reduce_residual(
    problem: Problem,
    monitor: Monitor,
    step: Tensor,
    attempts: int,
    rows: Tensor | None = None,
    error: Callable[[Tensor, Tensor], Tensor | None] = lambda _f, _norm: None,
    persists: bool = False,
) -> Tensor | None:
    """Shorten `step` until ‖f‖ falls. Return the rows in which it did not, if there are any.

    `error` takes the new f and its norm to an estimate of the error that is left in y. With
    `persists`, it goes on past `attempts` for as long as ‖f‖ is wild, as up an exponential.
    """
    start, residual, fraction = monitor.y, monitor.residual, 1.0
    pending = ~monitor.finished if rows is None else rows
    for attempt in range(1, _ATTEMPTS):
        f = problem.residual(y := torch.add(start, step, alpha=fraction))
        falls = pending & has_fallen(norm := length(f), residual, fraction)
        estimate = error(f, norm)
        if estimate is not None and monitor.has_default_tolerance:  # Rounding may hide the fall.
            falls |= pending & monitor.is_negligible(estimate) & (norm < math.inf)
        monitor.move(y, f, estimate, falls)
        if not monitor.any(pending := pending & ~falls):
            return None
        is_spent = attempt >= attempts
        if is_spent and not (persists and monitor.any(pending & is_wild(norm, residual))):
            break
        fraction *= SHORTER
    return pending & ~monitor.finished


def is_wild(norm: Tensor, before: Tensor) -> Tensor:
    return ~(norm < 10 * before)


def stay_finite(
    problem: Problem, monitor: Monitor, step: Tensor, rows: Tensor | None = None
) -> None:
    """Take `step`, or as much of it as stays inside the function's domain."""
    start, pending = monitor.y, ~monitor.finished if rows is None else rows
    for _ in range(_ATTEMPTS):
        f = problem.residual(y := start + step)
        monitor.move(y, f, None, pending & (is_inside := f.sum(-1, keepdim=True).isfinite()))
        if not monitor.any(pending := pending & ~is_inside):
            return
        step = step / 4
    monitor.give_up(pending)


def reduce_objective(
    problem: Problem, monitor: Monitor, value: Tensor, step: Tensor, is_rounding: Tensor | None
) -> Tensor:
    """Move to a lower objective along `step`, and return it. Rows that find none are finished.

    Near a minimum, rounding hides the decrease. The slope then decides, as it would on a parabola.
    Newton's method says where the gradient `is_rounding`, and its step is its error. For any other
    the slope must also flatten.
    """
    start, slope, size, eps = monitor.y, dot(monitor.f, step), length(step), epsilon(value)
    noise, is_newton = math.sqrt(eps) * value.abs(), is_rounding is not None
    # Terms that cancel make the value noisier than its size shows, so short steps go by the slope.
    short = quotient(10 * math.sqrt(eps) * monitor.size, size)
    t, low, high = torch.ones_like(value), torch.zeros_like(value), torch.full_like(value, math.inf)
    best, pending = (start, monitor.f, value), ~monitor.finished
    shrinks = size < _FLATTER * monitor.error if is_newton else torch.zeros_like(pending)
    may_grow = slope < 0 if is_rounding is None else (slope < 0) & ~is_rounding
    for attempt in reversed(range(_ATTEMPTS)):
        y = torch.addcmul(start, t, step)
        y = inside(monitor.box, y)
        merit, f = problem.objective(y)
        new_slope = dot(f, step)
        lower = merit < value + _SUFFICIENT * t * slope
        is_level = (merit <= value + noise) | ((t <= short) & merit.isfinite())
        # The step should grow if the slope stays as it is, or grows where the values show nothing.
        is_straight = (new_slope - slope).abs() < -1e-3 * slope
        is_hidden = is_level & (merit >= value - noise) & (new_slope < slope) & ~is_straight
        steepens = (is_hidden | (lower & is_straight)) & may_grow
        lower |= is_level & (new_slope.abs() < -_FLATTER * slope)
        steepens |= lower & (low > 0) & (high == math.inf) & (new_slope < slope / 2)
        lower = (lower | steepens) & new_slope.isfinite() & pending
        best = y.where(lower, best[0]), f.where(lower, best[1]), merit.where(lower, best[2])
        steep = lower if is_newton else lower | (is_level & (new_slope < 0))
        ends = lower & (~steepens if is_newton else new_slope >= _FLATTER * slope)
        # A step that is lost in the rounding of y gains nothing by being shorter.
        ends = pending & (ends | (~steep & (y == start).all(-1, keepdim=True)) | (not attempt))
        # At a kink, the value falls for ever by shares of the step that are next to nothing.
        moved = length(best[0] - start)
        gains = (best[2] < value - 100 * eps * value.abs()) & (moved > eps ** (1 / 3) * size)
        if is_rounding is None:
            gains |= length(best[1]) < _FLATTER * monitor.residual
        else:
            gains = (gains & ~is_rounding) | shrinks
        monitor.move(
            *best[:2], size if is_newton else None, ends & (is_newton | (moved > 0)), gains
        )
        # A slope that is the same after the longest step has no bottom.
        monitor.give_up(ends & ((moved == 0) | (is_straight & (t > 2.0**_ATTEMPTS))), size)
        if not monitor.any(pending := pending & ~ends):
            break
        low, high = torch.where(steep, t, low), torch.where(steep, high, t)
        parabola = (-slope * t / (merit - value - slope * t) / 2).nan_to_num(0).clamp(0.1, 0.5)
        t = torch.where(
            high < math.inf, torch.where(low > 0, (low + high) / 2, parabola * t), 4 * t
        )
    return best[2]
