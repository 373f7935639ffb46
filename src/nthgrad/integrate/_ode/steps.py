"""Adaptive steps that autograd follows, so a derivative is that of the accepted steps.

The steps are chosen from the values, and count as constants. If the times have derivatives, all
steps stretch with the span, and the outputs between its ends slide along the interpolant.

A state at rest lets the steps grow without bound, while its derivatives may still move. And the
steps cross a steep front with too few points for its slope. Such a solve is handed back, for the
derivatives' own equations.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import for_each, is_continuous
from nthgrad._implicit.expansion import StandIn, expansion
from nthgrad._implicit.values import examine
from nthgrad._solvers.control import Control
from nthgrad._solvers.vectors import or_one
from nthgrad._switches.crossings import Array
from nthgrad.integrate._features.arguments import Table
from nthgrad.integrate._ode.equation import Equation, Source, Theta
from nthgrad.integrate._ode.narrows import Judge, bulges, on_each_entry, passed_over
from nthgrad.integrate._ode.options import report, require_valid, stepping_for
from nthgrad.integrate._ode.stepping import trajectory
from nthgrad.integrate._ode.stepping.explicit import DifferentiableRungeKutta
from nthgrad.integrate._ode.stepping.method import Field, Jacobian, Method, Stalled, System
from nthgrad.integrate._ode.stepping.stepper import Step, Stepper
from nthgrad.integrate._ode.stepping.tableaus import ADAPTIVE
from nthgrad.integrate._ode.stepping.tolerance import Tolerance, largest
from nthgrad.integrate._ode.survey import NUMBERS_AT_ONCE, lifted

Slope = Callable[[Tensor, Tensor], Tensor]
_Pace = tuple[Tensor | float, Tensor | float]  # The time at no progress, and its rate.


class Watched(NamedTuple):
    """The slope as a function of its tensors too, which can run under a mode."""

    slope: Callable[[Tensor, Tensor, Theta, TorchFunctionMode | None], Tensor]
    theta: Theta

    def lifted(self) -> Theta | None:
        """Return θ with no 0 in what is differentiated, if there was one."""
        places = [
            place
            for place, t in enumerate(self.theta)
            if is_continuous(t) and t.layout == torch.strided and transforms.carries_derivative(t)
            if transforms.in_any_batch(t == 0).any()
        ]
        theta = [lifted(t) if place in places else t for place, t in enumerate(self.theta)]
        return theta if places else None


class TooCoarse(Exception):
    """The values say too little about the steps that a derivative needs."""


def _no_jacobian(t: float, y: Tensor) -> Jacobian:
    raise NotImplementedError


class Steps:
    """One solve from `y0`, with outputs at `ts`."""

    def __init__(
        self, settings: Control, source: Source, ts: Tensor, y0: Tensor, watched: Watched | None
    ) -> None:
        """Given `watched`, it also hands back a solve that meets a front or a narrow pulse."""
        examine(lambda values: require_valid(settings, *values.tensors), ts, y0)
        self._settings, self._source, self._ts, self._y0 = settings, source, ts, y0
        self._watched = watched

    def solve(self, slope: Slope) -> Tensor:
        if transforms.carries_derivative(self._ts):
            clock = _Clock(self._ts)
            knots, polynomials = self._march(clock, slope, keeps=True)
            states = _interpolate(knots, polynomials, clock.positions)
            return self._finish(clock, knots, states, slope)
        times, y0 = self._ts.tolist(), self._y0
        stepper = self._stepper(times[0], times[-1])
        progress = [stepper.stepping.sign * t for t in times]
        time = partial(torch.scalar_tensor, dtype=y0.dtype, device=y0.device)
        system = System(lambda t, y: slope(time(t), y), _no_jacobian)
        pace = 0.0, stepper.stepping.sign
        steps = partial(self._moving, stepper, system, progress[0], progress[-1], pace)
        states, stall = trajectory.settled(stepper.stepping.tolerance, steps, progress, y0)
        if stall:
            report(self._settings, self._source, stall)
        return states

    def solve_with_checkpoints(self, equation: Equation, theta: Theta) -> Tensor:
        """Keep the states between about √n runs of √n steps. A derivative repeats one run."""
        clock = _Clock(self._ts)

        def expand(knots: Sequence[float], _order: int) -> StandIn:
            self._source.require_unchanged()

            def run(y: Tensor, start: Tensor, rate: Tensor, at: Tensor, *theta: Tensor) -> Tensor:
                method, polynomials = self._method(), []
                field = _stretched(equation.field(theta), start, rate)
                method.start(System(field, _no_jacobian), knots[0], y)
                for s, stop in itertools.pairwise(knots):
                    attempt = method.attempt(s, stop, y)
                    assert attempt is not None
                    polynomials.append(method.interpolant())
                    method.accept()
                    y = attempt.after
                return torch.cat([y[None], _interpolate(knots, polynomials, at)])

            return run

        with torch.no_grad():
            knots, _ = self._march(clock, equation.field(theta), keeps=False)
        y, states = self._y0, self._y0.new_zeros(len(self._ts), len(self._y0))
        stride = math.isqrt(len(knots)) + 1
        for first in range(0, len(knots) - 1, stride):
            own, at = knots[first : first + stride + 1], clock.positions
            is_inside = (at <= own[-1]) & (at > (own[0] if first else -1))
            index = transforms.in_any_batch(is_inside).nonzero()[:, 0]
            run = expansion(partial(expand, own), y, clock.start, clock.rate, at[index], *theta)
            y, found = run[0].clone(), run[1:]
            states = states.index_add(0, index, torch.where(is_inside[index, None], found, 0))
        return self._finish(clock, knots, states, equation.field(theta))

    def _method(self) -> Method:
        like = torch.empty(0, dtype=self._y0.dtype, device=self._y0.device)
        return DifferentiableRungeKutta(ADAPTIVE[str(self._settings.method)], like)

    def _stepper(self, first: float, last: float) -> Stepper:
        source = self._source
        stepping = stepping_for(self._settings, source, source.parts, (first, last))
        return Stepper(replace(stepping, method=lambda *_: self._method()), self._y0)

    def _moving(
        self, stepper: Stepper, system: System, s: float, end: float, pace: _Pace
    ) -> Iterator[Step]:
        stepper.h, stepper.steps, record = 0.0, 0, trajectory.EveryStep()
        is_bounded = self._settings.get("max_step", math.inf) < end - s
        is_searched = self._source.habits().has_features and not is_bounded
        rests = self._y0.new_zeros((), dtype=torch.bool)
        for step in stepper.march(system, s, end, self._y0):
            if self._watched and stepper.has_struggled(step):
                raise TooCoarse
            if self._watched and is_searched:
                with torch.no_grad():
                    record.add(step)
                    if step.stop >= end or len(record.knots) * len(step.after) > NUMBERS_AT_ONCE:
                        _require_broad(record, self._watched, pace, stepper.stepping.tolerance)
                        record = trajectory.EveryStep()
            before, after = step.before.detach(), step.after.detach()
            change = (after - before).abs() * ((end - s) / (step.stop - step.start))
            rests = rests | stepper.stepping.tolerance.at_rest(change, before.abs())
            # Reading waits for the device, so it is done ever more rarely.
            if (step.stop >= end or stepper.steps.bit_count() == 1) and largest(rests):
                raise TooCoarse
            yield step

    def _march(
        self, clock: "_Clock", slope: Slope, keeps: bool
    ) -> tuple[list[float], list[Tensor]]:
        knots, polynomials = [0.0], list[Tensor]()
        system = System(_stretched(slope, clock.start, clock.rate), _no_jacobian)
        stepper = self._stepper(0, clock.length)
        tolerance = stepper.stepping.tolerance

        def run() -> Tensor:
            knots[1:], polynomials[:] = [], []
            for step in self._moving(stepper, system, 0, clock.length, (clock.start, clock.rate)):
                knots.append(step.stop)
                polynomials.extend([step.polynomial()] if keeps else [])
            return step.after.detach()

        try:
            tolerance.settle(run, tolerance.agree)
        except Stalled as stall:
            knots = knots[:1] if math.isnan(stall.time) else knots
            stall.time = transforms.first_entry(clock.start + clock.rate * stall.time).item()
            report(self._settings, self._source, stall)
        return knots, polynomials or [self._y0[None]]

    def _finish(self, clock: "_Clock", knots: list[float], states: Tensor, slope: Slope) -> Tensor:
        states = torch.where(clock.positions[:, None] > knots[-1], torch.nan, states)
        if len(self._ts) > 2:  # Times that are all equal have no interpolant to slide along.
            first = slope(clock.start.to(states.dtype), self._y0)
            states = states + clock.offsets.to(states.dtype)[:, None] * first
        return torch.cat([self._y0[None], states[1:]])


class _Clock:
    """Progress s from 0 to `length` stands for the time `start` + `rate` · s."""

    def __init__(self, ts: Tensor) -> None:
        self.start, span = ts[0], ts[-1] - ts[0]
        self.length = largest(span.detach().abs()) or 1.0
        self.rate = span / self.length
        is_last = torch.arange(len(ts), device=ts.device) == len(ts) - 1
        shares = torch.where(span == 0, 0, ts - self.start) / or_one(span)
        # In double precision, so that the last position is exactly the last knot.
        self.positions = torch.where(is_last, 1, shares).double() * self.length
        self.offsets = torch.where((span == 0) & ~is_last, ts - self.start, 0)


def _require_broad(
    record: trajectory.EveryStep, watched: Watched, pace: _Pace, tolerance: Tolerance
) -> None:
    def times(s: Array, like: Tensor) -> Tensor:
        return (pace[0] + pace[1] * torch.tensor(s, device=like.device, dtype=like.dtype)).to(like)

    def rows(table: Table, s: Array, states: Tensor) -> Tensor:
        def row(t: Tensor, y: Tensor) -> Tensor:
            return table.row(partial(watched.slope, t, y, watched.theta), y)

        found = table.rows(row, times(s, states), states)
        return examine(lambda values: values.expanded(0).movedim(-2, 0), found)

    def slopes_at(s: Array, states: Tensor, theta: Theta) -> Tensor:
        return for_each(lambda t, y: watched.slope(t, y, theta, None), times(s, states), states)

    def defects(s: Array, states: Tensor, slopes: Tensor) -> Tensor:
        return (slopes_at(s, states, watched.theta) * pace[1]).to(slopes) - slopes

    def gain(theta: Theta, s: Array, states: Tensor) -> Array:
        return on_each_entry(slopes_at(s, states, theta) - slopes_at(s, states, watched.theta))

    curve = trajectory.Stretch(record.knots, torch.stack(record.polynomials))
    features, interludes, zeros = passed_over(curve, rows, watched.theta, may_branch=False)
    judge = Judge(curve, defects, tolerance)
    if len(features.place) or judge.interludes(interludes).any() or len(judge.poles(zeros()).line):
        raise TooCoarse
    theta = watched.lifted() if len(interludes.place) else None
    if theta and bulges(curve, partial(gain, theta), interludes, is_pooled=True).any():
        raise TooCoarse


def _stretched(slope: Slope, start: Tensor, rate: Tensor) -> Field:
    return lambda s, y: slope((start + rate * s).to(y.dtype), y) * rate.to(y.dtype)


def _interpolate(knots: Sequence[float], polynomials: Sequence[Tensor], at: Tensor) -> Tensor:
    ends = torch.tensor([*knots, math.inf], dtype=at.dtype, device=at.device)
    return trajectory.interpolate(ends[: len(polynomials) + 1], torch.stack([*polynomials]), at)
