"""The valley around a fit or a minimum, from its Jacobian or its Hessian."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._solvers.linear import conjugate, tall
from nthgrad._solvers.linear.dense import DENSE_SIZE
from nthgrad._solvers.nonlinear.box import touches
from nthgrad._solvers.nonlinear.monitor import SLOW
from nthgrad._solvers.nonlinear.newton import balanced_hessian
from nthgrad._solvers.nonlinear.problem import Problem
from nthgrad._solvers.nonlinear.valley import Valley
from nthgrad._solvers.vectors import Product, dot, epsilon, largest, length, quotient, signs
from nthgrad.optimize._fit import Fit

_WALL = 2 / 3  # A curvature below this power of ε, as a share of the largest, is no wall's.
_INEXACT = 1e-4


def still_falls(
    problem: Problem, fit: Fit | None, start: Tensor, y: Tensor, rows: Tensor
) -> Tensor:
    """Mark those of the nearly level `rows` that have not reached the bottom."""
    if not rows.any():
        return rows
    try:
        if fit and fit.matrix is not None:
            valley = _of_fit(problem, fit, y)
        else:
            valley = (_by_products if y.shape[-1] > DENSE_SIZE else _of_minimum)(problem, y)
    except RuntimeError:  # The objective has no second derivative.
        return rows & False
    return valley.still_falls(start, rows)


def _of_fit(problem: Problem, fit: Fit, y: Tensor) -> Valley:
    def equations(z: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        slopes = fit.slopes(z, weights := fit.weights(r := fit.residuals(z)))
        assert slopes.matrix is not None
        return slopes.matrix @ directions.mT, weights * r

    free, _ = equations(y, (~touches(problem.box, y)).to(y.dtype).diag_embed())
    _, sigma, Vh, lengths = tall.balanced_svd(free)
    walls = Vh * (sigma > math.sqrt(epsilon(y)) * sigma[..., :1]).unsqueeze(-1)
    return _between(walls, lengths, equations, problem, y)


def _of_minimum(problem: Problem, y: Tensor) -> Valley:
    def equations(z: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        hessian, gradient = problem.derivative(z).matrix(), problem.residual(z)
        return directions @ hessian @ directions.mT, _times(directions, gradient)

    hessian = problem.derivative(y).without(touches(problem.box, y)).matrix()
    values, vectors, units = balanced_hessian(hessian)
    walls = vectors.mT * (values > epsilon(y) ** _WALL * values[..., -1:]).unsqueeze(-1)
    return _between(walls, units, equations, problem, y)


def _between(
    walls: Tensor,
    units: Tensor,
    equations: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    problem: Problem,
    y: Tensor,
) -> Valley:
    """The `walls` are orthonormal in y · `units`, or zero. `equations` give a step along them."""
    free = ~touches(problem.box, y) / units
    directions = walls * free.unsqueeze(-2)

    def level_part(v: Tensor) -> Tensor:
        for _ in range(2):  # The rounding of the first pass may be all that it leaves.
            v = v - _times(directions.mT, _times(walls, v * units))
        return v

    def step(z: Tensor, _way: Tensor) -> Tensor:
        return _times(directions.mT, tall.by_svd(*equations(z, directions)))

    has_floor = (walls == 0).all(-1).any(-1, keepdim=True) | (walls.shape[-2] < y.shape[-1])
    downhill = -problem.residual(y) * free * free
    return Valley(problem, y, downhill, lambda v: level_part(v) * has_floor, step, units)


def _by_products(problem: Problem, y: Tensor) -> Valley:
    """Where conjugate gradients do not get across the walls, no floor is found."""
    free, hessian = ~touches(problem.box, y), problem.derivative(y).product
    sizes = torch.maximum(*(hessian(signs(y, seed) * free).abs() for seed in range(2)))
    top = largest(sizes)

    def solve(product: Product, b: Tensor) -> Tensor:
        def firm(v: Tensor) -> Tensor:
            return torch.addcmul(product(v) * free, top, v, value=epsilon(y) ** _WALL)

        x, _ = conjugate.descend(firm, b := b * free, _INEXACT, SLOW)
        is_solved = length(firm(x) - b) <= 100 * _INEXACT * length(b)
        return x.masked_fill(~is_solved, math.nan)

    def level_part(v: Tensor) -> Tensor:
        for _ in range(2):
            v = (v - solve(hessian, hessian(v))).nan_to_num(0)
        return v.where(length(hessian(v) * free) < math.sqrt(epsilon(y)) * top * length(v), 0)

    def step(z: Tensor, way: Tensor) -> Tensor:
        def across(v: Tensor) -> Tensor:
            return v - unit * dot(unit, v)

        unit, product = quotient(way, length(way)), problem.derivative(z).product
        return solve(lambda v: across(product(across(v))), -across(problem.residual(z)))

    units = sizes.maximum(epsilon(y) ** 0.5 * top) / top.sqrt()  # About the root of the diagonal.
    return Valley(problem, y, -problem.residual(y) * free, level_part, step, units)


def _times(matrix: Tensor, v: Tensor) -> Tensor:
    return (matrix @ v.unsqueeze(-1)).squeeze(-1)
