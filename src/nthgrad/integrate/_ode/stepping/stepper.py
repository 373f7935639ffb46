"""Choosing the lengths of an adaptive method's steps. Progress is s = sign · t."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._implicit.trace import exceeds_rounding
from nthgrad._solvers.arguments import RANDOM
from nthgrad._solvers.vectors import probe
from nthgrad.integrate._ode.stepping import rules
from nthgrad.integrate._ode.stepping.method import Method, Stalled, System
from nthgrad.integrate._ode.stepping.outlook import Outlook
from nthgrad.integrate._ode.stepping.tolerance import Tolerance, largest

_WINDOW = 1000  # Steps between looks at the rate of progress.
_RMS_SAFETY = 0.8  # A mean over many elements changes more smoothly than their largest.
_FADING = 100  # Steps.
_SURPRISE = 5  # A step that fails by more has probably met a kink or a steep front.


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
    min_step: float = 0.0  # A step this short is accepted, whatever its error.
    outlook: Outlook = field(default_factory=Outlook)


def nudged(y: Tensor, seed: int) -> Tensor:
    """Return y, changed by a few roundings."""
    return y * (1 + 4 * torch.finfo(y.dtype).eps * probe(y.shape, y, seed))


def rounding_in_step(system: System, t: float, h: float, y: Tensor, extent: Tensor) -> Tensor:
    """Return how much the change in a step from t to t + h could owe to rounding.

    y is nudged by a few roundings of its `extent`: 0.4 − y would not notice those of a tiny y.
    """
    slope = system.rerounded or (lambda t, y, _: system.field(t, y))
    if abs(h) < torch.finfo(y.dtype).eps ** 0.75 * abs(t):  # Or a pole would excuse itself.
        return torch.zeros_like(y)
    # All within the step: a switch may lie just before it.
    shift = math.copysign(min(2 * torch.finfo(y.dtype).eps * abs(t), abs(h) / 4), h)
    with torch.no_grad():
        # Rounding often takes only two or three values, so a few trials could all agree.
        states = {k: y + (nudged(extent, k) - extent) for k in range(1, 9)}
        times = {k: t + (1 + (k - 1) % 3) * shift for k in states}
        slopes = torch.stack([slope(times[k], state, 3 + k) for k, state in states.items()])
        if largest(exceeds_rounding(slopes[0], slope(t + shift, states[1], 4))):
            raise Stalled(t, 0, math.inf, RANDOM)
    return (slopes.amax(0) - slopes.amin(0)).nan_to_num(0, 0).detach() * abs(h)


class Caution(NamedTuple):
    """The tolerance is tighter by `factor`, until a little beyond a step that has failed badly."""

    factor: float = 1.0
    until: float = -math.inf
    steps: float = 0  # Since then. It fades with each, or it would chase rounding for ever.

    def at(self, s: float) -> float:
        return max(1.0, self.factor * math.exp(-self.steps / _FADING)) if s < self.until else 1.0


class Step(NamedTuple):
    start: float
    stop: float
    before: Tensor
    after: Tensor
    polynomial: Callable[[], Tensor]  # The method's interpolant. Call it before the next step.
    caution: Caution = Caution()


class Stepper:
    def __init__(self, stepping: Stepping, like: Tensor) -> None:
        self.stepping, self.method = stepping, stepping.method(stepping.tolerance, like)
        self.h = 0.0  # The next step's length, or 0 before the first.
        self.steps = 0
        self.is_retrying = False  # Whether this attempt follows a rejected one.
        self.advice = self.method.advice  # For when it needs too many steps.
        self._rejected = -math.inf, 0.0  # The end and the length of a step that failed.
        self._safety = _RMS_SAFETY if stepping.tolerance.is_rms else self.method.safety
        self._last_nan = -math.inf  # The count of steps when one last met a NaN.
        self.caution = Caution()
        self._marks: list[float] = []  # The progress after each window of steps.
        self._scale = stepping.max_step  # A step that is 1e-30 of this has vanished.

    def growth(self, ratio: float) -> float:
        if not math.isfinite(ratio):
            return rules.LEAST_GROWTH
        return float(rules.growth_factor(ratio, self.method.error_power, self._safety))

    def is_too_short(self, h: float, s: float) -> bool:
        return bool(h < rules.shortest_step(math.ulp(s), self._scale))

    def has_struggled(self, step: Step) -> bool:
        """Whether a step several times as long failed here, as it does across a jump."""
        until, length = self._rejected
        return step.start < until and 4 * (step.stop - step.start) < length

    def march(self, whole: System, s: float, end: float, y: Tensor) -> Iterator[Step]:
        """Yield each accepted step from `s` to `end`."""
        stepping, method = self.stepping, self.method
        sign, tolerance, outlook = stepping.sign, stepping.tolerance, stepping.outlook

        def beyond_switch() -> System:
            """Within the rounding of a switch's time, fcn may have the value of either side."""
            past = min(outlook.past_switch(s), end)
            return whole.not_before(sign * past, sign) if s < past else whole

        slope = method.start(system := beyond_switch(), sign * s, y).detach()
        size, ceiling, ratio, failures = y.detach().abs(), math.inf, 0.0, 0
        is_lost = False  # Whether the last attempt had no result, so that `min_step` cannot hold.
        least = min(stepping.min_step, stepping.max_step)
        # Elements in other units can suggest a first step that s cannot resolve.
        self.h = self.h or max(self._first_step(size, slope), 1024 * math.ulp(s))
        tolerance.begin(size, slope * self.h)
        while s < end:
            self.h = self.h if is_lost else max(self.h, least)
            self._require_progress(s, end, ratio)
            wanted = end if s + rules.STRETCH * self.h >= end else s + self.h
            stop = outlook.cut(s, wanted)
            h, self.is_retrying = stop - s, ceiling == 1
            if (attempt := method.attempt(sign * s, sign * stop, y)) is None:
                self._reject(s, stop, h / (3 if self.steps else 30))
                ceiling, is_lost = 1.0, True
                continue
            state, error = attempt
            new_size = state.detach().abs()
            larger = torch.maximum(size, new_size)
            ratio = tolerance.ratio(error, larger)
            is_lost = not math.isfinite(ratio)
            if ratio > 1:
                rounding = partial(rounding_in_step, system, sign * s, sign * h, y)
                if tolerance.excuse(error, larger, rounding, failures > 1):
                    ratio = tolerance.ratio(error, larger)
            if _SURPRISE < ratio < math.inf:
                self.caution = Caution(self.caution.factor, max(stop + h, self.caution.until))
            if self.is_too_short(h / _FADING, s):
                self.caution = self.caution._replace(steps=math.inf)
            ratio *= self.caution.at(s)
            growth = min(self.growth(ratio), ceiling)
            proposal = min(h if method.would_keep(growth) else h * growth, stepping.max_step)
            # What lies within the rounding of a switch's time cannot be resolved.
            is_forced = self.h <= least or stop <= outlook.past_switch(s)
            if ratio <= 1 or (is_forced and ratio < math.inf):
                # A step that was cut short says little about the next.
                is_cut = (stop == end or stop < wanted) and proposal >= h
                self.h = max(proposal, self.h) if is_cut else proposal
                self.steps += 1
                if stepping.counts is not None:
                    stepping.counts.add(self.steps)
                tolerance.passed(error, larger)
                if tolerance.lulls:
                    tolerance.lulls.add(s, stop, y, state)
                yield Step(s, stop, y, state, method.interpolant, self.caution)
                method.accept()
                self.caution = self.caution._replace(steps=self.caution.steps + 1)
                s, y, size, ceiling, failures = stop, state, new_size, math.inf, 0
                if s < min(outlook.past_switch(s), end):
                    method.start(system := beyond_switch(), sign * s, y)
            else:
                self._reject(s, stop, proposal)
                ceiling, failures = 1.0, failures + 1
                self._last_nan = self._last_nan if math.isfinite(ratio) else self.steps

    def _reject(self, s: float, stop: float, shorter: float) -> None:
        self.h, (until, length) = shorter, self._rejected
        self._rejected = max(stop, until), max(stop - s, length * (s < until))

    def _first_step(self, size: Tensor, slope: Tensor) -> float:
        stepping, sizes = self.stepping, (largest(size), largest(slope.abs()))
        share = stepping.tolerance.accuracy ** (1 / self.method.error_power)
        h: float = rules.first_step(*sizes, share, stepping.max_step, stepping.may_stop_early)
        self._scale = h if stepping.may_stop_early else self._scale
        return h

    def _require_progress(self, s: float, end: float, ratio: float) -> None:
        stepping, marks, reason = self.stepping, self._marks, ""
        if self.h < end - s and self.is_too_short(self.h, s):
            reason = "the step size vanished. The solution blows up there, or fcn is singular."
        elif self.steps >= stepping.maxiter:
            reason = f"it has used up maxiter. {self.advice}"
        elif self.steps >= _WINDOW * (len(marks) + 1) and not stepping.may_stop_early:
            marks.append(s)
            if len(marks) > 2 and (latest := s - marks[-2]) < 1.1 * (marks[-2] - marks[-3]):
                needed = _WINDOW * (end - s) / latest
                if needed > 2 * stepping.maxiter:
                    reason = f"at this rate it needs {needed:.1g} more steps. {self.advice}"
        if reason:
            if self.steps - self._last_nan < 10:
                reason = (
                    "it met a NaN or an infinity. The solution blows up, or leaves fcn's domain."
                )
            raise Stalled(stepping.sign * s, self.steps, ratio, reason, "blows up" in reason)
