"""What the nonlinear methods share: the problem's interface, and the decision to stop."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nthgrad._solvers.control import Control
from nthgrad._solvers.linear.scaling import each_tolerance
from nthgrad._solvers.nonlinear.box import Box
from nthgrad._solvers.vectors import epsilon, length, probe, quotient

OPTIONS = ("maxiter", "rtol", "atol", "f_tol", "f_rtol", "x_tol", "x_rtol")
_CRAWLING_STEP = 1e-8
_SLOW = 200  # Iterations.


class NotDifferentiable(ValueError):
    """A method needs a derivative of a function that autograd cannot follow."""


class Derivative(NamedTuple):
    """The Jacobian at a point, as a product and as a matrix."""

    product: Callable[[Tensor], Tensor]
    matrix: Callable[[], Tensor]

    def without(self, held: Tensor) -> "Derivative":
        """Return it with the rows and columns of the `held` unknowns from the identity."""

        def matrix() -> Tensor:
            is_cut = held.unsqueeze(-1) | held.unsqueeze(-2)
            return self.matrix().masked_fill(is_cut, 0) + held.diag_embed()

        return Derivative(lambda v: v.where(held, self.product(v.masked_fill(held, 0))), matrix)


class Problem(Protocol):
    """Separate equations f(y) = 0, one in each real row. To minimise, f is a gradient."""

    box: Box | None  # With one, f is zero where a bound holds an unknown back.

    def residual(self, y: Tensor) -> Tensor: ...

    def mapping(self, y: Tensor) -> Tensor:
        """Return g(y), where f = y − g(y)."""

    def objective(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value, as a column, and the gradient."""

    def derivative(self, y: Tensor) -> Derivative: ...


class Monitor:
    """Follows an iteration, keeps each row's best point, and decides when a row is done.

    The default test is on the estimated error in y, so the scale of f does not matter.
    """

    def __init__(
        self, control: Control, y: Tensor, f: Tensor, box: Box | None, earlier: int = 0
    ) -> None:
        """`earlier` iterations count in the reports of progress."""
        self.control, self.box, self._earlier = control, box, earlier
        self.y, self.f, self.residual = y, f, length(f)
        self.iterations = 0
        self.converged = self.residual == 0
        self.finished = self.converged | ~(self.residual < math.inf)
        self.best, self.best_f, self._least = y, f, self.residual
        # What a method may learn on its way, for all rows, which spares later checks.
        self.is_resolved = False  # Each unknown's last step was negligible beside itself.
        self.is_regular = False  # The Jacobian hardly changed over the last step.
        self.contracts = False  # Plain iteration was fast to the end.
        self.when_slow: Callable[[Monitor], bool] | None = None  # Says whether to stop.
        self._is_called_off = False
        self.has_default_tolerance = not any(name in control.options for name in OPTIONS[1:])
        self._first = self.residual
        self._reach = self._size = length(y)
        self._floor = epsilon(y) ** 2 * self._reach  # A root at zero has no size of its own.
        self._slope = self._best_iteration = torch.zeros_like(self.residual)
        if not self.has_default_tolerance:
            self._settle(self._meets_tolerances(torch.full_like(self.residual, math.inf)))

    def running(self, default_limit: int) -> bool:
        if self.iterations >= _SLOW and self.when_slow and not self.finished.all():
            ask, self.when_slow = self.when_slow, None
            self._is_called_off = ask(self)
        limit = 0 if self._is_called_off else self.control.get("maxiter", default_limit)
        return self.iterations < limit and not self.finished.all()

    def measure_slope(self, problem: Problem) -> Tensor:
        """Estimate the Jacobian along f by a difference. Returns the best scalar inverse of it."""
        reach = self._size.masked_fill(self._size == 0, 1)
        root, factor = math.sqrt(epsilon(self.y)), torch.ones_like(reach)
        for _ in range(4):
            step = self.f * quotient(root * (reach := reach * factor), self.residual)
            change = problem.residual(self.y + step) - self.f
            # A start at 0 has no size, so the change must show whether the step is of a good one.
            share = quotient(length(change), root * self.residual).clamp(min=root)
            factor = torch.where((self._size == 0) & (share.log10().abs() > 2), 1 / share, 1)
            if (self.finished | (factor == 1)).all():
                break
        self._slope = quotient(length(change), length(step))
        sign = 1 - 2 * ((step * change).sum(-1, keepdim=True) < 0).to(step.dtype)
        return torch.where(self._slope > 0, sign / self._slope, 1)

    def advance(
        self,
        y: Tensor,
        f: Tensor,
        error: Tensor | None = None,
        is_reported: bool = False,
        is_descent: bool = False,
    ) -> None:
        """Move to `y`. Without an estimate of its `error`, the last step's secant gives one.

        With `is_descent`, the latest point is the best one, whatever its f.
        """
        y = y if self.box is None else self.box.project(y)
        if self.finished.any():
            y, f = torch.where(self.finished, self.y, y), torch.where(self.finished, self.f, f)
        residual, self._size = length(f), length(y)
        if error is None:
            moved = length(y - self.y)
            telling = moved > 100 * epsilon(y) * self._size
            self._slope = torch.where(telling, length(f - self.f) / moved, self._slope)
            # The secant of a long step says little about the slope here.
            error = torch.maximum(residual / self._slope, 1e-3 * moved)
        self.y, self.f, self.residual = y, f, residual
        self.iterations += 1
        if not is_reported:
            self.report(self.iterations, residual)

        improved = residual < (math.inf if is_descent else self._least)
        if improved.all():
            self.best, self.best_f, self._least = y, f, residual
            self._best_iteration = torch.full_like(residual, self.iterations)
        else:
            self.best = torch.where(improved, y, self.best)
            self.best_f = torch.where(improved, f, self.best_f)
            self._least = torch.where(improved, residual, self._least)
            self._best_iteration = self._best_iteration.masked_fill(improved, self.iterations)
            self.give_up(~(residual < math.inf))
            self.accept_rounding(self.stalled(8), error, 10 * self.control.default_tolerance(y))
        self._settle(self._meets_tolerances(error) | (residual == 0))

    def report(self, iteration: int, residual: Tensor) -> None:
        self.control.report(self._earlier + iteration, residual)

    def is_negligible(self, error: Tensor) -> Tensor:
        return error <= torch.add(
            self._floor, self._size, alpha=self.control.default_tolerance(error)
        )

    def polish(self, problem: Problem, step: Tensor) -> None:
        """Finish the rows in which Newton's next `step` is negligible."""
        if self.has_default_tolerance and (rows := self.is_negligible(length(step))).any():
            y = self.y + step
            self.note_last_step(step, rows)
            self._settle(rows, (y, self.f if self.is_resolved else problem.residual(y)))

    def note_last_step(self, step: Tensor, rows: Tensor) -> None:
        """Take a step from a dense solve, which is as good for each unknown as for the largest."""
        bound = each_tolerance(self.control.default_tolerance(step)) * self.y.abs()
        self.is_resolved = bool((rows & (step.abs() <= bound)).all())

    def accept(self, rows: Tensor) -> None:
        """Accept rows in which f is nothing but rounding."""
        if self.has_default_tolerance:
            self._settle(rows)

    def accept_rounding(self, stalled: Tensor, error: Tensor, rtol: float) -> None:
        """Accept rows that cannot improve, if the error left is small enough to be rounding."""
        if self.has_default_tolerance and stalled.any():
            floor = 100 * epsilon(self.y) * self._reach.clamp(min=1)
            self._settle(stalled & (error <= rtol * self._size + floor))

    def accept_singular(
        self, derivative: Derivative, f: Tensor, error: Tensor, stuck: Tensor
    ) -> None:
        """Accept rows whose `f` is what rounding y could cause, if the step, `error`, is short.

        Where the Jacobian is singular at the solution, rounding hides its smallest singular values
        long before the step is negligible beside y. The steps then crawl, or the row is `stuck`.
        The step must be short because f also vanishes where there is no solution, as exp(−y) does.
        """
        if not self.has_default_tolerance:
            return
        scale = torch.maximum(self._reach, self._size).clamp(min=1)
        crawl = max(self.control.default_tolerance(f), _CRAWLING_STEP)
        short = error <= scale * torch.where(stuck, math.sqrt(epsilon(f)), crawl)
        rows = short & ~self.is_negligible(error) & ~self.finished
        if rows.any():
            self._settle(rows & self.is_rounding(derivative, f))

    def is_rounding(self, derivative: Derivative, f: Tensor) -> Tensor:
        """Mark the rows whose `f` is no more than rounding y could cause."""
        # Each equation has its own bound, or a stiff one would excuse the others.
        shifts = (epsilon(f) * self._size * probe(f.shape, f, seed) for seed in range(3))
        noise = torch.stack([derivative.product(shift) for shift in shifts]).abs().sum(0)
        return ((f.abs() <= noise) & noise.isfinite()).all(-1, keepdim=True)

    def give_up(self, rows: Tensor) -> None:
        self.finished = self.finished | rows

    def stalled(self, patience: int) -> Tensor:
        return self._best_iteration <= self.iterations - patience

    def restart(self, problem: Problem, y: Tensor, skipped: Tensor) -> bool:
        """Let another method try the rows that have not converged, from `y`, if there are any."""
        if (self.converged | skipped).all():
            return False
        self.y = torch.where(self.converged, self.best, y)
        self.f = problem.residual(self.y)
        self.residual, self._size = length(self.f), length(self.y)
        self.finished = self.converged | skipped | ~self.residual.isfinite()
        self._best_iteration = torch.full_like(self.residual, self.iterations)
        return True

    def _meets_tolerances(self, error: Tensor) -> Tensor:
        if self.has_default_tolerance:
            return self.is_negligible(error)
        met, options = self.residual < math.inf, self.control.options
        if "rtol" in options or "atol" in options:
            met = met & (
                error <= options.get("atol", self._floor) + options.get("rtol", 0) * self._size
            )
        for name, measured, unit in (
            ("f_tol", self.residual, 1),
            ("f_rtol", self.residual, self._first),
            ("x_tol", error, 1),
            ("x_rtol", error, self._size),
        ):
            if name in self.control.options:
                met = met & (measured <= self.control.get(name) * unit)
        return met

    def _settle(self, rows: Tensor, point: tuple[Tensor, Tensor] | None = None) -> None:
        rows = rows & ~self.finished
        if rows.any():
            y, f = point or (self.y, self.f)
            self.best, self.best_f = y.where(rows, self.best), f.where(rows, self.best_f)
            self._least = torch.where(rows, self.residual, self._least)
            self.converged, self.finished = self.converged | rows, self.finished | rows
