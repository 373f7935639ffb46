"""Minimisers that need only gradients: L-BFGS, gradient descent and Adam."""

import math
from collections import deque

import torch
from torch import Tensor

from nthgrad._solvers.nonlinear.monitor import Monitor, Problem
from nthgrad._solvers.nonlinear.search import reduce_objective
from nthgrad._solvers.vectors import dot, epsilon, length, quotient

_ITERATIONS = 20_000
_ENDLESS = 1e23  # A slope that is the same after so many times the step has no bottom.


def _descend(problem: Problem, monitor: Monitor, value: Tensor, step: Tensor) -> Tensor:
    """Move to a lower objective along `step`, and return it. Rows that find none are finished."""
    if box := monitor.box:  # What a bound holds back stays there, or the step need not go down.
        is_held = (box.touches(monitor.y) & (monitor.f == 0)) | box.blocks(monitor.y, step)
        step = step.masked_fill(is_held, 0)
    trial = reduce_objective(problem, monitor, value, step, 0.9)
    monitor.accept_rounding(~trial.accepted, length(step), math.sqrt(epsilon(step)))
    is_endless = length(trial.y - monitor.y) > _ENDLESS * length(step)
    if is_endless.any():
        is_endless &= length(trial.f - monitor.f) <= 1e-3 * monitor.residual
    monitor.give_up(~trial.accepted | is_endless)
    monitor.advance(trial.y, trial.f)
    return trial.merit


def lbfgs(problem: Problem, monitor: Monitor, iterations: int = _ITERATIONS) -> None:
    value, _ = problem.objective(monitor.y)
    longest = quotient(length(monitor.y).clamp(min=1), monitor.residual)
    scale = monitor.measure_slope(problem).abs().minimum(longest)
    pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=monitor.control.get("history", 10))
    while monitor.running(iterations):
        y, f = monitor.y, monitor.f
        step, weights = -f, []
        for dy, df, rho in reversed(pairs):
            weights.append(rho * dot(dy, step))
            step = torch.addcmul(step, weights[-1], df, value=-1)
        step = scale * step
        for (dy, df, rho), weight in zip(pairs, reversed(weights), strict=True):
            step = torch.addcmul(step, weight - rho * dot(df, step), dy)
        value = _descend(problem, monitor, value, step)
        unit = length(monitor.y - y)
        dy, df = quotient(monitor.y - y, unit), quotient(monitor.f - f, unit)
        if monitor.box:
            df = df.masked_fill(monitor.box.touches(monitor.y), 0)
        curvature = dot(dy, df)
        pairs.append((dy, df, quotient(1.0, curvature).clamp(min=0)))
        scale = torch.where(curvature > 0, curvature / dot(df, df), scale)


def gradient_descent(problem: Problem, monitor: Monitor) -> None:
    """With `step`, the heavy-ball method. Without, a line search finds each step's length."""
    scale = monitor.measure_slope(problem).abs()
    momentum, velocity = monitor.control.get("momentum", 0.0), torch.zeros_like(monitor.y)
    if (step := monitor.control.get("step")) is not None:
        while monitor.running(_ITERATIONS):
            velocity = momentum * velocity - step * monitor.f
            monitor.advance(y := monitor.y + velocity, problem.residual(y))
        return
    value, _ = problem.objective(monitor.y)
    while monitor.running(_ITERATIONS):
        y, f = monitor.y, monitor.f
        direction = momentum * velocity - scale * f
        direction = torch.where(dot(direction, f) < 0, direction, -scale * f)
        value = _descend(problem, monitor, value, direction)
        velocity, df = monitor.y - y, monitor.f - f
        secant = quotient(dot(velocity, df), dot(df, df))  # Barzilai and Borwein's step.
        scale = torch.where(secant > 0, secant, scale)


def adam(problem: Problem, monitor: Monitor) -> None:
    """Adam with the largest second moment so far (AMSGrad): plain Adam never settles."""
    monitor.measure_slope(problem)
    get = monitor.control.get
    step, beta1, beta2 = get("step", 1e-2), get("beta1", 0.9), get("beta2", 0.999)
    mean = square = peak = torch.zeros_like(monitor.y)
    while monitor.running(_ITERATIONS):
        count = monitor.iterations + 1
        mean, square = mean.lerp(monitor.f, 1 - beta1), square.lerp(monitor.f**2, 1 - beta2)
        peak = torch.maximum(peak, square)
        spread = (peak / (1 - beta2**count)).sqrt() + get("eps", 1e-8)
        y = monitor.y - step / (1 - beta1**count) * mean / spread
        monitor.advance(y, problem.residual(y))
