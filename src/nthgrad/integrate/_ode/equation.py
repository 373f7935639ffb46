"""An ODE, and the larger ODE that also carries a tangent of its solution.

For y′ = f(t, y, θ), the tangent obeys δy′ = δf, so (y, δy) is the state of another ODE. Doing that
again gives every order.

Where f jumps from f⁻ to f⁺, because a gap g(t, y, θ) passes zero, a perturbed solution makes the
jump later, by δτ = −δg / (dg/dt). It follows f⁻ for that much longer, so the tangent jumps too:

    δy⁺ = δy⁻ + (f⁻ − f⁺) δτ.

The larger ODE thus has a *transfer*: a map of its state at each switch. Its own tangent goes
through that map in the same way, which `perturbed` spells out.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._implicit.attachment import Series, with_rests
from nthgrad._implicit.calculus import restricted, with_tangents
from nthgrad._solvers.vectors import or_one
from nthgrad._switches.regions import Layout, Regions

Theta = Sequence[Tensor]  # A function uses the tensors that it knows, and ignores later ones.
Slope = Callable[[Tensor, Tensor, Theta, Any], Tensor]  # The last is a mode to watch it, or None.


class Flip(NamedTuple):
    """Switches that change together, seen from a point just past them."""

    layout: Layout
    before: Tensor  # The codes to hold.
    after: Tensor
    column: Tensor  # Whose gap gives the time. It is −1 if nothing changes or nothing moves.
    back: Tensor  # What to add to (t, y) for a point just before them.
    to_gap: Tensor  # The same for a point where the gap has a slope.


class Habits(NamedTuple):
    """What the operations of the user's function have shown so far."""

    reads_time: bool
    may_have_pulses: bool  # It reads t in a way that is worth a look ahead.
    has_features: bool  # It reads y in a way that is worth a look back.
    has_timed_switches: bool  # Some do not depend on y.
    is_doubtful: bool  # An operation is neither smooth by the catalogue, nor has a rule.


class Source(NamedTuple):
    """What all the equations that derive from one user's function share."""

    name: object  # The same for every call with that function's code. None if it needs no advice.
    parts: Sequence[int]  # The sizes of the state's tensors.
    epsilon: float
    origin: float  # The user's time at which the solver's is 0.
    switches: Callable[[], set[int]]  # The kinds that the function has shown: JUMP and KINK.
    may_branch: Callable[[], bool]
    habits: Callable[[], Habits]
    sights: dict[Any, Any]  # What a look along t has found, for the next solve at the same point.
    require_unchanged: Callable[[], None]
    leak: str | None  # Why autograd's slope in y is not the true one.
    precondition: Callable[[Tensor, Tensor, Tensor, Tensor, Theta], Tensor] | None  # (t, y, h, r)

    @property
    def size(self) -> int:
        return sum(self.parts)

    def require_differentiable(self) -> None:
        self.require_unchanged()
        if self.leak:
            raise RuntimeError(self.leak)


@dataclass(frozen=True)
class Equation:
    """The state is a real vector: the user's own, and then derivatives of the same size."""

    source: Source
    slope: Slope
    primal: Slope  # That of the user's own part of the state.
    count: int  # The user's functions have so many of θ's tensors.
    transfer: Callable[[Tensor, Tensor, Theta, Flip], Tensor] = lambda _t, y, *_: y
    order: int = 0
    copies: int = 1
    moving: frozenset[int] = frozenset()  # The places in θ that have been differentiated.
    has_corners: bool = False  # Whether the slope may jump at each output time.

    @property
    def parts(self) -> list[int]:
        return [*self.source.parts] * self.copies

    def field(self, theta: Theta) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda t, y: self.slope(t, y, theta, None)

    def tangent(self, count: int, moved: Sequence[int]) -> "Equation":
        """θ has `count` tensors. The new θ continues with a tangent for each that `moved`."""

        def jointly(function: Callable[..., Tensor], state: Tensor, theta: Theta) -> Tensor:
            y, change = state.chunk(2)
            at, free = [y, *theta[:count]], [0, *(place + 1 for place in moved)]
            seeds = [change, *theta[count : count + len(moved)]]
            partial = restricted(lambda y, *theta: function(y, theta), at, free)
            value, (tangent,) = with_tangents(partial, [at[i] for i in free], seeds)
            return torch.cat([value if torch.is_grad_enabled() else value.detach(), tangent])

        def slope(t: Tensor, state: Tensor, theta: Theta, mode: Any) -> Tensor:
            return jointly(lambda y, theta: self.slope(t, y, theta, mode), state, theta)

        def transfer(t: Tensor, state: Tensor, theta: Theta, flip: Flip) -> Tensor:
            return jointly(self.perturbed(t, state.chunk(2)[0], theta[:count], flip), state, theta)

        moving = self.moving | {*moved}
        larger = replace(self, order=self.order + 1, copies=2 * self.copies, moving=moving)
        return replace(larger, slope=slope, transfer=transfer)

    def widened(self, series: Series, count: int, moved: Sequence[int]) -> "Equation":
        """Do as `tangent` does, with all of Taylor mode's rows. There must be no switches."""

        def slope(t: Tensor, state: Tensor, theta: Theta, mode: Any) -> Tensor:
            stacks = with_rests(theta[:count], moved, theta[count : count + len(moved)])
            given, stacked = [state.view(series.rows, -1), *stacks], [0, *(i + 1 for i in moved)]
            return series.of(lambda y, *own: self.slope(t, y, own, mode), given, stacked).flatten()

        order, copies = self.order + series.order, self.copies * series.rows
        return replace(self, slope=slope, order=order, copies=copies, moving=self.moving | {*moved})

    def perturbed(
        self, t: Tensor, y: Tensor, theta: Theta, flip: Flip
    ) -> Callable[[Tensor, Theta], Tensor]:
        """Return the transfer of nearby states and θ, with their delay, exact to first order."""
        n, is_real = self.source.size, flip.column >= 0

        def gap(t: Tensor, y: Tensor, theta: Theta) -> Tensor:
            regions = Regions(flip.layout, flip.before)
            self.primal(t + flip.to_gap[0], y[:n] + flip.to_gap[1:], theta, regions)
            return torch.where(
                is_real, regions.gaps(y).gather(0, flip.column.clamp(min=0)[None])[0], 0
            )

        earlier = t + flip.back[0], y + F.pad(flip.back[1:], (0, len(y) - n))
        before = self.slope(*earlier, theta, Regions(flip.layout, flip.before))
        arrived = self.transfer(t, y, theta, flip)
        after = self.slope(t, arrived, theta, Regions(flip.layout, flip.after))
        here, (rate,) = with_tangents(
            lambda t, y: gap(t, y, theta), [t, y], [torch.ones_like(t), before]
        )

        def transfer(near: Tensor, theta: Theta) -> Tensor:
            delay: Tensor = (here - gap(t, near, theta)) / torch.where(is_real, rate, 1)
            return self.transfer(t + delay, near + before * delay, theta, flip) - after * delay

        return transfer

    def warped(self, count: int, has_corners: bool) -> "Equation":
        """Return it in a time s, where t = s + shift(s). θ continues with knots and moves."""

        def clock(s: Tensor, theta: Theta) -> tuple[Tensor, Tensor]:
            shift, rate = warp_at(s, *theta[count : count + 2])
            return s + shift, rate

        return replace(self._timed(clock), has_corners=has_corners)

    def on_clocks(self) -> "Equation":
        """Return it in a time s from 0. θ ends with the first, least and largest t, and dt/ds."""

        def clock(s: Tensor, theta: Theta) -> tuple[Tensor, Tensor]:
            first, low, high, rate = theta[-4:]
            if self.source.may_branch() or self.source.habits().reads_time:
                # Rounding must not leave the span, where fcn may have no value.
                s = torch.addcmul(first, rate, s.to(rate.dtype)).clamp(low, high).to(s.dtype)
            return s, rate.to(s.dtype)

        return replace(self._timed(clock), source=self.source._replace(sights={}))

    def _timed(self, clock: Callable[[Tensor, Theta], tuple[Tensor, Tensor]]) -> "Equation":
        """Return it in a time s, which `clock` takes to t and dt/ds."""

        def paced(slope: Slope, s: Tensor, y: Tensor, theta: Theta, mode: Any) -> Tensor:
            t, rate = clock(s, theta)
            return slope(t, y, theta, mode) * rate

        def transfer(s: Tensor, y: Tensor, theta: Theta, flip: Flip) -> Tensor:
            t, rate = clock(s, theta)
            back, to_gap = (
                torch.cat([d[:1] * rate.detach(), d[1:]]) for d in (flip.back, flip.to_gap)
            )
            return self.transfer(t, y, theta, flip._replace(back=back, to_gap=to_gap))

        slope, primal = functools.partial(paced, self.slope), functools.partial(paced, self.primal)
        return replace(self, slope=slope, primal=primal, transfer=transfer)

    def also_moving(self, places: Collection[int]) -> "Equation":
        return replace(self, moving=self.moving | {*places})


def warp_at(s: Tensor, knots: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
    """Return the shift that is `moves` at the knots and straight between, and 1 + its slope.

    At a knot, the slope is that of the interval before.
    """
    if len(knots) == 2:
        (start, stop), (first, last) = knots.unbind(), moves.unbind()
    else:
        sign = (knots[-1] - knots[0]).sign()
        index = (sign * s[..., None] > sign * knots[1:-1]).sum(-1).flatten()
        start, stop, first, last = (
            row.gather(0, index + k).view_as(s) for row in (knots, moves) for k in (0, 1)
        )
    slope = (last - first) / or_one(stop - start)
    return torch.addcmul(first, slope, s - start), 1 + slope
