"""Whether a point with no gradient is a minimum, and a way down if it is not."""

import math

import torch
from torch import Tensor

from nthgrad._solvers.linear import scaling
from nthgrad._solvers.nonlinear.monitor import Derivative, Problem
from nthgrad._solvers.nonlinear.newton import DENSE_SIZE, balanced_hessian
from nthgrad._solvers.vectors import Product, dot, epsilon, largest, norm, probe, quotient

_ITERATIONS = 200
# How far to look, relative to each unknown. Further away, a lower value may be another minimum's.
_REACH = 1e-2


def way_down(
    problem: Problem, y: Tensor, rows: Tensor, flat: float, origin: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Return a lower point in each of `rows` that is no minimum, and which those are.

    A curvature below `flat` times the largest is looked at by a step, since y³ and −y⁴ have none.
    `origin` is the solve's start, with the gradient there.
    """
    try:
        derivative = problem.derivative(y)
        direction = _least_curved(derivative, y, flat)
    except RuntimeError:  # The objective has no second derivative.
        derivative = _by_differences(problem, y)
        direction = _least_curved(derivative, y, flat if flat < 0 else epsilon(y) ** 0.25)
    # An unknown at 0 has no size, so steps of every length are tried.
    units = torch.where(y == 0, largest(y).clamp(min=1), y.abs().maximum(1e-3 * largest(y)))
    lower, found = _try(problem, y, quotient(direction, largest(direction / units)), rows)
    # If an unknown's curvature has all but vanished, this may be a flat step in a slope, like x³ at
    # 0.
    travel, first = y - origin[0], origin[1]
    if flat > 0 and (rest := rows & ~found).any():
        has_flattened = derivative.product(travel).abs() < 1e-3 * first.abs()
        beyond, also = _try(problem, y, travel * has_flattened, rest)
        lower, found = torch.where(also, beyond, lower), found | also
    return lower, found


def _try(problem: Problem, y: Tensor, direction: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Step a short way along `direction` and against it, and go on where the objective falls."""
    found, step = torch.zeros_like(rows), _REACH * direction
    if not (rows := rows & direction.any(-1, keepdim=True)).any():
        return y, found
    value, f = problem.objective(y)
    noise = 100 * epsilon(y) * value.abs()
    for _ in range(8):
        for sign in (1, -1):
            new_value, new_f = problem.objective(y + sign * step)
            # Rounding can hide a fall in the value, but not a slope that has grown.
            is_steeper = sign * dot(new_f, step) < -2 * dot(f.abs(), step.abs())
            is_real = dot(new_f, step).abs() > math.sqrt(epsilon(y)) * dot(new_f.abs(), step.abs())
            falls = rows & ~found & is_steeper & is_real & (new_value <= value + noise)
            falls &= (new_value < value - noise) | (dot(new_f, step).abs() < 10 * noise)
            if falls.any():
                y, found = _follow(problem, y, sign * step, falls), found | falls
        if (found == rows).all():
            break
        step = step / 50
    return y, found


def _follow(problem: Problem, y: Tensor, step: Tensor, rows: Tensor) -> Tensor:
    """Double `step` for as long as the objective still falls at its end."""
    growing = rows
    for _ in range(60):
        _, f = problem.objective(y + 2 * step)
        if not (growing := growing & (dot(f, step) < 0)).any():
            break
        step = torch.where(growing, 2 * step, step)
    return torch.where(rows, y + step, y)


def _by_differences(problem: Problem, y: Tensor) -> Derivative:
    f, reach = problem.residual(y), math.sqrt(epsilon(y)) * largest(y).clamp(min=1)

    def product(v: Tensor) -> Tensor:
        step = quotient(reach, largest(v))
        return quotient(problem.residual(y + step * v) - f, step)

    def matrix() -> Tensor:
        basis = torch.eye(y.shape[-1], dtype=y.dtype, device=y.device)
        return torch.stack([product(row.expand_as(y)) for row in basis], -1)

    return Derivative(product, matrix)


def _least_curved(derivative: Derivative, y: Tensor, flat: float) -> Tensor:
    """Return a direction in which the objective does not clearly curve up, or else zeros."""
    if y.shape[-1] > DENSE_SIZE:
        balanced = scaling.balance(derivative.product, derivative.product, y)
        scale = torch.ones_like(y) if balanced is None else balanced[0]
        return scale * _conjugate_directions(
            lambda v: scale * derivative.product(scale * v), y, flat
        )
    values, vectors, units = balanced_hessian(derivative.matrix())
    bound = flat * largest(values)
    is_chosen = torch.where(values[..., :1] < -bound, values < -bound, values <= bound)
    weights = (2 + probe(y.shape[-1:], y)) * is_chosen
    return (vectors @ weights.unsqueeze(-1)).squeeze(-1) / units


def _conjugate_directions(product: Product, like: Tensor, flat: float) -> Tensor:
    """Conjugate gradients cannot solve H x = b for a random b without meeting H's flat parts."""
    r = direction = probe(like.shape[-1:], like).expand_as(like)
    found, rho = torch.zeros_like(like), dot(r, r)
    active, top = rho > 0, torch.zeros_like(rho)
    for _ in range(_ITERATIONS):
        image = product(direction)
        curvature, top = dot(direction, image), top.maximum(quotient(norm(image), norm(direction)))
        is_flat = active & (curvature <= flat * top * dot(direction, direction))
        found = torch.where(is_flat, direction, found)
        r = r - quotient(rho, curvature) * image
        previous, rho = rho, dot(r, r)
        if not (active := active & ~is_flat & (rho > 1e-7)).any():
            break
        direction = (r + quotient(rho, previous) * direction) * active
    return found
