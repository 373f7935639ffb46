"""One run of a method: its rows' points, and when each stops. The verdict on them comes later."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._solvers.control import Control
from nthgrad._solvers.nonlinear.box import inside
from nthgrad._solvers.nonlinear.problem import Problem
from nthgrad._solvers.nonlinear.verdict import is_negligible
from nthgrad._solvers.vectors import epsilon, length, or_one, quotient

OPTIONS = ("maxiter", "rtol", "atol", "f_tol", "f_rtol", "x_tol", "x_rtol")
PATIENCE = 8  # Iterations without a gain, for a method or a point that should need none.
SLOW = 200  # The same for any other.
_GAIN = 0.98


class Monitor:
    """Rows stop on their estimated error in y, or when they gain no more.

    Reading a number waits for the device, so rows move by masks, and an iteration reads once.
    """

    def __init__(
        self,
        control: Control,
        problem: Problem,
        point: tuple[Tensor, Tensor],
        rows: Tensor,
        first: Tensor,
        earlier: int,
        rtol: Tensor | None = None,
    ) -> None:
        """Only `rows` move. The solve began at the residual `first`, `earlier` iterations ago.

        `rtol` replaces the default tolerance.
        """
        self._rtol = control.default_tolerance(first) if rtol is None else rtol
        self.control, self.box, self.earlier, self.iterations = control, problem.box, earlier, 0
        self.has_default_tolerance = not any(name in control.options for name in OPTIONS[1:])
        self.y, self.f = self.best, self.best_f = point
        self.residual = self._least = self._mark = length(self.f)
        self._first, self.size = first, length(self.y)
        self._reach, self._floor = self.size, epsilon(self.y) ** 2 * self.size  # For a root at 0.
        self._slope = self._idle = torch.zeros_like(self.size)
        self.error = self._slope + math.inf  # The least since the last gain.
        self.converged = rows & self._meets_tolerances(self.error)
        self.finished = ~rows | self.converged | ~(self.residual < math.inf)
        # What a method may learn on its way, which spares later checks: each unknown is settled on
        # its own scale; the Jacobian has stopped changing; plain iteration was fast to the end.
        self.is_resolved = self.is_regular = self.contracts = torch.zeros_like(rows)
        self.may_miss = torch.zeros_like(rows)  # f came close to zero, but was not seen to cross.
        self.is_rounding = torch.zeros_like(rows)  # A Hessian showed that f is only that.
        self.has_matrix = False  # Whether the steps came from a whole Jacobian.
        self.when_slow: Callable[[Monitor], bool] = lambda _: False  # Says whether to stop.
        self._is_over: bool | None = None  # Whether all rows have finished, if that is known.
        self._reported = 0

    def any(self, mask: Tensor) -> bool:
        """Read whether an unfinished row is marked, and with it what `running` needs."""
        going = ~self.finished
        is_marked, goes_on = torch.stack([mask & going, going]).any(1).flatten().tolist()
        self._is_over = not goes_on
        return bool(is_marked)

    def running(self, limit: float, patience: float = math.inf) -> bool:
        """Begin an iteration, unless all rows have finished or it would be one above `limit`."""
        self.report(self.residual)
        if self.iterations >= min(patience, PATIENCE):
            is_hopeless = self._idle >= patience
            if self.has_default_tolerance:
                is_hopeless |= (self._idle >= PATIENCE) & self.is_negligible(self.error / PATIENCE)
            self.give_up(is_hopeless)
        is_over = bool(self.finished.all()) if self._is_over is None else self._is_over
        limit = self.control.get("maxiter", limit + self.earlier) - self.earlier
        is_over = is_over or self.iterations >= limit
        if is_over or (self.iterations == SLOW and self.when_slow(self)):
            return False
        self.iterations, self._idle, self._is_over = self.iterations + 1, self._idle + 1, None
        return True

    def report(self, residual: Tensor) -> None:
        if self._reported < self.iterations:
            self._reported = self.iterations
            self.control.report(self.earlier + self.iterations, residual)

    def move(
        self,
        y: Tensor,
        f: Tensor,
        error: Tensor | None = None,
        rows: Tensor | None = None,
        gains: Tensor | None = None,
    ) -> None:
        """Move `rows` to y. Without an estimate of its `error`, the step's secant gives one.

        A method that goes downhill says which rows had `gains`, and its latest point is its best.
        """
        rows = ~self.finished if rows is None else rows & ~self.finished
        y = inside(self.box, y).where(rows, self.y)
        f = f.where(rows, self.f)
        residual, self.size = length(f), length(y)
        if error is None:
            moved = length(y - self.y)
            is_telling = moved > 100 * epsilon(y) * self.size
            self._slope = torch.where(is_telling, length(f - self.f) / moved, self._slope)
            # The secant of a long step says little about the slope here.
            error = torch.maximum(residual / self._slope, 1e-3 * moved)
        self.y, self.f, self.residual, self._is_over = y, f, residual, None
        is_finite = residual < math.inf
        done = rows & is_finite & self._meets_tolerances(error)
        if gains is None:
            is_best, gains = (residual < self._least) | done, residual < _GAIN * self._mark
            self._least, self._mark = self._least.fmin(residual), residual.where(gains, self._mark)
        else:
            is_best, gains = is_finite, gains & rows
        self.best, self.best_f = y.where(is_best, self.best), f.where(is_best, self.best_f)
        self.error = error.where(
            gains & (error < math.inf), self.error.fmin(error).where(rows, self.error)
        )
        self._idle = self._idle.masked_fill(gains, 0)
        self.converged, self.finished = self.converged | done, self.finished | done | ~is_finite

    def give_up(self, rows: Tensor, error: Tensor | None = None) -> None:
        if error is not None:
            self.error = self.error.fmin(error).where(rows & ~self.finished, self.error)
        self.finished = self.finished | rows

    def resume(self, rows: Tensor) -> None:
        """Let another method go on with those of `rows` that have not converged."""
        self.finished, self._is_over = self.converged | ~rows, None
        self._idle = torch.zeros_like(self._idle)

    def is_negligible(self, error: Tensor) -> Tensor:
        return is_negligible(error, self.size, self._rtol, self._floor)

    def stuck_within(self, share: float, of_reach: bool = False) -> Tensor:
        """Mark the rows that gained no more, with an error below that share of their size."""
        size = self.size.maximum(self._reach) if of_reach else self.size
        return self.finished & is_negligible(self.error, size, share, self._floor)

    def measure_slope(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Estimate the Jacobian along f by a difference.

        Returns the best scalar inverse of it, and the largest factor on f that is safe as a step.
        """
        reach, root = or_one(self.size), math.sqrt(epsilon(self.y))
        for _ in range(PATIENCE):
            step = quotient(self.f, self.residual) * (root * reach)
            change = problem.residual(self.y + step) - self.f
            # A start at 0 has no size, so the change must show whether the step is of a good one.
            share = (length(change) / self.residual).nan_to_num(1, 1).clamp(root**2, 1) / root
            if not self.any(is_off := (self.size == 0) & (share.log10().abs() > 2)):
                break
            reach = torch.where(is_off, reach / share, reach)
        self._slope = quotient(length(change), length(step))
        longest = quotient(reach, self.residual)
        sign = 1 - 2 * ((step * change).sum(-1, keepdim=True) < 0).to(step.dtype)
        return torch.where(self._slope > 0, sign / self._slope, longest), longest

    def _meets_tolerances(self, error: Tensor) -> Tensor:
        if self.has_default_tolerance:
            return self.is_negligible(error) | (self.residual == 0)
        met, get = self.residual < math.inf, self.control.get
        if get("rtol") is not None or get("atol") is not None:
            met = met & is_negligible(error, self.size, get("rtol", 0), get("atol", self._floor))
        for name, measured, unit in (
            ("f_tol", self.residual, 1),
            ("f_rtol", self.residual, self._first),
            ("x_tol", error, 1),
            ("x_rtol", error, self.size),
        ):
            if get(name) is not None:
                met = met & (measured <= get(name) * unit)
        return met | (self.residual == 0)
