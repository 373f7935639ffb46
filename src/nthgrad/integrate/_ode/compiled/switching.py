"""Passing a switch in a kernel: the next modes, the derivatives' jumps, and the next stop."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nthgrad._compiled.frame import Array
from nthgrad._compiled.scope import Scope
from nthgrad._graphs.scalars import Scalar
from nthgrad._graphs.slopes import EPSILON, jacobian, noise
from nthgrad._jit.llvm.values import Value
from nthgrad._jit.numbers import total
from nthgrad.integrate._ode.compiled.floors import Floors
from nthgrad.integrate._ode.compiled.system import Switch, System

_ROUNDINGS = 4  # A margin that is within so many of zero is being met.
_START_ROUNDINGS = 16  # The same for an event at the start.
_MOST_LEAD = 1e-3  # Of the first step.
_VAGUE = 100  # Times the accuracy: the share of the time so far by which a switch may be uncertain.


class Place(NamedTuple):
    """Where some lanes have stopped."""

    t: Value
    sign: Value  # Of the direction of time.
    lanes: Value
    is_first: Value
    h: Value
    elapsed: Value
    instant: Value  # How far to look ahead for a mode, which rounding decides at the switch itself.
    lead: Value  # The same for an event at the start, which does not count.
    roundoff: Value  # Of the caller's dtype.


class Passage(NamedTuple):
    is_moving: Value  # Whether the switch's time has derivatives.
    rises: Value  # Whether an event has come, from below
    falls: Value  # or from above.


class Switching:
    def __init__(self, scope: Scope, system: System, y: Array, floors: Floors) -> None:
        self._frame, self._system, self._y, self._floors = scope.frame, system, y, floors
        self.modes = scope.frame.array(len(system.modes), True).compute(lambda _: 0)
        self.scope = scope.given(system.modes, self.modes)
        # At a switch whose time τ moves: the derivatives of τ, and of y(τ).
        self.times, self.totals = (
            scope.frame.array(len(system.partials)),
            scope.frame.array(y.count),
        )

    def at(self, t: Value) -> Scope:
        return self.scope.given([self._system.t], [t]).given(self._system.states, self._y)

    def begin(self, t: Value) -> None:
        for place, switch in enumerate(self._system.switches):
            self.modes[place] = self.at(t).one(switch.test)

    def cross(self, place: Place) -> Passage:
        """Go from the modes before this place to those after it."""
        frame, system, here = self._frame, self._system, self.at(place.t)
        near, delay, lead = self._nearness(here, place)
        marks = [frame.real(1).where(near[gap], 0) for gap in system.moving]
        here, is_moving = here.given(system.marks, marks), total([frame.real(0), *marks]) > 0
        if marks:
            self._require_clean(here, place, near, is_moving)
            times, totals = system.leaving()
            self.times.fill(here.each(times))
            self.totals.fill(here.each(totals))
        field = here(system.field) if not all(each.is_timed for each in system.switches) else []

        def ahead(time: Value) -> Scope:
            time = time * place.sign
            moved = [self._y[i] + slope * time for i, slope in enumerate(field)]
            return self.scope.given([system.t, *system.y], [place.t + time, *moved])

        timed = self.scope.given([system.t], [place.t + place.sign * delay])
        watched, events = (ahead(time) if field else timed for time in (place.instant, lead))
        rises = falls = frame.mask(False)
        for number, switch in enumerate(system.switches):
            scope = timed if switch.is_timed else events if switch.is_event else watched
            scope = scope if switch.margins else here
            old, new = self.modes[number], scope.one(switch.test)
            self.modes.put(number, new, place.lanes)
            if switch.is_event:
                counts = place.lanes & ~place.is_first
                rises, falls = rises | (counts & (new > old)), falls | (counts & (new < old))
                frame.unsure.add(
                    counts & new.ne(old) & ~(near[switch.gap] & (place.elapsed > place.lead))
                )
        return Passage(is_moving & place.lanes, rises, falls)

    def _nearness(self, here: Scope, place: Place) -> tuple[dict[Scalar, Value], Value, Value]:
        """Mark the gaps that are being met, and say how far ahead to read timers and events."""
        frame, system = self._frame, self._system
        near = dict.fromkeys(system.gaps, frame.mask(False))
        delay, lead = frame.real(0), place.lead
        pairs = [(switch, margin) for switch in system.switches for margin in switch.margins]
        margins = [margin for _, margin in pairs]
        nodes = [*margins, *system.along(margins), *noise(margins, [system.t, *system.y])]
        values = here(nodes)
        for number, (switch, _) in enumerate(pairs):
            margin, rate, error = values[number :: len(pairs)]
            size, rate = margin.abs(), rate.abs()
            if switch.is_timed:
                is_near = (size <= error * _ROUNDINGS) & (rate > 0) & (size < math.inf)
                time = (error * (2 * _ROUNDINGS) / rate).clamp_min(1e-300)
                delay = time.where(is_near, 0).clamp_min(delay)
            else:
                is_near = size <= error * _ROUNDINGS + rate * place.instant * 2
                # Looking ahead would pass over what lies between two switches so close together.
                is_ahead = (
                    is_near & (margin > error * _ROUNDINGS) & ~(place.is_first & switch.is_event)
                )
                frame.unsure.add(place.lanes & is_ahead)
            if switch.is_event:
                error = error * place.roundoff * (_START_ROUNDINGS / EPSILON)
                time = (error * 2 / rate).clamp_max(place.h * _MOST_LEAD)
                lead = time.where(size <= error, 0).clamp_min(lead)
                is_near = is_near & ~place.is_first
            near[switch.gap] = near[switch.gap] | is_near
        longest = (place.h * self._floors.accuracy).clamp_min(place.instant)
        frame.unsure.add(place.lanes & ~(delay <= longest))
        return near, delay, lead.where(place.is_first, place.instant)

    def _require_clean(
        self, here: Scope, place: Place, near: dict[Scalar, Value], is_moving: Value
    ) -> None:
        """A time that the states' errors leave open has no reliable value or derivative."""
        frame, system = self._frame, self._system
        (rate,), (slopes,) = system.along([system.met]), jacobian([system.met], system.y)
        speed, *sizes = (value.abs() for value in here([rate, *slopes]))
        sway = total([x * self._floors.allowed(i, self._y[i].abs()) for i, x in enumerate(sizes)])
        is_clean = sway < speed * place.elapsed * self._floors.accuracy * _VAGUE
        if system.has_jumps:
            count = total([frame.real(1).where(mask, 0) for mask in near.values()])
            is_clean = is_clean & (count <= 1)
        frame.unsure.add(place.lanes & is_moving & ~is_clean)

    def jump(self, t: Value, lanes: Value) -> None:
        """Set the derivatives after a switch, from `times` and `totals`."""
        system, size = self._system, len(self._system.y)
        symbols, added = system.entering()
        scope = self.scope.given(symbols, self.times).given([system.t], [t])
        values = scope.given(system.states, self._y).each(added[size:])
        for index, value in enumerate(values, size):
            self._y.put(index, self.totals[index] - value, lanes)

    def distance(self, t: Value, sign: Value) -> Value:
        """Return the time to the next timed switch."""
        margins = _margins([switch for switch in self._system.switches if switch.is_timed])
        values, distance = (
            self.at(t)([*margins, *self._system.along(margins)]),
            self._frame.real(math.inf),
        )
        for margin, rate in zip(values[: len(margins)], values[len(margins) :], strict=True):
            distance = (margin / rate.abs()).where(rate * sign < 0, math.inf).clamp_max(distance)
        return distance

    def watched(self) -> tuple[list[Scalar], list[bool]]:
        """Return the margins that each step must look at, and whether each may rest at zero."""
        switches = [switch for switch in self._system.switches if not switch.is_timed]
        is_value = len(self._system.partials) == 1
        rests = [is_value and not switch.is_event for switch in switches for _ in switch.margins]
        return _margins(switches), rests


def _margins(switches: Sequence[Switch]) -> list[Scalar]:
    return [margin for switch in switches for margin in switch.margins]
