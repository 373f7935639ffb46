"""How a solution comes to a zero of some functions, its *gaps*: how fast, and how surely."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nthgrad._implicit.calculus import pullback, transpose
from nthgrad._solvers.vectors import probe
from nthgrad._switches import crossings
from nthgrad.integrate._ode.stepping import rules, trajectory
from nthgrad.integrate._ode.stepping.method import Stalled
from nthgrad.integrate._ode.stepping.stepper import Step, Stepping

_REACH = 2  # In lengths of its step: how far a polynomial can be trusted.
_BEND = 0.05  # Over the time that errors leave open, a gap may stray so far from a straight line.
_OVERSHOOT = 10  # Tolerances, by which the state may run on past a switch.
TOO_FAST = (
    "the solution meets a switch so fast that rounding its time would spoil the state. Start "
    "another solve just before it, with t counted from there."
)


class Curve:
    """The solution during one step, as a function of progress."""

    def __init__(self, step: Step, stepping: Stepping, epsilon: float) -> None:
        self.stepping, self.polynomial = stepping, (polynomial := step.polynomial())
        self.step = step._replace(polynomial=lambda: polynomial)  # It outlasts the next step.
        self.length, self.epsilon = step.stop - step.start, epsilon
        scale = max(abs(step.start), abs(step.stop))
        self.resolution = 2 * epsilon * scale
        self.instant = epsilon**0.85 * scale  # Zeros so close together may differ only by rounding.
        self.lead = self.instant  # For so long past a switch, the slope stays as it was.

    def at(self, s: float | NDArray[np.float64]) -> Tensor:
        """Far beyond a short step it goes on straight, or its rounding would explode."""
        theta = np.asarray((s - self.step.start) / self.length)
        y = trajectory.evaluate(self.polynomial, theta.clip(max=_REACH))
        if theta.max() > _REACH:
            y = y + y.new_tensor((theta - _REACH).clip(min=0)[..., None]) * self.polynomial[1]
        return y

    def velocity(self, s: float) -> Tensor:
        """Return dy/dt."""
        slope = trajectory.derivative(self.polynomial)
        scale = self.stepping.sign * self.length
        return trajectory.evaluate(slope, min((s - self.step.start) / self.length, _REACH)) / scale

    def first_crossing(
        self, read: Callable[[crossings.Array], crossings.Readings], low: float, looks: int = 0
    ) -> crossings.Readings | None:
        """Return the readings on either side of the first crossing from `low` on."""
        try:
            return crossings.first_crossing(read, low, self.step.stop, self.resolution, looks)
        except crossings.TooMany:
            reason = "a switch or event wavers too fast to follow within one step. Lower max_step."
            raise Stalled(self.stepping.sign * low, 0, math.inf, reason) from None

    def sharpen(self, s: float, slope_after: Tensor) -> bool:
        """Shorten the `lead` for a switch at s, if the old slope would lead the state astray."""
        y, slope, tolerance = self.at(s), self.velocity(s), self.stepping.tolerance
        if not (pace := tolerance.pace(slope_after - slope, y)) * self.lead > _OVERSHOOT:
            return False
        is_vague = self.stepping.outlook.past_switch(s) > s  # It lies within another's rounding.
        if is_vague or rules.is_blurred(min(pace, tolerance.pace(slope, y)) * math.ulp(s), 1):
            raise Stalled(self.stepping.sign * s, 0, math.inf, TOO_FAST)
        self.lead = max(_OVERSHOOT / pace, math.ulp(s))
        self.resolution = min(self.resolution, max(self.lead / 8, 2 * math.ulp(s)))
        return True

    def until(self, s: float) -> Step:
        """Return the step, cut short."""
        theta, after = (s - self.step.start) / self.length, self.at(s)
        polynomial = trajectory.powers(theta, self.polynomial)[:, None] * self.polynomial
        if theta > _REACH:
            polynomial[1], polynomial[2:] = after - polynomial[0], 0
        return self.step._replace(stop=s, after=after, polynomial=lambda: polynomial)


class Approach:
    """`gaps(t, y, *parameters)` at the progress s, where y is the curve's whole vector."""

    def __init__(
        self, gaps: Callable[..., Tensor], curve: Curve, s: float, parameters: Sequence[Tensor] = ()
    ) -> None:
        self._gaps, self._curve, self._s, self._parameters = gaps, curve, s, parameters
        y = curve.at(s)
        t = y.new_full((), curve.stepping.sign * s)
        values, pull = pullback(gaps, t, y, *parameters)
        self._values, self._push = values.detach(), transpose(pull, values)
        self._still = torch.zeros_like(t), *map(torch.zeros_like, parameters)
        self.rates = self._push((torch.ones_like(t), curve.velocity(s), *self._still[1:]))[0]
        allowed = curve.stepping.tolerance.allowed(y.abs())
        self.errors = [allowed * probe(y.shape, y, seed) for seed in (1, 2)]  # That y may have.

    def along(self, change: Tensor) -> Tensor:
        """Return the gaps' derivatives along a change in y."""
        return self._push((self._still[0], change, *self._still[1:]))[0]

    def delays(self, changes: Sequence[Tensor]) -> Tensor:
        """Return how much later each zero comes, after a change in y and in the parameters."""
        drifts = self._push((self._still[0], *changes))[0]
        return torch.where(drifts == 0, 0, -drifts / self.rates)

    def open_time(self, chosen: Tensor) -> float:
        """Return by how much the errors in y leave the times of the chosen zeros open."""
        return (4 * self._blur(chosen) / self.rates[chosen].abs()).nan_to_num(0).max().item()

    def _blur(self, chosen: Tensor) -> Tensor:
        return torch.stack([self.along(error)[chosen].abs() for error in self.errors]).amax(0)

    def is_clean(self, chosen: Tensor, side: float) -> bool:
        """Whether the chosen gaps pass straight through zero, and do not graze it.

        Errors in y leave the time of a zero open by some amount. For that long before it
        (`side` = −1) or after it, the gap must follow its rate.
        """
        curve, rates = self._curve, self.rates[chosen]
        blur = self._blur(chosen)
        open_time = (4 * blur / rates.abs()).max().clamp(min=128 * curve.resolution)
        if not (open_time.isfinite() and rates.all()):
            return False
        s, sign = self._s + side * open_time.item(), curve.stepping.sign
        there = self._gaps(open_time.new_full((), sign * s), curve.at(s), *self._parameters)
        straight = rates * (sign * (s - self._s))
        strays = ((there - self._values)[chosen] - straight).abs()
        rounding = 4 * torch.finfo(there.dtype).eps * blur / (curve.stepping.tolerance.rtol or 1)
        return bool((strays <= _BEND * straight.abs() + rounding).all())
