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
from nthgrad.integrate._ode.gentleness import without_gentle
from nthgrad.integrate._ode.stepping import trajectory
from nthgrad.integrate._ode.stepping.stepper import Step, nudged

_SLIGHT = 1e-3  # Of the tolerance: a change in y that leaves it as it is.
_ABRUPT, _FEW = 20, 3000  # A 20th of the slope's size, and so many tolerances.
_BRIEF = 1e-4  # Of the time so far. A longer step with such a change is on a pulse's flank.
_ROUNDS = 2, 5  # These narrow a step to a 128th, and to a millionth.
_AT_ONCE, _NUMBERS_AT_ONCE = 32, 2**14  # Steps to look at together, and their states' size.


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
        self.front: tuple[float, float] | None = None  # Its progress and width, if it is smooth.
        self._batch, self._order, self._sign, self._hold = batch, order, sign, hold
        self._steps: list[tuple[float, float, Tensor, Tensor]] = []
        self._has_suspect = False

    def add(self, step: Step, allowed: Tensor, is_suspect: bool) -> None:
        """`allowed` is the error that each element could have in this step.

        With no suspect, only those steps are searched that are not gentle.
        """
        self._steps.append((step.start, step.stop, step.polynomial(), allowed))
        self._has_suspect |= is_suspect
        if len(self._steps) >= min(_AT_ONCE, _NUMBERS_AT_ONCE // len(allowed)):
            self.finish()

    def finish(self) -> None:
        steps, self._steps = self._steps, []
        has_suspect, self._has_suspect = self._has_suspect, False
        if steps and not has_suspect:
            steps = without_gentle(self._batch, self._sign, steps)
        if not steps or self.time is not None:
            return
        batch, n = self._batch, self._batch.equation.source.size
        starts, stops, polynomials, allowed = zip(*steps, strict=True)
        curves, like = torch.stack(polynomials), polynomials[0]
        spans = self._sign * torch.tensor([starts, stops], dtype=torch.float64, device="cpu")

        own, theta = batch.own, [*batch.moving().values()]
        seeds = probes(batch, own(curves[:, 0].abs().amax(0)))
        function = slope_and_derivatives(batch, max(1, self._order), seeds, self._hold)

        jitter = own(torch.stack(allowed)) * _SLIGHT

        def values(lines: Tensor, shares: Tensor, shift: float = 0, seed: int = 0) -> Tensor:
            times = spans[0, lines].lerp(spans[1, lines], shares[..., 0])
            weights = trajectory.powers(shares.numpy(), like)
            y = own((weights @ curves[lines])[..., 0, :]).flatten(0, 1)
            y, *tensors = (x + shift * d for x, d in zip([y, *theta], seeds, strict=True))
            if seed:  # Move t towards the step's middle by a few roundings, and y anywhere.
                tick = 4 * torch.finfo(like.dtype).eps * times.abs()
                times = times + ((spans[:, lines].mean(0) - times) / 2).clamp(-tick, tick)
                y = nudged(y, seed) + torch.cat([jitter] * len(shares)) * probe(y.shape, y, seed)
            ts = batch.times(times.flatten().numpy())
            found = for_each(lambda t, y: function(t, y, *tensors).flatten(), ts, y)
            return torch.unflatten(found, 0, shares.shape).cpu()

        every = torch.arange(len(steps), device="cpu")
        ends = torch.stack([0 * spans[0], 0 * spans[0] + 1])[..., None]
        at_ends, epsilon = values(every, ends), batch.equation.source.epsilon
        # Rounding moves f by whole jumps or not at all, so one trial can miss it.
        trials = torch.stack([values(every, ends, seed=seed) for seed in (1, 2)])
        rounding = (trials - at_ends).abs().amax(0).amin(0)
        least = torch.maximum(100 * rounding, epsilon**0.5 * at_ends.abs().amax(0))
        # Nor does a change count that would leave the state as it is, over the whole step.
        lengths = spans.diff(dim=0).abs().view(-1, 1, 1, 1)
        slight = (jitter.cpu().reshape(len(steps), batch.count, 1, n) / lengths).to(least)
        blocks = least.view(len(steps), batch.count, -1, n)
        least = blocks.maximum(slight).view_as(least)

        def along(shift: float) -> jumps.Along:
            return lambda lines, shares: values(lines, shares, shift) / least[lines]

        # A front may also be as long as its step, if it moves y by only a few tolerances.
        change = at_ends.diff(dim=0)[0].abs()
        is_abrupt = change * _ABRUPT > at_ends.abs().amax((0, 1))
        is_abrupt &= change < (slight * (_FEW / _SLIGHT)).expand_as(blocks).reshape(change.shape)
        is_abrupt &= spans.diff(dim=0).abs().view(-1, 1, 1) < _BRIEF * abs(stops[-1] - self._first)
        heights = (change / least).where(is_abrupt & (change > least), 0).amax(-1)
        whole = [(jumps.Jumps(every, ends, heights), jumps.LARGE_NUDGE)] * bool(heights.any())
        search = functools.partial(
            jumps.find, along(0), ends, first_parts=jumps.CURVED_PARTS, is_curved=True
        )
        narrow = jumps.fronts_and_jumps(search, _ROUNDS, epsilon ** (1 / 3))

        def place(found: jumps.Jumps, marked: Tensor) -> list[float]:
            line, entry = marked.nonzero()[0]
            start, stop = spans[:, found.lines[line]]
            return [*start.lerp(stop, found.sides[:, line, entry]).tolist()]

        for found, nudge in itertools.chain(whole * has_suspect, narrow):
            shifts = [-nudge, nudge] if self._order else []
            if (moves := jumps.moving(found, map(along, shifts), found.sides is not ends)).any():
                self.time = place(found, moves)[0]
                if self._order and (front := jumps.smooth_front(search, _ROUNDS)):
                    first, last = (self._sign * t for t in place(front, front.heights > 0))
                    is_resolvable = last - first > epsilon**0.5 * (last - self._first)
                    self.front = (first, last - first) if is_resolvable else None
                return
