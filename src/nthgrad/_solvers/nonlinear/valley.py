"""Whether a minimum lies in a valley that still falls, too slowly for its gradient to show.

A circle that is fitted to points on a line grows until rounding hides the fall. There the valley
looks level, like that of a parameter which has no effect. The values along its floor tell the two
apart, above all those further back, on the way from the start.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.nonlinear.box import inside, touches
from nthgrad._solvers.nonlinear.problem import Problem
from nthgrad._solvers.nonlinear.verdict import ROUNDINGS, last_share
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, Product, epsilon, largest, length, quotient

STILL_FALLS = (
    "The value still falls along a valley that is too level to follow, as when some unknowns grow "
    "without bound. Use a simpler model, bounds, or a firm penalty on the unknowns."
)
_MOST_STEPS, _RISES = 24, 3  # Towards a floor, and those of them that may gain nothing.
_NOTABLE = 0.01  # Of the unknowns' size. A flat minimum is not placed much better than that.
_NEARBY = -0.003, -0.002, -0.001  # Shares of a way, at which the floor differs mostly by rounding.
_BEYOND, _CLEAR = 0.25, 4  # At that share of a way, a floor that falls is lower by so many noises.
_SCALES = 1, 0.2, 0.04, -1, -0.2, -0.04  # Of y's size. Rounding may have turned the gradient round.
_SLIGHT = 30  # Noises. A floor like 1 / y rises by less in a fifth of the way, and a hinge by more.

_Floor = Callable[[Tensor | float], Tensor]  # The least value across the valley, some way along it.


class Valley(NamedTuple):
    """Around a minimum y in each row. Lengths are those of y · `units`."""

    problem: Problem
    y: Tensor
    downhill: Tensor
    level_part: Product  # Takes the walls' directions out of a change in y.
    step: Callable[[Tensor, Tensor], Tensor]  # From a point towards the floor, across a way.
    units: Tensor

    def still_falls(self, start: Tensor, rows: Tensor) -> Tensor:
        """Mark the `rows` in which y is not at the bottom."""
        is_endless = self._is_endless(start, rows)
        return is_endless | self._is_lower_nearby(start, rows & ~is_endless)

    def _is_endless(self, start: Tensor, rows: Tensor) -> Tensor:
        """Mark the `rows` whose floor still falls beyond y, or has only gradually become level."""
        y, eps, sizes = self.y, epsilon(self.y), self.y.abs().maximum(start.abs())
        way = self.level_part((y - start).masked_fill(touches(self.problem.box, y), 0))
        # A curved valley soon leaves its tangent, so this goes no further than y has come.
        way = way / (largest(way * self.units) / largest(y * self.units)).clamp(min=1)
        growth = way * ((y.abs() > start.abs()) & (way * y > 0))
        shares = (largest(growth * units) / largest(sizes * units) for units in (1, self.units))
        if not (rows := rows & (torch.fmax(*shares) > _NOTABLE)).any():
            return rows
        floor = functools.partial(self._floor, way, rows)
        level, first = floor(0).fmin(self._value(y)), floor(-1)
        if (is_lost := rows & first.isinf()).any():  # The start may lie on a ridge.
            first = floor(-0.9).where(is_lost, first)
        noise, first_noise = self._least_noise(y, level), self._least_noise(y - way, first)
        differs = (first - level).abs() > _SLIGHT * noise
        # One leap can land so far out that rounding swallows the whole fall.
        size, first_size = length(y * self.units), length((y - way) * self.units)
        is_far = size > _SLIGHT * (first_size + first.abs().sqrt())
        is_coarse = (noise > eps ** (2 / 3) * first.abs()) & (first.abs() > _SLIGHT * first_noise)
        is_false: Tensor = rows & is_far & is_coarse & ~differs
        if not (rows := rows & differs).any():
            return is_false
        noise, beyond = self._noise(floor, level), floor(_BEYOND)
        is_false = is_false | (rows & (beyond < level - _CLEAR * noise))
        if not (rows := rows & ~is_false & (beyond <= level + noise)).any():
            return is_false
        share = last_share(lambda share: floor(share - 1) > level + noise, rows, y)
        near, far = (floor(each * share - 1) - level for each in (0.8, 0.4))
        fall = first.where(first < math.inf, self._value(start)) - level
        is_slight: Tensor = (noise < near) & (near < (eps**0.5 * fall).maximum(_SLIGHT * noise))
        return is_false | (rows & is_slight & (2 * near < far) & (far < math.inf))

    def _is_lower_nearby(self, start: Tensor, rows: Tensor) -> Tensor:
        way, sizes = self.level_part(self.downhill), self.y.abs().maximum(start.abs())
        way = way * quotient(length(sizes * self.units), length(way * self.units))
        if not (rows := rows & way.any(-1, keepdim=True)).any():
            return rows
        level, found = self._value(self.y), rows & False
        noise = _CLEAR * self._least_noise(sizes, level)
        for scale in _SCALES:
            floor = functools.partial(self._floor, scale * way, rows)
            beyond = floor(_BEYOND)
            is_level = (beyond - level).abs() <= noise  # Then it is no lower in between.
            if (is_lower := beyond < level - noise).any():
                level = floor(0).fmin(level)
                found = found | (is_lower & (beyond < level - _CLEAR * self._noise(floor, level)))
            if not (rows := rows & ~found & ~is_level).any():
                break
        if found.any():  # A flat minimum at 0 gives y no size to compare its error with.
            with contextlib.suppress(*OUTSIDE_DOMAIN):
                least, half = (self._value(inside(self.problem.box, k * self.y)) for k in (0, 0.5))
                found = found & ~((least <= half) & (8 * (half - least) < level - least))
        return found

    def _value(self, z: Tensor) -> Tensor:
        return self.problem.objective(z)[0]

    def _least_noise(self, z: Tensor, value: Tensor) -> Tensor:
        """That of a sum of squares, whose terms are each rounded."""
        share, error = ROUNDINGS * epsilon(z), epsilon(z) * length(z * self.units)
        underflow = torch.finfo(z.dtype).tiny / share
        return share * value.abs() + error * (value.abs().sqrt() + ROUNDINGS**2 * error) + underflow

    def _noise(self, floor: _Floor, level: Tensor) -> Tensor:
        """Return by how much rounding may change the floor near y."""
        changes = (4 * (floor(share) - level).abs().nan_to_num(0, 0) for share in _NEARBY)
        return functools.reduce(torch.maximum, changes, self._least_noise(self.y, level))

    def _floor(self, way: Tensor, rows: Tensor, share: Tensor | float) -> Tensor:
        """It is infinite where no steps find it."""
        z, is_found = self.y + (share * way).where(rows, 0), rows & False
        going = rows & (inside(self.problem.box, z) == z).all(-1, keepdim=True)
        z, is_short, rises = inside(self.problem.box, z), is_found, torch.zeros_like(z[:, :1])
        least = rises + math.inf
        with contextlib.suppress(*OUTSIDE_DOMAIN):
            for _ in range(_MOST_STEPS):
                value = self._value(z)
                is_level = is_short | (value <= least + self._least_noise(z, value))
                is_found = is_found | (going & is_level & (value >= least))
                least, rises = least.fmin(value).where(going, least), rises + (value >= least)
                if not (going := going & ~is_found & value.isfinite() & (rises < _RISES)).any():
                    break
                size = length((step := self.step(z, way)) * self.units)
                is_short = size <= math.sqrt(epsilon(z)) * length(z * self.units)
                z = inside(self.problem.box, z + step.where(going := going & size.isfinite(), 0))
        return least.where(is_found, math.inf)
