"""Each state's tolerance, in a kernel. `stepping/tolerance.py` explains floors and peaks."""

import math
import sys
from collections.abc import Sequence

from nthgrad._compiled.frame import Array, Frame
from nthgrad._jit.llvm.values import Index, Value
from nthgrad.integrate._ode.stepping import rules

_TINY = 2.0**60 * sys.float_info.min  # The floor of a state that has no size yet.


class Floors:
    """The first states have the floors `atol`, if there are any, and the rest find their own."""

    def __init__(
        self, frame: Frame, y: Array, rtol: Value, share: Value, atol: Sequence[Value]
    ) -> None:
        self._frame, self._y, self._rtol, self._share, self._atol = frame, y, rtol, share, atol
        self.accuracy = rtol.clamp_min(share)
        self._tightened = frame.cell(rtol)
        self._slowest, self._enough = frame.cell(math.inf), frame.cell(1)
        arrays = (frame.array(y.count, y.unrolled) for _ in range(6))
        # The worst error, and the worst share of a sunken state that an error has had.
        self._floors, self._peaks, self._errors, self._worst, self._doubts, self._shares = arrays
        self._shares.compute(lambda _: share).fill([0] * len(atol))

    def begin(self) -> None:
        self._peaks.compute(lambda i: self._y[i].abs())
        self._floors.compute(lambda i: (self._peaks[i] * self._shares[i]).clamp_min(_TINY))
        self._floors.fill(each.clamp_min(_TINY) for each in self._atol)
        for array in (self._errors, self._worst, self._doubts):
            array.compute(lambda _: 0)
        self._slowest.set(math.inf)

    def allowed(self, index: Index, size: Value) -> Value:
        return size * self._tightened.value + self._floors[index]

    def _size(self, index: Index, after: Array) -> Value:
        return after[index].abs().clamp_min(self._y[index].abs())

    def _ratio(self, index: Index, after: Array, error: Array) -> Value:
        size, floor = self._size(index, after), self._floors[index]
        ratio: Value = rules.error_ratio(error[index], size, self._tightened.value, floor)
        return ratio

    def ratio(self, after: Array, error: Array) -> Value:
        """Return the largest error over its tolerance, or NaN if anything is not finite."""
        top, total = self._frame.cell(0), self._frame.cell(0)
        for i in self._y.indices():
            top.set(self._ratio(i, after, error).clamp_min(top.value))
            total.set(total.value + (after[i] + error[i]))
        return top.value + (total.value - total.value)

    def excuse(self, after: Array, error: Array, rejected: Value) -> None:
        """The first step of t⁶ has the same relative error however short it is.

        So where only states with no size have failed, this attempt gives them one.
        """
        floors = self._floors
        lanes = rejected & floors.all(
            lambda i: (
                (self._ratio(i, after, error) <= 1) | ((floors[i] <= _TINY) & error[i].eq(error[i]))
            )
        )
        for i in floors.indices():
            guess = (after[i].abs().clamp_min(error[i].abs()) * self._shares[i]).clamp_min(_TINY)
            floors.put(i, guess, lanes & (floors[i] <= _TINY))

    def passed(self, after: Array, errors: Array, lanes: Value) -> None:
        for i in self._y.indices():
            size, peak = self._size(i, after).where(lanes, 0), self._peaks[i]
            error = errors[i].abs().where(lanes, 0)
            self._errors[i] = error.clamp_min(self._errors[i])
            self._worst[i] = worst = (error / size).where(size < peak, 0).clamp_min(self._worst[i])
            is_amplified = rules.is_amplified(worst, size, self.allowed(i, size))
            self._doubts.put(i, 1, is_amplified)
            self._peaks[i] = size.clamp_min(peak)
            self._floors[i] = (size * self._shares[i]).clamp_min(self._floors[i])

    def look_for_lull(
        self, after: Array, count: int, h: Value, elapsed: Value, lanes: Value
    ) -> None:
        """After `passed`, for the first `count` states. `stepping/lulls.py` says why."""
        top = self._frame.cell(0)
        for i in self._y.indices(count):
            share = (after[i] - self._y[i]).abs() / self._peaks[i].clamp_min(_TINY)
            top.set(share.clamp_min(top.value))
        speed, slowest = top.value / h, self._slowest
        slowest.set(speed, lanes & (speed > 0) & (speed < slowest.value))
        needed = rules.tightness_after_lull(slowest.value, speed, elapsed)
        self._enough.set(needed, lanes & (needed < self._enough.value))

    def is_blurred(self, after: Array, count: int, share: Value) -> Value:
        """Mark the lanes in which a `share` of the latest step moves a first state far too much."""
        lanes = self._frame.cell(False)
        for i in self._y.indices(count):
            size = self._y[i].abs().clamp_min(after[i].abs())
            change = (after[i] - self._y[i]).abs() * share
            lanes.add(rules.is_blurred(change, self.allowed(i, size)))
        return lanes.value

    def tighten(self, lanes: Value) -> Value:
        """Lower the tolerance of those `lanes` in which a lull calls for it, and mark them."""
        lanes = lanes & (self._tightened.value > self._rtol * self._enough.value)
        self._tightened.set(self._tightened.value * rules.TIGHTER, lanes)
        self._shares.compute(lambda i: self._shares[i] * rules.TIGHTER, lanes)
        return lanes

    def agree(self, index: Index, old: Value, new: Value) -> Value:
        bound: Value = rules.agreement(new.abs(), self._peaks[index], self._rtol, self._share)
        return (new - old).abs() <= bound

    def deepen(self) -> tuple[Value, Value]:
        """Lower the floors that were too high. Mark the lanes with wild guesses, and doubts."""
        loose, doubted = self._frame.cell(False), self._frame.cell(False)
        for i in self._y.indices():
            share, error = self._shares[i], self._errors[i]
            is_loose = (
                rules.is_loose(error, self._peaks[i], self.accuracy) & (error > _TINY) & (share > 0)
            )
            is_doubted = (self._doubts[i] > 0) & (share > 0)
            depth = share / self._share
            self._shares.put(i, share * depth * rules.DEEPER, is_loose | is_doubted)
            loose.add(is_loose)
            doubted.add(is_doubted)
        return loose.value, doubted.value
