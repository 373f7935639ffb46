"""Telling from a graph whether a step could have passed over a pulse.

A polynomial has no pulse that error control would miss. Nor has exp(u) or sin(u) while u changes by
less than 1, or 1 / u while u changes by less than half of itself. So a kernel notes the range of
each such u over a step. Where one is wider, the step must be short, and shorter still where u
passes 0 or dips, since there lies the pulse.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nthgrad._compiled.frame import Frame
from nthgrad._graphs.scalars import SERIES, Scalar, behind, depending
from nthgrad._jit.llvm.values import Value
from nthgrad.integrate._features.brackets import BROAD
from nthgrad.integrate._ode.compiled import crossings
from nthgrad.integrate._ode.stepping.rules import HARMLESS_SHARE

_ROOTS = {"sqrt", "rsqrt"}
_WAVES = {"sin", "cos", "tan"}
_BOUNDED = {"asin", "acos", "acosh"}  # Their slopes divide by √|1 − u²|.
_DIP = 4  # In two harmless steps, u cannot fall by this factor. If it touches zero, it does.


class Feature(NamedTuple):
    u: Scalar
    is_relative: bool
    is_under_root: bool = False
    is_wave: bool = False
    is_divisor: bool = False


def features(roots: Sequence[Scalar], variables: Sequence[Scalar]) -> list[Feature]:
    varying = depending(roots, variables)

    def of(node: Scalar) -> Iterator[Feature]:
        a, b = node.arguments[0], node.arguments[-1]
        if node.kind == "/":
            yield Feature(b, True, is_divisor=True)
        elif node.kind == "atan2":
            yield Feature(a * a + b * b, True)
        elif node.kind == "pow":
            yield Feature(b * a.abs().smooth("log"), False)
            yield Feature(a, True, True, is_divisor=True)
        elif node.kind == SERIES and node.detail[0] == "log1p":
            yield Feature(a + 1, True)
        elif node.kind == SERIES and node.detail[0] in _BOUNDED:
            yield Feature(1 - a * a, True, True)
        elif node.kind == SERIES:
            name = node.detail[0]
            u = a * node.arguments[1] if name == "softplus" else a
            yield Feature(u, name in _ROOTS or name == "log", name in _ROOTS, name in _WAVES)
            if name == "tan":
                yield Feature(a.smooth("cos"), True, is_divisor=True)

    nodes = (node for node in behind(roots) if node in varying and node.arguments)
    found = [*dict.fromkeys(feature for node in nodes for feature in of(node))]
    varying = depending([feature.u for feature in found], variables)
    return [feature for feature in found if feature.u in varying]


def may_be_narrow(
    frame: Frame, found: Sequence[Feature], at: Callable[[float], Sequence[Value]]
) -> tuple[Value, Value, Value]:
    """Mark where a feature may be far narrower than the step, may be a pulse, and may be a pole.

    `at` gives each u at a share of the step. Around a dip, u bends by more than its least size.
    A divisor that only passes 0 is straight.
    """
    marks = pulses = poles = is_steep = is_aliased = frame.mask(False)
    for feature, first, middle, last in zip(found, at(0), at(0.5), at(1), strict=True):
        low, high = first.clamp_max(middle).clamp_max(last), first.clamp_min(middle).clamp_min(last)
        if feature.is_wave:
            is_aliased = is_aliased | (high - low > 1)
            continue
        at_ends, bend = first.abs().clamp_max(last.abs()), first + last - middle * 2
        bend = bend.where(first > 0, -bend)  # Away from 0.
        is_pulse = is_dip = (bend > at_ends.clamp_max(middle.abs())) & (bend * 8 > high - low)
        if not feature.is_relative:
            is_wide = high - low > BROAD
            is_dip, is_steep = is_dip & is_wide, is_steep | is_wide
            is_pulse = is_dip & (at_ends > 1)  # A softmax's u bends too, but then stays at 0.
            marks = marks | ((low < 0) & (high > 0) & is_wide)
        marks, pulses = marks | is_dip, pulses | is_pulse
        poles = poles | is_dip if feature.is_divisor else poles
    # Within a step that is too long for a wave, three points tell nothing of what follows from it.
    return marks | (is_steep & is_aliased), pulses, poles


def may_have_pole(
    frame: Frame,
    divisors: Callable[[Value], Sequence[Value]],
    slopes: Callable[[Value], Sequence[Value]],
    count: int,
    instant: Value,
) -> Value:
    """Mark where one of `count` slopes is far larger next to a divisor's zero than at the ends.

    The functions take a share of the step, and `instant` is one.
    """
    first = divisors(frame.real(0))
    zero = crossings.locate(frame, lambda x: [*map(Value.__mul__, first, divisors(x))])
    shares, sizes = frame.array(3).fill([0, 1, zero + instant]), frame.array(3 * count)
    with frame.builder.loop(0, 3) as point:
        sizes.part(point * count, count).fill(slope.abs() for slope in slopes(shares[point]))
    return ~sizes.part(0, count).all(
        lambda i: sizes[i + 2 * count] <= sizes[i].clamp_min(sizes[i + count]) * 2
    )


class Ranges:
    def __init__(self, frame: Frame, found: Sequence[Feature]) -> None:
        self._frame, self._features = frame, found
        arrays = (frame.array(len(found), True) for _ in range(4))
        self._low, self._high, self._before, self._last = arrays
        for array in (self._before, self._last):
            array.compute(lambda _: 0)

    def clear(self) -> None:
        self._low.compute(lambda _: math.inf)
        self._high.compute(lambda _: -math.inf)

    def note(self, values: Iterator[Value]) -> None:
        for place, u in enumerate(values):
            self._low[place] = u.clamp_max(self._low[place])
            self._high[place] = u.clamp_min(self._high[place])

    def dips(self, accepted: Value, is_first: Value) -> Value:
        """Mark where √u may have had a kink, as √(x²) has, which no switch shows."""
        found = self._frame.mask(False)
        for place in (n for n, feature in enumerate(self._features) if feature.is_under_root):
            found = found | (self._low[place].abs() * _DIP < self._before[place])
            self._before.put(place, self._high[place], accepted)
        return found & accepted & ~is_first

    def changes_sign(self, accepted: Value) -> Value:
        """Mark where a divisor has passed 0. A range lacks the step's start, so the last counts."""
        found = self._frame.mask(False)
        for place in (n for n, feature in enumerate(self._features) if feature.is_divisor):
            low, high, last = self._low[place], self._high[place], self._last[place]
            found = found | (low * high < 0) | (low * last < 0)
            self._last.put(place, low, accepted)
        return found & accepted

    def leaps(self) -> Value:
        """Mark where u has met 0 in a wide range. There tanh(u) has all of its slope."""
        found = self._frame.mask(False)
        for place in (n for n, feature in enumerate(self._features) if not feature.is_relative):
            low, high = self._low[place], self._high[place]
            found = found | ((low <= 0) & (high >= 0) & (high - low > 1))
        return found

    def excess(self) -> Value:
        """Return the widest range, over what is harmless."""
        worst = self._frame.real(0)
        for place, feature in enumerate(self._features):
            low, high = self._low[place], self._high[place]
            width = high - low
            if feature.is_relative:
                width = width / (low.abs().clamp_max(high.abs()) * HARMLESS_SHARE)
            worst = width.clamp_min(worst)  # One that stays at 0 or at infinity gives a NaN.
        return worst
