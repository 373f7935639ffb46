"""Newton's method with a line search, for roots and for minima, dense or by Krylov iterations."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._solvers.control import Control
from nthgrad._solvers.linear import krylov, scaling
from nthgrad._solvers.nonlinear.monitor import Derivative, Monitor, Problem
from nthgrad._solvers.nonlinear.search import Trial, reduce_objective, reduce_residual, stay_finite
from nthgrad._solvers.vectors import dot, epsilon, largest, length, norm, probe, quotient

DENSE_SIZE = 256
_DENSE_RESCUE_ENTRIES = 2048**2
_ITERATIONS = 500
_FREE_STEPS = 12
_AIMLESS_STEPS = 4  # Steps no shorter than the one before, since the value last clearly fell.
_CRAWL = 0.98

_Descent = Callable[[Derivative, Monitor, Tensor], Tensor]  # The step for a gradient.


def _is_dense(monitor: Monitor) -> bool:
    automatic = "dense" if monitor.y.shape[-1] <= DENSE_SIZE else "krylov"
    return bool(monitor.control.get("linear_solver", automatic) == "dense")


def find_root(problem: Problem, monitor: Monitor) -> None:
    """Newton steps, shortened until ‖f‖ falls; where none does, Levenberg–Marquardt steps."""
    is_dense, limit = _is_dense(monitor), monitor.iterations + _ITERATIONS
    patience = 250 if is_dense else 30
    may_rescue = (
        "linear_solver" not in monitor.control.options
        and monitor.y.numel() * monitor.y.shape[-1] <= _DENSE_RESCUE_ENTRIES
    )
    escape, forcing, matrix, worst = _Escape(problem, monitor), 1e-2, None, 1.0
    while monitor.running(limit):
        derivative, previous = problem.derivative(monitor.y), matrix
        if not is_dense:
            step, solved = _krylov_step(derivative, monitor, forcing)
            is_dense = may_rescue and not (solved | monitor.finished).all()
        if is_dense:
            matrix = derivative.matrix()
            step = torch.linalg.solve_ex(matrix, -monitor.f).result
            solved = largest(matrix.flatten(-2)) + largest(step) < math.inf
            step = torch.where(solved, step, 0)
        error = torch.where(solved, length(step), math.inf)
        is_last = monitor.is_negligible(error)
        trial = reduce_residual(problem, monitor, step, 1 if is_last.all() else 8)
        progress = trial.merit / monitor.residual
        was_fast = worst < 0.1  # At a multiple root, each step leaves a quarter of ‖f‖ or more.
        worst = progress.masked_fill(monitor.finished | is_last, 0).max().item()
        if worst < _CRAWL and escape.is_idle:
            monitor.advance(trial.y, trial.f, error)
            forcing = min(1e-2, max(worst**2, 1e-4))
            # One step with the last Jacobian can show convergence, without a new one.
            if matrix is not None and worst < 1e-4:
                if monitor.converged.all():
                    monitor.note_last_step(step, solved)
                elif worst > 0:
                    monitor.polish(problem, torch.linalg.solve_ex(matrix, -monitor.f).result)
                if monitor.is_resolved and was_fast and previous is not None:
                    change = torch.linalg.solve_ex(matrix, matrix - previous).result
                    monitor.is_regular = bool(change.abs().sum(-1).max() < 0.25)
            continue
        monitor.accept_rounding(~trial.accepted, error, math.sqrt(epsilon(step)))
        monitor.accept_singular(derivative, monitor.f, error, ~trial.accepted | monitor.stalled(3))
        tiny = error <= math.sqrt(epsilon(step)) * length(monitor.y)
        if matrix is not None and not (trial.accepted | monitor.finished | tiny).all():
            trial = trial.or_else(_damped_step(problem, monitor, matrix))
        y, f = escape.choose(trial, step, ~tiny)
        # After a lengthened step, Newton's own step no longer estimates the error.
        monitor.advance(y, f, error.where((y == trial.y).all(-1, keepdim=True), math.inf))
        monitor.give_up(monitor.stalled(patience) | (tiny & monitor.stalled(5)))


class _Escape:
    """Descent crawls into a local minimum of ‖f‖ that is no root.

    A run of whole Newton steps usually leaves it. Failing that, start again near y0.
    """

    def __init__(self, problem: Problem, monitor: Monitor) -> None:
        self._problem, self._monitor, self._start = problem, monitor, monitor.y
        self._crawled = self._free_steps = self._runs = torch.zeros_like(monitor.residual)
        self.is_idle = True

    def choose(self, trial: Trial, step: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
        monitor, allowed = self._monitor, allowed & ~self._monitor.finished
        self._crawled = (self._crawled + 1) * ~(trial.merit < _CRAWL * monitor.residual)
        leaves = ((self._crawled >= 6) | ~trial.accepted) & (self._free_steps <= 0) & allowed
        self._runs = self._runs + leaves
        restarts = leaves & ((self._runs % 2 == 0) | ~step.any(-1, keepdim=True))
        self._free_steps = torch.where(leaves & ~restarts, _FREE_STEPS, self._free_steps - 1)
        leaps = restarts | ((self._free_steps > 0) & allowed)
        self._crawled = self._crawled * ~leaps
        self.is_idle = not (leaps | (self._crawled > 0)).any()
        if not leaps.any():
            return trial.y, trial.f
        spread = largest(self._start)
        offset = spread.masked_fill(spread == 0, 1) * probe(
            step.shape[-1:], step, monitor.iterations
        )
        step = torch.where(restarts, self._start + offset - monitor.y, step)
        y, f = stay_finite(self._problem, monitor, step)
        return torch.where(leaps, y, trial.y), torch.where(leaps, f, trial.f)


def _krylov_step(derivative: Derivative, monitor: Monitor, rtol: float) -> tuple[Tensor, Tensor]:
    control = Control(monitor.control.caller, "gmres", {"rtol": rtol, "maxiter": 600})
    outcome, _ = krylov.solve(
        derivative.product, torch.where(monitor.finished, 0, -monitor.f), control
    )
    return outcome.solution, outcome.residual.unsqueeze(-1) <= 0.1 * monitor.residual


def _damped_step(problem: Problem, monitor: Monitor, matrix: Tensor) -> Trial:
    """Turn from Newton's direction towards steepest descent until ‖f‖ falls."""
    left, values, right = torch.linalg.svd(matrix.nan_to_num(0, 0, 0))
    weights = (monitor.f.unsqueeze(-2) @ left).squeeze(-2)
    top = largest(values)
    values, damping = quotient(values, top), epsilon(matrix)
    trial = Trial(monitor.y, monitor.f, monitor.residual, monitor.finished)
    while damping < 1e6 and not trial.accepted.all():
        step = quotient(-weights * values / (values**2 + damping), top).unsqueeze(-2) @ right
        trial = trial.or_else(reduce_residual(problem, monitor, step.squeeze(-2), 1))
        damping *= 30
    return trial


def find_minimum(problem: Problem, monitor: Monitor) -> None:
    """Newton steps on a Hessian made positive, so that they lead down and away from saddles."""
    is_dense, limit = _is_dense(monitor), monitor.iterations + 4 * _ITERATIONS
    value, _ = problem.objective(monitor.y)
    idle = torch.zeros_like(value)  # Iterations since the value last fell.
    # Along the floor of a level valley, rounding alone drives the steps, so they never shrink.
    least, error, aimless = value, torch.full_like(value, math.inf), idle
    while monitor.running(limit):
        derivative = problem.derivative(monitor.y)
        step = _descent(_dense_descent if is_dense else _truncated_descent, derivative, monitor)
        error, previous = length(step), error
        trial = reduce_objective(problem, monitor, value, step, None)
        has_gained = trial.merit < least - 100 * epsilon(least) * least.abs()
        least, aimless = trial.merit.where(has_gained, least), aimless + (error >= previous)
        aimless = aimless.masked_fill(has_gained, 0)
        if monitor.has_default_tolerance and (wanders := aimless >= _AIMLESS_STEPS).any():
            monitor.accept(wanders & monitor.is_rounding(derivative, monitor.f))
        monitor.accept_rounding(~trial.accepted, error, math.sqrt(epsilon(step)))
        if (length(trial.f) > 0.5 * monitor.residual).any():
            # A saddle has no gradient either, but has one a step further on.
            gradient = torch.maximum(monitor.f.abs(), trial.f.abs())
            monitor.accept_singular(derivative, gradient, error, ~trial.accepted)
        # At a kink, the value falls for ever by shares of the step that are next to nothing.
        creeps = length(trial.y - monitor.y) < epsilon(step) ** (1 / 3) * error
        idle, value = (idle + 1) * (creeps | ~(trial.merit < value)), trial.merit
        monitor.advance(trial.y, trial.f, error)
        monitor.give_up(~trial.accepted | ((idle > 20) & monitor.stalled(20)))


def finish_minimum(problem: Problem, monitor: Monitor) -> None:
    """From close by, all steps can use one Hessian. A row stops if its steps do not shrink fast."""
    inverse = torch.linalg.inv_ex(problem.derivative(monitor.y).matrix()).inverse
    longest = 0.1 * length(monitor.y)
    while monitor.running(monitor.iterations + 1):
        step = -(inverse * monitor.f.unsqueeze(-2)).sum(-1)
        monitor.give_up(~((size := length(step)) < longest) | (dot(step, monitor.f) > 0))
        y, longest = monitor.y + step.masked_fill(monitor.finished, 0), size / 4
        monitor.advance(y, problem.residual(y), size)


def _descent(solve: _Descent, derivative: Derivative, monitor: Monitor) -> Tensor:
    """An unknown that would cross its bound goes to the bound, and the others are solved again."""
    y, f, box = monitor.y, monitor.f, monitor.box
    if box is not None:
        derivative = derivative._replace(matrix=functools.cache(derivative.matrix))
    step, held = solve(derivative, monitor, f), torch.zeros_like(y, dtype=torch.bool)
    while box is not None and (stops := box.stops(y, step, f) & ~held).any():
        held, fixed = held | stops, box.project(y + step) - y
        step = fixed.where(held, solve(derivative.without(held), monitor, f.masked_fill(held, 0)))
    return step


def balanced_hessian(hessian: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the eigenpairs of H / (u uᵀ), and the units u.

    Unit diagonals keep a badly scaled problem's small curvatures above rounding.
    """
    hessian = hessian.nan_to_num(0, 0, 0)
    units = hessian.diagonal(0, -2, -1).abs().sqrt()
    units = torch.where(units > 0, units, hessian.abs().amax(-1).sqrt())
    units = units.masked_fill(units == 0, 1)
    scaled = hessian / units.unsqueeze(-1) / units.unsqueeze(-2)
    # At a saddle, a diagonal element can be far below the rest of its row.
    excess = scaled.abs().amax(-1).clamp(min=1).sqrt()
    values, vectors = torch.linalg.eigh(scaled / excess.unsqueeze(-1) / excess.unsqueeze(-2))
    return values, vectors, units * excess


def _dense_descent(derivative: Derivative, monitor: Monitor, f: Tensor) -> Tensor:
    values, vectors, units = balanced_hessian(hessian := derivative.matrix())
    weights = ((f / units).unsqueeze(-2) @ vectors).squeeze(-2)
    top = largest(values)
    along = -weights / values.abs().maximum(10 * epsilon(top) * top).masked_fill(top == 0, 1)
    # The gradient can have no part along the way down from a saddle.
    saddle = values[..., :1] < -(monitor.control.default_tolerance(top) ** 0.5) * top
    first = along[..., :1]
    least = 0.01 * torch.maximum(norm(along), 1e-3 * norm(monitor.y * units))
    along[..., :1] = torch.where(saddle & (first.abs() < least), least.copysign(first), first)
    step: Tensor = (vectors @ along.unsqueeze(-1)).squeeze(-1) / units
    # Rounding in the vectors must not move an unknown that nothing pulls, as when a bound holds it.
    is_alone = (hessian.count_nonzero(-1) == 1) & (hessian.diagonal(0, -2, -1) > 0)
    return step.masked_fill(is_alone & (f == 0), 0)


def _truncated_descent(derivative: Derivative, monitor: Monitor, f: Tensor) -> Tensor:
    """Conjugate gradients, stopped at the first direction of negative curvature."""
    balanced = scaling.balance(derivative.product, derivative.product, monitor.y)
    units = torch.ones_like(monitor.y) if balanced is None else balanced[0]
    size = length(units * f)
    r = quotient(-units * f, size)
    step, direction, rho = torch.zeros_like(r), r, dot(r, r)
    active = ~monitor.finished
    for _ in range(2 * r.shape[-1]):
        image = units * derivative.product(units * direction)
        curvature = dot(direction, image)
        alpha = torch.where(curvature != 0, rho / curvature.abs(), 1).masked_fill(~active, 0)
        step, r = step + alpha * direction, r - alpha * image
        previous, rho = rho, dot(r, r)
        active = active & (curvature > 0) & (rho > 1e-6)
        if not active.any():
            break
        direction = r + quotient(rho, previous) * direction
    return units * step * size
