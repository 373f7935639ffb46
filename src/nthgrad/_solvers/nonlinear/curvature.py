"""Whether a point with no gradient is a minimum, and a way down if it is not."""

import contextlib
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._solvers.linear import conjugate
from nthgrad._solvers.linear.dense import DENSE_SIZE
from nthgrad._solvers.linear.scaling import row_sizes
from nthgrad._solvers.nonlinear.monitor import SLOW
from nthgrad._solvers.nonlinear.newton import balanced_hessian, balanced_product
from nthgrad._solvers.nonlinear.problem import Derivative, Problem
from nthgrad._solvers.nonlinear.verdict import ROUNDINGS
from nthgrad._solvers.vectors import (
    OUTSIDE_DOMAIN,
    dot,
    epsilon,
    largest,
    length,
    or_one,
    probe,
    quotient,
    signs,
    typical,
)

# How far to look, relative to each unknown: further away, a lower value may be another minimum's.
# A curvature below minus this share of the largest is beyond doubt.
_SMALL = 1e-2
_RUNG, _RUNGS = 50.0, 24  # An unknown at 0 has no size, so steps of every length are tried.


def way_down(
    problem: Problem,
    point: tuple[Tensor, Tensor],
    rows: Tensor,
    is_vague: Tensor,
    origin: tuple[Tensor, Tensor],
    tolerance: float | None,
    descend: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Return lower points, and the `rows` that have one, are no minima without, and are loose.

    In a *loose* row, a direction is so nearly level that the gradient may hide a large error.
    Given a `tolerance`, flat ones are looked at by a step, since y³ and −y⁴ have no curvature.
    `is_vague` marks the rows whose last steps were long. `origin` is the start, with its gradient.
    `descend` takes points and rows, and returns where a few steps of Newton's method lead.
    """
    (y, f), is_strict = point, tolerance is not None
    flat = math.sqrt(epsilon(y)) if is_strict else -_SMALL
    try:
        derivative = problem.derivative(y)
        direction, curves_down, stiffness, give = _least_curved(derivative, y, flat)
    except RuntimeError:  # The objective has no second derivative.
        derivative = _by_differences(problem, y)
        direction, curves_down, stiffness, give = _least_curved(
            derivative, y, flat**0.5 if is_strict else flat
        )
    # If an unknown's curvature has all but vanished, this may be a ledge in a slope, like y³ at 0.
    travel = y - origin[0]
    terms = sum(derivative.product(v).abs() for v in (travel, travel * signs(y)))
    travel = travel * (_SMALL * origin[1].abs() * is_strict > 10 * terms)
    # Balancing also makes a whole curvature of one that is only the error in another unknown.
    sizes = typical(y.abs().maximum(origin[0].abs()))
    shares = [each / largest(each) for each in (stiffness, stiffness * sizes)]
    is_slack = is_strict & (torch.maximum(*shares) < epsilon(y) ** 0.25)
    is_flat = rows & ((direction != 0) | (travel != 0) | is_slack).any(-1, keepdim=True)
    error = give * length(f / stiffness) / length(y * stiffness)
    is_loose = is_flat | (rows & ~(error <= (tolerance or 0)))
    if not is_flat.any():
        return y, None, is_flat, is_loose
    top = largest(y)
    units = torch.where(y == 0, or_one(top), y.abs().maximum(_SMALL * top))
    direction = quotient(direction, largest(direction / units))
    lower, found = _try(problem, y, direction, rows, curves_down)
    beyond, also = _try(problem, y, travel, rows & ~found, rows & False)
    is_false = (curves_down & is_strict) | _falls_for_ever(problem, y, direction * is_vague)
    lower, found = beyond.where(also, lower), found | also
    if is_strict:
        weights = quotient(direction * stiffness, length(direction * stiffness))
        aside = dot(weights.abs(), sizes * stiffness) * weights / stiffness
        aside += is_slack * sizes * signs(y)
        beyond, also = _let_go(problem, derivative, descend, y, _SMALL * aside, rows & ~found)
        lower, found = beyond.where(also, lower), found | also
    return lower, found if found.any() else None, rows & ~found & is_false, is_loose


def _try(
    problem: Problem, y: Tensor, direction: Tensor, rows: Tensor, must: Tensor
) -> tuple[Tensor, Tensor]:
    """Step a short way along `direction` and against it, and go on where the objective falls."""
    found, (value, f) = torch.zeros_like(rows), problem.objective(y)
    noise = epsilon(y) / _SMALL * value.abs()
    for rung in [*range(0, -_RUNGS, -1), *range(1, _RUNGS // 2)]:
        step = _SMALL * _RUNG**rung * direction
        pending = rows & ~found & (y + step != y).any(-1, keepdim=True) & (must | (rung <= 0))
        for shift in (step * pending, -step * pending) if pending.any() else ():
            new_value, new_f = problem.objective(y + shift)
            # Rounding can hide a fall in the value, but not a slope that has grown.
            slope = dot(new_f, shift)
            falls = pending & ~found & (slope < -2 * dot(f.abs(), shift.abs()))
            falls &= -slope > math.sqrt(epsilon(y)) * dot(new_f.abs(), shift.abs())
            falls &= (new_value < value - noise) | (
                (new_value <= value + noise) & (-slope < 10 * noise)
            )
            if falls.any():
                y, found = _follow(problem, y, shift, falls), found | falls
    return y, found


def _let_go(
    problem: Problem,
    derivative: Derivative,
    descend: Callable[[Tensor, Tensor], Tensor],
    y: Tensor,
    step: Tensor,
    rows: Tensor,
) -> tuple[Tensor, Tensor]:
    """Descend from both sides of y. From beside a minimum, that leads no lower.

    (y₁ − y₀²)(y₁ − 3 y₀²) rises from 0 along every line, and falls along y₁ = 2 y₀².
    """
    is_sizeless, (value, f) = ~y.any(-1, keepdim=True), problem.objective(y)
    # What is left of the gradient, or hides in its rounding, explains some fall.
    slope = f.abs() + ROUNDINGS * epsilon(y) * row_sizes(derivative.product, y) * ~is_sizeless
    lower, least, found = y, value, torch.zeros_like(rows)

    def falls_from(shift: Tensor, rows: Tensor) -> Tensor:
        nonlocal lower, least
        if (rows := rows & shift.any(-1, keepdim=True)).any():
            with contextlib.suppress(*OUTSIDE_DOMAIN):
                new = problem.objective(end := descend(y + shift * rows, rows))[0]
                noise = epsilon(y) / _SMALL * value.abs() + 2 * dot(slope, (end - y).abs())
                falls = rows & (new < least - noise)
                lower, least = end.where(falls, lower), new.where(falls, least)
                return falls
        return rows & False

    for rung, sign in itertools.product(range(0, -8, -2), (1, -1)):
        found |= falls_from(sign * _RUNG**rung * step, rows & ~found & (is_sizeless | (rung == 0)))
    # So near to y, the curvature along the way down may still be lost in rounding.
    going = found & is_sizeless
    for _ in range(3):
        going = falls_from(_RUNG * (lower - y), going)
    return lower, found


def _follow(problem: Problem, y: Tensor, step: Tensor, rows: Tensor) -> Tensor:
    """Double `step` for as long as the objective still falls at its end."""
    growing = rows
    for _ in range(SLOW):
        _, f = problem.objective(y + 2 * step)
        if not (growing := growing & (dot(f, step) < 0)).any():
            break
        step = torch.where(growing, 2 * step, step)
    return torch.where(rows, y + step, y)


def _falls_for_ever(problem: Problem, y: Tensor, direction: Tensor) -> Tensor:
    """A slope can sink below the rounding of other terms, as that of exp(−y) does."""
    falls = torch.zeros_like(y[..., :1], dtype=torch.bool)
    with contextlib.suppress(*OUTSIDE_DOMAIN):
        for step in (direction, -direction) if direction.any() else ():
            here, far, further = (problem.objective(y + k * step)[0] for k in (0, 2, 4))
            falls |= far.maximum(further) < here - _SMALL * here.abs()
    return falls


def _by_differences(problem: Problem, y: Tensor) -> Derivative:
    f, reach = problem.residual(y), math.sqrt(epsilon(y)) * or_one(largest(y))

    def product(v: Tensor) -> Tensor:
        step = quotient(reach, largest(v))
        return quotient(problem.residual(y + step * v) - f, step)

    def matrix() -> Tensor:
        basis = torch.eye(y.shape[-1], dtype=y.dtype, device=y.device)
        return torch.stack([product(row.expand_as(y)) for row in basis], -1)

    return Derivative(product, matrix)


def _least_curved(derivative: Derivative, y: Tensor, flat: float) -> tuple[Tensor, ...]:
    """Return a direction that does not clearly curve up, or zeros, and whether it clearly falls.

    Also return about the root of each unknown's own curvature, up to a common factor, and in
    those units about the norm of the Hessian's inverse.
    """
    noise = probe(y.shape[-1:], y)
    if y.shape[-1] > DENSE_SIZE:
        # Conjugate gradients cannot solve H x = b for a random b without meeting H's flat parts.
        product, units = balanced_product(derivative, y)
        rtol = _SMALL**2 / math.sqrt(len(noise))
        x, found = conjugate.descend(product, noise.expand_as(y), rtol, SLOW, flat)
        found = quotient(found, largest(found))
        steepest = largest(product(noise.expand_as(y)))
        falls = dot(found, product(found)) < -_SMALL * steepest * dot(found, found)
        is_solved = length(product(x) - noise) < 2 * rtol * length(noise)
        return units * found, falls, 1 / units, length(x).where(is_solved, math.inf)
    values, vectors, units = balanced_hessian(derivative.matrix())
    least, top = values[..., :1], largest(values)
    is_chosen = torch.where(least < -flat * top, values < -abs(flat) * top, values <= flat * top)
    direction = (vectors @ ((2 + noise) * is_chosen).unsqueeze(-1)).squeeze(-1) / units
    return direction, least < -_SMALL * top, units, 1 / least.clamp(min=0)
