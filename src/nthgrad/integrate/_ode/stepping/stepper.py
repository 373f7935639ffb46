"""Choosing the lengths of an adaptive method's steps. Progress is s = sign · t."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad.integrate._ode.stepping.method import Method, System
from nthgrad.integrate._ode.stepping.tolerance import Tolerance, largest, rounding_in_step

_WINDOW = 1000  # Steps between looks at the rate of progress.
_RMS_SAFETY = 0.8  # A mean over many elements changes more smoothly than their largest.
_BLIND_STEP = 1e-6  # The first, if nothing suggests a length.
# The error estimate is the gap between two formulas. Both miss a kink alike, so it is far too low.
_KINK_FACTOR = 30
_KINK_RATIO = 5  # A step that fails by less has probably not met one.


@dataclass(frozen=True)
class Stepping:
    """How to choose steps."""

    method: Callable[[Tolerance, Tensor], Method]  # Also takes a tensor like the state.
    tolerance: Tolerance
    max_step: float
    maxiter: int
    sign: float
    may_stop_early: bool = False  # If so, the distance to the end says nothing about the problem.
    counts: set[int] | None = None  # Is told how many steps have been taken.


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
    polynomial: Callable[[], Tensor]  # The method's interpolant. Call it before the next step.


class Stepper:
    def __init__(self, stepping: Stepping, like: Tensor, has_kinks: bool = False) -> None:
        """With `has_kinks`, steps get a tighter tolerance where one has failed badly."""
        self.stepping, self.method = stepping, stepping.method(stepping.tolerance, like)
        self.h = 0.0  # The next step's length, or 0 before the first.
        self.steps = 0
        self.is_retrying = False  # Whether this attempt follows a rejected one.
        self._safety = _RMS_SAFETY if stepping.tolerance.is_rms else self.method.safety
        self._last_nan = -math.inf  # The count of steps when one last met a NaN.
        self._has_kinks = has_kinks
        self._kink_before = -math.inf  # The end of the last step that seemed to meet one.
        self._marks: list[float] = []  # The progress after each window of steps.
        self._scale = stepping.max_step  # A step that is 1e-30 of this has vanished.

    def growth(self, ratio: float) -> float:
        """Return the factor for a step whose error was `ratio` times the tolerance."""
        if not math.isfinite(ratio):
            return 0.1
        return min(
            10.0, max(0.1, self._safety * max(ratio, 1e-30) ** (-1 / self.method.error_power))
        )

    def is_too_short(self, h: float, s: float) -> bool:
        return h < max(4 * math.ulp(s), 1e-30 * self._scale)

    def march(self, system: System, s: float, end: float, y: Tensor) -> Iterator[Step]:
        """Yield each accepted step from `s` to `end`."""
        stepping, method = self.stepping, self.method
        sign, tolerance = stepping.sign, stepping.tolerance
        slope = method.start(system, sign * s, y)
        size, ceiling, ratio = y.detach().abs(), math.inf, 0.0
        self.h = self.h or self._first_step(size, slope.detach())
        while s < end:
            self._require_progress(s, end, ratio)
            stop = end if s + 1.001 * self.h >= end else s + self.h
            h, self.is_retrying = stop - s, ceiling == 1
            if (attempt := method.attempt(sign * s, sign * stop, y)) is None:
                self.h, ceiling = h / (3 if self.steps else 30), 1.0
                continue
            state, error = attempt
            new_size = state.detach().abs()
            larger = torch.maximum(size, new_size)
            ratio = tolerance.ratio(error, larger)
            if ratio > 1 and tolerance.excuse(
                error, larger, partial(rounding_in_step, system, sign * s, h, y)
            ):
                ratio = tolerance.ratio(error, larger)
            if self._has_kinks and _KINK_RATIO < ratio < math.inf:
                self._kink_before = stop
            ratio *= _KINK_FACTOR if s < self._kink_before else 1
            growth = min(self.growth(ratio), ceiling)
            proposal = min(h if method.would_keep(growth) else h * growth, stepping.max_step)
            if ratio <= 1:
                # A step that the end cut short says little about the next.
                self.h = max(proposal, self.h) if stop == end and proposal >= h else proposal
                self.steps += 1
                if stepping.counts is not None:
                    stepping.counts.add(self.steps)
                tolerance.passed(error, larger)
                yield Step(s, stop, y, state, method.interpolant)
                method.accept()
                s, y, size, ceiling = stop, state, new_size, math.inf
            else:
                self.h, ceiling = proposal, 1.0
                self._last_nan = self._last_nan if math.isfinite(ratio) else self.steps

    def _first_step(self, size: Tensor, slope: Tensor) -> float:
        stepping, longest = self.stepping, self.stepping.max_step
        greatest, rate = largest(size), largest(slope.abs())
        tolerance = stepping.tolerance.atol + stepping.tolerance.rtol * greatest
        scale = max(greatest, tolerance**0.5)
        reach = 0.5 * scale * (tolerance / scale) ** (1 / self.method.error_power)
        if stepping.may_stop_early:
            self._scale = min(reach / rate if 0 < rate < math.inf else _BLIND_STEP, longest)
            return self._scale
        if not 0 < reach < rate * longest < math.inf:
            return longest
        return max(reach / rate, 1e-4 * longest)

    def _require_progress(self, s: float, end: float, ratio: float) -> None:
        stepping, marks, reason = self.stepping, self._marks, ""
        if self.h < end - s and self.is_too_short(self.h, s):
            reason = "the step size vanished. The solution blows up there, or fcn is singular."
        elif self.steps >= stepping.maxiter:
            reason = f"it has used up maxiter. {self.method.advice}"
        elif self.steps >= _WINDOW * (len(marks) + 1) and not stepping.may_stop_early:
            marks.append(s)
            if len(marks) > 2 and (latest := s - marks[-2]) < 1.1 * (marks[-2] - marks[-3]):
                needed = _WINDOW * (end - s) / latest
                if needed > 2 * stepping.maxiter:
                    reason = f"at this rate it needs {needed:.1g} more steps. {self.method.advice}"
        if reason:
            if self.steps - self._last_nan < 10:
                reason = (
                    "it met a NaN or an infinity. The solution blows up, or leaves fcn's domain."
                )
            raise Stalled(stepping.sign * s, self.steps, ratio, reason)
