"""Whether a minimum lies in a valley that falls for ever, ever more slowly.

A circle that is fitted to points on a line grows until rounding hides the fall. There the valley
looks level, like that of a parameter which has no effect. Only its floor further back, on the way
from the start, tells the two apart.
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.control import Outcome
from nthgrad._solvers.linear import tall
from nthgrad._solvers.linear.dense import DENSE_SIZE
from nthgrad._solvers.nonlinear.box import Box, inside, touches
from nthgrad._solvers.nonlinear.newton import balanced_hessian
from nthgrad._solvers.nonlinear.problem import Problem
from nthgrad._solvers.nonlinear.verdict import ROUNDINGS, last_share
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, epsilon, largest, length, signs

ENDLESS = (
    "The value still falls along a valley that is too level to follow, as when some unknowns grow "
    "without bound. Use a simpler model, bounds, or a penalty on the unknowns."
)
_MOST_STEPS = 24
_NOTABLE = 0.01  # Of the unknowns' size. A flat minimum is not placed much better than that.
_NEARBY = 0.997, 0.998, 0.999  # Shares of the way, at which the floor differs mostly by rounding.
_SLIGHT = 30  # Noises. A floor like 1 / y rises by less in a fifth of the way, and a hinge by more.


class Valley(NamedTuple):
    """Around a minimum, in each row. Directions are measured in y · `units`."""

    value: Callable[[Tensor], Tensor]
    # Takes a point and some directions. Returns the linear equations for a step along them.
    equations: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    walls: Tensor  # Orthonormal directions in which the value clearly rises, and zeros.
    units: Tensor
    box: Box | None

    def is_endless(self, start: Tensor, y: Tensor, rows: Tensor) -> Tensor:
        """Mark the `rows` whose floor still falls beyond y, or has only gradually become level."""
        eps, held, sizes = epsilon(y), touches(self.box, y), y.abs().maximum(start.abs())
        travel = (y - start).masked_fill(held, 0) * self.units
        travel = (travel - _times(self.walls.mT, _times(self.walls, travel))) / self.units
        # A curved valley soon leaves its tangent, so this goes no further than y has come.
        travel = travel / (largest(travel * self.units) / largest(y * self.units)).clamp(min=1)
        growth = travel * ((y.abs() > start.abs()) & (travel * y > 0))
        shares = (largest(growth * units) / largest(sizes * units) for units in (1, self.units))
        if not (rows := rows & (torch.fmax(*shares) > _NOTABLE)).any():
            return rows
        directions = self.walls * (~held / self.units).unsqueeze(-2)

        def floor(share: Tensor | float) -> Tensor:
            return self._floor(y + ((share - 1) * travel).where(rows, 0), directions, rows)

        level, first = floor(1).fmin(self.value(y)), floor(0)
        noise, first_noise = self._noise(y, level), self._noise(y - travel, first)
        # One leap can land so far out that rounding swallows the whole fall.
        is_swamped = rows & (noise > eps**0.5 * first.abs()) & (first.abs() > _SLIGHT * first_noise)
        is_swamped &= noise > _SLIGHT**2 * first_noise
        if not (rows := rows & ~is_swamped & (first - level > _SLIGHT * noise)).any():
            return is_swamped
        for share in _NEARBY:
            noise = noise.maximum(4 * (floor(share) - level).abs().nan_to_num(0, 0))
        beyond = floor(1.25)
        is_false = is_swamped | (rows & (beyond < level - noise))
        if not (rows := rows & ~is_false & (beyond <= level + noise)).any():
            return is_false
        share = last_share(lambda share: floor(share) > level + noise, rows, y)
        near, far = (floor(each * share) - level for each in (0.8, 0.4))
        fall = first.where(first < math.inf, self.value(start)) - level
        is_slight = (noise < near) & (near < (eps**0.5 * fall).maximum(_SLIGHT * noise))
        return is_false | (rows & is_slight & (2 * near < far) & (far < math.inf))

    def _noise(self, z: Tensor, value: Tensor) -> Tensor:
        """Return the least rounding error of the `value` at z."""
        share = ROUNDINGS * epsilon(z)
        underflow = torch.finfo(z.dtype).tiny / share
        return share * value.abs() + (share * length(z * self.units)) ** 2 + underflow

    def _floor(self, z: Tensor, directions: Tensor, rows: Tensor) -> Tensor:
        """Return the least value across the valley from z, or infinity where it is not found."""
        least, is_found = torch.full_like(z[:, :1], math.inf), rows & False
        going = rows & (inside(self.box, z) == z).all(-1, keepdim=True)
        z, is_short = inside(self.box, z), is_found
        with contextlib.suppress(*OUTSIDE_DOMAIN):
            for _ in range(_MOST_STEPS):
                value = self.value(z)
                is_found = is_found | (going & is_short & (value >= least))
                least = least.fmin(value).where(going, least)
                if not (going := going & ~is_found & value.isfinite()).any():
                    break
                along = tall.by_svd(*self.equations(z, directions)).nan_to_num(0, 0, 0)
                is_short = length(along) <= math.sqrt(epsilon(z)) * length(z * self.units)
                z = inside(self.box, z + _times(directions.mT, along).where(going, 0))
        return least.where(is_found, math.inf)


def has_no_end(problem: Problem, start: Tensor, found: Outcome, rows: Tensor) -> Tensor:
    """Mark those of a minimisation's nearly level `rows` that lie in such a valley."""

    def equations(z: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        hessian, gradient = problem.derivative(z).matrix(), problem.residual(z)
        return directions @ hessian @ directions.mT, _times(directions, gradient)

    y, rows = found.solution, rows & found.converged.unsqueeze(-1)
    if not rows.any():
        return rows[:, 0]
    if y.shape[-1] > DENSE_SIZE:
        return (rows & _is_swamped(problem, start, y))[:, 0]
    try:
        hessian = problem.derivative(y).without(touches(problem.box, y)).matrix()
    except RuntimeError:  # The objective has no second derivative.
        return found.converged & False
    values, vectors, units = balanced_hessian(hessian)
    walls = vectors.mT * (values > epsilon(y) ** (2 / 3) * values[..., -1:]).unsqueeze(-1)
    valley = Valley(lambda z: problem.objective(z)[0], equations, walls, units, problem.box)
    return valley.is_endless(start, y, rows)[:, 0]


def _is_swamped(problem: Problem, start: Tensor, y: Tensor) -> Tensor:
    """Mark the rows that lie so far out that the rounding of y alone spoils the value."""
    eps = epsilon(y)
    first, last, shaken = (problem.objective(z)[0] for z in (start, y, y + eps * y * signs(y)))
    return (shaken - last).abs() > eps**0.5 * (first.abs() + last.abs())


def _times(matrix: Tensor, v: Tensor) -> Tensor:
    return (matrix @ v.unsqueeze(-1)).squeeze(-1)
