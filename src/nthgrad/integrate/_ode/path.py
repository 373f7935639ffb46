"""Stepping through an equation from one switch to the next.

Within a *segment* every switch is held in its region, so the steps see a smooth function. After
each step, the switches are read along its interpolant. If one has left its region, the step is
cut short there, and a new segment begins.

A first derivative needs the jumps, and a higher one the kinks too. Other switches are *optional*.
Following them costs time, but a step's error estimate can miss them by far. So the solution itself
follows a modest number of jumps, and a first derivative does the same for kinks.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._implicit.switch_rules import JUMP, KINK
from nthgrad._implicit.switches import Site
from nthgrad._solvers.crossings import Array
from nthgrad._solvers.ode.method import System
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
_FEW = 3  # Crossings that show whether a comparison only makes a kink, as a table lookup may.
_MARGIN = 0.005  # Of a step: half the length of the one that crosses a switch.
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
    matters: bool = False  # Whether one had a term in the derivative.
    jumps: bool = False  # Whether fcn jumped at one of the first few.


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
        if batch.equation.source.has_switches(smoothest := self._smoothest(order)):
            self._sensor = Sensor(batch, smoothest, lambda s: s.size > _WIDE and not self._needs(s))

    def is_free_of_switches(self, order: int) -> bool:
        """Whether the finished solve shows that a derivative of this order meets none."""
        smoothest, sensor = self._smoothest(order), self._sensor
        if len(self.segments) > 1 or not self._batch.equation.source.has_switches(smoothest):
            return len(self.segments) <= 1
        return bool(sensor and sensor.layout.smoothest >= smoothest and not sensor.ignored)

    def steps(self, first: float, end: float) -> Iterator[Step]:
        sensor, sign = self._sensor, self._stepper.stepping.sign
        s, y, self._span = first, self._batch.y0.flatten(), (first, end)
        while s < end:
            codes = hold = transfer = None
            if sensor:
                codes = sensor.read(np.array([sign * s]), y[None], None)[0][0]
                hold = None if sensor.has_nothing_to_read else sensor.hold(codes)
            record = self._recorder() if self._recorder else None
            try:
                for step, transfer in self._segment(s, y, codes, hold):
                    if record is not None:
                        record.add(step)
                    s, y = step.stop, step.after + transfer.change if transfer else step.after
                    yield step
            finally:
                self.segments.append(Segment(hold, record.tensors() if record else [], transfer, s))

    def _smoothest(self, order: int) -> int:
        """A mean error is asked for speed, and so does without optional kinks."""
        return KINK if order > self._stepper.stepping.tolerance.is_rms else JUMP

    def _needs(self, site: Site) -> bool:
        return site.smoothness < self._order

    def _segment(
        self, s: float, y: Tensor, codes: Array, hold: Hold | None
    ) -> Iterator[tuple[Step, Transfer | None]]:
        """Yield the steps up to the next crossing, and with the last one its transfer."""
        stepper, start, end = self._stepper, s, self._span[1]
        targets, system = [end], self._batch.system(None)
        if hold:
            # Holding is slow, and changes nothing until a switch is near.
            system = _either(
                lambda: stepper.is_retrying or len(targets) > 1 or s == start,
                self._batch.system(hold),
                system,
            )
        while targets:
            for step in stepper.march(system, s, targets[-1], y):
                if hold and self._sensor and step.start < self.horizon:
                    curve = Curve(step, stepper.stepping, self._batch.equation.source.epsilon)
                    bracket = self._sensor.first_crossing(curve, codes)
                    if bracket and bracket[0] < self.horizon:
                        margin = _MARGIN * curve.length
                        if len(targets) > 1 or margin < 100 * curve.instant:
                            yield self._cut(curve, codes, bracket)
                            return
                        # A held kink is still not smooth. Come close, and cross in a short step.
                        targets += min(bracket[1] + margin, end), bracket[0] - margin
                        targets = targets if targets[-1] > s + margin else targets[:-1]
                        break
                yield step, None
                s, y = step.stop, step.after
            else:
                targets = [target for target in targets if target > s]

    def _cut(
        self, curve: Curve, codes: Array, bracket: tuple[float, float]
    ) -> tuple[Step, Transfer | None]:
        sensor, method, (first, end) = self._sensor, self._stepper.method, self._span
        assert sensor is not None
        crossing = Crossing(self._batch, sensor, curve, codes, bracket, end)
        spans = sensor.layout.columns.spans
        # An optional kink can set off a jump, as in `relu(x) > 0`. A solution that starts on a
        # switch has the derivatives of the side that it moves into.
        has_terms = any(map(self._needs, spans)) and first + curve.instant < crossing.left
        has_terms = has_terms and crossing.past < end and crossing.moving.any()
        sites = [site for site, span in spans.items() if crossing.changed[:, span].any()]
        is_known = all(self._tallies[site].matters for site in sites)
        matters = has_terms and (is_known or crossing.jumps(self._order, crossing.moving))
        for site in sites:
            self._count(site, crossing.changed[:, spans[site]], crossing, bool(matters), curve)
        is_stiff = isinstance(method, Radau) and self._order > 1
        if has_terms and crossing.is_clean(is_stiff):
            return curve.until(crossing.past), crossing.transfer(method)
        if has_terms and crossing.jumps(self._order, crossing.moving):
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
        if tally.stops <= _FEW and site.smoothness == JUMP:
            tally.jumps = tally.jumps or crossing.jumps(1, changed)
        is_needed, is_idle = self._needs(site) and not is_wide, False
        if tally.stops in (_FEW, _MOST_OPTIONAL):
            t = self._batch.time(curve.stepping.sign * crossing.past)
            if not (self._order and self._sensor.moves(site, t, curve.at(crossing.past))):
                is_needed, is_idle = False, not tally.jumps
        if chatters or is_idle or tally.stops * scale >= (_MOST if is_needed else _MOST_OPTIONAL):
            self._sensor.ignored.add(site)

    def _stall(self, crossing: Crossing, reason: str) -> Stalled:
        time = self._stepper.stepping.sign * crossing.left
        return Stalled(time, self._stepper.steps, math.inf, f"{reason} {_WAY_OUT}")


def _either(is_first: Callable[[], bool], first: System, second: System) -> System:
    def field(t: float, y: Tensor) -> Tensor:
        return (first if is_first() else second).field(t, y)

    def fields(times: Sequence[float], states: Tensor) -> Tensor:
        if second.fields and not is_first():
            return second.fields(times, states)
        return torch.stack([*map(field, times, states)])

    return System(field, first.jacobian, fields)
