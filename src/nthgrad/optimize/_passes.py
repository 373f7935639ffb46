"""Running a method until its answer stands up: each equation holds, and a minimum curves up."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.control import Control, Outcome
from nthgrad._solvers.linear import scaling
from nthgrad._solvers.nonlinear import curvature, verdict
from nthgrad._solvers.nonlinear.box import Box
from nthgrad._solvers.nonlinear.monitor import Derivative, Monitor, Problem
from nthgrad._solvers.vectors import epsilon, largest, length

Run = Callable[[Problem, Monitor], None]

_PASSES = 8
_UNEVEN = 30  # A failure is blamed on units only if they differ by more,
_VERY_UNEVEN = 1e4  # and slowness only if they do by this.


class Plan(NamedTuple):
    """How to solve, and how to go on from an answer that does not stand up."""

    run: Run
    finish: Run
    is_fixed_point: bool
    descends: bool


class _Rescaled:
    """A problem in z = y / `units`, with each equation times `weights`.

    Below `floor` an equation counts as solved, or its rounding would hide the smaller ones.
    """

    def __init__(self, problem: Problem, units: Tensor, weights: Tensor, floor: Tensor) -> None:
        self._problem, self._units, self._weights, self._floor = problem, units, weights, floor
        self.box = problem.box and Box(problem.box.low / units, problem.box.high / units)

    def weighted(self, f: Tensor) -> Tensor:
        return f.masked_fill(f.abs() <= self._floor, 0) * self._weights

    def residual(self, y: Tensor) -> Tensor:
        return self.weighted(self._problem.residual(y * self._units))

    def mapping(self, y: Tensor) -> Tensor:
        return y - self.residual(y)

    def objective(self, y: Tensor) -> tuple[Tensor, Tensor]:
        value, f = self._problem.objective(y * self._units)
        return value, self.weighted(f)

    def derivative(self, y: Tensor) -> Derivative:
        inner, units, weights = (
            self._problem.derivative(y * self._units),
            self._units,
            self._weights,
        )
        return Derivative(
            lambda v: weights * inner.product(units * v),
            lambda: weights.unsqueeze(-1) * inner.matrix() * units.unsqueeze(-2),
        )


class Passes:
    """Solves rows from `y`, where the residual is `f`."""

    def __init__(
        self, problem: Problem, plan: Plan, control: Control, y: Tensor, f: Tensor
    ) -> None:
        self._problem, self._plan, self._control = problem, plan, control
        self._start, self._first = y, f
        self._y, self._f = y, f
        self._reach = y.abs()  # The largest size that each unknown has had between passes.
        self._each_tolerance = scaling.each_tolerance(control.default_tolerance(y))
        self._iterations = 0
        self._converged = torch.zeros_like(y[..., :1], dtype=torch.bool)
        self.is_regular = self.contracts = False  # What the only pass showed of the Jacobian.

    def solve(self) -> Outcome:
        monitor = Monitor(self._control, self._y, self._f, self._problem.box)
        if monitor.has_default_tolerance and "maxiter" not in self._control.options:
            monitor.when_slow = self._is_solved_in_own_units
        self._plan.run(self._problem, monitor)
        if not self._converged.all():
            self._take(monitor)
            self.is_regular, self.contracts = monitor.is_regular, monitor.contracts
        if monitor.has_default_tolerance and not (monitor.is_resolved and self._converged.all()):
            self._retry_in_own_units()
            self._resolve_each()
        if self._plan.descends:
            self._leave_saddles(monitor.has_default_tolerance)
        return Outcome(self._y, self._converged[..., 0], self._iterations, length(self._f)[..., 0])

    def _pass(self, run: Run, problem: Problem, start: Tensor, units: Tensor, rows: Tensor) -> None:
        """Solve `rows` again, in z = y / `units`. One that fails keeps its point."""
        self.is_regular = self.contracts = False
        control, spent = self._control, self._iterations
        if "maxiter" in control.options:
            left = control.get("maxiter") - spent
            control = replace(control, options={**control.options, "maxiter": left})
        z = start / units if problem.box is None else problem.box.project(start / units)
        monitor = Monitor(control, z, problem.residual(z), problem.box, spent)
        monitor.give_up(~rows)
        if not monitor.finished.all():
            run(problem, monitor)
        solved = rows & monitor.converged & monitor.best.isfinite().all(-1, keepdim=True)
        self._reach = self._reach.maximum(start.abs())
        self._y = torch.where(solved, monitor.best * units, self._y)
        self._f = self._problem.residual(self._y)
        self._converged = torch.where(rows, solved, self._converged)
        self._iterations += monitor.iterations

    def _rescaled(self, y: Tensor, units: Tensor, sizes: Tensor, floor: Tensor) -> _Rescaled:
        """A minimum's equations are tied to its unknowns, and so are a fixed point's."""
        weights = 1 / sizes.masked_fill(sizes == 0, 1)
        if self._plan.descends:
            weights = units
        elif self._plan.is_fixed_point:
            weights = 1 / units
        return _Rescaled(self._problem, units, weights, floor)

    def _retry_in_own_units(self, uneven: float = _UNEVEN) -> None:
        """Start the rows that have not converged again, if their units are uneven."""
        rows = ~self._converged & self._first.isfinite().all(-1, keepdim=True)
        if not rows.any() or self._iterations >= self._control.get("maxiter", math.inf):
            return
        y, f = self._start, self._first
        if self._plan.descends:
            units = self._units_of_even_curvature()
            sizes = (units / largest(units)) ** 2
        else:
            units = torch.where(y != 0, y, self._y.nan_to_num(0, 0, 0)).abs()
            units = units.where(units > 0, largest(units)).masked_fill(~units.any(-1, True), 1)
            unlimited = torch.full_like(f, math.inf)
            sizes = verdict.sensitivity(self._problem.residual, y, f, units, unlimited)
        spreads = [largest(t) / t.where(t > 0, math.inf).amin(-1, True) for t in (units, sizes)]
        if (rows := rows & (torch.maximum(*spreads) > uneven)).any():
            problem = self._rescaled(y, units, sizes, torch.zeros_like(f))
            self._pass(self._plan.finish, problem, y, units, rows)

    def _units_of_even_curvature(self) -> Tensor:
        y = self._y.where(self._y.isfinite(), self._start)
        with contextlib.suppress(RuntimeError):  # The objective may have no second derivative.
            product = self._problem.derivative(y).product
            if balanced := scaling.balance(product, product, y):
                return balanced[0] * largest(y / balanced[0]).where(y.any(-1, True), 1)
        return torch.ones_like(y)

    def _is_solved_in_own_units(self, monitor: Monitor) -> bool:
        """Try that while a slow method waits."""
        self._take(monitor)
        self._retry_in_own_units(_VERY_UNEVEN)
        return bool(self._converged.all())

    def _take(self, monitor: Monitor) -> None:
        self._y, self._f, self._iterations = monitor.best, monitor.best_f, monitor.iterations
        self._converged = monitor.converged & (largest(self._y) < math.inf)

    def _resolve_each(self) -> None:
        """Go on with the rows in which some equation does not hold by its own measure."""
        if self.contracts:  # Then y − g(y) has a term y that nothing cancels, and a term g(0).
            terms = self._y.abs() if self._reach.amax() else self._y.abs().add_(self._first.abs())
            if terms.mul_(self._each_tolerance).sub_(self._f.abs()).amin() >= 0:
                return
            self._f = self._problem.residual(self._y)  # So far it was only estimated.
        for attempt in range(_PASSES + 1):
            is_short, sizes = self._shortfall(self._y, self._f)
            if self._plan.is_fixed_point and is_short.any():
                # One plain step puts an unknown that a ReLU holds at 0 exactly there.
                f = self._problem.residual(y := self._y - self._f)
                is_better = is_short.any(-1, True) & ~self._shortfall(y, f)[0].any(-1, True)
                is_better &= f.isfinite().all(-1, keepdim=True)
                self._y, self._f = y.where(is_better, self._y), f.where(is_better, self._f)
                is_short &= ~is_better
            if not (rows := is_short.any(-1, keepdim=True)).any():
                break
            has_run_away = largest(self._y) * epsilon(sizes) ** 2 > largest(self._start).clamp(
                min=1
            )
            self._converged &= ~(rows & (has_run_away | (attempt == _PASSES)))
            if not (rows := rows & self._converged).any():
                break
            y, f = self._y, self._f
            units = torch.where(y == 0, largest(y), scaling.sizes_of(y)).masked_fill(
                ~y.any(-1, True), 1
            )
            floor = torch.where(is_short, 0, f.abs()) + 8 * epsilon(f) * sizes * ~is_short
            problem = self._rescaled(y, units, sizes + f.abs(), floor)
            self._pass(self._plan.finish, problem, y, units, rows)
        self._refuse_faded(sizes)
        self._refuse_emptied()

    def _refuse_faded(self, sizes: Tensor) -> None:
        """An equation can also hold because all its terms have died away, as exp(−y) does."""
        y, bound = self._y, epsilon(sizes) ** 0.25 * self._first.abs()
        if (flat := (sizes < bound) & self._converged).any():
            top = largest(y).maximum(largest(self._start))
            units = torch.where(y.abs() > scaling.SMALLEST_UNIT * top, y.abs(), top)
            flat &= (
                verdict.sensitivity(self._problem.residual, y, self._f, units, bound * flat) < bound
            )
        if flat.any():
            arguments = self._start, self._first, y, flat
            self._converged &= ~verdict.has_faded(self._problem.residual, *arguments)

    def _refuse_emptied(self) -> None:
        """Far enough out, rounding swallows a whole equation: y = y + 1 from 2²⁴ on in float32."""
        y, first = self._y, self._first.abs()
        rows = self._converged & (largest(y) > 10 * largest(self._start))
        if self._plan.descends or not rows.any():
            return
        is_unmet = (first > 0) & rows
        noise = verdict.rounding(self._problem.residual, y, self._f, scaling.sizes_of(y), is_unmet)
        if (rows := rows & ((10 * noise >= first) | ~is_unmet).all(-1, keepdim=True)).any():
            halfway = self._problem.residual(self._start.lerp(y, 0.5)).abs()
            self._converged &= ~(rows & ((10 * noise >= halfway) | ~is_unmet).all(-1, keepdim=True))

    def _shortfall(self, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        """Mark the equations of converged rows that do not hold. Also return their terms' sizes."""
        needed = f.abs().mul_(verdict.PROBES / self._each_tolerance)
        needed = needed.masked_fill_(~self._converged, 0)
        units = torch.add(scaling.sizes_of(y), self._reach, alpha=epsilon(y))
        sizes = verdict.sensitivity(self._problem.residual, y, f, units, needed)
        if (is_short := sizes < needed).any():
            is_short &= f.abs() > verdict.ROUNDINGS * verdict.rounding(
                self._problem.residual, y, f, units, is_short
            )
        return is_short, sizes

    def _leave_saddles(self, is_strict: bool) -> None:
        """A looser tolerance of the caller's own leaves some way down almost anywhere."""
        flat = math.sqrt(epsilon(self._y)) if is_strict else -1e-2
        for attempt in range(_PASSES + 1):
            if not self._converged.any():
                return
            y, rows = curvature.way_down(
                self._problem, self._y, self._converged, flat, (self._start, self._first)
            )
            if not rows.any():
                return
            if attempt == _PASSES:
                self._converged &= ~(rows & is_strict)
                return
            self._pass(self._plan.finish, self._problem, y, torch.ones_like(y), rows)
            if is_strict:
                self._start, self._first = y, self._problem.residual(y)
                self._retry_in_own_units()
                self._resolve_each()
