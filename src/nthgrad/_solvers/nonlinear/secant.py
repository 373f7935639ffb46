"""Root finders that need no derivative: Broyden's two, linear mixing and Anderson acceleration."""

import math

import torch
from torch import Tensor

from nthgrad._solvers.linear.scaling import each_tolerance
from nthgrad._solvers.nonlinear import verdict
from nthgrad._solvers.nonlinear.monitor import SLOW, Monitor
from nthgrad._solvers.nonlinear.problem import Problem
from nthgrad._solvers.nonlinear.search import is_wild, reduce_residual, stay_finite
from nthgrad._solvers.vectors import FAST_RATE, dot, epsilon, length, norm, quotient, steps_to_skip

_ITERATIONS = 2000
_CREEP = 0.1  # A residual that changes by a smaller share is not shrinking.


class _Inverse:
    """An estimate of J⁻¹: a multiple of the identity, plus a bounded number of outer products."""

    def __init__(self, scale: Tensor, like: Tensor, history: int) -> None:
        self._scale, self._history, self._count = scale, history, 0
        self._left = like.new_zeros(len(like), history, like.shape[-1])
        self._right = torch.zeros_like(self._left)

    def times(self, v: Tensor, transposed: bool = False) -> Tensor:
        left, right = self._left[:, : self._count], self._right[:, : self._count]
        if transposed:
            left, right = right, left
        return self._scale * v + (v.unsqueeze(-2) @ right.mT @ left).squeeze(-2)

    def make_room(self) -> None:
        """Start afresh when full; or, for short rows, fold the products into one matrix."""
        size = self._left.shape[-1]
        if self._count < self._history:
            return
        self._count = 0
        if size < self._history:
            self._right[:, :size] = self._left.mT @ self._right
            self._left[:, :size] = torch.eye(size, dtype=self._left.dtype, device=self._left.device)
            self._count = size

    def add(self, left: Tensor, right: Tensor) -> None:
        self._left[:, self._count], self._right[:, self._count] = left, right
        self._count += 1


def _first_inverse(problem: Problem, monitor: Monitor) -> Tensor:
    """Return the scalar J⁻¹ to start from. As in SciPy, `alpha` means J = −1/alpha."""
    measured, longest = monitor.measure_slope(problem)
    if (alpha := monitor.control.get("alpha")) is not None:
        return torch.full_like(measured, -alpha)
    return measured.clamp(-longest, longest)


def _move(problem: Problem, monitor: Monitor, step: Tensor) -> None:
    """Search along `step`. If it leads nowhere, take it whole: the secant still teaches."""
    if not monitor.control.get("line_search", True):
        stay_finite(problem, monitor, step)
    elif (failed := reduce_residual(problem, monitor, step, 4)) is not None:
        is_far = is_wild(length(problem.residual(monitor.y + step * failed)), monitor.residual)
        stay_finite(problem, monitor, torch.where(is_far, step / 16, step) * failed, failed)


def broyden(problem: Problem, monitor: Monitor, *, first: bool) -> None:
    """Each step corrects H ≈ J⁻¹ so that H Δf = Δy, by the least change to J (`first`) or to H."""
    history = min(monitor.control.get("history", 64), monitor.control.get("maxiter", _ITERATIONS))
    inverse = _Inverse(_first_inverse(problem, monitor), monitor.y, history)
    while monitor.running(_ITERATIONS, SLOW):
        y, f = monitor.y, monitor.f
        _move(problem, monitor, -inverse.times(f))
        unit = length(monitor.y - y)
        dy, df = quotient(monitor.y - y, unit), quotient(monitor.f - f, unit)
        inverse.make_room()
        weights = inverse.times(dy, transposed=True) if first else df
        inverse.add(dy - inverse.times(df), quotient(weights, dot(weights, df)))


def linear_mixing(problem: Problem, monitor: Monitor) -> None:
    """Step by alpha · f. Without an `alpha`, the secants of the first steps settle on one."""
    inverse = _first_inverse(problem, monitor)
    while monitor.running(_ITERATIONS, SLOW):
        y, f = monitor.y, monitor.f
        _move(problem, monitor, -inverse * f)
        if "alpha" not in monitor.control.options and monitor.iterations <= 3:
            secant = quotient(length(monitor.y - y), length(monitor.f - f)).copysign(inverse)
            inverse = torch.where(secant != 0, secant, inverse)


def contract(problem: Problem, monitor: Monitor) -> None:
    """Iterate y ← g(y) for as long as that gains so much that bookkeeping would not pay."""
    y, f, relative, rate = monitor.y, monitor.f, math.inf, 0.0
    earlier = f, f  # The two residuals before.
    first, limit = f, monitor.control.get("maxiter", _ITERATIONS)
    tolerance = monitor.control.default_tolerance(y)
    # The error is ‖f‖ / (1 − rate), and the next step, which is free, leaves rate of it.
    while monitor.iterations < limit and relative * (rate or 1) > tolerance * (1 - rate):
        skipped = steps_to_skip(relative / tolerance, rate) * (not monitor.control.get("progress"))
        steps, new_y = min(skipped + 1, limit - monitor.iterations), y - f
        for _ in range(steps - 1):
            new_y = problem.mapping(new_y)
        residual = norm(new_f := problem.residual(new_y))
        if relative > 1e-2:  # After that, y hardly changes in size.
            size = norm(new_y)
        new_relative = (residual / size).max().item()
        if not 0 < new_relative < FAST_RATE**steps * relative:
            break
        monitor.iterations, earlier = monitor.iterations + steps, (earlier[1], f)
        y, f, relative, rate = new_y, new_f, new_relative, (new_relative / relative) ** (1 / steps)
        monitor.report(residual)
    if rate and relative * rate <= tolerance * (1 - rate):  # One step shows no rate.
        # y − g(y) has a term y that nothing cancels, and from a start at 0 also a term g(0).
        terms = y.abs().addcmul_(first.abs(), (monitor.size == 0).to(y.dtype))
        is_met = _is_settled(f, earlier, rate, terms, tolerance)
        # Among thousands of unknowns, one looks unsettled by chance. It does not do so twice.
        if monitor.iterations < limit and not is_met.all():
            earlier, y = (earlier[1], f), y - f
            f, monitor.iterations = problem.residual(y), monitor.iterations + 1
            is_met |= _is_settled(f, earlier, rate, terms, tolerance)
            is_met &= f.isfinite()
        monitor.best, monitor.best_f = y - f, rate * f
        monitor.is_resolved = is_met.all(-1, keepdim=True)
        monitor.converged = monitor.finished = monitor.contracts = torch.ones_like(monitor.finished)
    elif relative < math.inf:
        monitor.move(y, f)


def _is_settled(
    f: Tensor, earlier: tuple[Tensor, Tensor], rate: float, terms: Tensor, tolerance: float
) -> Tensor:
    """An unknown that creeps is far from its end, however small its steps."""
    change = (earlier[0] - f).abs_().add_((earlier[1] - f).abs_())
    is_met = verdict.holds(rate * f, terms, 0, each_tolerance(tolerance))
    return is_met & (change >= _CREEP * f.abs())


def accelerate(problem: Problem, monitor: Monitor) -> None:
    anderson(problem, monitor, is_fixed_point=True, patience=12, iterations=300)


def iterate(problem: Problem, monitor: Monitor, patience: int) -> None:
    """Iterate y ← g(y) for as long as the residual reaches a new low now and then."""
    while monitor.running(patience**2 / 10, patience):
        monitor.move(y := monitor.y - monitor.f, problem.residual(y))


def anderson(
    problem: Problem,
    monitor: Monitor,
    *,
    is_fixed_point: bool,
    patience: int = SLOW,
    iterations: int = _ITERATIONS,
) -> None:
    """Mix as if from the combination of the last points whose residual is least."""
    inverse, _ = monitor.measure_slope(problem)
    # A fixed point's residual is y − g(y), for which J⁻¹ = 1 is plain iteration.
    mixing = monitor.control.get("beta", 1.0) * (-1.0 if is_fixed_point else -inverse)
    count, size = monitor.y.shape
    history = min(monitor.control.get("history", 5), size)
    changes, moves = monitor.y.new_zeros(2, count, history, size)  # Of f, and of y + mixing · f.
    gram = monitor.y.new_zeros(count, history, history)
    ridge = 100 * epsilon(gram) * torch.eye(history, dtype=gram.dtype, device=gram.device)
    slot = 0
    while monitor.running(iterations, patience):
        y, f = monitor.y, monitor.f
        weights = torch.linalg.solve_ex(gram + ridge, changes @ f.unsqueeze(-1)).result
        step = mixing * f - (weights.mT @ moves).squeeze(-2)
        stay_finite(problem, monitor, step)
        df = monitor.f - f
        unit = quotient(1.0, length(df))
        torch.mul(df, unit, out=changes[:, slot])
        torch.mul(monitor.y - y + mixing * df, unit, out=moves[:, slot])
        gram[:, slot] = gram[:, :, slot] = (changes @ changes[:, slot, :, None]).squeeze(-1)
        slot = (slot + 1) % history
