"""Looking back along a solution, for pulses that come through the state.

A particle in free flight takes long steps, and one of them can carry it over a thin barrier. No
look along t shows that, since it depends on where the particle has got to.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._implicit.calculus import for_each
from nthgrad._solvers.vectors import probe
from nthgrad.integrate._features.found import NONE, Features
from nthgrad.integrate._ode.batch import Batch
from nthgrad.integrate._ode.equation import Slope
from nthgrad.integrate._ode.gentleness import without_gentle
from nthgrad.integrate._ode.narrows import HARMLESS, Judge, bulges, passed_over, rows_of
from nthgrad.integrate._ode.stepping import rules
from nthgrad.integrate._ode.stepping.method import Stalled
from nthgrad.integrate._ode.stepping.outlook import NOTHING, Array, pulses
from nthgrad.integrate._ode.stepping.radau import Radau
from nthgrad.integrate._ode.stepping.stepper import Step, Stepping
from nthgrad.integrate._ode.stepping.trajectory import Stretch
from nthgrad.integrate._ode.survey import NARROW, NUMBERS_AT_ONCE, POINTS, WIDE, Survey, in_groups

MOST_ATTEMPTS = 16
_STRIDES = 1, 4  # From one point to the next, a broad pulse bends by less than the errors.
_CLOSE = 16  # A step that is only so many times a pole's uncertainty cannot usefully be shorter.
_POLE = "the solution runs into a pole of fcn, where it divides by zero."

_Steps = list[tuple[float, float, Tensor]]  # Each one's start, stop and polynomial.


class Retrace:
    """For one solve from the progress `first`. Its `span` is 0 if the end is not known yet.

    `order` is that of the derivative that it is for, or 0. An `event` may have narrow features too.
    """

    def __init__(
        self,
        batch: Batch,
        survey: Survey,
        stepping: Stepping,
        first: float,
        span: float = 0,
        order: int = 0,
        event: Slope | None = None,
    ) -> None:
        self.has_narrows = False  # Whether a step has passed over a feature, harmless or not.
        self.has_jumps = False  # Whether one of those is too steep for a derivative to follow.
        self._batch, self._survey, self._stepping = batch, survey, stepping
        self._first, self._span, self._order, self._event = first, span, order, event
        self._steps: _Steps = []
        self._missed, self._has_poles = NOTHING, False
        self._briefest = math.inf  # Of the pulses that have no marks.

    def noting(self, steps: Iterable[Step]) -> Iterator[Step]:
        habits = self._batch.equation.source.habits
        for step in steps:
            self._span = max(self._span, step.stop - self._first)
            is_wanted = self._event or habits().has_features or habits().may_have_pulses
            if is_wanted and self._survey.is_scanned:
                self._steps.append((step.start, step.stop, step.polynomial()))
                if len(self._steps) * len(step.after) > NUMBERS_AT_ONCE:
                    self._examine()
            yield step
        self._examine()

    def revised(self, attempt: int) -> Stepping | None:
        """Return how to solve again, if the steps have missed something. Tells the survey where."""
        self._examine()
        _, marks, widths = self._missed
        if self._briefest == math.inf and not len(marks):
            return None
        if self._has_poles and not attempt:  # An error in y can carry it past a thin core.
            self._stepping.tolerance.tighten()
        self._survey.narrows = self._survey.narrows.joined(marks, widths)
        # Each pulse in y moves those after it, so many of them need short steps throughout.
        narrowest = widths.min(initial=math.inf) if attempt >= MOST_ATTEMPTS else math.inf
        longest = min(self._stepping.max_step, self._briefest, float(narrowest))
        return replace(self._stepping, max_step=longest)

    def _examine(self) -> None:
        steps, self._steps = self._steps, []
        source = self._batch.equation.source
        if not steps:
            return
        self._find_narrows(curve := Stretch([steps[0][0], *(s[1] for s in steps)], _stacked(steps)))
        if self._event:
            self._find_dips(curve, self._event)
        # The values also show a pulse that the operations do not, if it lasts long enough.
        if source.habits().has_features and not self._stepping.tolerance.is_rms:
            steps = [step for step in steps if (step[1] - step[0]) * POINTS > 2 * self._span]
            if steps and (self._batch.y0.numel() > WIDE or source.may_branch()):
                steps = without_gentle(self._batch, self._stepping.sign, steps)
            if steps:
                self._briefest = min(self._briefest, self._briefest_within(steps))

    def _find_narrows(self, curve: Stretch) -> None:
        batch, sign, source = self._batch, self._stepping.sign, self._batch.equation.source
        rows = rows_of(batch.equation.primal, batch, sign)
        is_thorough = len(self._survey.narrows.marks) > 0
        found, interludes, zeros = passed_over(
            curve, rows, batch.theta, source.may_branch(), is_thorough
        )
        judge = Judge(curve, self._defects, self._stepping.tolerance)
        self._close_in(curve, judge.poles(zeros()))
        is_missed = judge.interludes(interludes)
        if self._order and self._survey.has_zeros:  # It may be a pulse of no height.
            is_missed |= bulges(curve, self._gain_from_lifting, interludes, is_pooled=True)
        elapsed, (is_off, stands_out) = found.place - self._first, judge.features(found)
        # A stiff slope is far off the curve's everywhere.
        counts = stands_out if self._stepping.method is Radau else is_off
        is_jump = rules.is_jump(found.width, elapsed, source.epsilon)
        self.has_narrows |= bool(len(elapsed) or is_missed.any())
        self.has_jumps |= bool(is_jump.any())
        accuracy = self._stepping.tolerance.accuracy
        is_lost = rules.is_too_narrow(found.width, elapsed, accuracy) if self._order else is_jump
        if (is_lost := is_lost & stands_out & found.is_dip).any():
            raise Stalled(sign * found.place[is_lost][0], len(curve.knots), math.inf, NARROW)
        if is_thorough:  # The pulses that these stand for have no marks.
            for missed in found.at(stands_out), interludes.at(is_missed):
                self._briefest = missed.width[missed.is_sample].min(initial=2 * self._briefest) / 2
        if self._order:  # A front that is too low for the values can be all of a derivative.
            counts = counts | ~is_jump
        self._mark(curve, found.at(counts), interludes.at(is_missed))

    def _close_in(self, curve: Stretch, poles: Features) -> None:
        """Short steps may find that a pole turns the solution back. No solution passes one."""
        lengths, elapsed = curve.lengths(poles.place), poles.place - self._first
        is_met = rules.is_too_narrow(lengths, elapsed, self._stepping.tolerance.accuracy)
        if len(places := poles.place[is_met | (lengths < _CLOSE * poles.width)]):
            raise Stalled(self._stepping.sign * places[0], len(curve.knots), math.inf, _POLE)
        self._mark(curve, poles, NONE)
        self._has_poles |= bool(len(poles.place))

    def _find_dips(self, curve: Stretch, event: Slope) -> None:
        batch, sign = self._batch, self._stepping.sign

        def gaps(s: Array, states: Tensor) -> Array:
            at = partial(batch.evaluate, event, hold=None, changed=None)
            found: Array = for_each(at, batch.times(sign * s), batch.own(states)).cpu().numpy()
            return found.reshape(len(s), -1)

        found, interludes, _ = passed_over(curve, rows_of(event, batch, sign), batch.theta, False)
        self._mark(curve, found, interludes.at(bulges(curve, gaps, interludes, is_pooled=False)))

    def _gain_from_lifting(self, s: Array, states: Tensor) -> Array:
        slopes = partial(self._survey.slopes_at, s, self._batch.own(states))
        return slopes(self._survey.lifted()) - slopes()

    def _mark(self, curve: Stretch, features: Features, interludes: Features) -> None:
        """A step that ends inside an interlude is enough for the error control to find it."""
        ladders = features.ladders(curve.lengths(features.place))
        self._missed = self._missed.joined(*ladders).joined(interludes.place, interludes.width / 4)

    def _defects(self, s: Array, states: Tensor, slopes: Tensor) -> Tensor:
        batch, sign = self._batch, self._stepping.sign

        def slope(t: Tensor, y: Tensor) -> Tensor:
            return batch.evaluate(batch.equation.primal, t, y, None, None)

        own = sign * for_each(slope, batch.times(sign * s), batch.own(states)) - batch.own(slopes)
        return F.pad(own, (0, batch.y0.shape[-1] - own.shape[-1])).flatten(1)

    def _briefest_within(self, steps: _Steps) -> float:
        starts, stops, _ = zip(*steps, strict=True)
        ends, spacing = np.array([starts, stops]).T, self._span / POINTS
        s = self._first + spacing * (np.arange(POINTS) + 0.5)
        s = s[ends.ravel().searchsorted(s) % 2 == 1]
        if len(s) < 3:
            return math.inf
        curve = Stretch(ends.ravel().tolist(), _stacked(steps).repeat_interleave(2, 0))

        def on_each(read: Callable[[Array, Tensor, Tensor], Array]) -> Array:
            """`read` takes points, their states, and the errors that would be harmless there."""
            rows = []
            for group in in_groups(s, self._batch.y0):
                states = curve.at_each(group)
                allowed = HARMLESS * self._stepping.tolerance.allowed(states.abs())
                rows.append(read(group, *map(self._batch.own, (states, allowed))))
            return np.concatenate(rows)

        def briefest(slack: Array) -> float:
            epsilon, edges = self._batch.equation.source.epsilon, [*zip(starts, stops, strict=True)]
            found = [
                pulses(s[::n], values[::n], epsilon, edges, slack[::n][1:-1]) for n in _STRIDES
            ]
            marks, widths = map(np.concatenate, zip(*found, strict=True))
            lengths = np.diff(ends)[ends[:, 0].searchsorted(marks) - 1, 0]
            return float(widths[2 * widths < lengths].min(initial=math.inf))

        values = on_each(lambda s, y, _: self._look(s, y))
        slight = on_each(lambda _s, _y, errors: self._folded(errors))
        # A derivative has no tolerance here, so a share of its own size stands in for one.
        slack = np.tile(np.fmax.reduce(np.abs(values), 0) / POINTS, (len(s), 1))
        slack[:, : slight.shape[1]] = slight / spacing
        if briefest(slack) == math.inf:
            return math.inf
        # Errors in y shake a stiff slope by more than a pulse would.
        shaken = on_each(lambda s, y, errors: self._look(s, y + errors * probe(y.shape, y)))
        return briefest(slack + np.fmax.reduce(np.abs(shaken - values), 0))

    def _folded(self, rows: Tensor) -> Array:
        found: Array = (
            for_each(lambda e: self._survey.folded(e.flatten()).abs(), rows).cpu().numpy()
        )
        return found

    def _look(self, s: Array, y: Tensor) -> Array:
        responses = self._survey.responses_at(s, y) if self._survey.has_zeros else []
        return np.concatenate([self._survey.slopes_at(s, y), *responses], -1)


def _stacked(steps: _Steps) -> Tensor:
    return torch.stack([polynomial for _, _, polynomial in steps])
