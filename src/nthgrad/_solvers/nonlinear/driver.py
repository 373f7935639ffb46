"""Running methods until an answer stands up: each equation holds, and a minimum curves up.

A method stops on norms, to which an unknown or an equation in small units adds nothing. So each
equation is then judged alone. Those that fall short are solved again in their own units, with the
others silenced. Rows that a method cannot solve go on to the next *stage*.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.control import Control, Outcome
from nthgrad._solvers.linear import scaling
from nthgrad._solvers.nonlinear import curvature, pushing, verdict
from nthgrad._solvers.nonlinear.box import inside
from nthgrad._solvers.nonlinear.monitor import OPTIONS, PATIENCE, Monitor
from nthgrad._solvers.nonlinear.problem import Problem, Scaled
from nthgrad._solvers.vectors import epsilon, largest, length, or_one, probe

Run = Callable[[Problem, Monitor], None]

_SIGN_REACH = 1e3  # Tolerances from a root, at which its equations should have changed sign.


class Stage(NamedTuple):
    run: Run
    start: Literal["last", "best", "y0", "near y0"] = "last"
    is_scaled: bool = False
    needs_uneven_units: bool = False


class Strategy(NamedTuple):
    stages: Sequence[Stage]
    finish: Run  # Goes on from an answer that does not stand up.
    is_fixed_point: bool
    descends: bool


class Driver:
    """Solves rows from `y`, where the residual is `f`."""

    def __init__(
        self, problem: Problem, plan: Strategy, control: Control, y: Tensor, f: Tensor
    ) -> None:
        self._problem, self._plan, self._control = problem, plan, control
        self._is_strict = control.options.keys().isdisjoint(OPTIONS[1:])
        self._is_plain = plan.is_fixed_point and control.method is None  # Led by y ← g(y).
        self._finishing = Stage(plan.finish), Stage(plan.finish, is_scaled=True)
        self._origin = self._best = y, f
        self._y, self._f, self._first, self._reach = y, f, length(f), y.abs()
        self._iterations = 0
        self._is_open = self._first.isfinite()  # Neither solved, nor beyond hope.
        self._solved = self._is_vague = torch.zeros_like(self._is_open)
        self._is_short = self._is_open.expand_as(f)  # The equations not known to hold.
        # Rows whose root may be a near miss, and rows that must hold to rounding to be believed.
        self._may_miss = self._is_exacting = self._solved
        self.is_loose = self._solved  # Minima that are nearly level in some direction.
        self._may_be_open = True  # False once a read of the device has shown that none is.
        self._is_resolved = False  # Whether the first run needed no judging.
        self._has_matrix = False  # Whether the last run formed a Jacobian.
        self.is_regular = self.contracts = False  # What the only run showed of the Jacobian.
        # Marks the points that the caller will take to rounding, in a better way.
        self.will_be_polished: Callable[[Tensor], Tensor] | None = None

    def solve(self) -> Outcome:
        self._go_through(self._plan.stages)
        if self._plan.descends:
            self._leave_saddles()
        elif self._is_strict:
            self._settle_doubts()
            self._refuse_far_roots()
        y, f = self._y, self._f
        if not (self.is_regular or self.contracts):
            y, f = y.where(self._solved, self._best[0]), f.where(self._solved, self._best[1])
        return Outcome(y, self._solved[..., 0], self._iterations, length(f)[..., 0])

    def _go_through(self, stages: Sequence[Stage]) -> None:
        for index, stage in enumerate(stages):
            is_spent = self._iterations >= self._control.get("maxiter", math.inf)
            if index and (is_spent or not (self._may_be_open and self._is_open.any())):
                return
            self._may_be_open = True
            self._go_to(stage.start, index)
            rows = self._is_open
            if stage.needs_uneven_units and not (rows := rows & self._is_uneven()).any():
                continue
            again = self._run(stage.run, rows, stage.is_scaled and self._is_strict)
            for _ in range(2 * PATIENCE):
                if again is not None:
                    again = self._run(self._plan.finish, again, True)

    def _go_to(self, start: str, seed: int) -> None:
        if start == "last":
            return
        y = self._best[0] if start == "best" else self._origin[0]
        if start == "near y0":
            y = y + self._units(y) * probe(y.shape[-1:], y, seed)
        self._take(y, self._is_open)
        self._is_short = self._is_open.expand_as(y)

    def _take(self, y: Tensor, rows: Tensor) -> None:
        self._y = y.where(rows, self._y)
        self._f = self._problem.residual(self._y)

    def _units(self, y: Tensor) -> Tensor:
        """An unknown at 0 borrows a size: one that it has had, or else the largest's."""
        units = torch.where(y == 0, self._reach, y.abs()).nan_to_num(0, 0, 0)
        top = largest(units)
        return torch.where(units == 0, or_one(top), units + epsilon(y) ** 2 * top)

    def _sizes(self) -> tuple[Tensor, Tensor]:
        """Return the size of each unknown, and that of each equation's terms."""
        units = self._units(self._y)
        return units, verdict.terms(self._problem.residual, self._y, self._f, units)

    def _is_uneven(self) -> Tensor:
        units, terms = self._sizes()
        sizes = units * terms if self._plan.descends else terms
        return (scaling.is_uneven(units) | scaling.is_uneven(sizes)) & self._is_strict

    def _scaled(self) -> Scaled:
        """A minimum's equations are tied to its unknowns, and so are a fixed point's."""
        (units, terms), f = self._sizes(), self._f.abs()
        weights = 1 / (terms + f).masked_fill(terms + f == 0, 1)
        if self._plan.descends or self._plan.is_fixed_point:
            weights = units if self._plan.descends else 1 / units
        floor = torch.add(f, terms, alpha=verdict.ROUNDINGS * epsilon(f))
        is_silenced = ~self._is_short & self._is_short.any(-1, keepdim=True)
        return Scaled(self._problem, units, weights, floor.where(is_silenced, 0))

    def _run(self, run: Run, rows: Tensor, is_scaled: bool) -> Tensor | None:
        """Run a method and judge its answer. Return the rows that are worth a further pass."""
        problem, y, f, is_first = self._problem, self._y, self._f, self._y is self._origin[0]
        if scaled := self._scaled() if is_scaled else None:
            problem, y = scaled, y / scaled.units
            f = problem.residual(y := inside(problem.box, y))
        rtol = self._tolerance(self._control.default_tolerance(y), ~self._is_exacting)
        monitor = Monitor(self._control, problem, (y, f), rows, self._first, self._iterations, rtol)
        if not is_scaled and "maxiter" not in self._control.options:
            monitor.when_slow = self._is_held_back
        run(problem, monitor)
        self._iterations += monitor.iterations
        claims = monitor.converged & (largest(monitor.best) < math.inf)
        self._has_matrix = monitor.has_matrix
        self._may_miss = monitor.may_miss.where(rows, self._may_miss)
        if is_first and not is_scaled:
            self._y, self._f = monitor.best, monitor.best_f
            facts = claims & monitor.is_resolved, monitor.is_regular, monitor.contracts
            is_resolved, is_regular, contracts = torch.stack(facts).all(1).flatten().tolist()
            if is_resolved:
                self._is_resolved = True
                self._solved, self._is_open = claims, ~claims
                self.is_regular, self.contracts = is_regular, contracts
                return None
            if run is self._plan.stages[0].run and not self._plan.descends:
                self._take(monitor.best, rows)  # Its last step may not have been evaluated.
                self.contracts = contracts
        else:
            self._take(monitor.best * scaled.units if scaled else monitor.best, rows)
            self.contracts = False
        self._reach = self._reach.fmax(self._y.abs())
        is_better = rows & ((length(self._f) < length(self._best[1])) | self._plan.descends)
        y, f = self._best
        self._best = self._y.where(is_better, y), self._f.where(is_better, f)
        if self._is_strict:
            return self._judge(monitor, rows, claims, is_scaled)
        self._solved, self._is_open = self._solved | claims, self._is_open & ~claims
        return None

    def _tolerance(self, usual: float, rows: Tensor) -> Tensor:
        """Return `usual` for `rows`, and rounding for the others."""
        return torch.full_like(self._first, verdict.ROUNDINGS * epsilon(self._y)).masked_fill(
            rows, usual
        )

    def _is_held_back(self, monitor: Monitor) -> bool:
        """Whether uneven units may be why a method is slow."""
        if not self._plan.stages[1].needs_uneven_units:
            return False
        self._y, self._f = monitor.best, monitor.best_f
        return bool((self._is_uneven() | monitor.finished).all())

    def _judge(
        self, monitor: Monitor, rows: Tensor, claims: Tensor, is_scaled: bool
    ) -> Tensor | None:
        """The one test. A root that is only stuck must have nothing left but rounding."""
        eps, residual = epsilon(self._y), self._problem.residual
        if self._plan.descends:  # Values place a minimum only to half the digits.
            claims = claims | (rows & monitor.stuck_within(math.sqrt(eps)))
        # f also vanishes where there is no root, as exp(−y) does. For a minimum, values show that.
        is_stuck = (
            monitor.finished if self._plan.descends else monitor.stuck_within(eps ** (1 / 3), True)
        )
        tolerance = scaling.each_tolerance(self._control.default_tolerance(self._y))
        share = self._tolerance(tolerance, (claims | monitor.is_rounding) & ~self._is_exacting)

        def shortfall(y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
            units = torch.add(scaling.sizes_of(y), self._reach, alpha=eps)
            return verdict.shortfall(residual, y, f, units, share, rows)

        is_short, terms = shortfall(self._y, self._f)
        if self._plan.is_fixed_point and (is_short & claims).any():
            # One plain step puts an unknown that a ReLU holds at 0 exactly there.
            f = residual(y := self._y - self._f)
            is_mended = claims & is_short.any(-1, True) & ~shortfall(y, f)[0].any(-1, True)
            self._take(y, is_mended)
            is_short = is_short & ~is_mended
        passes = rows & (claims | is_stuck) & ~is_short.any(-1, keepdim=True)
        is_false = verdict.has_run_away(
            residual, self._origin, self._y, self._f, terms, passes, self._plan.descends
        )
        if not self._plan.descends:
            units = self._units(self._y.abs().maximum(self._reach))
            is_false |= verdict.is_at_jump(
                residual, self._origin[1], self._y, self._f, units, passes
            )
        self._solved = self._solved | (passes & ~is_false)
        self._is_open, self._is_vague = self._is_open & ~passes, self._is_vague | (passes & ~claims)
        has_helped = is_short.sum(-1, keepdim=True) < self._is_short.sum(-1, keepdim=True)
        self._is_short = is_short.where(rows, self._is_short)
        # A minimum that is stuck on a valley's floor, close to the end, gets a fresh start there.
        is_close = monitor.stuck_within(eps ** (1 / 3)) & (self._plan.descends and not is_scaled)
        rows = (
            rows & is_short.any(-1, keepdim=True) & (claims | is_close | (has_helped & is_scaled))
        )
        start = largest(self._origin[0])
        rows &= (start == 0) | (largest(self._y) * eps**4 < start)  # Or there is no end to it.
        goes_on, self._may_be_open = torch.stack([rows.any(), self._is_open.any()]).tolist()
        return rows if goes_on else None

    def _settle_doubts(self) -> None:
        """Where a small f may not mean a root nearby, go on until it is only rounding."""
        problem, y, solved = self._problem, self._y, self._solved
        rows, is_plain = None, self._is_plain
        if is_plain or not (self._has_matrix or y.shape[-1] == 1):
            mapping = problem.mapping if is_plain else None
            rows = pushing.strays(y, solved, mapping, self._solve_again)
        if not (is_plain or self._is_resolved):
            units = _SIGN_REACH * self._control.default_tolerance(y) * self._units(y)
            misses = verdict.keeps_its_sign(problem.residual, y, self._f, units, solved)
            misses |= solved & self._may_miss
            rows = misses if rows is None else rows | misses
        if rows is not None and rows.any():
            self._exact(rows, [Stage(self._plan.finish), *self._plan.stages[1:]])

    def _refuse_far_roots(self) -> None:
        """Equations that contradict each other hold to rounding, far enough along a level way."""
        if self._is_resolved or self.contracts:
            return
        y, limit = self._y, scaling.each_tolerance(self._control.default_tolerance(self._y))
        rows = self._solved & (largest(y) > verdict.ROUNDINGS * largest(self._origin[0]))
        if not (rows := rows & (length(self._f) > limit * self._first)).any():
            return
        rows &= verdict.ROUNDINGS * epsilon(y) * length(self._sizes()[1]) > limit * self._first
        strays = pushing.strays(y, rows, None, self._solve_again) if rows.any() else None
        if strays is not None:
            self._solved, self.is_regular = self._solved & ~strays, False

    def _exact(self, rows: Tensor, stages: Sequence[Stage]) -> None:
        """Take back the verdict on these rows, until their f is only rounding."""
        self._solved, self._is_open, self._is_exacting = self._solved & ~rows, rows, rows
        self._is_short, self.is_regular, self.contracts = rows.expand_as(self._y), False, False
        self._take(self._y, rows)
        self._go_through(stages)

    def _aside(self, run: Run, y: Tensor, rows: Tensor, **changes: Any) -> Monitor:
        """Run a method from another point, with other options."""
        control = replace(self._control, options={**self._control.options, **changes})
        problem, earlier = self._problem, self._iterations
        if "maxiter" in control.options:  # It has a budget of its own.
            control = replace(
                control, options={**control.options, "maxiter": control.get("maxiter") + earlier}
            )
        y = inside(problem.box, y)
        point = y, problem.residual(y)
        monitor = Monitor(control, problem, point, rows, self._first, earlier)
        run(problem, monitor)
        return monitor

    def _solve_again(self, y: Tensor, rows: Tensor, rtol: float) -> Tensor:
        run = self._plan.finish if self._is_plain else self._plan.stages[0].run
        monitor = self._aside(run, y, rows, rtol=rtol)
        self._iterations += monitor.iterations
        return monitor.best

    def _descend(self, y: Tensor, rows: Tensor) -> Tensor:
        """Take a few steps that the caller does not see."""
        return self._aside(self._plan.finish, y, rows, maxiter=2 * PATIENCE, progress=None).best

    def _tighten(self, rows: Tensor) -> None:
        """Go on to rounding. On a level floor that may fail, but it leads no lower."""
        if self.will_be_polished and not self._has_matrix and rows.any():
            rows = rows & ~self.will_be_polished(self._y)
        if self._is_strict and not self._has_matrix and rows.any():
            y, eps = self._y, epsilon(self._y)
            value, f = self._problem.objective(y)
            self._exact(rows, self._finishing)
            noise = 100 * eps * value.abs() + math.sqrt(eps) * length(f) * length(y)
            stands = rows & ~(self._problem.objective(self._y)[0] < value - noise)
            self._take(y, stands & ~(length(self._f) < length(f)))
            self._solved = self._solved | stands

    def _leave_saddles(self) -> None:
        """A looser tolerance of the caller's own leaves some way down almost anywhere."""
        tolerance = scaling.each_tolerance(self._control.default_tolerance(self._y))
        for attempt in reversed(range(2 * PATIENCE)):
            y, rows, is_no_minimum, is_loose = curvature.way_down(
                self._problem,
                (self._y, self._f),
                self._solved,
                self._is_vague,
                self._origin,
                tolerance if self._is_strict else None,
                self._descend,
            )
            self._solved = self._solved & ~is_no_minimum
            if rows is None or not (attempt or self._is_strict):
                self._tighten(self._solved & is_loose)
                self.is_loose = is_loose & self._is_strict
                return
            self._solved, self._is_open = self._solved & ~rows, rows
            self._take(y, rows)
            self._origin, self._is_short = (self._y.clone(), self._f), rows.expand_as(y)
            self._is_vague = self._is_vague & ~rows
            if attempt:
                self._go_through(self._finishing)
