"""The loop of an ODE's kernel. Progress is s = sign · t, as on tensors."""

import math
from collections.abc import Callable, Sequence

from nthgrad._compiled.frame import Array, Frame
from nthgrad._compiled.scope import Scope
from nthgrad._graphs.scalars import Refusal, require_small
from nthgrad._graphs.slopes import EPSILON
from nthgrad._jit.llvm.values import Value
from nthgrad._jit.numbers import F32, F64, I32
from nthgrad.integrate._features.brackets import BROAD
from nthgrad.integrate._ode.compiled import crossings
from nthgrad.integrate._ode.compiled.features import may_be_narrow, may_have_pole
from nthgrad.integrate._ode.compiled.floors import Floors
from nthgrad.integrate._ode.compiled.methods import Explicit, Method
from nthgrad.integrate._ode.compiled.outputs import Goal, Outputs
from nthgrad.integrate._ode.compiled.radau import Radau
from nthgrad.integrate._ode.compiled.switching import Place, Switching
from nthgrad.integrate._ode.compiled.system import System
from nthgrad.integrate._ode.stepping import rules
from nthgrad.integrate._ode.stepping.tableaus import ADAPTIVE

_MOST_STATES = 1024
_FEW_STATES = 12  # These are kept in registers.
_SOLVES = 4
# A step's stages are at most half of it apart, so these see what lasts a thousandth of the span.
_SCANNED_STEPS = 512
_EARLY_STEP, _EARLIEST = 0.1, 1e-10  # Near the start: shares of the time so far, and of the span.
_CAUTION = 0.8  # The share of a harmless step that is taken.
_MOST_IDLE = 8  # Crossings in a row that take no time. Then the solution slides along a switch.
_ONE = 0x3F800000 - 0x60000  # The bits of float32's 1, less what centres `_rough_power`'s error.


def _rough_power(x: Value, exponent: float) -> Value:
    """Return x to a power, within 4%. As an integer, a float's bits are nearly its logarithm."""
    logarithm = (x.clamp_max(1e30).to(F32).view(I32) - _ONE).to(F32)
    return ((logarithm * exponent).to(I32) + _ONE).view(F32).to(F64)


def states_of(frame: Frame, system: System, may_unroll: bool = True) -> Array:
    require_small(count := len(system.states), _MOST_STATES)
    return frame.array(count, may_unroll and count <= _FEW_STATES)


class March:
    """`setting` gives the options, by the names that they have in `calls.py`."""

    def __init__(
        self,
        scope: Scope,
        system: System,
        method: str,
        setting: Callable[[str], Value],
        atol: Sequence[Value],
        goal: Goal,
    ) -> None:
        frame, is_explicit = scope.frame, method in ADAPTIVE
        if system.has_jumps and system.moving and not is_explicit:
            raise Refusal("a stiff equation's slope is too inexact at a switch that moves")
        self._frame, self._system, self._setting, self._goal = frame, system, setting, goal
        varying = [system.t, *system.states, *system.modes]
        watched = [*system.gaps, *(feature.u for feature in system.features)]
        scope = scope.hoisted([*system.slopes, *watched], varying)
        self._y = y = states_of(frame, system, is_explicit)
        self._floors = floors = Floors(frame, y, setting("rtol"), setting("share"), atol)
        self._switching = Switching(scope, system, y, floors)
        shared = self._switching.scope, system, y
        self._method: Method = (
            Explicit(ADAPTIVE[method], *shared) if is_explicit else Radau(floors, *shared)
        )
        self._scope, self._t0 = scope, scope.one(system.first_times[0])
        self._sign = frame.real(1).where(goal.end >= self._t0, -1)
        self._first, self._end = self._sign * self._t0, self._sign * goal.end
        self._span = self._end - self._first
        given = setting("max_step").clamp_max(self._span)
        self._longest = given.where(setting("max_step") > 0, self._span * rules.LONGEST_STEP)

    def write(self) -> None:
        """Solve, and again with a lower tolerance for as long as it turns out too high."""
        frame = self._frame
        is_resolved = self._first.abs() * self._setting("coarseness") < self._span
        frame.unsure.add(~(is_resolved & (self._span < math.inf)))
        pending = frame.cell(~frame.unsure.value)
        with frame.repeat(_SOLVES) as (turn, leave):
            leave(pending.value)
            self._solve(pending.value, turn > 0)
            frame.iterations.set(self._steps.value, pending.value)
            is_loose, is_doubted = self._floors.deepen()
            has_lull = self._floors.tighten(self._setting("minds lulls") > 0)
            is_confirmed = self._outputs.agrees.value & (turn > 0)
            is_open = is_loose | ((is_doubted | has_lull) & ~is_confirmed)
            pending.set(pending.value & is_open & ~frame.unsure.value)
        frame.unsure.add(pending.value)

    def _solve(self, lanes: Value, is_repeat: Value) -> None:
        frame, system, cell = self._frame, self._system, self._frame.cell
        self._y.fill(self._scope.each(system.starts))
        self._floors.begin()
        self._s, self._stop = cell(self._first), cell(self._end)  # The stop is the next switch.
        self._h, self._scale, self._steps, self._idle = cell(0), cell(0), cell(0), cell(0)
        self._harmless = cell(math.inf)  # About the longest step in which no pulse could hide.
        self._live, self._restarts, self._is_retrying = cell(lanes), cell(lanes), cell(False)
        limits = self._first, self._setting("largest"), is_repeat, self._y.unrolled
        self._outputs = Outputs(frame, system, self._goal, self._floors, *limits)
        if not system.switches:
            self._restart(lanes, frame.builder.index(0).eq(0))
        with frame.repeat(is_long=True) as (count, leave):
            if system.switches:
                with frame.if_any(restarts := self._restarts.value):
                    self._restart(restarts, count.eq(0))
                self._live.remove(self._s.value >= self._end)
            self._live.remove(frame.unsure.value)
            leave(self._live.value)
            self._step(self._live.value)
        frame.unsure.add(lanes & (self._outputs.due.value < math.inf))

    def _restart(self, lanes: Value, is_first: Value) -> None:
        frame, system, switching = self._frame, self._system, self._switching
        s = self._s.value
        t, jumps = self._sign * s, frame.mask(False)
        with frame.builder.when(is_first):
            switching.begin(t)
            self._choose_first_step(switching.at(t)(system.field))
        if system.switches:
            jumps = self._cross(lanes, frame.mask(True) & is_first)
        if system.has_jumps:
            with frame.builder.when(is_first):
                switching.times.fill(self._scope.each(system.first_times))
                for index in self._y.indices():
                    switching.totals[index] = self._y[index]
            with frame.if_any(jumps := jumps | (lanes & is_first)):
                switching.jump(t, jumps)
        self._method.start(t, lanes)
        stop = s + switching.distance(t, self._sign)
        self._stop.set(stop.clamp_max(self._end), lanes)
        frame.unsure.add(lanes & self._live.value & ~(stop > s))

    def _choose_first_step(self, slopes: Sequence[Value]) -> None:
        size = rate = self._frame.real(0)
        for index, slope in enumerate(slopes):
            size, rate = self._y[index].abs().clamp_min(size), slope.abs().clamp_min(rate)
        share = _rough_power(self._floors.accuracy, 1 / self._method.error_power)
        is_event = self._goal.times is None
        h = rules.first_step(size, rate, share, self._longest, is_event)
        self._scale.set(h if is_event else self._longest)
        self._h.set(h.clamp_min(self._first.abs() * (1024 * EPSILON)))

    def _instant(self) -> Value:
        instant: Value = rules.least_lead(self._s.value, self._h.value, EPSILON)
        return instant

    def _cross(self, lanes: Value, is_first: Value) -> Value:
        """Return the lanes whose derivatives jump. An event's are delivered instead."""
        frame, switching, s, h = self._frame, self._switching, self._s.value, self._h.value
        roundoff, instant = self._setting("epsilon"), self._instant()
        lead = rules.least_lead(s, h, roundoff, _rough_power)
        times = h, s - self._first, instant, lead, roundoff
        passage = switching.cross(Place(self._sign * s, self._sign, lanes, is_first, *times))
        if self._goal.times is None:
            direction = self._setting("direction")
            ends = (passage.rises & (direction >= 0)) | (passage.falls & (direction <= 0))
            with frame.if_any(ends):
                self._outputs.give_event(switching.times, switching.totals, s - self._first, ends)
            self._live.remove(ends)
        elif self._system.has_jumps:  # An output at the switch has two derivatives.
            nearest = (self._outputs.due.value - s).clamp_max(s - self._outputs.previous.value)
            frame.unsure.add(passage.is_moving & (nearest <= instant))
        return passage.is_moving

    def _scanned_stop(self, s: Value) -> Value:
        """Return the end of a step that is too short to pass over a pulse."""
        elapsed, longest = s - self._first, self._setting("max_step")
        if self._goal.times is None:
            stop = s + elapsed.clamp_min(self._scale.value) * (1 / _SCANNED_STEPS)
        else:
            early = (elapsed * _EARLY_STEP).clamp_min(self._span * _EARLIEST)
            stop = s + early.clamp_max(self._span * (1 / _SCANNED_STEPS))
            stop = stop.clamp_max(
                self._outputs.due.value.where(self._outputs.due.value > s, math.inf)
            )
        stop = stop.clamp_min(s + s.abs() * (1024 * EPSILON))
        # A caller who bounds the steps knows the pulses.
        return stop.where((longest <= 0) | (longest >= self._span), math.inf)

    def _may_be_narrow(
        self, lanes: Value, scanned: Value, length: Value, scope_at: Callable[[Value], Scope]
    ) -> Value:
        frame, found, s = self._frame, self._system.features, self._s.value
        shortest = (s.abs() + self._scale.value * _EARLIEST) * (1024 * EPSILON)
        marks = frame.cell(False)
        with frame.if_any(lanes := lanes & (scanned < math.inf) & (length > shortest)):
            arguments = [feature.u for feature in found]
            narrow, pulses, poles = may_be_narrow(
                frame, found, lambda x: scope_at(frame.real(x))(arguments)
            )
            marks.set(lanes & narrow)
            width = length * (0.5 / BROAD)  # u has changed by more than that in half of it.
            is_lost = rules.is_too_narrow(width, s - self._first, self._floors.accuracy)
            if len(self._system.partials) == 1:  # The values need only resolve a pulse.
                # A pole that is narrower than the tolerance would let the solution through.
                poles = poles & rules.is_too_narrow(length, s - self._first, self._floors.accuracy)
                pulses = poles | (pulses & rules.is_jump(width, s - self._first, EPSILON))
            frame.unsure.add(lanes & is_lost & pulses)
        return marks.value

    def _doubt_poles(self, lanes: Value, length: Value, scope_at: Callable[[Value], Scope]) -> None:
        frame, field = self._frame, self._system.field
        if divisors := [feature.u for feature in self._system.features if feature.is_divisor]:
            with frame.if_any(lanes := self._method.ranges.changes_sign(lanes)):
                instant = (self._s.value.abs() / length + 1) * (1024 * EPSILON)
                given = (lambda x: scope_at(x)(divisors)), (lambda x: scope_at(x)(field))
                frame.unsure.add(lanes & may_have_pole(frame, *given, len(field), instant))

    def _step(self, live: Value) -> None:
        frame, method, floors, y = self._frame, self._method, self._floors, self._y
        s, wanted = self._s.value, self._h.value
        stop, has_features = self._stop.value, bool(self._system.features)
        if has_features:
            scanned = self._scanned_stop(s)
            stop = stop.clamp_max(scanned.clamp_min(s + self._harmless.value))
        stop = stop.where(s + wanted * rules.STRETCH >= stop, s + wanted).where(live, s)
        t, length = self._sign * s, stop - s
        h = self._sign * length
        method.attempt(t, h, live)
        ratio = floors.ratio(method.after, method.error)
        with frame.if_any(fails := live & (ratio > 1)):
            floors.excuse(method.after, method.error, fails)
        margins, may_rest = self._switching.watched()

        def scope_at(share: Value) -> Scope:
            curve, system = method.curve(h, share), self._system
            point = [t + h * share, *map(curve, range(len(system.y)))]
            return self._switching.scope.given([system.t, *system.y], point)

        def margins_at(share: Value) -> Sequence[Value]:
            return scope_at(share)(margins)

        if margins:
            own, crosses = crossings.examine(frame, margins_at, may_rest)
            ratio = own.where(own > ratio, ratio)
        if has_features and len(self._system.partials) > 1:
            method.ranges.note(self._switching.at(t).each([f.u for f in self._system.features]))
            is_unproven = method.ranges.leaps() & (ratio < crossings.UNPROVEN)
            ratio = ratio.where(~is_unproven, crossings.UNPROVEN)
        passes = live & (ratio <= 1)
        if has_features:
            excess = method.ranges.excess()
            passes = passes & ((excess <= 1) | (stop <= scanned))
            is_narrow = self._may_be_narrow(passes & ~(excess <= 1), scanned, length, scope_at)
            passes = passes & ~is_narrow
            self._doubt_poles(passes & (scanned < math.inf), length, scope_at)
            ratio = ratio.where(~is_narrow, crossings.UNPROVEN)
            self._harmless.set((length * _CAUTION / excess).clamp_max(math.inf), live)
            if len(self._system.partials) > 1:
                frame.unsure.add(method.ranges.dips(passes, self._steps.value.eq(0)))
        growth = rules.growth_factor(ratio, method.error_power, method.safety, _rough_power)
        growth = growth.where(ratio < math.inf, rules.LEAST_GROWTH)
        proposal = length * growth.clamp_max(1).where(self._is_retrying.value, growth)
        # A step that was cut short says little about the next.
        proposal = proposal.clamp_min(
            wanted.where(passes & (length < wanted) & (proposal >= length), 0)
        )
        self._h.set(proposal.clamp_max(self._longest), live)
        self._is_retrying.set(~passes)
        reached, restarts = frame.cell(stop), passes & (stop >= self._stop.value)
        if margins:
            with frame.if_any(crosses := crosses & passes):
                share = crossings.locate(frame, margins_at)
                reached.set(s + length * share, crosses)
                method.after.compute(method.curve(h, share), crosses)
                rounding = EPSILON * s.abs() / (length * share).clamp_min(self._instant())
                is_blurred = floors.is_blurred(method.after, len(self._system.y), rounding)
                frame.unsure.add(crosses & is_blurred)
                is_idle = length * share <= self._instant() * _MOST_IDLE
                self._idle.set((self._idle.value + 1).where(is_idle, 0), crosses)
                frame.unsure.add(self._idle.value > _MOST_IDLE)
            restarts = restarts | crosses
        floors.passed(method.after, method.error, passes)
        if not self._system.reads_time:
            times = reached.value - s, reached.value - self._first
            floors.look_for_lull(method.after, len(self._system.y), *times, passes)
        if self._goal.times:
            self._outputs.give_until(
                reached.value, self._sign, lambda at: method.curve(h, (at - s) / length), passes
            )
        y.compute(method.after.__getitem__, passes)
        method.accept(h, passes)
        self._s.set(reached.value, passes)
        self._steps.set(self._steps.value + 1, passes)
        self._restarts.set(restarts)
        if not self._system.switches:
            self._live.remove(restarts)
        shortest = rules.shortest_step(s.abs() * EPSILON, self._scale.value)
        is_spent = (self._steps.value >= self._setting("maxiter")) | ~(self._h.value >= shortest)
        frame.unsure.add(live & is_spent)
