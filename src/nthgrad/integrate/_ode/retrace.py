"""Looking back along a solution, for pulses that come through the state.

A particle in free flight takes long steps, and one of them can carry it over a thin barrier. No
look along t shows that, since it depends on where the particle has got to.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from nthgrad._implicit.calculus import for_each
from nthgrad._solvers.vectors import probe
from nthgrad.integrate._ode.batch import Batch
from nthgrad.integrate._ode.gentleness import without_gentle
from nthgrad.integrate._ode.stepping.outlook import Array, pulses
from nthgrad.integrate._ode.stepping.stepper import Step, Stepping
from nthgrad.integrate._ode.stepping.trajectory import Stretch
from nthgrad.integrate._ode.survey import NUMBERS_AT_ONCE, POINTS, WIDE, Survey, in_groups

_HARMLESS = 30  # Tolerances: a pulse that would move the state by less is left alone.
_STRIDES = 1, 4  # From one point to the next, a broad pulse bends by less than the errors.

_Steps = list[tuple[float, float, Tensor]]  # Each one's start, stop and polynomial.


class Retrace:
    """For one solve from the progress `first`. Its `span` is 0 if the end is not known yet."""

    def __init__(
        self, batch: Batch, survey: Survey, stepping: Stepping, first: float, span: float = 0
    ) -> None:
        self._batch, self._survey, self._stepping = batch, survey, stepping
        self._first, self._span = first, span
        self._steps: _Steps = []
        self._briefest = math.inf

    def noting(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Pass the steps on, and keep those that are long enough to hide a pulse."""
        is_wanted = self._survey.is_scanned and not self._stepping.tolerance.is_rms
        habits = self._batch.equation.source.habits
        for step in steps:
            self._span = max(self._span, step.stop - self._first)
            is_long = (step.stop - step.start) * POINTS > 2 * self._span
            if is_wanted and is_long and habits().has_features:
                self._steps.append((step.start, step.stop, step.polynomial()))
                if len(self._steps) * len(step.after) > NUMBERS_AT_ONCE:
                    self.longest_step()
            yield step

    def longest_step(self) -> float:
        """Return how long the briefest pulse that a step has passed over lasts, if there is one."""
        steps, self._steps = self._steps, []
        if steps and (self._batch.y0.numel() > WIDE or self._batch.equation.source.may_branch()):
            steps = without_gentle(self._batch, self._stepping.sign, steps)
        if steps:
            self._briefest = min(self._briefest, self._briefest_within(steps))
        return self._briefest

    def _briefest_within(self, steps: _Steps) -> float:
        starts, stops, polynomials = zip(*steps, strict=True)
        ends, spacing = np.array([starts, stops]).T, self._span / POINTS
        s = self._first + spacing * (np.arange(POINTS) + 0.5)
        s = s[ends.ravel().searchsorted(s) % 2 == 1]
        if len(s) < 3:
            return math.inf
        curve = Stretch(ends.ravel().tolist(), torch.stack(polynomials).repeat_interleave(2, 0))

        def on_each(read: Callable[[Array, Tensor, Tensor], Array]) -> Array:
            """`read` takes points, their states, and the errors that would be harmless there."""
            rows = []
            for group in in_groups(s, self._batch.y0):
                states = curve.at_each(group)
                allowed = _HARMLESS * self._stepping.tolerance.allowed(states.abs())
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
