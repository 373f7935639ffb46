"""Least squares by the Levenberg–Marquardt method, with geodesic acceleration.

A step s solves (JᵀJ + λ D²) s = −Jᵀr, for residuals r with the Jacobian J. D holds the largest
length that each column of J has had, so the unknowns' units do not matter (Moré, 1978). The damping
λ grows when a step fails. A second solve bends the step along a curved valley, and a step that
would bend too much is cut short (Transtrum and Sethna, 2012).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nthgrad._solvers.formulas import choose, larger, smaller
from nthgrad._solvers.linear import conjugate
from nthgrad._solvers.nonlinear.box import Box, inside
from nthgrad._solvers.nonlinear.monitor import PATIENCE, Monitor
from nthgrad._solvers.nonlinear.verdict import ROUNDINGS
from nthgrad._solvers.vectors import Product, dot, epsilon, largest, length, norm, or_one, quotient

_ITERATIONS = 1000
FIRST_DAMPING = 1e-3
PROBE = 0.1  # The share of a step at which its bending is measured.
_BEND = 0.4  # The most that it may be turned aside, as a share of its length.
_INEXACT = 1e-4  # The share of its right-hand side that an iterative step may leave.


# Kernels share these five formulas.
def gain_of(slope: Any, square: Any, share: Any) -> Any:
    """Return by how much the cost should fall along a share of a step s, from gᵀs and ‖J s‖²."""
    return -(share * slope) - share * share * square * 0.5


def may_bend(change: Any, size: Any, eps: float) -> Any:
    return change > size * (1e5 * eps)


def curve_of(nearby: Any, r: Any, change: Any) -> Any:
    return ((nearby - r) * (1 / PROBE) - change) * (1 / PROBE)


def share_of_step(step: Any, turn: Any) -> Any:
    """From the lengths of a step and of its turn."""
    return choose(turn > step * _BEND, step * _BEND / turn, 1.0)


def judged(cost: Any, new: Any, gain: Any, noise: Any, share: Any, is_flat: Any) -> tuple[Any, Any]:
    """Return whether a step is taken, and by what the damping is then multiplied."""
    miss = (cost - new) / gain * 2 - 1
    shrink = choose(is_flat, FIRST_DAMPING, smaller(larger(1 - miss * miss * miss, 0.1), 2.0))
    return (new < cost) | (is_flat & (new <= cost + noise)), choose(share < 0.5, 1 / share, shrink)


class Slopes(NamedTuple):
    """The weighted Jacobian at a point."""

    times: Product
    transposed: Product
    lengths: Tensor  # Of its columns. Without a `matrix`, these are estimates.
    matrix: Tensor | None

    def balanced(self, held: Tensor) -> tuple[Product, Product, Tensor]:
        """Return both products in units that make each column about 1 long, and those units."""
        units = ~held / or_one(self.lengths)
        return lambda v: self.times(units * v), lambda u: units * self.transposed(u), units


class FitProblem(Protocol):
    """Separate problems, one in each row. A robust loss acts through weights on the residuals."""

    def residuals(self, y: Tensor) -> Tensor: ...

    def cost(self, r: Tensor) -> Tensor: ...

    def weights(self, r: Tensor) -> Tensor | float: ...

    def slopes(self, y: Tensor, weights: Tensor | float) -> Slopes: ...


class _Model:
    """The damped equations at a point, in which the `held` unknowns do not move."""

    def __init__(self, slopes: Slopes, units: Tensor) -> None:
        self._slopes, self._units, self._normal = slopes, units, None
        if slopes.matrix is not None:
            # Squaring J squares its condition number.
            wide = slopes.matrix if units.is_mps else slopes.matrix.double()
            wide = wide / units.unsqueeze(-2)
            self._normal = wide.mT @ wide
        self.least_damping = 4 * epsilon(units if self._normal is None else self._normal)

    def curvature(self, v: Tensor) -> Tensor:
        return self._slopes.transposed(self._slopes.times(v))

    def solver(self, damping: Tensor, held: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the step as a function of the gradient."""
        free = ~held / self._units
        if (normal := self._normal) is None:

            def product(v: Tensor) -> Tensor:
                return free * self.curvature(free * v) + damping * v

            count = 2 * free.shape[-1] + PATIENCE
            return lambda g: free * conjugate.descend(product, -free * g, _INEXACT, count)[0]
        matrix = normal * ~(held.unsqueeze(-1) | held.unsqueeze(-2))
        matrix.diagonal(0, -2, -1).add_(damping + held)

        def solve(gradient: Tensor) -> Tensor:
            b = (-free * gradient).to(matrix.dtype)
            step: Tensor = torch.linalg.solve_ex(matrix, b.unsqueeze(-1)).result.squeeze(-1)
            return free * step.to(free.dtype)

        return solve


def fit(problem: FitProblem, monitor: Monitor, is_relative: bool, least_gain: float = 0) -> Tensor:
    """Return the rows that are near a minimum, but have not converged.

    With `is_relative`, D measures each unknown's step against its own size. That suits one that
    must cross many orders of magnitude. A row stops at a relative gain below `least_gain`.
    """
    box, y, eps = monitor.box, monitor.y, epsilon(monitor.y)
    cost, reach = problem.cost(r := problem.residuals(y)), y.abs()
    damping, growth = torch.full_like(cost, FIRST_DAMPING), torch.full_like(cost, 2)
    slopes, units = problem.slopes(y, weights := problem.weights(r)), torch.zeros_like(y)
    gradient, is_near = slopes.transposed(weights * r), torch.zeros_like(monitor.finished)
    least = torch.zeros_like(cost)
    while monitor.running(_ITERATIONS, PATIENCE):
        # Once λ can fall no further, columns that have shrunk since would hold the steps back.
        units = units.where(damping > least, units / 4).maximum(slopes.lengths)
        if is_relative:
            units = quotient(largest(slopes.lengths * y), y.abs()).maximum(slopes.lengths)
        model = _Model(slopes, or_one(units))
        size, left = length(slopes.lengths * y), norm(weights * r)
        # With less damping, the gradient's rounding would carry y far along a level floor.
        least = ROUNDINGS * eps * math.sqrt(y.shape[-1]) * quotient(left, size + left)
        least = least.clamp(min=model.least_damping)
        damping = damping.maximum(least)
        step, solve = _step(model, damping, box, y, gradient)
        change = slopes.times(step)
        slope, square = dot(gradient, step), dot(change, change)
        noise = ROUNDINGS * eps * (cost + size * left)
        is_flat = gain_of(slope, square, 1).abs() <= noise

        # Rows that need no bending are evaluated at y, and get none.
        bends = may_bend(norm(change), size, eps) & ~is_flat & ~monitor.finished
        nearby = problem.residuals(inside(box, y + PROBE * step.where(bends, 0)))
        curve = curve_of(weights * nearby, weights * r, change)
        turn = solve(slopes.transposed(curve.nan_to_num(0, 0, 0))).where(bends, 0)
        share = share_of_step(length(units * step), length(units * turn))
        gain = gain_of(slope, square, share)
        step = share * (step + share * turn)

        is_valid = step.isfinite().all(-1, keepdim=True) & ~monitor.finished
        trial = inside(box, y + step.where(is_valid, 0))
        new_cost = problem.cost(new_r := problem.residuals(trial))
        accepted, factor = judged(cost, new_cost, gain, noise, share, is_flat)
        y = trial.where(accepted := accepted & is_valid, y)
        r, cost = new_r.where(accepted, r), new_cost.where(accepted, cost)
        slopes = problem.slopes(y, weights := problem.weights(r))
        gradient = slopes.transposed(weights * r)

        # Only an undamped step measures the error.
        moved = length(units * step)
        is_undamped = damping * moved**2 <= FIRST_DAMPING * square
        is_undamped &= (damping <= least + math.sqrt(model.least_damping)) & (share == 1) & is_valid
        f = gradient if box is None else gradient.masked_fill(box.blocks(y, -gradient), 0)
        # Where J is singular at the solution, steps go on gaining, but crawl.
        crawls = accepted & (moved <= math.sqrt(eps) * length(units * y.abs().maximum(reach)))
        monitor.move(y, f, length(step).where(is_undamped, math.inf), gains=~(is_flat | crawls))
        ends = (accepted & (gain < least_gain * cost)) | ~(damping < eps**-2)
        monitor.give_up(ends)
        is_near = is_near | is_flat | crawls | ends
        damping = damping * factor.where(accepted, growth)
        growth = (2 * growth).masked_fill(accepted, 2)
    return is_near


def _step(
    model: _Model, damping: Tensor, box: Box | None, y: Tensor, gradient: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """An unknown that would cross its bound goes to the bound, and the others are solved again."""
    held = torch.zeros_like(y, dtype=torch.bool) if box is None else box.blocks(y, -gradient)
    step = (solve := model.solver(damping, held))(gradient)
    if box is None:
        return step, solve
    fixed = torch.zeros_like(y)
    while (stops := box.stops(y, step, gradient) & ~held).any():
        held, fixed = held | stops, torch.where(stops, box.project(y + step) - y, fixed)
        solve = model.solver(damping, held)
        step = fixed + solve(gradient + model.curvature(fixed))
    return box.project(y + step) - y, solve
