"""Checking on values that fcn makes no jump along the solution, other than those that are followed.

A derivative would miss the term of such a jump, if it moves. A front that is too steep for the
steps to resolve counts as a jump.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._implicit.calculus import for_each, with_tangents
from nthgrad._solvers.vectors import probe
from nthgrad._switches import jumps
from nthgrad.integrate._ode.batch import Batch, Hold
from nthgrad.integrate._ode.stepping import trajectory
from nthgrad.integrate._ode.stepping.stepper import Step, nudged

_SLIGHT = 1e-3  # Of the tolerance: a change in y that leaves it as it is.
_ABRUPT, _FEW = 20, 3000  # A 20th of the slope's size, and so many tolerances.
_BRIEF = 1e-4  # Of the time so far. A longer step with such a change is on a pulse's flank.
_ROUNDS = 2, 5  # These narrow a step to a 128th, and to a millionth.
_AT_ONCE, _NUMBERS_AT_ONCE = 32, 2**14  # Steps to look at together, and their states' size.

_Step = tuple[float, float, Tensor, Tensor]  # Start, stop, polynomial, and the errors allowed.


def probes(batch: Batch, y: Tensor) -> list[Tensor]:
    """Return a patternless change in y and in all that is differentiated, in their own units."""
    at = y, *batch.moving().values()
    return [jumps.nudge(x, seed) for seed, x in enumerate(at, 3)]


def slope_and_derivatives(
    batch: Batch, order: int, seeds: Sequence[Tensor], hold: Hold | None
) -> Callable[..., Tensor]:
    """Return (t, y, *moving θ) ↦ the user's slope, joined to its derivatives below `order`."""
    places, primal = sorted(batch.equation.moving), batch.equation.primal

    def slope(t: Tensor, y: Tensor, *tensors: Tensor) -> Tensor:
        return batch.evaluate(primal, t, y, hold, dict(zip(places, tensors, strict=True)))

    def with_derivative(function: Callable[..., Tensor], t: Tensor, *at: Tensor) -> Tensor:
        value, (derivative,) = with_tangents(functools.partial(function, t), at, seeds)
        return torch.cat([value if torch.is_grad_enabled() else value.detach(), derivative], -1)

    function = slope
    for _ in range(1, order):
        function = functools.partial(with_derivative, function)
    return function


class Audit:
    """For one segment of a solve for a derivative of this `order`. 0 asks for any jump at all."""

    def __init__(
        self, batch: Batch, order: int, sign: float, first: float, hold: Hold | None
    ) -> None:
        self._first = first  # The progress at which the solve began.
        self.time: float | None = None  # Of the first jump that counts.
        self._batch, self._order, self._sign, self._hold = batch, order, sign, hold
        self._steps: list[_Step] = []

    def add(self, step: Step, allowed: Tensor) -> None:
        """`allowed` is the error that each element could have in this step."""
        self._steps.append((step.start, step.stop, step.polynomial(), allowed))
        if len(self._steps) >= min(_AT_ONCE, _NUMBERS_AT_ONCE // len(allowed)):
            self.finish()

    def finish(self) -> None:
        steps, self._steps = self._steps, []
        if not steps or self.time is not None:
            return
        slopes = _Slopes(self._batch, self._order, self._sign, self._hold, steps)
        abrupt = slopes.abrupt(abs(steps[-1][1] - self._first))
        search = functools.partial(
            jumps.find, slopes.along(0), slopes.ends, first_parts=jumps.CURVED_PARTS, is_curved=True
        )
        whole = [(abrupt, jumps.LARGE_NUDGE)] if abrupt.heights.any() else []
        slight = self._batch.equation.source.epsilon ** (1 / 3)
        for found, nudge in itertools.chain(whole, jumps.fronts_and_jumps(search, _ROUNDS, slight)):
            shifts = [-nudge, nudge] if self._order else []
            if (moves := jumps.moving(found, map(slopes.along, shifts), found is not abrupt)).any():
                line, entry = moves.nonzero()[0]
                start, stop = slopes.spans[:, found.lines[line]]
                self.time = start.lerp(stop, found.sides[0, line, entry]).item()
                return


class _Slopes:
    """fcn's slope and its derivatives below `order`. Each step is a line, from 0 to 1."""

    def __init__(
        self, batch: Batch, order: int, sign: float, hold: Hold | None, steps: Sequence[_Step]
    ) -> None:
        starts, stops, polynomials, allowed = zip(*steps, strict=True)
        self._batch, self._curves = batch, torch.stack(polynomials)
        self.spans = sign * torch.tensor([starts, stops], dtype=torch.float64, device="cpu")
        self.ends = torch.stack([0 * self.spans[0], 0 * self.spans[0] + 1])[..., None]
        self._every = torch.arange(len(steps), device="cpu")
        self._lengths = self.spans.diff(dim=0).abs().view(-1, 1, 1)
        self._seeds = probes(batch, batch.own(self._curves[:, 0].abs().amax(0)))
        self._function = slope_and_derivatives(batch, max(1, order), self._seeds, hold)
        self._jitter = batch.own(torch.stack(allowed)) * _SLIGHT
        self._at_ends = at_ends = self._values(self._every, self.ends)
        # Rounding moves f by whole jumps or not at all, so one trial can miss it.
        trials = torch.stack([self._values(self._every, self.ends, seed=seed) for seed in (1, 2)])
        rounding, epsilon = (trials - at_ends).abs().amax(0).amin(0), batch.equation.source.epsilon
        least = torch.maximum(100 * rounding, epsilon**0.5 * at_ends.abs().amax(0))
        # Nor does a change count that would leave the state as it is, over the whole step.
        shape = len(steps), batch.count, -1, batch.equation.source.size
        slight = (self._jitter.cpu().reshape(shape) / self._lengths[..., None]).to(least)
        self._slight = slight.expand_as(least.view(shape)).reshape(least.shape)
        self._least = least.maximum(self._slight)

    def along(self, shift: float) -> jumps.Along:
        """Return them with y and all that is differentiated nudged by `shift`."""
        return lambda lines, shares: self._values(lines, shares, shift) / self._least[lines]

    def abrupt(self, elapsed: float) -> jumps.Jumps:
        """A front may also be as long as its step, if it moves y by only a few tolerances."""
        change = self._at_ends.diff(dim=0)[0].abs()
        is_abrupt = change * _ABRUPT > self._at_ends.abs().amax((0, 1))
        is_abrupt &= (self._least < change) & (change < self._slight * (_FEW / _SLIGHT))
        is_abrupt &= self._lengths < _BRIEF * elapsed
        heights = (change / self._least).where(is_abrupt, 0).amax(-1)
        return jumps.Jumps(self._every, self.ends, heights)

    def _values(self, lines: Tensor, shares: Tensor, shift: float = 0, seed: int = 0) -> Tensor:
        batch, spans, like = self._batch, self.spans[:, lines], self._curves[0]
        times = spans[0].lerp(spans[1], shares[..., 0])
        weights = trajectory.powers(shares.numpy(), like)
        y = batch.own((weights @ self._curves[lines])[..., 0, :]).flatten(0, 1)
        at = y, *batch.moving().values()
        y, *tensors = (x + shift * d for x, d in zip(at, self._seeds, strict=True))
        if seed:  # Move t towards the step's middle by a few roundings, and y anywhere.
            tick = 4 * torch.finfo(like.dtype).eps * times.abs()
            times = times + ((spans.mean(0) - times) / 2).clamp(-tick, tick)
            y = nudged(y, seed) + torch.cat([self._jitter] * len(shares)) * probe(y.shape, y, seed)
        ts = batch.times(times.flatten().numpy())
        found = for_each(lambda t, y: self._function(t, y, *tensors).flatten(), ts, y)
        return torch.unflatten(found, 0, shares.shape).cpu()
