"""Explicit Runge–Kutta methods, and adaptive steps on plain vectors.

Here time is measured as progress, s = sign · t, which always grows.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Field = Callable[[float, Tensor], Tensor]  # (t, y) ↦ dy/dt

_SAFETY = 0.7
_WINDOW = 1000  # Steps between looks at the rate of progress.
_STIFF = "The problem may be stiff, which explicit methods cannot follow. If not, raise maxiter."


@dataclass(frozen=True)
class Tableau:
    """Each row of `a` gives a stage's state from the earlier slopes. The last gives the result.

    An adaptive method ends with the slope at the result, which starts the next step.
    """

    a: tuple[tuple[float, ...], ...]
    error: tuple[float, ...] = ()
    error_power: int = 0  # The error estimate goes as this power of the step.
    bulge: tuple[float, ...] = ()  # Weights of θ²(1 − θ)², beyond Hermite's interpolant.

    @functools.cached_property
    def c(self) -> tuple[float, ...]:
        return tuple(1.0 if math.isclose(sum(row), 1) else math.fsum(row) for row in self.a)

    @functools.cached_property
    def interpolant(self) -> list[list[float]]:
        """The weights of h · slopes in the coefficients of θ⁰ to θ⁴."""
        columns = []
        for stage, (b, d) in enumerate(zip((*self.a[-1], 0), self.bulge, strict=True)):
            first, last = stage == 0, stage == len(self.a)
            columns.append([0, first, 3 * b - 2 * first - last + d, first + last - 2 * (b + d), d])
        return [[float(weight) for weight in row] for row in zip(*columns, strict=True)]


FIXED = {
    "rk4": Tableau(((1 / 2,), (0, 1 / 2), (0, 0, 1), (1 / 6, 1 / 3, 1 / 3, 1 / 6))),
    "rk38": Tableau(((1 / 3,), (-1 / 3, 1), (1, -1, 1), (1 / 8, 3 / 8, 3 / 8, 1 / 8))),
    "euler": Tableau(((1,),)),
}
ADAPTIVE = {
    "rk45": Tableau(  # Dormand and Prince.
        (
            (1 / 5,),
            (3 / 40, 9 / 40),
            (44 / 45, -56 / 15, 32 / 9),
            (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
            (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
            (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
        ),
        (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40),
        5,
        (
            *(-12715105075 / 11282082432, 0, 87487479700 / 32700410799),
            *(-10690763975 / 1880347072, 701980252875 / 199316789632),
            *(-1453857185 / 822651844, 69997945 / 29380423),
        ),
    ),
    "rk23": Tableau(  # Bogacki and Shampine.
        ((1 / 2,), (0, 3 / 4), (2 / 9, 1 / 3, 4 / 9)), (-5 / 72, 1 / 12, 1 / 9, -1 / 8), 3, (0,) * 4
    ),
}


def fixed_step(
    tableau: Tableau, field: Callable[[Tensor, Tensor], Tensor], t: Tensor, h: Tensor, y: Tensor
) -> Tensor:
    """Take one step, in differentiable operations."""
    slopes: list[Tensor] = []
    state = y
    for c, row in zip((0, *tableau.c), tableau.a, strict=False):
        slopes.append(field(t + c * h if c else t, state))
        (lead, total), *others = ((a, k) for a, k in zip(row, slopes, strict=True) if a)
        for a, slope in others:
            total = total.add(slope, alpha=a / lead)
        state = torch.addcmul(y, h, total, value=lead)
    return state


@dataclass(frozen=True)
class Stepping:
    """How to choose steps."""

    tableau: Tableau
    rtol: float
    atol: float
    max_step: float
    maxiter: int
    sign: float

    def error_ratio(self, error: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """Return each element's error over its tolerance, given two magnitudes of the state."""
        return error.abs_().div_(torch.maximum(before, after).mul_(self.rtol).add_(self.atol))

    def growth(self, ratio: float) -> float:
        """Return the factor for a step whose error was `ratio` times the tolerance."""
        if not math.isfinite(ratio):
            return 0.1
        return min(10.0, max(0.1, _SAFETY * max(ratio, 1e-30) ** (-1 / self.tableau.error_power)))


class Stalled(Exception):
    """The steps cannot reach the end."""

    def __init__(self, time: float, steps: int, ratio: float, reason: str) -> None:
        super().__init__(reason)
        self.time, self.steps, self.ratio = time, steps, ratio


class Step(NamedTuple):
    start: float
    stop: float
    before: Tensor
    after: Tensor


class Stepper:
    """Marches with few tensor operations a stage, and one read of a value a step."""

    def __init__(self, stepping: Stepping, like: Tensor) -> None:
        self.stepping, tableau = stepping, stepping.tableau
        self.h = 0.0  # The next step's length, or 0 before the first.
        self.steps = 0
        self._last_nan = -math.inf  # The count of steps when one last met a NaN.
        self._marks: list[float] = []  # The progress after each window of steps.
        self._slopes = like.new_empty(len(tableau.error), len(like))
        self._stages = [
            (c, self._slopes[: len(row)].T, like.new_tensor(row), self._slopes[len(row)])
            for c, row in zip(tableau.c, tableau.a, strict=True)
        ]
        self._error = like.new_tensor(tableau.error)
        self._interpolant = like.new_tensor(tableau.interpolant)

    def polynomial(self, step: Step) -> Tensor:
        """Return the latest step's solution as coefficients of θ⁰ to θ⁴, for θ in [0, 1]."""
        h = self.stepping.sign * (step.stop - step.start)
        coefficients = torch.mm(self._interpolant, self._slopes).mul_(h)
        coefficients[0] = step.before
        return coefficients

    def march(self, field: Field, s: float, end: float, y: Tensor) -> Iterator[Step]:
        """Yield each accepted step from `s` to `end`."""
        stepping, sign = self.stepping, self.stepping.sign
        first, last, columns = self._slopes[0], self._slopes[-1], self._slopes.T
        first.copy_(field(sign * s, y))
        size, ceiling, ratio = y.abs(), math.inf, 0.0
        self.h = self.h or self._first_step(size, first)
        while s < end:
            self._require_progress(s, end, ratio)
            stop = end if s + 1.001 * self.h >= end else s + self.h
            h = stop - s
            for c, earlier, weights, slope in self._stages:
                state = torch.addmv(y, earlier, weights, alpha=sign * h)
                slope.copy_(field(sign * (stop if c == 1 else s + c * h), state))
            # Not `mv`: this keeps a state that has overflowed from passing as exact.
            error = torch.addmv(state - state, columns, self._error, alpha=h)
            new_size = state.abs()
            ratio = stepping.error_ratio(error, size, new_size).max().item()
            proposal = min(h * min(stepping.growth(ratio), ceiling), stepping.max_step)
            if ratio <= 1:
                # A step that the end cut short says little about the next.
                self.h = max(proposal, self.h) if stop == end and proposal >= h else proposal
                self.steps += 1
                yield Step(s, stop, y, state)
                first.copy_(last)
                s, y, size, ceiling = stop, state, new_size, math.inf
            else:
                self.h, ceiling = proposal, 1.0
                self._last_nan = self._last_nan if math.isfinite(ratio) else self.steps

    def _first_step(self, size: Tensor, slope: Tensor) -> float:
        stepping = self.stepping
        largest, rate = size.max().item(), slope.abs().max().item()
        tolerance = stepping.atol + stepping.rtol * largest
        scale = max(largest, tolerance**0.5)
        reach = 0.5 * scale * (tolerance / scale) ** (1 / stepping.tableau.error_power)
        if not 0 < reach < rate * stepping.max_step < math.inf:
            return stepping.max_step
        return max(reach / rate, 1e-4 * stepping.max_step)

    def _require_progress(self, s: float, end: float, ratio: float) -> None:
        stepping, marks, reason = self.stepping, self._marks, ""
        if self.h < min(end - s, max(4 * math.ulp(s), 1e-30 * stepping.max_step)):
            reason = "the step size vanished. The solution blows up there, or fcn is singular."
        elif self.steps >= stepping.maxiter:
            reason = f"it has used up maxiter. {_STIFF}"
        elif self.steps >= _WINDOW * (len(marks) + 1):
            marks.append(s)
            if len(marks) > 2 and (latest := s - marks[-2]) < 1.1 * (marks[-2] - marks[-3]):
                needed = _WINDOW * (end - s) / latest
                if needed > 2 * stepping.maxiter:
                    reason = f"at this rate it needs {needed:.1g} more steps. {_STIFF}"
        if reason:
            if self.steps - self._last_nan < 10:
                reason = (
                    "it met a NaN or an infinity. The solution blows up, or leaves fcn's domain."
                )
            raise Stalled(stepping.sign * s, self.steps, ratio, reason)
