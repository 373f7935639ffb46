"""Stepping until an event, on plain tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._implicit.calculus import for_each, pullback
from nthgrad._implicit.values import Values, entry_by_entry
from nthgrad._switches.crossings import Array, Readings
from nthgrad.integrate._ode.approach import Approach, Curve
from nthgrad.integrate._ode.batch import START, THETA, TIMES
from nthgrad.integrate._ode.equation import Theta
from nthgrad.integrate._ode.options import report
from nthgrad.integrate._ode.path import Path
from nthgrad.integrate._ode.solution import Plan, Solution
from nthgrad.integrate._ode.stepping.method import Stalled
from nthgrad.integrate._ode.stepping.stepper import Stepping

_TAIL = 100  # Times `rtol`: the share of the span by which two solves may disagree about a time.
_ENDLESS_STEPS = 5000  # With no t_max, nothing else ends a search for what never comes.
_ASIDE = 1e-3  # Of a step: how far from a change of sign to see which way the event is heading.

Gap = Callable[[Tensor, Tensor], Tensor]


class _Found(NamedTuple):
    t: float
    y: Tensor
    element: int  # Of the event's element.
    is_clean: bool
    is_vague: bool  # The solution may only come ever closer to the zero.


class EventSearch:
    def __init__(
        self, plan: Plan, gap: Callable[[Tensor, Tensor, Theta], Tensor], direction: int
    ) -> None:
        self._plan, self._gap, self._direction = plan, gap, direction
        # A switch at the event comes after it. A derivative's solve must not meet that one in
        # this last share of its span, which has no earlier switch.
        self.tail = 0.5
        self.depth = 1.0  # Of the tolerance's lowest floor.

    def run(self, values: Values) -> Sequence[Tensor]:
        """Return the time, the state, whether an event came, whether it is clean, and which."""
        if values.levels:
            return entry_by_entry(self.run, values)
        ts, y0 = values.tensors[TIMES], values.tensors[START]
        if not (ts[0].isfinite() and y0.isfinite().all()) or ts[1].isnan():
            raise ValueError(
                "solve_event: t0 and y0 must be finite and t_max a number, got a NaN or infinity."
            )
        try:
            found = self._settle(
                Solution(self._plan, values), lambda t, y: self._gap(t, y, values.tensors[THETA:])
            )
        except Stalled as stall:
            report(self._plan.settings, self._plan.equation.source, stall)
            flags = ts.new_zeros(2, dtype=torch.bool)
            return [ts[0].clone(), y0.clone(), *flags, ts.new_zeros((), dtype=torch.int64)]
        flags = ts.new_tensor([True, found.is_clean], dtype=torch.bool)
        return [ts.new_tensor(found.t), found.y, *flags, ts.new_tensor(found.element).long()]

    def _settle(self, solution: Solution, gap: Gap) -> _Found:
        stepping, (first, end) = replace(solution.stepping, may_stop_early=True), solution.progress
        is_endless = end >= torch.finfo(solution.batch.y0.dtype).max / 32
        if is_endless and "maxiter" not in self._plan.settings.options:
            stepping = replace(stepping, maxiter=_ENDLESS_STEPS)
        tolerance = stepping.tolerance

        def agree(old: _Found, new: _Found) -> bool:
            elapsed = stepping.sign * new.t - first
            return bool(abs(new.t - old.t) <= math.sqrt(tolerance.accuracy) * elapsed)

        found = tolerance.settle(lambda: self._search(solution, stepping, gap), agree)
        if found.is_vague:
            reason = (
                "event comes within the tolerance of zero there, but so slowly that it may never "
                "get there. Stop at a level a little before that, or lower rtol and atol."
            )
            raise Stalled(found.t, 0, math.inf, reason)
        self.depth = min(self.depth, float(torch.as_tensor(tolerance.depth).min()))
        return found

    def _search(self, solution: Solution, stepping: Stepping, gap: Gap) -> _Found:
        (first, end), tolerance = solution.progress, stepping.tolerance
        stepping = replace(stepping, outlook=solution.survey.onwards(first, end))
        path = Path(solution.batch, stepping, (first, end), solution.survey.fixed)
        sign, count, begin = stepping.sign, 0, None
        try:
            for count, step in enumerate(path.steps(), 1):
                curve = Curve(step, stepping, self._plan.equation.source.epsilon)
                begin = first + _lead(gap, curve) if begin is None else begin
                if zero := self._first_zero(gap, curve, max(begin, step.start), count):
                    break
            else:
                raise Stalled(sign * end, count, math.inf, "there was no event before t_max.")
        except Stalled as stall:
            if stall.steps < stepping.maxiter or "maxiter" in self._plan.settings.options:
                raise
            reason = (
                "there has been no event. If one is to come, give a finite t_max or a larger "
                "maxiter, and for a stiff problem method='stiff'."
            )
            raise Stalled(stall.time, stall.steps, stall.ratio, reason) from None
        s, element = zero
        stops = [first, *(segment.stop for segment in path.segments)]
        latest = max(stop for stop in stops if stop == first or stop < s - 8 * curve.instant)
        self.tail = min(self.tail, _TAIL * tolerance.accuracy, (s - latest) / (s - first) / 2)
        approach, chosen = Approach(lambda t, y: gap(t, y)[element], curve, s), torch.tensor(True)
        is_clean, open_time = approach.is_clean(chosen, -1), approach.open_time(chosen)
        if open_time > _TAIL * tolerance.accuracy * (s - first):
            tolerance.distrust(curve.at(s))
        is_vague = open_time > max(curve.length / 20, math.sqrt(tolerance.accuracy) * (s - first))
        return _Found(sign * s, curve.at(s), element, is_clean, is_vague and not is_clean)

    def _first_zero(
        self, gap: Gap, curve: Curve, low: float, count: int
    ) -> tuple[float, int] | None:
        """Return its progress, and the event's element."""
        sign, stop = curve.stepping.sign, curve.step.stop

        def read(s: Array) -> Readings:
            states = curve.at(s[0])
            # The next step starts from this very state, so no zero can slip between the two.
            states[torch.from_numpy(s[0] == stop)] = curve.step.after
            values = for_each(gap, states.new_tensor(sign * s[0]), states).cpu().numpy()
            is_undefined = np.isnan(values)
            if is_undefined[0].any():
                raise Stalled(sign * s[0, 0], count, math.inf, "event returned a NaN.")
            regions = np.where(is_undefined, 2, np.sign(values))
            return Readings(s, regions[None], np.abs(values)[None])

        while low < stop and (ends := curve.first_crossing(read, low)):
            (before, after), low = ends.region, float(ends.x[1])
            counts = (before != 0) & (before != after) & (after != 2)
            counts &= self._direction * before <= 0
            if counts.any():
                # Towards a pole or a wrap, the event grows from both sides.
                aside = ends.x + _ASIDE * curve.length * np.array([-1, 1])
                counts &= ~(ends.gap > read(aside.clip(min=curve.step.start)[None]).gap[0]).all(0)
            if counts.any():
                gaps = ends.gap[:, (element := int(counts.argmax()))]
                with np.errstate(invalid="ignore"):
                    share = np.nan_to_num(gaps[0] / gaps.sum())
                return float(ends.x[0] + (low - ends.x[0]) * share), element
        return None


def _lead(gap: Gap, curve: Curve) -> float:
    """Return for how long after the start a zero may be the start's own, moved by rounding."""
    step, epsilon = curve.step, curve.epsilon
    y = step.before
    values, pull = pullback(gap, y.new_full((), curve.stepping.sign * step.start), y)
    lead = 0.0
    for seed in torch.eye(len(values), dtype=values.dtype, device=values.device):
        in_time, in_state = pull(seed)
        rate = (in_time + in_state @ curve.velocity(step.start)).abs()
        rounding = 16 * epsilon * (in_state * y).abs().sum()
        if (values.detach() @ seed).abs() <= rounding:
            lead = max(lead, (rounding / rate).nan_to_num(0, 0).item())
    # At t = 0 and y = 0, only the first step tells what is short.
    least = max(epsilon**0.85 * abs(step.start), epsilon**0.6 * curve.length)
    return max(min(lead, 1e-3 * curve.length), least)
