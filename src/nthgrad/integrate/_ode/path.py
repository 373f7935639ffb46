"""Stepping through an equation from one switch to the next.

Within a *segment* every switch is held in its region, so the steps see a smooth function. After
each step, the switches are read along its interpolant. If one has left its region, the step is
cut short there, and a new segment begins.

A first derivative needs the jumps, and a higher one the kinks too. Other switches are *optional*.
Following them costs time, but a step's error estimate can miss them by far. So the solution itself
follows a modest number of jumps, and a first derivative does the same for kinks.
"""

import math
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._switches.crossings import Array
from nthgrad._switches.reading import Site
from nthgrad._switches.rules import JUMP, KINK
from nthgrad.integrate._ode.approach import Curve
from nthgrad.integrate._ode.audit import Audit
from nthgrad.integrate._ode.batch import Batch, Hold
from nthgrad.integrate._ode.crossing import Crossing, Transfer
from nthgrad.integrate._ode.ledger import CHATTER, CannotFollow, Ledger
from nthgrad.integrate._ode.sensor import Sensor
from nthgrad.integrate._ode.stepping.method import Stalled, System
from nthgrad.integrate._ode.stepping.radau import Radau
from nthgrad.integrate._ode.stepping.stepper import Step, Stepper, Stepping
from nthgrad.integrate._ode.stepping.trajectory import Recorder

_AT_ONCE, _NUMBERS_AT_ONCE = 16, 4096  # Steps to read together, and their states' size.
_MARGIN = 0.005  # Of a step: half the length of the one that crosses a switch.
# The error estimate is the gap between two formulas. Both miss a kink alike, so it is far too low.
_KINK_CAUTION = 30

_SMOOTH_IT = "Make fcn smooth there, as tanh(v / width) is for sign(v), or loosen the tolerance."
_WAY_OUT = (
    "Make fcn smooth there, or pass derivatives='steps' to differentiate the steps themselves, "
    "without the movement of switches."
)


class Segment(NamedTuple):
    hold: Hold | None
    record: list[Tensor]
    transfer: Transfer | None  # At its end.
    stop: float


class Path:
    """One solve over a span of progress. `order` is that of the derivative that it is for, or 0."""

    def __init__(
        self,
        batch: Batch,
        stepping: Stepping,
        span: tuple[float, float],
        fixed: Set[Site],
        order: int = 0,
        recorder: Recorder | None = None,
        follows: bool = True,
        is_doubtful: bool = False,
    ) -> None:
        """With `is_doubtful`, any step may hide a front that is too low to make it fail."""
        self.segments: list[Segment] = []
        self.has_hidden_jump = False
        self.horizon = math.inf  # Beyond this progress, switches stay as they are.
        self.ledger = Ledger(order, span)
        self._batch, self._span, self._order, self._recorder = batch, span, order, recorder
        self._is_rms = stepping.tolerance.is_rms
        kinds = self._kinds(order) if follows else set()
        self._is_audited = bool(order or recorder)
        self._stepper = Stepper(stepping, batch.y0.flatten())
        self._sensor = Sensor(batch, max(kinds), self.ledger.is_too_wide, fixed) if kinds else None
        self._is_doubtful, self._has_suspects = is_doubtful, False

    def is_free_of_switches(self, order: int) -> bool:
        """Whether the finished solve shows that a derivative of this order meets none."""
        kinds, sensor = self._kinds(order), self._sensor
        # The audit has looked for jumps, and a second derivative needs the kinks too.
        if self.has_hidden_jump or (self._has_suspects and order > 1):
            return False
        if len(self.segments) > 1 or not kinds:
            return len(self.segments) <= 1
        return bool(
            sensor
            and sensor.layout.smoothest >= max(kinds)
            and not (sensor.ignored or sensor.fixed)
        )

    def steps(self) -> Iterator[Step]:
        sensor, sign = self._sensor, self._stepper.stepping.sign
        (s, end), y = self._span, self._batch.y0.flatten()
        while s < end:
            codes = hold = transfer = None
            if sensor:
                codes = sensor.read(np.array([sign * s]), y[None], None)[0][0]
                hold = None if sensor.has_nothing_to_read else sensor.hold(codes)
            self._stepper.caution = self._stepper.caution._replace(factor=self._caution())
            record = self._recorder() if self._recorder else None
            audit = Audit(self._batch, self._order, sign, self._span[0], hold)
            try:
                for step, transfer in self._segment(s, y, codes, hold):
                    if record is not None:
                        record.add(step)
                    if self._is_suspect(step):
                        self._has_suspects = True
                        allowed = self._stepper.stepping.tolerance.allowed(y.abs())
                        caution = step.caution._replace(steps=0).at(step.start)
                        audit.add(step, allowed / caution)
                    s, y = step.stop, step.after + transfer.change if transfer else step.after
                    yield step
                    self._heed(audit)
                audit.finish()
                self._heed(audit)
            finally:
                self.segments.append(Segment(hold, record.tensors() if record else [], transfer, s))

    def _caution(self) -> float:
        """Return by how much to tighten the tolerance where a step has failed badly.

        Across sigmoid(y / 1e-6), an error of 1e-7 is nothing to the value. But the Jacobian lives
        within that width, so a derivative needs y to a small share of it.
        """
        source, sensor = self._batch.equation.source, self._sensor
        if KINK in source.switches() and not (sensor and sensor.layout.smoothest >= KINK):
            return 1 if self._is_rms else _KINK_CAUTION
        # A failure may also be one of very many switches that are left to the error control.
        is_smooth = not (source.habits().is_doubtful or (sensor and sensor.ignored))
        return source.epsilon ** (-1 / 3) if self._is_audited and is_smooth else 1

    def _is_suspect(self, step: Step) -> bool:
        if not self._is_audited or self.has_hidden_jump:
            return False
        is_doubtful = self._is_doubtful or self._batch.equation.source.habits().is_doubtful
        return is_doubtful or self._stepper.has_struggled(step)

    def _heed(self, audit: Audit) -> None:
        """A solve for a value only notes a jump, so that its gradient solves again."""
        self.has_hidden_jump |= audit.time is not None
        if audit.time is not None and self._order:
            reason = (
                "fcn has a jump or kink there that moves in a way that autograd cannot follow, so "
                "this derivative would miss its term. Write it with a comparison of tensors, or "
                "stop there with solve_event."
            )
            raise Stalled(audit.time, self._stepper.steps, math.inf, reason)

    def _kinds(self, order: int) -> set[int]:
        """Return the kinds of switch to follow. A mean error is for speed: no optional kinks."""
        wanted = {JUMP, KINK} if order > self._is_rms else {JUMP}
        return wanted & self._batch.equation.source.switches()

    def _segment(
        self, s: float, y: Tensor, codes: Array, hold: Hold | None
    ) -> Iterator[tuple[Step, Transfer | None]]:
        """Yield the steps up to the next crossing, and with the last one its transfer."""
        stepper, start, end = self._stepper, s, self._span[1]
        targets, plain = [end], self._batch.system(None)
        if hold is None:
            yield from ((step, None) for step in stepper.march(plain, s, end, y))
            return

        def is_near() -> bool:
            # A rejected step hints at a switch.
            return stepper.is_retrying or len(targets) > 1 or s == start

        # Holding is slow, and changes nothing until a switch is near.
        system = _either(is_near, self._batch.system(hold), plain)
        while targets:
            steps = stepper.march(system, s, targets[-1], y)
            for curve, bracket in self._scanned(steps, codes, is_near):
                if bracket and bracket[0] < self.horizon:
                    stepper.stepping.tolerance.retract()
                    margin = min(_MARGIN * curve.length, bracket[0] - s)
                    if len(targets) > 1 or margin < 100 * curve.instant:
                        yield self._cut(curve, codes, bracket)
                        return
                    # Even a held kink is not smooth. Come close, and cross in a short step.
                    targets += min(bracket[1] + margin, end), bracket[0] - margin
                    targets = targets if targets[-1] > s + margin else targets[:-1]
                    break
                yield curve.step, None
                s, y = curve.step.stop, curve.step.after
            else:
                targets = [target for target in targets if target > s]

    def _scanned(
        self, steps: Iterator[Step], codes: Array, is_near: Callable[[], bool]
    ) -> Iterator[tuple[Curve, tuple[float, float] | None]]:
        """Yield each step with its first crossing. While there are none, read several at once."""
        assert self._sensor is not None
        count, most = 1, min(_AT_ONCE, _NUMBERS_AT_ONCE // self._batch.y0.numel())
        curves: list[Curve] = []
        stall = None
        try:
            for step in steps:
                curves.append(
                    Curve(step, self._stepper.stepping, self._batch.equation.source.epsilon)
                )
                if len(curves) >= min(count, most) or is_near():
                    yield from zip(curves, self._sensor.crossings(curves, codes), strict=True)
                    curves, count = [], count + 1
        except Stalled as error:  # It may lie beyond a crossing, and so not be real.
            stall = error
        if curves:
            yield from zip(curves, self._sensor.crossings(curves, codes), strict=True)
        if stall:
            raise stall

    def _cut(
        self, curve: Curve, codes: Array, bracket: tuple[float, float]
    ) -> tuple[Step, Transfer | None]:
        sensor, method, (first, end) = self._sensor, self._stepper.method, self._span
        assert sensor is not None
        bracket = sensor.sharpened(curve, codes, bracket)
        crossing = Crossing(self._batch, sensor, curve, codes, bracket, end)
        # An optional kink can set off a jump, as in `relu(x) > 0`. A solution that starts on a
        # switch has the derivatives of the side that it moves into.
        has_terms = any(map(self.ledger.needs, sensor.layout.columns.spans))
        has_terms = has_terms and first + curve.lead < crossing.left and crossing.past < end
        has_terms = has_terms and bool(crossing.moving.any())
        is_stiff = isinstance(method, Radau) and self._order > 1
        try:
            sensor.ignored.update(self.ledger.note(crossing, has_terms))
            if self.ledger.has_chattered:
                self._stepper.advice = f"Earlier, {CHATTER} {_SMOOTH_IT}"
            if has_terms and crossing.is_clean(is_stiff):
                return curve.until(crossing.past), crossing.transfer(method)
            is_steep = curve.lead < curve.instant
            if has_terms and (is_steep or crossing.jumps(self._order, crossing.moving)):
                other = ", or one depends on a stiff component" if is_stiff else ""
                raise CannotFollow(
                    f"the solution grazes a switch in fcn{other}, so this derivative of its time "
                    "is unknown."
                )
        except CannotFollow as reason:
            time = curve.stepping.sign * crossing.left
            raise Stalled(time, self._stepper.steps, math.inf, f"{reason} {_WAY_OUT}") from None
        return curve.until(crossing.past), None


def _either(is_first: Callable[[], bool], first: System, second: System) -> System:
    def field(t: float, y: Tensor) -> Tensor:
        return (first if is_first() else second).field(t, y)

    def fields(times: Sequence[float], states: Tensor) -> Tensor:
        if second.fields and not is_first():
            return second.fields(times, states)
        return torch.stack([*map(field, times, states)])

    return System(field, first.jacobian, fields)
