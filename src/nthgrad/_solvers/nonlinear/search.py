"""Line searches, with a step length of its own for each row."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.nonlinear.monitor import Monitor, Problem
from nthgrad._solvers.vectors import dot, epsilon, length, quotient

_SUFFICIENT = 1e-4


class Trial(NamedTuple):
    y: Tensor
    f: Tensor
    merit: Tensor  # The residual's norm, or the objective.
    accepted: Tensor

    def or_else(self, other: "Trial") -> "Trial":
        """Take `other` in the rows that were not accepted."""
        return Trial(*(torch.where(self.accepted, a, b) for a, b in zip(self, other, strict=True)))


def reduce_residual(problem: Problem, monitor: Monitor, step: Tensor, attempts: int) -> Trial:
    """Shorten `step` until ‖f‖ falls. A row that fails gets its last attempt."""
    trial, fraction = None, 1.0
    for _ in range(attempts):
        y = torch.add(monitor.y, step, alpha=fraction)
        f = problem.residual(y)
        merit = length(f)
        accepted = (merit < (1 - _SUFFICIENT * fraction) * monitor.residual) | monitor.finished
        latest = Trial(y, f, merit, accepted)
        trial = latest if trial is None else trial.or_else(latest)
        if trial.accepted.all():
            break
        fraction *= 0.4
    assert trial is not None
    return trial


def stay_finite(problem: Problem, monitor: Monitor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Take `step`, or as much of it as stays inside the function's domain."""
    for _ in range(40):
        f = problem.residual(y := monitor.y + step)
        outside = ~(f.sum(-1, keepdim=True).isfinite() | monitor.finished)
        if not outside.any():
            break
        step = torch.where(outside, 0.25 * step, step)
    return y, f


def reduce_objective(
    problem: Problem, monitor: Monitor, value: Tensor, step: Tensor, curvature: float | None
) -> Trial:
    """Find a lower objective along `step`, with a slope reduced to `curvature` if that is given.

    Near a minimum, rounding hides the decrease. The slope then decides, as it would on a parabola.
    """
    slope = dot(monitor.f, step)
    noise = math.sqrt(epsilon(value)) * value.abs()
    # Terms that cancel make the value noisier than its size shows, so short steps go by the slope.
    short = quotient(10 * math.sqrt(epsilon(value)) * length(monitor.y), length(step))
    t, low, high = torch.ones_like(value), torch.zeros_like(value), torch.full_like(value, math.inf)
    best, done = Trial(monitor.y, monitor.f, value, monitor.finished), monitor.finished
    for _ in range(40):
        y = torch.addcmul(monitor.y, t, step)
        y = y if monitor.box is None else monitor.box.project(y)
        merit, f = problem.objective(y)
        new_slope = dot(f, step)
        lower = merit < value + _SUFFICIENT * t * slope
        is_level = (merit <= value + noise) | ((t <= short) & merit.isfinite())
        # The step should grow if the slope stays as it is, or grows where the values show nothing.
        is_hidden = is_level & (merit >= value - noise) & (new_slope < 1.001 * slope)
        steepens = (is_hidden | (lower & ((new_slope - slope).abs() < -1e-3 * slope))) & (slope < 0)
        lower |= is_level & (new_slope.abs() < -0.9 * slope)
        steepens |= lower & (low > 0) & (high == math.inf) & (new_slope < 0.5 * slope)
        lower = (lower | steepens) & new_slope.isfinite() & ~done
        best = Trial(y, f, merit, lower).or_else(best)
        done = done | (
            lower & ~steepens if curvature is None else lower & (new_slope >= curvature * slope)
        )
        if done.all():
            break
        steep = lower | (is_level & (new_slope < 0) & (curvature is not None))
        # A step that is lost in the rounding of y gains nothing by being shorter.
        done = done | (~steep & (y == monitor.y).all(-1, keepdim=True))
        if done.all():
            break
        low, high = torch.where(steep, t, low), torch.where(steep, high, t)
        parabola = (-0.5 * slope * t / (merit - value - slope * t)).nan_to_num(0.1).clamp(0.1, 0.5)
        inside = torch.where(low > 0, 0.5 * (low + high), parabola * t)
        t = torch.where(high < math.inf, inside, 4 * t)
    return best
