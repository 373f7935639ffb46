"""An adaptive ODE solution, whose every derivative is an ODE with error control of its own.

A tangent solves the system (y, δy)′ = (f, δf), which is again such an ODE. A gradient solves the
adjoint equation, and its derivatives are gradients of a tangent. Moving an output time by δt adds
f δt there. Moving the first time by δt is the same as moving y₀ by −f δt.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nthgrad._core import transforms
from nthgrad._implicit.calculus import Pull, for_each, pullback, restricted, with_tangents
from nthgrad._implicit.packing import Packing
from nthgrad._implicit.rule import Point, Seeds, Transposed, attach
from nthgrad._implicit.values import Job, Values, compute, entry_by_entry, together_or_apart
from nthgrad._solvers import trajectory
from nthgrad._solvers.adjoint import Sweep
from nthgrad._solvers.runge_kutta import ADAPTIVE, Field, Stalled, Stepping
from nthgrad.integrate._settings import Settings, failed_status

_TIMES, _START = 0, 1  # The inputs are ts, y₀, and then the field's tensors.
# Of the whole span. Steps this short notice a pulse, and no round rate puts one on the zero of
# rk23's error estimate, at h · rate = −1.
_LONGEST_STEP = 0.25 / math.e


def require_valid(ts: Tensor, y0: Tensor) -> None:
    """For plain tensors, with any leading axes."""
    gaps = ts.diff()
    if not (ts.isfinite().all() and ((gaps >= 0).all(-1) | (gaps <= 0).all(-1)).all()):
        raise ValueError(
            "solve_ivp: ts must be finite, and either increasing or decreasing, "
            f"got {ts.flatten()[:8].tolist()}{' and more' if ts.numel() > 8 else ''}."
        )
    if not y0.isfinite().all():
        raise ValueError("solve_ivp: y0 must be finite, got a NaN or an infinity.")


def report(settings: Settings, stall: Stalled) -> None:
    settings.fail(
        f"stopped at t = {stall.time:.9g} after {stall.steps} steps: {stall}",
        failed_status(stall.steps, stall.ratio),
    )


@dataclass(frozen=True)
class Flow:
    """Maps (ts, y₀, *θ) to the states at `ts`, of shape `(len(ts), len(y₀))`."""

    field: Callable[..., Tensor]  # (t, y, *θ) ↦ y′, on real vectors
    epsilon: float
    settings: Settings
    uses_checkpoints: bool
    require_unchanged: Callable[[], None]

    def __call__(self, *inputs: Tensor) -> Tensor:
        kept: list[Tensor] = []
        # Under a transform, `requires_grad` does not tell.
        records = torch.is_grad_enabled() and any(
            [transforms.active() or tensor.requires_grad for tensor in inputs]  # noqa: C419
        )

        def job(values: Values) -> Sequence[Tensor]:
            def solve(part: Values) -> list[Tensor]:
                if not self.settings.is_derivative:
                    require_valid(part.tensors[_TIMES], part.tensors[_START])
                states, record, stall = self._solve(part, records and part is values)
                if stall:
                    part.require_single()
                    report(self.settings, stall)
                kept[:] = record
                return [states]

            return _sharing_times(solve, _TIMES, values)

        (states,) = compute(job, *inputs)
        return attach(self, states, inputs, kept)

    def push(self, inputs: Sequence[Tensor], tangents: Seeds) -> Tensor:
        self.require_unchanged()
        ts, y0, *theta = inputs
        n, count, shifts = len(y0), len(theta), tangents.get(_TIMES)
        moved = [place for place in tangents if place > _START]
        free = [0, *(place - _START for place in moved)]
        start = tangents.get(_START, torch.zeros_like(y0))
        if shifts is not None:
            shifts = shifts.to(y0.dtype)
            start = start - self.field(ts[0].to(y0.dtype), y0, *theta) * shifts[0]

        def field(t: Tensor, state: Tensor, *given: Tensor) -> Tensor:
            y, change = state.split(n)
            at = y, *given[:count]
            function = restricted(partial(self.field, t), at, free)
            f, (df,) = with_tangents(function, [at[i] for i in free], [change, *given[count:]])
            return torch.cat([f if torch.is_grad_enabled() else f.detach(), df])

        joint = replace(self, field=field, settings=self.settings.derived)
        seeds = (tangents[place] for place in moved)
        states, changes = joint(ts, torch.cat([y0, start]), *theta, *seeds).chunk(2, -1)
        if shifts is None:
            return changes
        return changes + self._slopes(ts, states, theta) * shifts[:, None]

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds:
        self.require_unchanged()
        inputs = point.inputs
        covered = [_START, *(place for place in free if place > _START)]
        packing = Packing([inputs[place] for place in covered], cotangent.dtype)
        gradient = self._gradient(covered, packing, point.kept, cotangent, *inputs)
        found = dict(zip(covered, packing.unpack(gradient), strict=True))
        if _TIMES in free:
            ts, _, *theta = inputs
            first = cotangent[0] - found[_START]
            weights = torch.cat([first[None], cotangent[1:]])
            found[_TIMES] = (self._slopes(ts, point.output, theta) * weights).sum(-1).to(ts.dtype)
        return {place: found[place] for place in free}

    def _gradient(
        self, covered: Sequence[int], packing: Packing, kept: Sequence[Tensor], *given: Tensor
    ) -> Tensor:
        """Map a cotangent and the inputs to the packed gradient in the `covered` inputs."""
        (row,) = compute(partial(self._gradient_job, covered, packing, kept), *given)
        again = partial(self._gradient, covered, packing, kept)
        return attach(Transposed(self, covered, packing, again), row, given)

    def _slopes(self, ts: Tensor, states: Tensor, theta: Sequence[Tensor]) -> Tensor:
        rows = torch.cat([ts.to(states.dtype)[:, None], states], -1)
        return for_each(lambda row: self.field(row[0], row[1:], *theta), rows)

    def _stepping(self, settings: Settings, ts: Tensor) -> tuple[Stepping, list[float]]:
        """Return how to step, and the output times as progress."""
        times = ts.tolist()
        sign, span = 1.0 if times[-1] >= times[0] else -1.0, abs(times[-1] - times[0])
        usual, least = (1e-7, 1e-300) if self.epsilon < 1e-10 else (1e-5, 1e-37)
        rtol = settings.get("rtol", usual)
        stepping = Stepping(
            ADAPTIVE[str(settings.method)],
            rtol,
            max(settings.get("atol", (rtol or usual) / 100), least),
            min(settings.get("max_step", _LONGEST_STEP * span), span),
            settings.get("maxiter", 100_000),
            sign,
        )
        return stepping, [sign * t for t in times]

    @property
    def _recorder(self) -> type[trajectory.Checkpoints | trajectory.EveryStep]:
        return trajectory.Checkpoints if self.uses_checkpoints else trajectory.EveryStep

    def _plain_field(self, values: Values) -> Field:
        """Return the field of all the entries of a batch, as one vector."""
        y0, theta, field = values.expanded(_START), values.tensors[_START + 1 :], self.field
        time = partial(torch.scalar_tensor, dtype=y0.dtype, device=y0.device)
        if not values.levels:
            return lambda t, y: field(time(t), y, *theta)
        return lambda t, y: _at(field, values, [_START], time(t), y.view(y0.shape)).flatten()

    def _solve(self, values: Values, records: bool) -> tuple[Tensor, list[Tensor], Stalled | None]:
        y0 = values.expanded(_START)
        stepping, progress = self._stepping(self.settings, values.tensors[_TIMES])
        record = self._recorder() if records else None
        field = self._plain_field(values)
        states, stall = trajectory.solve(field, progress, y0.flatten(), stepping, record)
        states = states.view(-1, *y0.shape).movedim(0, -2)
        return states, record.tensors() if record else [], stall

    def _gradient_job(
        self, covered: Sequence[int], packing: Packing, kept: Sequence[Tensor], values: Values
    ) -> Sequence[Tensor]:
        def solve(part: Values) -> list[Tensor]:
            point, shared = part.without_first()  # Cotangents along `shared` have one solution.
            g = part.expanded(0)
            last = list(range(-2 - len(shared), -2))
            g = g.movedim(shared, last)
            stack = g.reshape(math.prod(point.sizes), -1, *g.shape[-2:])
            row = self._sweep(point, stack, covered, packing, kept if part is values else [])
            last = [axis + 1 for axis in last]
            return [row.reshape(*g.shape[:-2], packing.size).movedim(last, shared)]

        return _sharing_times(solve, 1 + _TIMES, values)

    def _sweep(
        self,
        point: Values,
        cotangents: Tensor,
        covered: Sequence[int],
        packing: Packing,
        kept: Sequence[Tensor],
    ) -> Tensor:
        """Take cotangents of shape `(problems, count, len(ts), len(y))` to gradients."""
        settings, ts = self.settings.derived, point.tensors[_TIMES]
        forwards, progress = self._stepping(self.settings, ts)
        jumps: dict[float, Tensor] = {}
        stacks = cotangents.movedim(2, 0)
        for s, g, used in zip(progress, stacks, stacks.flatten(1).any(1).tolist(), strict=True):
            if used:
                jumps[s] = jumps[s] + g if s in jumps else g
        nothing = cotangents.new_zeros(*cotangents.shape[:2], packing.size)
        if not jumps:
            return nothing
        kept = kept or self._solve(point, True)[1]
        linear = _Linearized(self.field, point, covered, packing)
        stepping = self._stepping(settings, ts)[0]
        sweep = Sweep(linear.product, linear.jacobians, jumps, packing.size, stepping)
        try:
            reached = kept[0].flatten()[-1].item() if kept else progress[0]
            if max(jumps) > reached:
                raise Stalled(forwards.sign * reached, 0, math.inf, "the solution ends there.")
            field = self._plain_field(point)
            stretches = self._recorder.backwards(kept, field, forwards) if kept else ()
            return sweep.run(stretches, progress[0])
        except Stalled as stall:
            failure = stall
        point.require_single()
        report(settings, failure)
        return nothing + math.nan


def _sharing_times(job: Job, place: int, values: Values) -> Sequence[Tensor]:
    """Run `job` on batches whose entries have the same output times."""
    if values.is_batched(place):
        return entry_by_entry(partial(_sharing_times, job, place), values)
    return together_or_apart(job, values)


def _at(
    field: Callable[..., Tensor], point: Values, places: Sequence[int], t: Tensor, *given: Tensor
) -> Tensor:
    """Evaluate the field for each entry of a batch, with other tensors in some of its places."""
    values = point.varying(dict(zip(places, given, strict=True)))
    return values.evaluate(lambda _ts, *rest: field(t, *rest))


class _Linearized:
    """The field's derivatives in the `covered` inputs, y first, for each entry of a batch."""

    def __init__(
        self, field: Callable[..., Tensor], point: Values, covered: Sequence[int], packing: Packing
    ) -> None:
        self._y0, *self._theta = map(point.expanded, covered)
        self._function, self._packing = partial(_at, field, point, covered), packing
        self._latest: tuple[float, Pull] | None = None

    def _rows(self, pull: Pull, cotangents: Tensor) -> Tensor:
        leading = cotangents.shape[1:-1]
        return for_each(lambda row: self._packing.pack(pull(row), leading), cotangents)

    def product(self, t: float, state: Callable[[], Tensor], rows: Tensor) -> Tensor:
        y0 = self._y0
        if self._latest is None or self._latest[0] != t:  # A step's last stages share their time.
            function = partial(self._function, y0.new_full((), t))
            self._latest = t, pullback(function, state().view_as(y0), *self._theta)[1]
        products = self._rows(self._latest[1], rows.transpose(0, 1).reshape(-1, *y0.shape))
        return products.reshape(len(products), len(rows), -1).transpose(0, 1)

    def jacobians(self, times: NDArray[np.float64], states: Tensor) -> Tensor | None:
        y0, count = self._y0, len(times)
        at_each = partial(transforms.map_first_axis, self._function, y0.new_tensor(times))
        theta = (tensor.expand(count, *tensor.shape) for tensor in self._theta)
        try:
            f, pull = pullback(at_each, states.view(count, *y0.shape), *theta)
        except RuntimeError:  # Not all of a user's code can be batched.
            return None
        n = y0.shape[-1]
        basis = torch.eye(n, dtype=y0.dtype, device=y0.device).expand(*f.shape, n).movedim(-1, 0)
        return self._rows(pull, basis).reshape(n, count, -1, self._packing.size).movedim(0, 2)
