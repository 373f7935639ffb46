"""Stepping until an event, on plain tensors."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._implicit.calculus import for_each, pullback, transpose
from nthgrad._implicit.values import Values
from nthgrad._switches.crossings import Array, Readings
from nthgrad.integrate._ode.approach import Approach, Curve
from nthgrad.integrate._ode.batch import START, TIMES
from nthgrad.integrate._ode.clocks import Shared, together
from nthgrad.integrate._ode.equation import Slope, Theta
from nthgrad.integrate._ode.options import ENDLESS_STEPS, report
from nthgrad.integrate._ode.path import Path
from nthgrad.integrate._ode.retrace import MOST_ATTEMPTS, Retrace
from nthgrad.integrate._ode.solution import OdePlan, Solution
from nthgrad.integrate._ode.stepping.method import Stalled
from nthgrad.integrate._ode.stepping.rules import least_lead
from nthgrad.integrate._ode.stepping.stepper import Stepping
from nthgrad.integrate._ode.survey import POINTS, in_groups

_TAIL = 100  # Times `rtol`: the share of the span by which two solves may disagree about a time.
_SPARE_STEPS = 50
_ASIDE = 1e-3  # Of a step: how far from a change of sign to see which way the event is heading.

Gap = Callable[[Tensor, Tensor], Tensor]
_Zeros = dict[int, tuple[float, int]]


class _Found(NamedTuple):
    t: float
    y: Tensor
    element: int  # Of the event's element.
    is_clean: bool
    is_vague: bool  # The solution may only come ever closer to the zero.


class EventSearch:
    def __init__(
        self,
        plan: OdePlan,
        gap: Slope,
        direction: int,
        is_scanned: bool = False,
    ) -> None:
        """`is_scanned` says that the event may have narrow features of its own."""
        self._is_scanned = is_scanned
        self._plan, self._gap, self._direction = plan, gap, direction
        # A switch at the event comes after it. A derivative's solve must not meet that one in
        # this last share of its span, which has no earlier switch.
        self.tail = 0.5
        self.depth = 1.0  # Of the tolerance's lowest floor.

    def run(self, values: Values) -> Sequence[Tensor]:
        """Return the time, the state, whether an event came, whether it is clean, and which."""
        ts, y0 = values.tensors[TIMES], values.tensors[START]
        if not (ts[..., 0].isfinite().all() and y0.isfinite().all()) or ts.isnan().any():
            raise ValueError(
                "solve_event: t0 and y0 must be finite and t_max a number, got a NaN or infinity."
            )
        return together(self._solve, self._plan, values, TIMES)

    def _solve(self, shared: Shared) -> Sequence[Tensor]:
        plan, values, _, clocks = shared
        ts, y0 = values.tensors[TIMES], values.tensors[START]
        solution = Solution(plan, values)
        batch = solution.batch

        def own(t: Tensor, y: Tensor, theta: Theta, mode: object) -> Tensor:
            if clocks is None:
                return self._gap(t, y, theta, mode)
            return self._gap(theta[-4] + theta[-1] * t, y, theta[:-4], mode)

        def gap(t: Tensor, y: Tensor) -> Tensor:
            """For all entries, end to end."""
            return batch.evaluate(own, t, y.view(batch.y0.shape), None, None).flatten()

        self._watched = own if self._is_scanned else None
        try:
            found = self._settle(solution, gap)
        except Stalled as stall:
            values.require_single()
            report(plan.settings, plan.equation.source, stall)
            flags = ts.new_zeros(2, dtype=torch.bool)
            return [ts[0].clone(), y0.clone(), *flags, ts.new_zeros((), dtype=torch.int64)]
        times, states, elements, are_clean, _ = zip(*found, strict=True)
        t, element, is_clean = ts.new_tensor([times, elements, are_clean]).view(3, *values.sizes)
        t = t if clocks is None else clocks[0] + clocks[1] * t
        y = torch.stack(states).view(*values.sizes, -1)
        return [t, y, torch.ones_like(t, dtype=torch.bool), is_clean.bool(), element.long()]

    def _settle(self, solution: Solution, gap: Gap) -> list[_Found]:
        stepping, (first, end) = replace(solution.stepping, may_stop_early=True), solution.progress
        is_endless = end >= torch.finfo(solution.batch.y0.dtype).max / 32
        if is_endless and "maxiter" not in self._plan.settings.options:
            stepping = replace(stepping, maxiter=ENDLESS_STEPS)
        tolerance = stepping.tolerance

        def agree(olds: list[_Found], news: list[_Found]) -> bool:
            return all(
                abs(new.t - old.t)
                <= math.sqrt(tolerance.accuracy) * (stepping.sign * new.t - first)
                for old, new in zip(olds, news, strict=True)
            )

        for attempt in itertools.count():
            try:
                found = tolerance.settle(partial(self._search, solution, stepping, gap), agree)
            except Stalled:  # The steps may have passed over the event.
                if attempt >= MOST_ATTEMPTS or not (revised := self._retrace.revised(attempt)):
                    raise
            else:
                if not (revised := self._retrace.revised(attempt)):
                    break
            stepping = revised
        for vague in (each for each in found if each.is_vague):
            reason = (
                "event comes within the tolerance of zero there, but so slowly that it may never "
                "get there. Stop at a level a little before that, or lower rtol and atol."
            )
            raise Stalled(vague.t, 0, math.inf, reason)
        self.depth = min(self.depth, float(torch.as_tensor(tolerance.depth).min()))
        return found

    def _search(self, solution: Solution, stepping: Stepping, gap: Gap) -> list[_Found]:
        """Entries that have had their event step on with the others, and are no longer watched."""
        (first, end), entries = solution.progress, solution.batch.count
        stepping = replace(stepping, outlook=solution.survey.onwards(first, end))
        path = Path(solution.batch, stepping, (first, end), solution.survey.fixed)
        count, begin, is_open, found = 0, None, np.ones(entries, bool), dict[int, _Found]()
        patience = math.inf  # Beyond so many steps, solving one by one is likely to be quicker.
        self._retrace = Retrace(
            solution.batch, solution.survey, stepping, first, event=self._watched
        )
        try:
            for count, step in enumerate(self._retrace.noting(path.steps()), 1):
                curve = Curve(step, stepping, self._plan.equation.source.epsilon)
                begin = first + _lead(gap, curve, entries) if begin is None else begin
                looks = int(POINTS * curve.length / (step.stop - first)) * self._is_scanned
                if zeros := self._zeros(gap, curve, max(begin, step.start), is_open, count, looks):
                    stops = [first, *(segment.stop for segment in path.segments)]
                    found |= self._examine(gap, curve, zeros, stops, entries)
                    is_open[[*zeros]], patience = False, _SPARE_STEPS + 4 * count
                if not is_open.any():
                    return [found[entry] for entry in range(entries)]
                if count > patience:
                    raise RuntimeError("nthgrad: finished entries hold the others back.")
            raise Stalled(stepping.sign * end, count, math.inf, "there was no event before t_max.")
        except Stalled as stall:
            if stall.steps < stepping.maxiter or "maxiter" in self._plan.settings.options:
                raise
            reason = (
                "there has been no event. If one is to come, give a finite t_max or a larger "
                "maxiter, and for a stiff problem method='stiff'."
            )
            raise Stalled(stall.time, stall.steps, stall.ratio, reason) from None

    def _examine(
        self, gap: Gap, curve: Curve, zeros: _Zeros, stops: list[float], entries: int
    ) -> dict[int, _Found]:
        tolerance, first, found = curve.stepping.tolerance, stops[0], {}
        for entry, (s, element) in zeros.items():
            latest = max(stop for stop in stops if stop == first or stop < s - 8 * curve.instant)
            self.tail = min(self.tail, _TAIL * tolerance.accuracy, (s - latest) / (s - first) / 2)
            approach, y = Approach(gap, curve, s), curve.at(s)
            chosen = torch.zeros_like(approach.rates, dtype=torch.bool)
            chosen.view(entries, -1)[entry, element] = True
            is_clean, open_time = approach.is_clean(chosen, -1), approach.open_time(chosen)
            if open_time > _TAIL * tolerance.accuracy * (s - first):
                tolerance.distrust(y)
            vague = max(curve.length / 20, math.sqrt(tolerance.accuracy) * (s - first))
            t, is_vague = curve.stepping.sign * s, open_time > vague and not is_clean
            found[entry] = _Found(t, y.view(entries, -1)[entry], element, is_clean, is_vague)
        return found

    def _zeros(
        self, gap: Gap, curve: Curve, low: float, is_open: Array, count: int, looks: int
    ) -> _Zeros:
        """Return the progress and the element of each open entry's first zero in this step."""
        sign, stop, zeros = curve.stepping.sign, curve.step.stop, dict[int, tuple[float, int]]()
        is_open = is_open.copy()

        def gaps_at(s: Array) -> Tensor:
            states = curve.at(s)
            # The next step starts from this very state, so no zero can slip between the two.
            states[torch.from_numpy(s == stop)] = curve.step.after
            return for_each(gap, states.new_tensor(sign * s), states, at_once=POINTS)

        def read(s: Array) -> Readings:
            values = torch.cat([*map(gaps_at, in_groups(s[0], curve.step.after))]).cpu().numpy()
            values = np.where(is_open.repeat(values.shape[1] // len(is_open)), values, 1)
            is_undefined = np.isnan(values)
            if is_undefined[0].any():
                raise Stalled(sign * s[0, 0], count, math.inf, "event returned a NaN.")
            regions = np.where(is_undefined, 2, np.sign(values))
            return Readings(s, regions[None], np.abs(values)[None])

        while is_open.any() and low < stop and (ends := curve.first_crossing(read, low, looks)):
            (before, after), low = ends.region, float(ends.x[1])
            counts = (before != 0) & (before != after) & (after != 2)
            counts &= self._direction * before <= 0
            if counts.any():
                # Towards a pole or a wrap, the event grows from both sides.
                aside = ends.x + _ASIDE * curve.length * np.array([-1, 1])
                counts &= ~(ends.gap > read(aside.clip(min=curve.step.start)[None]).gap[0]).all(0)
            counts = counts.reshape(len(is_open), -1)
            for entry in counts.any(1).nonzero()[0].tolist():
                element = int(counts[entry].argmax())
                gaps = ends.gap.reshape(2, *counts.shape)[:, entry, element]
                with np.errstate(invalid="ignore"):
                    share = np.nan_to_num(gaps[0] / gaps.sum())
                zeros[entry] = float(ends.x[0] + (low - ends.x[0]) * share), element
                is_open[entry] = False
        return zeros


def _lead(gap: Gap, curve: Curve, entries: int) -> float:
    """Return for how long after the start a zero may be the start's own, moved by rounding."""
    step, epsilon = curve.step, curve.epsilon
    y, t = step.before, step.before.new_full((), curve.stepping.sign * step.start)
    values, pull = pullback(gap, t, y)
    (rates,) = transpose(pull, values)((torch.ones_like(t), curve.velocity(step.start)))
    values, rates, lead = values.detach().view(entries, -1), rates.view(entries, -1), 0.0
    for element, seed in enumerate(torch.eye(values.shape[1]).to(values)):
        in_state = pull(seed.repeat(entries))[1]
        rounding = 16 * epsilon * (in_state * y).abs().view(entries, -1).sum(-1)
        leads = (rounding / rates[:, element].abs()).nan_to_num(0, 0)
        lead = max(lead, (leads * (values[:, element].abs() <= rounding)).max().item())
    # At t = 0 and y = 0, only the first step tells what is short.
    least: float = least_lead(step.start, curve.length, epsilon)
    return max(min(lead, 1e-3 * curve.length), least)
