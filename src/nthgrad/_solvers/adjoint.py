"""The adjoint of y′ = f(t, y, θ), with its own error control, along a known solution.

The row z = (λ, μ) obeys z′ = −λ ∂f/∂(y, θ). It runs from the last time to the first, where it is
the gradient in y₀ and θ, and λ gains each output's cotangent on the way. Its shape is
`(problems, cotangents, len(y) + len(θ))`. The state is read from stretches, never run backwards.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nthgrad._solvers.runge_kutta import Stepper, Stepping
from nthgrad._solvers.trajectory import Stretch

Product = Callable[[float, Callable[[], Tensor], Tensor], Tensor]  # (t, y(), λ) ↦ λ ∂f/∂(y, θ)
# (times, states) ↦ ∂f/∂(y, θ) at each, or None if f cannot be batched
Jacobians = Callable[[NDArray[np.float64], Tensor], Tensor | None]

_SMALL_STATE, _SMALL_JACOBIAN = 48, 2**14
_STEPS_AT_ONCE, _ENTRIES_AT_ONCE = 128, 2**17


class Sweep:
    """`jumps` maps progress to cotangents, of shape `(problems, cotangents, len(y))`."""

    def __init__(
        self,
        product: Product,
        jacobians: Jacobians,
        jumps: dict[float, Tensor],
        width: int,
        stepping: Stepping,
    ) -> None:
        self._product, self._jacobians, self._jumps = product, jacobians, jumps
        self._stops = sorted(jumps)
        self._stepping = stepping = replace(stepping, maxiter=stepping.maxiter + len(jumps))
        like = jumps[self._stops[0]]
        problems, count, self._n = like.shape
        self._start = like.new_zeros(problems, count, width)
        self._stepper = Stepper(replace(stepping, sign=-stepping.sign), self._start.flatten())
        self._is_small = self._n <= _SMALL_STATE and problems * self._n * width <= _SMALL_JACOBIAN
        entries = problems * max(self._n, count) * width
        self._at_once = max(1, min(_STEPS_AT_ONCE, _ENTRIES_AT_ONCE // entries))
        self._steps = 0

    def run(self, stretches: Iterable[Stretch], first: float) -> Tensor:
        """Return z at the progress `first`, given the stretches from last to first."""
        z = self._start
        for stretch in stretches:
            low, high = stretch.knots[0], min(stretch.knots[-1], self._stops[-1])
            if low < high:
                inner = slice(
                    bisect.bisect(self._stops, low), bisect.bisect_left(self._stops, high)
                )
                stops = [low, *self._stops[inner], high]
                crossed = self._by_matrices(stretch, stops, z) if self._is_small else None
                self._is_small = crossed is not None
                z = self._by_products(stretch, stops, z) if crossed is None else crossed
        return self._jump(z, first)

    def _jump(self, z: Tensor, s: float) -> Tensor:
        if s not in self._jumps:
            return z
        return z + F.pad(self._jumps[s], (0, z.shape[-1] - self._n))

    def _by_products(self, stretch: Stretch, stops: list[float], z: Tensor) -> Tensor:
        shape, sign = z.shape, self._stepping.sign

        def field(t: float, row: Tensor) -> Tensor:
            return self._product(
                t, lambda: stretch.at(sign * t), -row.view(shape)[..., : self._n]
            ).flatten()

        for high, low in itertools.pairwise(reversed(stops)):
            z = self._jump(z, high)
            for step in self._stepper.march(field, -high, -low, z.flatten()):
                z = step.after.view(shape)
        return z

    def _by_matrices(self, stretch: Stretch, stops: list[float], z: Tensor) -> Tensor | None:
        """Take many steps at once, starting from the solution's own, and split those that fail.

        The equation is linear, so a step is a matrix that one batched call of f gives for all.
        Returns None on any trouble, which single steps then meet and report.
        """
        stepping, n = self._stepping, self._n
        pending = sorted({*stops, *(knot for knot in stretch.knots if knot < stops[-1])})
        while len(pending) > 1:
            grid = pending[: -self._at_once - 2 : -1]
            matrices = self._step_matrices(stretch, np.array(grid))
            if matrices is None or self._steps + len(pending) > stepping.maxiter:
                return None
            change, error = matrices
            rows, row = [], z[..., :n]
            for s, matrix in zip(grid, change[..., :n].unbind(), strict=False):
                rows.append(row + self._jumps[s] if s in self._jumps else row)
                row = torch.baddbmm(rows[-1], rows[-1], matrix)
            starts = torch.stack(rows)
            gains = starts @ change
            sums = z[..., n:] + gains[..., n:].cumsum(0)
            after = torch.cat([starts + gains[..., :n], sums], -1)
            ratios = stepping.error_ratio(starts @ error, (after - gains).abs(), after.abs())
            worst = ratios.flatten(1).amax(1).tolist()
            passed = next((i for i, ratio in enumerate(worst) if not ratio <= 1), len(worst))
            z = after[passed - 1] if passed else z
            self._steps += passed
            refined = self._refine(grid[passed:], worst[passed:])
            if refined is None:
                return None
            pending[-len(grid) :] = reversed(refined)
        return z

    def _refine(self, grid: list[float], ratios: list[float]) -> list[float] | None:
        refined = grid[:1]
        for index, ((high, low), ratio) in enumerate(
            zip(itertools.pairwise(grid), ratios, strict=True)
        ):
            # After the first failure, a NaN may only be its consequence.
            if index == 0 or ratio > 1:
                parts = math.ceil(1 / self._stepping.growth(ratio))
                if (high - low) / parts > max(4 * math.ulp(high), 1e-30 * self._stepping.max_step):
                    refined += [high + (low - high) * part / parts for part in range(1, parts)]
                elif index == 0:
                    return None
            refined.append(low)
        return refined

    def _step_matrices(
        self, stretch: Stretch, grid: NDArray[np.float64]
    ) -> tuple[Tensor, Tensor] | None:
        """Return the matrices that take λ to each step's change in z, and to its error."""
        tableau, sign, n = self._stepping.tableau, self._stepping.sign, self._n
        fractions = sorted({0.0, *tableau.c})
        c = np.array(fractions)[:, None]
        s = ((1 - c) * grid[:-1] + c * grid[1:]).ravel()
        jacobians = self._jacobians(sign * s, stretch.at_each(s))
        if jacobians is None:
            return None
        h = jacobians.new_tensor(-sign * np.diff(grid))[:, None, None, None]
        scaled = jacobians.unflatten(0, (len(fractions), -1)) * h
        slopes = scaled.new_empty(len(tableau.error), *scaled.shape[1:])
        slopes[0] = scaled[0]

        def combine(weights: tuple[float, ...]) -> Tensor:
            total: Tensor = slopes.new_tensor(weights) @ slopes[: len(weights)].flatten(1)
            return total.view(slopes.shape[1:])

        for fraction, row in zip(tableau.c, tableau.a, strict=True):
            change, matrix = combine(row), scaled[fractions.index(fraction)]
            slopes[len(row)] = matrix + change[..., :n] @ matrix
        return change, combine(tableau.error)
