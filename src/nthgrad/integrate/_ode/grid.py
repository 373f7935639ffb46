"""ODE methods with fixed steps. A derivative is that of the steps themselves."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from nthgrad._implicit.expansion import StandIn, expansion
from nthgrad._implicit.values import Values, examine
from nthgrad._solvers.control import Control
from nthgrad.integrate._ode.equation import Equation, Source, Theta
from nthgrad.integrate._ode.options import MOST_FIXED_STEPS, report, require_valid
from nthgrad.integrate._ode.stepping.explicit import fixed_step
from nthgrad.integrate._ode.stepping.method import Stalled
from nthgrad.integrate._ode.stepping.rules import WHOLE_STEPS
from nthgrad.integrate._ode.stepping.tableaus import FIXED


class Grid:
    """Divides each interval of `ts` into equal steps of at most `max_step`."""

    def __init__(self, settings: Control, source: Source, ts: Tensor, y0: Tensor) -> None:
        self.settings, self._source, self._ts, self._y0 = settings, source, ts, y0
        self.times = ts  # At the ends of all steps.
        self.is_output = [True] * (len(ts) - 1)  # For each step's end.
        if not (counts := examine(self._count_steps, ts, y0)):
            return
        steps = [(i, (part + 1) / count) for i, count in enumerate(counts) for part in range(count)]
        index = torch.tensor([i for i, _ in steps], device=ts.device)
        share = torch.tensor([share for _, share in steps], dtype=ts.dtype, device=ts.device)
        self.times = torch.cat([ts[:1], (1 - share) * ts[index] + share * ts[index + 1]])
        self.is_output = [share == 1 for _, share in steps]

    def _count_steps(self, values: Values) -> list[int]:
        """Return how many each interval needs, if there is a `max_step`."""
        require_valid(self.settings, *values.tensors)
        if not (max_step := self.settings.get("max_step")) or len(self._ts) < 2:
            return []
        gaps = values.tensors[0].diff().abs().reshape(-1, len(self._ts) - 1).amax(0)
        counts = (gaps / max_step - WHOLE_STEPS).ceil().clamp_min(1)
        if (total := counts.sum()) > (limit := self.settings.get("maxiter", MOST_FIXED_STEPS)):
            raise ValueError(
                f"solve_ivp: max_step={max_step} needs {total:.3g} steps, and maxiter allows "
                f"{limit}. Raise either."
            )
        return [*map(int, counts.tolist())]

    def solve(self, field: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return the states at the output times, with autograd through every step."""
        states = self._march(field, self.times, self._y0, self.is_output)
        return self._checked(torch.stack([self._y0, *states[:-1]]))

    def solve_with_checkpoints(self, equation: Equation, theta: Theta) -> Tensor:
        """Keep the states between about √n runs of √n steps. A derivative repeats one run."""

        def expand(is_output: Sequence[bool], _order: int) -> StandIn:
            self._source.require_unchanged()

            def run(y: Tensor, times: Tensor, *theta: Tensor) -> Tensor:
                field = equation.field(theta)
                return torch.stack(self._march(field, times, y, is_output))

            return run

        count = len(self.is_output)
        stacks, y = [self._y0[None]], self._y0
        for start, stop in itertools.pairwise([*range(0, count, math.isqrt(count) + 1), count]):
            run = partial(expand, self.is_output[start:stop])
            states = expansion(run, y, self.times[start : stop + 1], *theta)
            stacks, y = [*stacks, states[:-1]], states[-1].clone()
        return self._checked(torch.cat(stacks))

    def _checked(self, states: Tensor) -> Tensor:
        ts = self._ts
        if self.settings.counts is not None:
            self.settings.counts.add(len(self.is_output))

        def check(values: Values) -> None:
            spoiled = ~values.expanded(1).isfinite().all(-1).reshape(-1, len(ts))
            if spoiled.any():
                index, entry = spoiled.T.nonzero()[0].tolist()
                time = values.expanded(0).reshape(-1, len(ts))[entry, index - 1].item()
                steps = [0, *(i + 1 for i, kept in enumerate(self.is_output) if kept)][index - 1]
                reason = (
                    "the next output has a NaN or an infinity. The solution blows up, or the "
                    "steps are too long: set max_step."
                )
                report(self.settings, self._source, Stalled(time, steps, math.inf, reason))

        examine(check, ts, states)
        return states

    def _march(
        self,
        field: Callable[[Tensor, Tensor], Tensor],
        times: Tensor,
        y: Tensor,
        is_output: Sequence[bool],
    ) -> list[Tensor]:
        """Return the outputs, and then the last state."""
        tableau, outputs = FIXED[str(self.settings.method)], []
        starts, lengths = times[:-1].to(y.dtype).unbind(), times.diff().to(y.dtype).unbind()
        for t, h, kept in zip(starts, lengths, is_output, strict=True):
            y = fixed_step(tableau, field, t, h, y)
            if kept:
                outputs.append(y)
        return [*outputs, y]
