"""A function on plain tensors over a batch of intervals, and what its integral must reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.lazy import cached_property
from nthgrad._implicit.trace import exceeds_rounding
from nthgrad._solvers.arguments import RANDOM
from nthgrad._solvers.control import Outcome
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, probe
from nthgrad._switches.lines import UNREMARKABLE
from nthgrad.integrate._features.arguments import Table

RESOLUTION = 1e-3
_ENTRIES_AT_ONCE = 2**21
_PATIENCE = 2000  # Evaluations, after which the function's own rounding is worth measuring.
_SAMPLES = 24  # Places at which it is.
_RUNGS = 8  # In each decade of a tail that has turned to NaN, to see whether it had died before.


def decades(like: Tensor) -> int:
    """Return for how many factors of 10 an infinite range is looked at, both ways from 1."""
    return 20 if like.dtype == torch.float64 else 10


class Located(NamedTuple):
    x: Tensor
    slope: Tensor  # Of x in the position on (0, 1).
    stretch: Tensor  # The rounded x's distance from its end, over the intended one.


class Domain:
    """Maps (0, 1) onto each part of each of a batch of intervals. Ends may be infinite.

    A point is a side, 2k for the start of part k or 2k + 1 for its stop, and a distance from that
    end of (0, 1). Both ends thus have all the resolution of floating point.
    """

    def __init__(self, edges: Tensor) -> None:
        """`edges` has the ends of the parts in their order, with shape `(parts + 1, batch)`."""
        pairs = torch.stack([edges[:-1], edges[1:]], 1)
        self.parts, self.batch = len(pairs), edges.shape[1]
        self.ends = near = pairs.flatten(0, 1)
        far = pairs.flip(1).flatten(0, 1)
        self.is_finite = near.isfinite()
        self.is_unbounded = not self.is_finite.all()
        self.length = torch.where(self.is_finite & far.isfinite(), far - near, 0)
        self._orientation = edges.diff(dim=0).nan_to_num(0).sign()
        self._origin = torch.where(self.is_finite, near, far.nan_to_num(0, 0, 0))
        self._infinity = torch.where(self.is_finite, 0, near.sign())
        self._lowest, self._highest = torch.nextafter(pairs, pairs.flip(1)).aminmax(dim=1)

    @cached_property
    def inside(self) -> Tensor:
        """An unremarkable x of each entry, `(1, batch)`."""
        return self.locate(
            self.ends.new_zeros(1).long(), self.ends.new_full((1, 1), UNREMARKABLE)
        ).x

    def locate(self, side: Tensor, distance: Tensor) -> Located:
        """Take sides of shape `(points,)` and distances that broadcast to `(points, batch)`."""
        near, far, length = self._infinity[side], self._infinity[side ^ 1], self.length[side]
        origin, rest, part = self._origin[side], 1 - distance, side >> 1
        offset = length * distance + near * rest / distance + far * distance / rest
        x = (origin + offset).clamp(self._lowest[part], self._highest[part])
        slope = length.abs() + near.abs() / distance / distance + far.abs() / rest / rest
        stretch = torch.where((near == 0) & (offset != 0), (x - origin) / offset, 1)
        return Located(x, slope * self._orientation[part], stretch)


class Samples(NamedTuple):
    """What a few places show of each element, `(batch, size)`."""

    size: Tensor
    rounding: Tensor  # The largest,
    noise: Tensor  # and its integral.


@dataclass
class Integrand:
    """A function from points `(points, batch)` to values `(points, batch, size)`, on a domain."""

    function: Callable[[Tensor], Tensor]
    domain: Domain
    size: int
    is_cheap: bool  # Whether many points cost little more than a few.
    pieces: Tensor | None = None  # Where `gauss_kronrod` starts from, and then where it ended.
    may_ask_for_cut: bool = False
    may_have_new_peaks: bool = False  # That `pieces` were not made for.
    # Takes points to their rows of a table. A polynomial has none.
    arguments: Callable[[Table, Tensor], Tensor] | None = None
    lacks_cuts: bool = False  # Whether its switches were too many to cut at.
    tensors: Sequence[Tensor] = ()  # The function's own.
    evaluations: int = 0

    @property
    def points_at_once(self) -> int:
        return max(1, _ENTRIES_AT_ONCE // (self.size * self.domain.batch))

    def on_unit_interval(self, located: Located) -> Tensor:
        self.evaluations += len(located.x)
        slope, f = located.slope.unsqueeze(-1), self.function(located.x)
        if self.domain.is_unbounded and not f.sum().isfinite():
            x, (low, high) = located.x.unsqueeze(-1), self._life
            f = torch.where(f.isfinite() | ((low <= x) & (x <= high)), f, 0)
        return torch.where((slope == 0) | (f == 0), 0, f * slope)

    @cached_property
    def samples(self) -> Samples:
        """Rounding is what a fourth difference leaves, over a step too short for anything else."""
        ends, sides = self.domain.ends, 2 * self.domain.parts
        count = max(_SAMPLES, sides)
        side = torch.arange(count, device=ends.device) % sides
        steps = (torch.arange(count, device=ends.device) // sides).to(ends.dtype)
        distance = (steps + 0.5 + 0.4 * probe((count,), ends)) / (2 * -(-count // sides))
        x, slope, _ = self.domain.locate(side, distance[:, None])
        step = torch.finfo(x.dtype).eps ** 0.75 * x.abs()
        step = step.minimum(distance[:, None] * slope.abs() / 4)
        offsets = torch.arange(-2, 3, device=x.device)[:, None, None]
        points = (x + offsets * step).flatten(0, 1)
        # The same batch twice: in another, a point may be rounded differently.
        f, again = (self.function(points).unflatten(0, (5, count)) for _ in range(2))
        if exceeds_rounding(f, again).any():
            raise ValueError(f"quad: {RANDOM}")
        rounding = f.diff(n=4, dim=0)[0].abs().nan_to_num(0, 0)
        noise = (rounding * slope.abs().unsqueeze(-1)).mean(0) * self.domain.parts
        return Samples(f[2].abs().nan_to_num(0, 0).amax(0), rounding.amax(0), noise)

    @cached_property
    def _life(self) -> tuple[Tensor, Tensor]:
        """Return the x beyond which each element has died away before its first NaN, both ways.

        exp(x) · exp(−x²) is 0 from 28 on, and NaN only from 710 on.
        """
        domain, ends = self.domain, self.domain.ends
        count = decades(ends) * _RUNGS
        ratios = 10 ** (torch.arange(-count, count, device=ends.device).to(ends.dtype) / _RUNGS)
        limits = []
        for sign in (-1, 1):
            is_open = (ends == sign * torch.inf).any(0)
            reach = (
                torch.where(domain.is_finite, sign * ends, -torch.inf).amax(0).nan_to_num(0, 0, 0)
            )
            x = sign * (reach + ratios[:, None])
            limit = torch.full((domain.batch, self.size), sign * torch.inf).to(ends)
            if is_open.any():
                x = torch.where(is_open, x, domain.inside)
                masses = self._until_it_fails(x) * ratios[:, None, None]
                is_sound = masses.isfinite()
                masses = masses.abs().nan_to_num(0, 0)
                # Rounding may spoil it next to the origin too.
                is_spoiled = ~is_sound & (is_sound.cumsum(0) > 0)
                masses = masses * (is_spoiled.cumsum(0) == 0)
                last = (is_spoiled.byte().argmax(0, keepdim=True) - 1).clamp(min=0)
                has_died = masses.gather(0, last)[0] <= torch.finfo(x.dtype).eps * masses.amax(0)
                edge = x.unsqueeze(-1).expand_as(masses).gather(0, last)[0]
                limit = torch.where(has_died & is_spoiled.any(0) & is_open[:, None], edge, limit)
            limits.append(limit)
        return limits[0], limits[1]

    def _until_it_fails(self, x: Tensor) -> Tensor:
        f = x.new_full((*x.shape, self.size), torch.nan)
        at_once = len(x) if self.is_cheap else _RUNGS
        for points, values in zip(x.split(at_once), f.split(at_once), strict=True):
            try:
                values.copy_(self.function(points))
            except OUTSIDE_DOMAIN:
                continue
        return f


@dataclass(frozen=True)
class Accuracy:
    """What each element of an integral must reach."""

    epsilon: float
    rtol: float
    atol: float | None
    resolution: float  # The narrowest peak to look for, as a share of the range.

    @property
    def is_fine(self) -> bool:
        """A coarser resolution asks for few points, and gets no search beyond the scan."""
        return self.resolution <= RESOLUTION

    @property
    def allows_noise(self) -> bool:
        return self.atol is None and self.rtol >= self.epsilon

    def allowed(
        self, value: Tensor, magnitude: Tensor, integrand: Integrand, error: Tensor
    ) -> Tensor:
        """`magnitude` is ∫|f|, which sets the rounding error of an integral that cancels."""
        least = max(self.atol or 0.0, torch.finfo(value.dtype).tiny)
        rounding = min(50 * self.epsilon, self.rtol) * magnitude
        bound = torch.maximum(self.rtol * value.abs(), rounding).clamp_min(least)
        if self.allows_noise and integrand.evaluations > _PATIENCE and (error > bound).any():
            # A derivative that is zero in exact arithmetic can be nothing else.
            rounding = min(1000 * self.epsilon, self.rtol) * magnitude
            bound = bound.maximum(rounding).maximum(integrand.samples.noise)
        return bound


def outcome(value: Tensor, error: Tensor, allowed: Tensor, iterations: int) -> Outcome:
    converged = ((error <= allowed) & value.isfinite()).all(-1)
    return Outcome(value, converged, iterations, error.amax(-1))
