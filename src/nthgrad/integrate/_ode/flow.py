"""An adaptive ODE solution, whose every derivative is an ODE with error control of its own.

A tangent solves the system (y, δy)′ = (f, δf), which is again such an ODE. A gradient solves the
adjoint equation, and its derivatives are gradients of a tangent. Moving an output time by δt adds
f δt there. Moving the first time by δt is the same as moving y₀ by −f δt.

In a stiff equation, f at an output is the output's small error times a huge Jacobian. There the
times move by *warping*: they become parameters of the equation, like any others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.attachment import Point, Seeds, Series
from nthgrad._implicit.calculus import for_each, pull_through, push_through
from nthgrad._implicit.packing import Packing
from nthgrad._implicit.rule import Transposed, attach
from nthgrad._implicit.values import Values, compute
from nthgrad._solvers.vectors import epsilon
from nthgrad.integrate._ode.batch import START, THETA, TIMES
from nthgrad.integrate._ode.clocks import Shared, together
from nthgrad.integrate._ode.equation import warp_at
from nthgrad.integrate._ode.gradient import gradient, keep
from nthgrad.integrate._ode.options import report, require_valid
from nthgrad.integrate._ode.solution import OdePlan, Solution

_SHORTEST = 64  # Roundings of t. The stages of a shorter interval would not fall inside it.


@dataclass(frozen=True)
class Flow:
    """Maps (ts, y₀, *θ) to the states at `ts`, of shape `(len(ts), len(y₀))`."""

    plan: OdePlan
    warps: bool

    def __call__(self, *inputs: Tensor) -> Tensor:
        kept: list[Tensor] = []
        settings, order = self.plan.settings, self.plan.equation.order
        # Under a transform, `requires_grad` does not tell.
        is_tracked = transforms.active() or any(tensor.requires_grad for tensor in inputs)
        records = is_tracked and torch.is_grad_enabled()

        def job(values: Values) -> Sequence[Tensor]:
            def solve(shared: Shared) -> list[Tensor]:
                plan, part, places, _ = shared
                is_kept = records and part.sizes == values.sizes
                solution = Solution(plan, part)
                states = solution.solve(order, is_kept, solution.progress)
                if solution.stall:
                    part.require_single()
                    report(settings, plan.equation.source, solution.stall)
                # A gradient that goes by entries or groups has no use for a record of the whole.
                kept[:] = (
                    [torch.tensor(part.sizes, device="cpu"), *keep(solution)] if is_kept else ()
                )
                states = states.view(-1, *part.expanded(START).shape).movedim(0, -2)
                return [states if places is None else states.take_along_dim(places[..., None], -2)]

            if not settings.is_derivative:
                require_valid(settings, values.tensors[TIMES], values.tensors[START])
            return together(solve, self.plan, values, TIMES)

        (states,) = compute(job, *inputs)
        return attach(self, states, inputs, kept)

    def warped(self, ts: Tensor, y0: Tensor, *theta: Tensor) -> Tensor:
        """Return the same states, with the movements of the times as parameters."""
        if len(ts) == 1:
            return y0[None]
        plain, moves = ts.detach(), (ts - ts.detach()).to(y0.dtype)
        knots = plain.to(y0.dtype)
        # An interval of no length cannot be stretched, so its end moves in the usual way.
        is_new = knots.diff().abs() > _SHORTEST * epsilon(knots) * knots[1:].abs()
        owners = F.pad(is_new * torch.arange(1, len(ts), device=ts.device), (1, 0)).cummax(0).values
        warp = knots.gather(0, owners), moves.gather(0, owners)
        shifts, rates = warp_at(knots, *warp)
        equation = self.plan.equation.warped(len(theta), has_corners=len(ts) > 2)
        flow = Flow(replace(self.plan, equation=equation), False)
        return flow(plain + (moves - shifts) / rates, y0, *theta, *warp)

    def push(self, inputs: Sequence[Tensor], tangents: Seeds) -> Tensor:
        equation = self.plan.equation
        equation.source.require_differentiable()
        ts, y0, *theta = inputs
        if (shifts := tangents.get(TIMES)) is not None and self.warps:
            return push_through(self.warped, inputs, tangents)
        moved = [place - THETA for place in tangents if place >= THETA]
        start = tangents.get(START, torch.zeros_like(y0))
        if shifts is not None:
            shifts = shifts.to(y0.dtype)
            start = start - equation.slope(ts[0].to(y0.dtype), y0, theta, None) * shifts[0]
        plan = replace(
            self.plan,
            equation=equation.tangent(len(theta), moved),
            settings=self.plan.settings.derived,
        )
        seeds = (tangents[THETA + place] for place in moved)
        joint = replace(self, plan=plan)(ts, torch.cat([y0, start]), *theta, *seeds)
        states, changes = joint.chunk(2, -1)
        if shifts is None:
            return changes
        return changes + self.slopes(ts, states, theta) * shifts[:, None]

    def widened(self, series: Series, inputs: Sequence[Tensor], rests: Seeds) -> Tensor | None:
        equation, (ts, y0, *theta) = self.plan.equation, inputs
        source = equation.source
        if TIMES in rests or source.switches() or source.may_branch():
            return None
        source.require_differentiable()
        moved = [place - THETA for place in rests if place >= THETA]
        start = torch.cat([y0[None], rests.get(START, y0.new_zeros(series.rows - 1, len(y0)))])
        equation = equation.widened(series, len(theta), moved)
        plan = replace(self.plan, equation=equation, settings=self.plan.settings.derived)
        seeds = (rests[THETA + place] for place in moved)
        joint = replace(self, plan=plan)(ts, start.flatten(), *theta, *seeds)
        return joint.view(len(ts), series.rows, -1).transpose(0, 1)

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds:
        self.plan.equation.source.require_differentiable()
        inputs = point.inputs
        if TIMES in free and self.warps:
            return pull_through(self.warped, inputs, cotangent, free)
        covered = [START, *(place for place in free if place >= THETA)]
        packing = Packing([inputs[place] for place in covered], cotangent.dtype, cotangent.device)
        row = self._gradient(covered, packing, point.kept, cotangent, *inputs)
        found = dict(zip(covered, packing.unpack(row), strict=True))
        if TIMES in free:
            ts, _, *theta = inputs
            first = cotangent[0] - found[START]
            weights = torch.cat([first[None], cotangent[1:]])
            found[TIMES] = (self.slopes(ts, point.output, theta) * weights).sum(-1).to(ts.dtype)
        return {place: found[place] for place in free}

    def _gradient(
        self, covered: Sequence[int], packing: Packing, kept: Sequence[Tensor], *given: Tensor
    ) -> Tensor:
        """Map a cotangent and the inputs to the packed gradient in the `covered` inputs."""
        (row,) = compute(partial(self._gradient_job, covered, packing, kept), *given)
        again = partial(self._gradient, covered, packing, kept)
        return attach(Transposed(self, covered, packing, again), row, given)

    def slopes(self, ts: Tensor, states: Tensor, theta: Sequence[Tensor]) -> Tensor:
        rows = torch.cat([ts.to(states.dtype)[:, None], states], -1)
        return for_each(lambda row: self.plan.equation.slope(row[0], row[1:], theta, None), rows)

    def _gradient_job(
        self, covered: Sequence[int], packing: Packing, kept: Sequence[Tensor], values: Values
    ) -> Sequence[Tensor]:
        places = [place - THETA for place in covered[1:]]

        def solve(aligned: Shared) -> list[Tensor]:
            plan, part, own, _ = aligned
            point, shared = part.without_first()  # Cotangents along `shared` have one solution.
            g = part.expanded(0)
            if own is not None:
                every = g.new_zeros(*g.shape[:-2], len(point.tensors[TIMES]), g.shape[-1])
                g = every.scatter_add_(-2, own[..., None].expand_as(g), g)
            is_same = kept and tuple(kept[0].tolist()) == point.sizes and part.sizes == values.sizes
            last = list(range(-2 - len(shared), -2))
            g = g.movedim(shared, last)
            stack = g.reshape(math.prod(point.sizes), -1, *g.shape[-2:])
            row = gradient(plan, point, stack, places, packing, kept[1:] if is_same else [])
            last = [axis + 1 for axis in last]
            return [row.reshape(*g.shape[:-2], packing.size).movedim(last, shared)]

        return together(solve, self.plan, values, 1 + TIMES)
