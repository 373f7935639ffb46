"""Stepping until an event, on plain tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nthgrad._implicit.calculus import for_each, pullback
from nthgrad._implicit.values import Values, entry_by_entry
from nthgrad._switches.crossings import Array, Readings, first_crossing
from nthgrad.integrate._ode.approach import Approach, Curve
from nthgrad.integrate._ode.batch import START, THETA, TIMES
from nthgrad.integrate._ode.equation import Theta
from nthgrad.integrate._ode.options import report
from nthgrad.integrate._ode.path import Path
from nthgrad.integrate._ode.solution import Plan, Solution
from nthgrad.integrate._ode.stepping.stepper import Stalled

_TAIL = 100  # Times `rtol`: the share of the span by which two solves may disagree about a time.

Gap = Callable[[Tensor, Tensor], Tensor]


class EventSearch:
    def __init__(
        self, plan: Plan, gap: Callable[[Tensor, Tensor, Theta], Tensor], direction: int
    ) -> None:
        self._plan, self._gap, self._direction = plan, gap, direction
        # A switch at the event comes after it. A derivative's solve must not meet that one in
        # this last share of its span, which has no earlier switch.
        self.tail = 0.5

    def run(self, values: Values) -> Sequence[Tensor]:
        """Return the time, the state, whether there was an event, and whether it is clean."""
        if values.levels:
            return entry_by_entry(self.run, values)
        ts, y0 = values.tensors[TIMES], values.tensors[START]
        if not (ts[0].isfinite() and y0.isfinite().all()) or ts[1].isnan():
            raise ValueError(
                "solve_event: t0 and y0 must be finite and t_max a number, got a NaN or infinity."
            )
        try:
            t, y, is_clean = self._search(
                Solution(self._plan, values), lambda t, y: self._gap(t, y, values.tensors[THETA:])
            )
        except Stalled as stall:
            report(self._plan.settings, stall)
            return [ts[0].clone(), y0.clone(), *ts.new_zeros(2, dtype=torch.bool)]
        return [ts.new_tensor(t), y, *ts.new_tensor([True, is_clean], dtype=torch.bool)]

    def _search(self, solution: Solution, gap: Gap) -> tuple[float, Tensor, bool]:
        stepping, (first, end) = replace(solution.stepping, may_stop_early=True), solution.progress
        path, sign, count = Path(solution.batch, stepping, (first, end)), stepping.sign, 0
        begin = None
        for count, step in enumerate(path.steps(), 1):
            curve = Curve(step, stepping, self._plan.equation.source.epsilon)
            begin = first + _lead(gap, curve) if begin is None else begin
            s = self._first_zero(gap, curve, max(begin, step.start), count)
            if s is not None:
                stops = [first, *(segment.stop for segment in path.segments)]
                latest = max(
                    stop for stop in stops if stop == first or stop < s - 8 * curve.instant
                )
                share = _TAIL * (stepping.tolerance.rtol or stepping.tolerance.atol)
                self.tail = min(self.tail, share, (s - latest) / (s - first) / 2)
                is_clean = Approach(gap, curve, s).is_clean(torch.tensor(True), -1)
                return sign * s, curve.at(s), is_clean
        raise Stalled(sign * end, count, math.inf, "there was no event before t_max.")

    def _first_zero(self, gap: Gap, curve: Curve, low: float, count: int) -> float | None:
        sign, stop = curve.stepping.sign, curve.step.stop

        def read(s: Array) -> Readings:
            states = curve.at(s[0])
            # The next step starts from this very state, so no zero can slip between the two.
            states[torch.from_numpy(s[0] == stop)] = curve.step.after
            values = for_each(gap, states.new_tensor(sign * s[0]), states).cpu().numpy()
            is_undefined = np.isnan(values)
            if is_undefined[0]:
                raise Stalled(sign * s[0, 0], count, math.inf, "event returned a NaN.")
            regions = np.where(is_undefined, 2, np.sign(values))
            return Readings(s, regions[None, :, None], np.abs(values)[None, :, None])

        while low < stop and (ends := first_crossing(read, low, stop, curve.resolution)):
            (before, after), low = ends.region[:, 0], float(ends.x[1])
            if before and after != 2 and self._direction in (0, -before):
                gaps = ends.gap[:, 0]
                return float(ends.x[0] + (low - ends.x[0]) * np.nan_to_num(gaps[0] / gaps.sum()))
        return None


def _lead(gap: Gap, curve: Curve) -> float:
    """Return for how long after the start a zero may be the start's own, moved by rounding."""
    step, epsilon = curve.step, curve.epsilon
    y = step.before
    value, pull = pullback(gap, y.new_full((), curve.stepping.sign * step.start), y)
    in_time, in_state = pull(torch.ones_like(value))
    rate = (in_time + in_state @ curve.velocity(step.start)).abs()
    rounding = 16 * epsilon * (in_state * y).abs().sum()
    lead = (rounding / rate).nan_to_num(0, 0).clamp(max=1e-3 * curve.length).item()
    # At t = 0 and y = 0, only the first step tells what is short.
    return max(lead, epsilon**0.85 * abs(step.start), epsilon**0.6 * curve.length)
