"""The adjoint of y′ = f(t, y, θ), with its own error control, along a known solution.

The row z = (λ, μ) obeys z′ = −λ ∂f/∂(y, θ). It runs from the last time to the first, where it is
the gradient in y₀ and θ, and λ gains each output's cotangent on the way. Its shape is
`(problems, cotangents, len(y) + len(θ))`. The state is read from stretches, never run backwards.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nthgrad.integrate._ode.stepping.method import Jacobian, System
from nthgrad.integrate._ode.stepping.outlook import Array, Outlook, Sights
from nthgrad.integrate._ode.stepping.stepper import Stepper, Stepping, nudged, rounding_in_step
from nthgrad.integrate._ode.stepping.trajectory import Stretch

_SMALL_STATE, _SMALL_JACOBIAN = 48, 2**14
_STEPS_AT_ONCE, _ENTRIES_AT_ONCE = 128, 2**17
_LONGEST = 4  # In the solution's own steps, so that a stage falls into each of them.


class Linearized(Protocol):
    """The derivatives of f in (y, θ)."""

    def product(self, t: float, state: Callable[[], Tensor], rows: Tensor) -> Tensor:
        """Return λ ∂f/∂(y, θ) for each row λ."""

    def jacobians(self, times: NDArray[np.float64], states: Tensor) -> Tensor | None:
        """Return ∂f/∂(y, θ) at each time, or None if f cannot be batched."""

    def adjoint_jacobian(self, t: float, y: Tensor, count: int) -> Jacobian:
        """Return the adjoint equation's own Jacobian, for `count` cotangents."""


def _short_steps(knots: Sequence[float]) -> tuple[Array, Array]:
    """Return the middles of the solution's steps, and how long a step across each may be.

    A front that those had to slow down for is a pulse in the Jacobian, which a long step would
    miss. The sweep sees both ends in any case, so the steps that grow from there do not count.
    """
    lengths = np.diff(knots)[:-1]
    counts = np.logical_or.accumulate(np.diff(lengths, prepend=0) < 0)
    return (np.array(knots[:-2]) + lengths / 2)[counts], _LONGEST * lengths[counts]


class Sweep:
    """Carries z backwards. `jumps` maps progress to cotangents, shaped as λ."""

    def __init__(self, jumps: dict[float, Tensor], width: int, stepping: Stepping) -> None:
        self._jumps, self._stops = jumps, sorted(jumps)
        self._sign, self._tolerance = stepping.sign, stepping.tolerance
        like = jumps[self._stops[0]]
        problems, count, self._n = like.shape
        self._z = like.new_zeros(problems, count, width)
        self._outlook = stepping.outlook
        backwards = replace(
            stepping,
            sign=-stepping.sign,
            maxiter=stepping.maxiter + len(jumps),
            outlook=Outlook(stepping.outlook.sights.reversed()),
        )
        self._tolerance.begin(self._jump(self._z, self._stops[-1]).flatten())
        self._stepper = Stepper(backwards, self._z.flatten())
        self._is_small = self._n <= _SMALL_STATE and problems * self._n * width <= _SMALL_JACOBIAN
        entries = problems * max(self._n, count) * width
        self._at_once = max(1, min(_STEPS_AT_ONCE, _ENTRIES_AT_ONCE // entries))
        self._steps = 0

    def cross(self, stretch: Stretch, linear: Linearized) -> None:
        """Go from the end of a stretch to its start."""
        low, high = stretch.knots[0], min(stretch.knots[-1], self._stops[-1])
        if low < high:
            inner = slice(bisect.bisect(self._stops, low), bisect.bisect_left(self._stops, high))
            stops = [low, *self._stops[inner], high]
            crossed = self._by_matrices(stretch, linear, stops) if self._is_small else None
            self._is_small = crossed is not None
            self._z = self._by_products(stretch, linear, stops) if crossed is None else crossed

    def pull_back(self, pull: Callable[[Tensor], Tensor]) -> None:
        """Go through a map of y between two stretches. `pull` takes λ to λ ∂map/∂(y, θ)."""
        z, n = self._z, self._n
        self._z = pull(z[..., :n]) + F.pad(z[..., n:], (n, 0))

    def finish(self, first: float) -> Tensor:
        """Return z at the progress `first`, where the last stretch began."""
        return self._jump(self._z, first)

    def _jump(self, z: Tensor, s: float) -> Tensor:
        if s not in self._jumps:
            return z
        return z + F.pad(self._jumps[s], (0, z.shape[-1] - self._n))

    def _system(self, stretch: Stretch, linear: Linearized) -> System:
        shape, sign, n = self._z.shape, self._sign, self._n  # Holding `self` would make a cycle.

        def field(t: float, row: Tensor, seed: int | None = None) -> Tensor:
            def state() -> Tensor:
                y = stretch.at(sign * t)
                return y if seed is None else nudged(y, seed)

            return linear.product(t, state, -row.view(shape)[..., :n]).flatten()

        def jacobian(t: float, _: Tensor) -> Jacobian:
            return linear.adjoint_jacobian(t, stretch.at(sign * t), shape[1])

        return System(field, jacobian, rerounded=field)

    def _by_products(self, stretch: Stretch, linear: Linearized, stops: list[float]) -> Tensor:
        z, system = self._z, self._system(stretch, linear)
        ahead = self._outlook.sights.joined(*_short_steps(stretch.knots))
        self._stepper.stepping.outlook.sights = ahead.reversed()
        for high, low in itertools.pairwise(reversed(stops)):
            before, z = z, self._jump(z, high)
            self._tolerance.outgrown(before.flatten(), z.flatten())
            low = self._outlook.past_switch(low)  # No step fits inside a switch.
            for step in self._stepper.march(system, -high, -low, z.flatten()):
                z = step.after.view(z.shape)
        return z

    def _by_matrices(
        self, stretch: Stretch, linear: Linearized, stops: list[float]
    ) -> Tensor | None:
        """Take many steps at once, starting from the solution's own, and split those that fail.

        The equation is linear, so a step is a matrix that one batched call of f gives for all.
        Returns None on any trouble, which single steps then meet and report.
        """
        z, n, tolerance, failures = self._z, self._n, self._tolerance, 0
        knots = sorted({*stops, *(knot for knot in stretch.knots if knot < stops[-1])})
        # The solution may have passed over a pulse that is too low for it, but not for this.
        # No error has shown the pulse's size yet, so it gets two steps at least.
        _, marks, widths = self._outlook.sights
        pending, outlook = knots[:1], Outlook(Sights([], marks, widths / 2))
        for knot in knots[1:]:
            while pending[-1] < knot:
                pending.append(outlook.cut(pending[-1], knot))
        while len(pending) > 1:
            grid = pending[: -self._at_once - 2 : -1]
            matrices = self._step_matrices(stretch, linear, np.array(grid))
            if matrices is None or self._steps + len(pending) > self._stepper.stepping.maxiter:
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
            errors = (starts @ error).flatten(1)
            sizes = torch.maximum((after - gains).abs(), after.abs()).flatten(1)
            worst = tolerance.ratios(errors, sizes).tolist()
            passed = next((i for i, ratio in enumerate(worst) if not ratio <= 1), len(worst))
            if passed:
                outputs = [i for i, s in enumerate(grid[:passed]) if s in self._jumps]
                for start, stop in itertools.pairwise(sorted({0, *outputs, passed})):
                    if start in outputs:
                        before = (after[start - 1] if start else z).flatten()
                        tolerance.outgrown(before, (after[start] - gains[start]).flatten())
                    tolerance.passed(errors[start:stop], sizes[start:stop])
                z, self._steps = after[passed - 1], self._steps + passed
            failures = 0 if passed else failures + 1
            if passed < len(worst):
                high, low = grid[passed : passed + 2]
                at = self._sign * high, self._sign * (low - high), (after - gains)[passed].flatten()
                rounding = partial(rounding_in_step, self._system(stretch, linear), *at)
                if tolerance.excuse(errors[passed], sizes[passed], rounding, failures > 1):
                    worst[passed:] = tolerance.ratios(errors[passed:], sizes[passed:]).tolist()
                    if worst[passed] <= 1:
                        del pending[len(pending) - passed :]
                        continue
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
            if 0 < index < len(ratios) - 1:  # A step between two that fail may have passed by luck.
                ratio = max(ratio, min(ratios[index - 1], ratios[index + 1]))
            # After the first failure, a NaN may only be its consequence.
            if index == 0 or ratio > 1:
                parts = math.ceil(1 / self._stepper.growth(ratio))
                if not self._stepper.is_too_short((high - low) / parts, high):
                    refined += [high + (low - high) * part / parts for part in range(1, parts)]
                elif index == 0:
                    return None
            refined.append(low)
        return refined

    def _step_matrices(
        self, stretch: Stretch, linear: Linearized, grid: NDArray[np.float64]
    ) -> tuple[Tensor, Tensor] | None:
        method = self._stepper.method
        c = np.array(method.nodes)[:, None]
        lows = np.minimum([*map(self._outlook.past_switch, grid[1:].tolist())], grid[:-1])
        s = ((1 - c) * grid[:-1] + c * lows).ravel()
        jacobians = linear.jacobians(self._sign * s, stretch.at_each(s))
        if jacobians is None:
            return None
        h = jacobians.new_tensor(-self._sign * np.diff(grid))[:, None, None, None]
        return method.linear_steps(jacobians.unflatten(0, (len(c), -1)) * h)
