"""Newton's method with a line search, for roots and for minima, dense or by Krylov iterations."""

import math

import torch
from torch import Tensor

from nthgrad._solvers import krylov
from nthgrad._solvers.control import Control
from nthgrad._solvers.monitor import Derivative, Monitor, Problem, length
from nthgrad._solvers.search import Trial, reduce_objective, reduce_residual, stay_finite
from nthgrad._solvers.vectors import default_tolerance, dot, epsilon, largest, norm, probe, quotient

_DENSE_SIZE = 256
_DENSE_RESCUE_ENTRIES = 2048**2
_ITERATIONS = 500
_FREE_STEPS = 12


def _is_dense(monitor: Monitor) -> bool:
    automatic = "dense" if monitor.y.shape[-1] <= _DENSE_SIZE else "krylov"
    return bool(monitor.control.get("linear_solver", automatic) == "dense")


def find_root(problem: Problem, monitor: Monitor) -> None:
    """Newton steps, shortened until ‖f‖ falls; where none does, Levenberg–Marquardt steps.

    Both crawl towards a local minimum of ‖f‖ that is no root. A run of whole steps leaves it.
    """
    is_dense, limit = _is_dense(monitor), monitor.iterations + _ITERATIONS
    may_rescue = (
        "linear_solver" not in monitor.control.options
        and monitor.y.numel() * monitor.y.shape[-1] <= _DENSE_RESCUE_ENTRIES
    )
    crawling = free = torch.zeros_like(monitor.residual)
    forcing = 1e-2
    while monitor.running(limit):
        derivative, matrix = problem.derivative(monitor.y), None
        if not is_dense:
            step, solved = _krylov_step(derivative, monitor, forcing)
            is_dense = may_rescue and not (solved | monitor.finished).all()
        if is_dense:
            matrix = derivative.matrix()
            step = torch.linalg.solve_ex(matrix, -monitor.f).result
            solved = (step.sum(-1, keepdim=True) + matrix.sum((-1, -2)).unsqueeze(-1)).isfinite()
            step = torch.where(solved, step, 0)
        error = torch.where(solved, length(step), math.inf)
        size = length(monitor.y)
        tiny = error <= math.sqrt(epsilon(step)) * size
        trial = reduce_residual(problem, monitor, step, 1 if tiny.all() else 8)
        if not trial.accepted.all():
            monitor.accept_rounding(~trial.accepted, error, math.sqrt(epsilon(step)))
            if matrix is not None and not (trial.accepted | monitor.finished).all():
                trial = trial.or_else(_damped_step(problem, monitor, matrix))
        progress = trial.merit / monitor.residual
        crawling = (crawling + 1) * ~(progress < 0.98)
        leaving = ((crawling >= 6) | ~trial.accepted) & (free <= 0) & ~monitor.finished
        free = torch.where(leaving, _FREE_STEPS, free - 1)
        y, f = trial.y, trial.f
        if (unchecked := (free > 0) & ~monitor.finished).any():
            # With no Newton step to take, any direction leaves a point of symmetry.
            nudge = 0.1 * size.clamp(min=1) * probe(step.shape[-1:], step, monitor.iterations)
            far_y, far_f = stay_finite(
                problem, monitor, torch.where(step.any(-1, True), step, nudge)
            )
            y, f = torch.where(unchecked, far_y, y), torch.where(unchecked, far_f, f)
            crawling = crawling * ~unchecked
        monitor.advance(y, f, error)
        monitor.give_up(monitor.stalled(10 * _FREE_STEPS) | (tiny & monitor.stalled(5)))
        forcing = min(1e-2, max(progress.nan_to_num(1).max().item() ** 2, 1e-4))


def _krylov_step(derivative: Derivative, monitor: Monitor, rtol: float) -> tuple[Tensor, Tensor]:
    control = Control(monitor.control.caller, "gmres", {"rtol": rtol, "maxiter": 600})
    outcome = krylov.solve(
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
    while monitor.running(limit):
        derivative = problem.derivative(monitor.y)
        step = (_dense_descent if is_dense else _truncated_descent)(derivative, monitor)
        error = length(step)
        trial = reduce_objective(problem, monitor, value, step, None)
        monitor.accept_rounding(~trial.accepted, error, math.sqrt(epsilon(step)))
        value = trial.merit
        monitor.advance(trial.y, trial.f, error)
        monitor.give_up(~trial.accepted)


def _dense_descent(derivative: Derivative, monitor: Monitor) -> Tensor:
    hessian = derivative.matrix().nan_to_num(0, 0, 0)
    # Unit diagonals keep a badly scaled problem's small curvatures above rounding.
    units = hessian.abs().amax(-1).sqrt()
    diagonal = hessian.diagonal(0, -2, -1).abs().sqrt()
    units = torch.where(diagonal > epsilon(units) ** 0.5 * units, diagonal, units)
    units = units.masked_fill(units == 0, 1)
    values, vectors = torch.linalg.eigh(hessian / units.unsqueeze(-1) / units.unsqueeze(-2))
    weights = ((monitor.f / units).unsqueeze(-2) @ vectors).squeeze(-2)
    top = largest(values)
    along = -weights / values.abs().maximum(10 * epsilon(top) * top).masked_fill(top == 0, 1)
    # The gradient can have no part along the way down from a saddle.
    saddle = values[..., :1] < -(default_tolerance(top) ** 0.5) * top
    first = along[..., :1]
    least = 0.01 * torch.maximum(norm(along), 1e-3 * norm(monitor.y * units))
    along[..., :1] = torch.where(saddle & (first.abs() < least), least.copysign(first), first)
    step: Tensor = (vectors @ along.unsqueeze(-1)).squeeze(-1) / units
    return step


def _truncated_descent(derivative: Derivative, monitor: Monitor) -> Tensor:
    """Conjugate gradients, stopped at the first direction of negative curvature."""
    r = quotient(-monitor.f, monitor.residual)
    step, direction, rho = torch.zeros_like(r), r, dot(r, r)
    active = ~monitor.finished
    for _ in range(2 * r.shape[-1]):
        image = derivative.product(direction)
        curvature = dot(direction, image)
        alpha = torch.where(curvature != 0, rho / curvature.abs(), 1).masked_fill(~active, 0)
        step, r = step + alpha * direction, r - alpha * image
        previous, rho = rho, dot(r, r)
        active = active & (curvature > 0) & (rho > 1e-6)
        if not active.any():
            break
        direction = r + quotient(rho, previous) * direction
    return step * monitor.residual
