"""Minimisers that need only gradients: L-BFGS, gradient descent and Adam."""

from collections import deque

import torch
from torch import Tensor

from nthgrad._solvers.nonlinear.box import touches
from nthgrad._solvers.nonlinear.monitor import SLOW, Monitor
from nthgrad._solvers.nonlinear.problem import Problem
from nthgrad._solvers.nonlinear.search import reduce_objective
from nthgrad._solvers.vectors import dot, length, quotient

_ITERATIONS = 20_000


def _descend(problem: Problem, monitor: Monitor, value: Tensor, step: Tensor) -> Tensor:
    if box := monitor.box:  # What a bound holds back stays there, or the step need not go down.
        is_held = (touches(box, monitor.y) & (monitor.f == 0)) | box.blocks(monitor.y, step)
        step = step.masked_fill(is_held, 0)
    return reduce_objective(problem, monitor, value, step, None)


def lbfgs(problem: Problem, monitor: Monitor, iterations: int = _ITERATIONS) -> None:
    value, _ = problem.objective(monitor.y)
    inverse, longest = monitor.measure_slope(problem)
    scale = inverse.abs().minimum(longest)
    pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=monitor.control.get("history", 10))
    while monitor.running(iterations, SLOW):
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
            df = df.masked_fill(touches(monitor.box, monitor.y), 0)
        curvature = dot(dy, df)
        pairs.append((dy, df, quotient(1.0, curvature).clamp(min=0)))
        scale = torch.where(curvature > 0, curvature / dot(df, df), scale)


def gradient_descent(problem: Problem, monitor: Monitor) -> None:
    """With `step`, the heavy-ball method. Without, a line search finds each step's length."""
    scale = monitor.measure_slope(problem)[0].abs()
    momentum, velocity = monitor.control.get("momentum", 0.0), torch.zeros_like(monitor.y)
    if (step := monitor.control.get("step")) is not None:
        while monitor.running(_ITERATIONS):
            velocity = momentum * velocity - step * monitor.f
            monitor.move(y := monitor.y + velocity, problem.residual(y))
        return
    value, _ = problem.objective(monitor.y)
    while monitor.running(_ITERATIONS, SLOW):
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
        count = monitor.iterations
        mean, square = mean.lerp(monitor.f, 1 - beta1), square.lerp(monitor.f**2, 1 - beta2)
        peak = torch.maximum(peak, square)
        spread = (peak / (1 - beta2**count)).sqrt() + get("eps", 1e-8)
        y = monitor.y - step / (1 - beta1**count) * mean / spread
        monitor.move(y, problem.residual(y))
