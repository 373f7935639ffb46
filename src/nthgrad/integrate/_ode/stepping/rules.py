"""The rules of step control, for Python's numbers, tensors and a kernel's vector lanes alike."""

import math
import operator
from collections.abc import Callable
from typing import Any

from nthgrad._solvers.formulas import choose, larger, smaller

Power = Callable[[Any, float], Any]

# Of the whole span. Steps this short notice a broad pulse that comes through the state, and no
# round rate puts one on the zero of rk23's error estimate, at h · rate = −1.
LONGEST_STEP = 0.25 / math.e
LEAST_GROWTH = 0.1
STRETCH = 1.001  # A step grows by so much to reach the end.
DEEPER = (
    1e-6  # The first repeat of a solve lowers a floor by this factor, and later ones square it.
)
TIGHTER = 0.01  # Each repeat of a solve with a lull lowers the whole tolerance by this factor.
WHOLE_STEPS = 1e-4  # An interval that is so near a whole number of fixed steps gets no more.
NEWTON_SHARE = 0.002  # Of the tolerance, for the equations of an implicit step.
HARMLESS_SHARE = 0.5  # While u changes by less than this share of itself, 1 / u has no pulse.
_SLACK = 4  # An error within this factor of the right tolerance is not worth another solve,
_AMPLIFIED = 30  # nor is one that growth may have enlarged to this factor.
_BLIND_STEP = 1e-6  # The first, if nothing suggests a length.
_TINY = 1e-300


def error_ratio(error: Any, size: Any, rtol: Any, floor: Any) -> Any:
    """Return an element's error over what it is allowed."""
    return abs(error) / (size * rtol + floor)


def growth_factor(ratio: Any, order: int, safety: float, power: Power = operator.pow) -> Any:
    """Return the factor for a step whose error was `ratio` times the tolerance."""
    return smaller(larger(power(larger(ratio, 1e-30), -1 / order) * safety, LEAST_GROWTH), 10.0)


def first_step(size: Any, rate: Any, share: Any, longest: Any, may_stop_early: bool) -> Any:
    """Return how long the largest element takes to change by about `share` of its size."""
    time = size * share * 0.5 / larger(rate, _TINY)
    if may_stop_early:  # Then the span says nothing about the problem.
        return smaller(choose((time > 0) & (rate > 0), time, _BLIND_STEP), longest)
    usual = choose(time > 0, larger(smaller(time, longest), longest * 1e-4), longest)
    return choose((size <= 0) & (rate > 0), longest * share, usual)


def shortest_step(spacing: Any, scale: Any) -> Any:
    """Below this a step has vanished. `spacing` is that of floating-point times."""
    return larger(spacing * 4, scale * 1e-30)


def least_lead(t: Any, h: Any, epsilon: Any, power: Power = operator.pow) -> Any:
    """Return for how long after t a zero may be that of t itself, moved by rounding."""
    return larger(power(epsilon, 0.85) * abs(t), power(epsilon, 0.6) * h)


def is_too_narrow(width: Any, elapsed: Any, accuracy: Any) -> Any:
    """Whether a derivative would have few digits left after a pulse.

    Within the pulse it is elapsed / width times as large, and so is the error that it may have.
    """
    return width < elapsed * smaller(accuracy * 10, 1e-4)


def is_jump(width: Any, elapsed: Any, epsilon: float) -> Any:
    """Whether a feature is too near the rounding of its time for any steps to resolve it."""
    return width < elapsed * epsilon**0.75


def is_amplified(share: Any, size: Any, allowed: Any) -> Any:
    """Whether an earlier error, which keeps its `share` of an element, has grown too large."""
    return share * size > allowed * _AMPLIFIED


def tightness_after_lull(slowest: Any, speed: Any, elapsed: Any) -> Any:
    """Return a factor for the tolerance that should make up for a lull, or 1 for none.

    A speed is a share of the state's size, in unit time. Near a saddle, the square counts.
    """
    depth = slowest * elapsed * _AMPLIFIED
    return choose((depth < 1) & (speed * elapsed > 1), depth * depth * TIGHTER, 1.0)


def is_blurred(change: Any, allowed: Any) -> Any:
    """Whether an element changes by far too much within one rounding of the time."""
    return change > allowed * _AMPLIFIED**2


def is_loose(error: Any, peak: Any, accuracy: Any) -> Any:
    """Whether a guess at an element's size let through an error too large for its true peak."""
    return error > peak * (accuracy * _SLACK)


def agreement(size: Any, peak: Any, rtol: Any, share: Any) -> Any:
    """Return by how much a repeated solve may differ, and still confirm the one before."""
    return (size * rtol + peak * share) * _AMPLIFIED**2


def has_settled(length: Any, rate: Any, is_measured: Any) -> Any:
    """Whether Newton's method may stop, after a change of `length` times its tolerance.

    What is left of the error is the rest of a geometric series, with the factor `rate`.
    """
    return (length <= 0.1) | (rate * length <= 1 - rate) | (is_measured & (length <= 1))
