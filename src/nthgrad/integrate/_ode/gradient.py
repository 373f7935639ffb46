"""The gradient of an ODE's solution on plain tensors: a sweep back through its segments."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import Pull, for_each, pullback, pullback_of_leaves
from nthgrad._implicit.packing import Packing
from nthgrad._implicit.values import Values
from nthgrad.integrate._ode.batch import TIMES, Batch, Hold, within_domain
from nthgrad.integrate._ode.options import STIFF, report, stepping_for
from nthgrad.integrate._ode.path import Segment
from nthgrad.integrate._ode.solution import OdePlan, Solution
from nthgrad.integrate._ode.stepping.adjoint import Sweep
from nthgrad.integrate._ode.stepping.method import Jacobian, Stalled
from nthgrad.integrate._ode.stepping.stepper import Stepping

_SLOW = 20  # Times the solve's evaluations.
_warned: set[object] = set()


class SlowGradientWarning(UserWarning):
    """An ODE's gradient took over 20 times as many evaluations as its solution.

    It is given once for each function.
    """


def keep(solution: Solution) -> list[Tensor]:
    """Return what a gradient can use again: the count of evaluations, and perhaps the record."""
    count = torch.tensor(solution.batch.evaluations, device="cpu")
    if not hasattr(solution, "path"):  # It failed before its first step.
        return [count]
    path, plan = solution.path, solution.plan
    is_usable = path.segments and path.is_free_of_switches(plan.equation.order + 1)
    is_usable = is_usable and not (solution.is_repeated and plan.uses_checkpoints)
    is_usable = is_usable and not solution.is_narrowed  # The sweep must learn of that too.
    return [count, *(path.segments[0].record if is_usable else ())]


def gradient(
    plan: OdePlan,
    point: Values,
    cotangents: Tensor,
    places: Sequence[int],
    packing: Packing,
    kept: Sequence[Tensor],
) -> Tensor:
    """Take cotangents `(problems, count, len(ts), len(y))` to gradients in y₀ and θ's `places`."""
    solution = Solution(replace(plan, equation=plan.equation.also_moving(places)), point)
    jumps: dict[float, Tensor] = {}
    stacks, first = cotangents.movedim(2, 0), solution.progress[0]
    for s, g, used in zip(
        solution.progress, stacks, stacks.flatten(1).any(1).tolist(), strict=True
    ):
        if used:
            jumps[s] = jumps[s] + g if s in jumps else g
    nothing = cotangents.new_zeros(*cotangents.shape[:2], packing.size)
    if not jumps:
        return nothing
    batch, settings = solution.batch, plan.settings.derived
    parts = [*plan.equation.parts, *packing.sizes[1:]]
    variables = packing.pack([batch.y0, *map(batch.parameter, places)], batch.leading).abs()

    def swept() -> Tensor:
        times = point.tensors[TIMES].tolist()
        stepping = stepping_for(settings, plan.equation.source, parts, times, is_adjoint=True)
        stepping, tolerance = (
            replace(stepping, outlook=solution.stepping.outlook),
            stepping.tolerance,
        )
        if solution.is_narrowed:
            stepping = replace(stepping, max_step=solution.stepping.max_step)
        tolerance.variables = variables.view(len(nothing), 1, -1).expand_as(nothing).flatten()
        return tolerance.settle(
            functools.partial(run, stepping),
            lambda old, new: tolerance.agree(old.flatten(), new.flatten()),
        )

    def run(stepping: Stepping) -> Tensor:
        sweep = Sweep(jumps, packing.size, stepping)
        for hold, record, transfer, stop in reversed(segments):
            if transfer and stop < max(jumps):
                sweep.pull_back(functools.partial(transfer.pull, places, pack=packing.pack))
            linear = _Linearized(batch, hold, places, packing)
            for stretch in plan.recorder.backwards(record, batch.system(hold), solution.stepping):
                sweep.cross(stretch, linear)
        return sweep.finish(first)

    try:
        solution.look_ahead()
        # The value's solve did not know that a pulse of no height would matter.
        is_blind = plan.equation.source.habits().has_features and solution.survey.has_zeros
        segments = _segments(solution, () if is_blind else kept[1:], max(jumps))
        forwards = int(kept[0]) if kept else batch.evaluations
        try:
            result = swept()
        except Stalled:
            if len(segments) == 1 or solution.path.ledger.has_terms:
                raise
            # A segment may end right where the Jacobian is infinite, as that of sqrt(y) is at 0.
            segments = _segments(solution, (), max(jumps), follows=False)
            result = swept()
    except Stalled as stall:
        failure = stall
    else:
        if settings.method != STIFF:
            _warn_if_slow(plan, forwards, batch.evaluations)
        return result
    point.require_single()
    report(settings, plan.equation.source, failure)
    return nothing + math.nan


def _segments(
    solution: Solution, record: Sequence[Tensor], last: float, follows: bool = True
) -> list[Segment]:
    """Return the solution as far as the progress `last`, solving again if there is no record."""
    if not record:
        solution.solve(
            solution.plan.equation.order + 1, True, [solution.progress[0], last], follows
        )
        if solution.stall:
            raise solution.stall
        return solution.path.segments
    if last > (reached := record[0].flatten()[-1].item()):
        raise Stalled(solution.stepping.sign * reached, 0, math.inf, "the solution ends there.")
    return [Segment(None, [*record], None, reached)]


def _warn_if_slow(plan: OdePlan, forwards: int, backwards: int) -> None:
    name = plan.equation.source.name
    if backwards > _SLOW * forwards > 0 and name is not None and name not in _warned:
        _warned.add(name)
        message = (
            f"{plan.settings.caller}: a gradient took {backwards:,} evaluations of fcn, where the "
            f"solution took {forwards:,}. For training, derivatives='steps' and norm='rms' are "
            "much faster, though they control the gradient's error less."
        )
        warnings.warn(SlowGradientWarning(message), stacklevel=2)


class _Linearized:
    """The field's derivatives in y and in θ's `places`, for each entry of a batch."""

    def __init__(
        self, batch: Batch, hold: Hold | None, places: Sequence[int], packing: Packing
    ) -> None:
        self._batch, self._hold, self._places, self._packing = batch, hold, places, packing
        self._theta = [batch.parameter(place).detach().requires_grad_() for place in places]
        self._is_checked = False
        self._latest: tuple[float, Hold | None, Pull] | None = None

    def product(self, t: float, state: Callable[[], Tensor], rows: Tensor) -> Tensor:
        def compute(hold: Hold | None) -> Tensor:
            latest = self._latest
            if not latest or latest[0] != t or latest[1] is not hold:  # Stages can share a time.
                self._latest = latest = t, hold, self._pull(t, state(), hold)
            if rows.shape[:2] == (1, 1):
                return self._packing.pack(latest[2](rows.view_as(self._batch.y0))).view(1, 1, -1)
            return self._times(latest[2], rows[None])[0]

        return within_domain(compute, self._hold)

    def jacobians(self, times: NDArray[np.float64], states: Tensor) -> Tensor | None:
        y0, count = self._batch.y0, len(times)
        function = functools.partial(self._slopes, self._hold)
        at_each = functools.partial(transforms.map_first_axis, function, self._batch.times(times))
        theta = (tensor.expand(count, *tensor.shape) for tensor in self._theta)
        try:
            f, pull = pullback(at_each, states.view(count, *y0.shape), *theta)
        except RuntimeError:  # Not all of a user's code can be batched.
            return None
        n = y0.shape[-1]
        basis = torch.eye(n, dtype=y0.dtype, device=y0.device).expand(*f.shape, n).movedim(-1, 0)
        return self._rows(pull, basis).reshape(n, count, -1, self._packing.size).movedim(0, 2)

    def adjoint_jacobian(self, t: float, y: Tensor, count: int) -> Jacobian:
        batch, pull = self._batch, self._pull(t, y, None)
        shape = batch.count, count, self._packing.size
        return batch.jacobian(
            t, y.view(batch.y0.shape), shape, lambda v: self._times(pull, -v), None
        )

    def _slopes(self, hold: Hold | None, t: Tensor, y: Tensor, *theta: Tensor) -> Tensor:
        return self._batch.slopes(t, y, hold, dict(zip(self._places, theta, strict=True)))

    def _pull(self, t: float, y: Tensor, hold: Hold | None) -> Pull:
        function = functools.partial(self._slopes, hold, self._batch.time(t))
        # A function that cannot branch needs its graph checked only once.
        linearize = pullback_of_leaves if self._is_checked else pullback
        self._is_checked = not self._batch.equation.source.may_branch()
        return linearize(
            function, y.view_as(self._batch.y0).detach().requires_grad_(), *self._theta
        )[1]

    def _rows(self, pull: Pull, cotangents: Tensor) -> Tensor:
        leading = cotangents.shape[1:-1]
        return for_each(lambda row: self._packing.pack(pull(row), leading), cotangents)

    def _times(self, pull: Pull, stack: Tensor) -> Tensor:
        """For rows of shape `(stack, problems, count, len(y))`."""
        moved = stack.transpose(1, 2)
        products = self._rows(pull, moved.reshape(-1, *self._batch.y0.shape))
        return products.view(*moved.shape[:-1], -1).transpose(1, 2)
