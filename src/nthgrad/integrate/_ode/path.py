"""Stepping through an equation from one switch to the next.

Within a *segment* every switch is held in its region, so the steps see a smooth function. After
each step, the switches are read along its interpolant. If one has left its region, the step is
cut short there, and a new segment begins.

A derivative of order k needs the switches whose k-th derivative would jump: comparisons for the
first, and kinks too from the second on. The solution itself needs none, but is more accurate and
notices short pulses if it follows comparisons.
"""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nthgrad._implicit.switch_rules import JUMP, KINK
from nthgrad._implicit.switches import Site
from nthgrad._solvers.crossings import Array
from nthgrad._solvers.ode.radau import Radau
from nthgrad._solvers.ode.stepper import Stalled, Step, Stepper, Stepping
from nthgrad._solvers.ode.trajectory import Recorder
from nthgrad.integrate._ode.approach import Curve
from nthgrad.integrate._ode.batch import Batch, Hold
from nthgrad.integrate._ode.crossing import Crossing, Transfer
from nthgrad.integrate._ode.sensor import Sensor

_MOST = 1000  # Crossings of one operation that a derivative follows, for each entry.
_MOST_OPTIONAL = 100  # Those followed where no term depends on them.
_WIDE = 64  # An operation with more switches is judged early, from the rate of its first crossings.
_SAMPLE = 16
_RETURNS = 4  # A switch that turns back at once so many times is chattering.

_WAY_OUT = (
    "Make fcn smooth there, or pass derivatives='steps' to differentiate the steps themselves, "
    "without the movement of switches."
)


class Segment(NamedTuple):
    hold: Hold | None
    record: list[Tensor]
    transfer: Transfer | None  # At its end.
    stop: float


@dataclass
class _Tally:
    """The crossings of one site."""

    stops: int = 0
    counts: Array = 0  # For each entry.
    latest: Array = -math.inf  # The progress at each switch's last.
    returns: Array = 0
    matters: bool = False


def smoothest_for(order: int) -> int:
    return KINK if order > 1 else JUMP


class Path:
    """One solve. `order` is that of the derivative that it is for, or 0."""

    def __init__(
        self, batch: Batch, stepping: Stepping, order: int, recorder: Recorder | None = None
    ) -> None:
        self.segments: list[Segment] = []
        self.horizon = math.inf  # Beyond this progress, switches stay as they are.
        self._batch, self._order, self._recorder = batch, order, recorder
        self._stepper = Stepper(stepping, batch.y0.flatten())
        self._tallies: dict[Site, _Tally] = collections.defaultdict(_Tally)
        self._sensor = None
        if batch.equation.source.has_switches(smoothest_for(order)):
            self._sensor = Sensor(batch, smoothest_for(order))
            self._sensor.widest = math.inf if order else _WIDE

    def is_free_of_switches(self, order: int) -> bool:
        """Whether the finished solve shows that a derivative of this order meets none."""
        smoothest, sensor = smoothest_for(order), self._sensor
        if len(self.segments) > 1 or not self._batch.equation.source.has_switches(smoothest):
            return len(self.segments) <= 1
        return bool(sensor and sensor.layout.smoothest >= smoothest and not sensor.ignored)

    def steps(self, first: float, end: float) -> Iterator[Step]:
        batch, stepper, sensor = self._batch, self._stepper, self._sensor
        s, y, self._span = first, batch.y0.flatten(), (first, end)
        while s < end:
            codes = hold = transfer = None
            if sensor:
                codes = sensor.read(np.array([stepper.stepping.sign * s]), y[None], None)[0][0]
                hold = None if sensor.has_nothing_to_read else sensor.hold(codes)
            record = self._recorder() if self._recorder else None
            try:
                for step in stepper.march(batch.system(hold), s, end, y):
                    found = self._cut(step, codes, hold) if hold else None
                    step, transfer = found or (step, None)
                    if record is not None:
                        record.add(step)
                    s, y = step.stop, step.after
                    yield step
                    if found:
                        break
            finally:
                self.segments.append(Segment(hold, record.tensors() if record else [], transfer, s))
            y = y + transfer.change if transfer else y

    def _cut(self, step: Step, codes: Array, hold: Hold) -> tuple[Step, Transfer | None] | None:
        batch, sensor, stepper = self._batch, self._sensor, self._stepper
        assert sensor is not None
        curve = Curve(step, stepper.stepping, batch.equation.source.epsilon)
        bracket = sensor.first_crossing(curve, codes, hold) if step.start < self.horizon else None
        if bracket is None or bracket[0] >= self.horizon:
            return None
        first, end = self._span
        crossing = Crossing(batch, sensor, curve, codes, bracket, end)
        # A solution that starts on a switch has the derivatives of the side that it moves into.
        has_terms = self._order and crossing.left > first + curve.instant and crossing.past < end
        has_terms = has_terms and crossing.moving.any()
        sites = {
            site: crossing.changed[:, span]
            for site, span in sensor.layout.columns.spans.items()
            if crossing.changed[:, span].any()
        }
        is_known = all(self._tallies[site].matters for site in sites)
        matters = bool(has_terms and (is_known or crossing.matters(self._order)))
        for site, changed in sites.items():
            self._count(site, changed, crossing, matters, curve)
        is_stiff = isinstance(stepper.method, Radau) and self._order > 1
        if has_terms and crossing.is_clean(stepper.method if is_stiff else None):
            return curve.until(crossing.past), crossing.transfer(stepper.method)
        if has_terms and crossing.matters(self._order):
            reason = "the solution grazes a switch in fcn"
            if is_stiff:
                reason += ", or one depends on a stiff component"
            raise self._stall(crossing, f"{reason}, so this derivative of its time is unknown.")
        return curve.until(crossing.past), None

    def _count(
        self, site: Site, changed: Array, crossing: Crossing, matters: bool, curve: Curve
    ) -> None:
        """Note a crossing. If the site has too many, stop following it or else raise."""
        assert self._sensor is not None
        tally, (first, end) = self._tallies[site], self._span
        is_soon = crossing.left - tally.latest <= 32 * (crossing.past - crossing.left)
        tally.returns = tally.returns + (changed & is_soon)
        tally.latest = np.where(changed, crossing.past, tally.latest)
        tally.stops, tally.counts = tally.stops + 1, tally.counts + changed.any(-1)
        tally.matters |= matters
        chatters, is_wide = tally.returns.max() >= _RETURNS, site.size > _WIDE
        scale = (end - first) / (crossing.past - first) if is_wide and tally.stops >= _SAMPLE else 1
        if tally.matters:
            if chatters:
                reason = "the solution chatters: both sides of a switch in fcn push it back."
                raise self._stall(crossing, reason)
            if tally.counts.max() * scale > _MOST * (1 + is_wide):
                reason = "this derivative needs each crossing of a jump or kink in fcn, and"
                raise self._stall(crossing, f"{reason} there would be over {_MOST:,}.")
            return
        most = _MOST if self._order and not is_wide else _MOST_OPTIONAL
        if self._order and tally.stops == _MOST_OPTIONAL:
            t = self._batch.time(curve.stepping.sign * crossing.past)
            most = most if self._sensor.moves(site, t, curve.at(crossing.past)) else 0
        if chatters or tally.stops * scale >= most:
            self._sensor.ignored.add(site)

    def _stall(self, crossing: Crossing, reason: str) -> Stalled:
        time = self._stepper.stepping.sign * crossing.left
        return Stalled(time, self._stepper.steps, math.inf, f"{reason} {_WAY_OUT}")
