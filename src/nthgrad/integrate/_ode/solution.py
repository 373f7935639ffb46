"""One adaptive solve of an equation on plain tensors, with what a gradient needs of it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from nthgrad._implicit.values import Values
from nthgrad._solvers.control import Control
from nthgrad.integrate._ode.batch import TIMES, Batch
from nthgrad.integrate._ode.equation import Equation, Habits
from nthgrad.integrate._ode.options import stepping_for
from nthgrad.integrate._ode.path import Path
from nthgrad.integrate._ode.retrace import MOST_ATTEMPTS, Retrace
from nthgrad.integrate._ode.stepping import trajectory
from nthgrad.integrate._ode.stepping.method import Stalled
from nthgrad.integrate._ode.stepping.stepper import Step
from nthgrad.integrate._ode.survey import Survey


@dataclass(frozen=True)
class OdePlan:
    """An equation, and how to solve it."""

    equation: Equation
    settings: Control
    uses_checkpoints: bool
    tail: float = 0.0  # In this last share of the span, switches stay as they are.
    depth: float = 1.0  # By which an earlier solve has had to lower the tolerance's floors.

    @property
    def recorder(self) -> trajectory.Recorder:
        return trajectory.Checkpoints if self.uses_checkpoints else trajectory.EveryStep


class Solution:
    """For all the entries of `values`, which have the same output times."""

    def __init__(self, plan: OdePlan, values: Values) -> None:
        equation, times = plan.equation, values.tensors[TIMES].tolist()
        self.plan, self.batch = plan, Batch(equation, values, plan.settings)
        self.stepping = stepping_for(plan.settings, equation.source, equation.parts, times)
        self.stepping.tolerance.depth = plan.depth
        self.progress = [self.stepping.sign * t for t in times]
        self.stall: Stalled | None = None
        self.is_repeated = self.is_narrowed = False
        self._surveyed: Habits | None = None
        longest, span = plan.settings.get("max_step", math.inf), abs(times[-1] - times[0])
        self.survey = Survey(self.batch, self.stepping.sign, longest >= span, self.stepping.maxiter)

    def look_ahead(self) -> None:
        """Give `stepping` its outlook over the whole span."""
        if (habits := self.plan.equation.source.habits()) != self._surveyed:
            self._surveyed = habits
            self.stepping = replace(self.stepping, outlook=self.survey.between(self.progress))

    def solve(
        self, order: int, records: bool, progress: Sequence[float], follows: bool = True
    ) -> Tensor:
        """Return the states at `progress`, for a derivative of this order. Sets `path`.

        `follows` says whether to look for switches at all.
        """
        first, last = self.progress[0], self.progress[-1]
        y0, source = self.batch.y0.flatten(), self.plan.equation.source
        span, recorder = (first, progress[-1]), self.plan.recorder if records else None
        solves: list[Retrace] = []
        is_doubtful = False

        def steps() -> Iterator[Step]:
            self.look_ahead()
            solves.append(
                Retrace(self.batch, self.survey, self.stepping, first, span[1] - first, order)
            )
            given = self.batch, self.stepping, span, self.survey.fixed, order, recorder
            self.path = Path(*given, follows, is_doubtful)
            if self.plan.tail:
                self.path.horizon = last - self.plan.tail * (last - first)
            return solves[-1].noting(self.path.steps())

        for attempt in itertools.count():
            has_looked = source.habits().may_have_pulses
            states, self.stall = trajectory.settled(self.stepping.tolerance, steps, progress, y0)
            self.is_repeated = len(solves) > 1
            # What the audit has taken for a jump may be a front, which shorter steps can follow.
            is_front = hasattr(self, "path") and self.path.has_hidden_jump
            if self.stall and not (is_front and attempt < MOST_ATTEMPTS):
                break
            try:
                stepping = solves[-1].revised(attempt)
            except Stalled:  # It had stalled before, for much the same reason.
                break
            self.is_narrowed |= bool(stepping) or solves[-1].has_narrows
            needs_audit = bool(order) and solves[-1].has_jumps and not is_doubtful
            is_doubtful |= needs_audit
            if stepping:
                self.stepping, self._surveyed = stepping, None
            # A branch that it took may have shown that there is something to look for.
            elif self.stall or not (needs_audit or source.habits().may_have_pulses > has_looked):
                break
        return states
