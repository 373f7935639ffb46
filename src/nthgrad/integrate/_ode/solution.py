"""One adaptive solve of an equation on plain tensors, with what a gradient needs of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nthgrad._implicit.values import Values
from nthgrad._solvers.control import Control
from nthgrad.integrate._ode.batch import TIMES, Batch
from nthgrad.integrate._ode.equation import Equation
from nthgrad.integrate._ode.options import stepping_for
from nthgrad.integrate._ode.path import Path
from nthgrad.integrate._ode.stepping import trajectory
from nthgrad.integrate._ode.stepping.stepper import Stalled, Stepping
from nthgrad.integrate._ode.stepping.units import DerivativeTolerance


@dataclass(frozen=True)
class Plan:
    """An equation, and how to solve it."""

    equation: Equation
    settings: Control
    uses_checkpoints: bool
    tail: float = 0.0  # In this last share of the span, switches stay as they are.

    @property
    def recorder(self) -> trajectory.Recorder:
        return trajectory.Checkpoints if self.uses_checkpoints else trajectory.EveryStep


class Solution:
    """For all the entries of `values`, which have the same output times."""

    def __init__(self, plan: Plan, values: Values) -> None:
        equation, times = plan.equation, values.tensors[TIMES].tolist()
        self.plan, self.batch = plan, Batch(equation, values, plan.settings)
        self.stepping = self.stepping_for(plan.settings, equation.parts, times)
        self.progress = [self.stepping.sign * t for t in times]
        self.stall: Stalled | None = None
        self.is_tightened = False

    def stepping_for(self, settings: Control, parts: Sequence[int], times: list[float]) -> Stepping:
        return stepping_for(settings, self.plan.equation.source.epsilon, parts, times[0], times[-1])

    def solve(
        self, order: int, records: bool, progress: Sequence[float], follows: bool = True
    ) -> Tensor:
        """Return the states at `progress`, for a derivative of this order. Sets `path`.

        `follows` says whether to look for switches at all.
        """
        first, last = self.progress[0], self.progress[-1]
        y0, results = self.batch.y0.flatten(), []

        def run() -> None:
            span, recorder = (first, progress[-1]), self.plan.recorder if records else None
            self.path = Path(self.batch, self.stepping, span, order, recorder, follows)
            if self.plan.tail:
                self.path.horizon = last - self.plan.tail * (last - first)
            states, self.stall = trajectory.sample(self.path.steps(), progress, y0)
            results.append(states)
            if self.stall:
                raise self.stall

        equation = self.plan.equation
        try:
            if not equation.order:
                run()
                return results[-1]
            # Each tangent is judged as a whole, since it has the units of y times one factor.
            n, blocks = equation.source.size, 2**equation.order
            units = torch.ones_like(y0).view(-1, blocks * n)
            units[:, :n] = 0
            given = self.stepping.tolerance
            tolerance = DerivativeTolerance(given, [n] * blocks, units.flatten())
            self.stepping = replace(self.stepping, tolerance=tolerance)
            tolerance.solve(run)
        except Stalled:
            pass
        self.is_tightened = len(results) > 1
        return results[-1]
