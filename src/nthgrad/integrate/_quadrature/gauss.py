"""Gaussian rules, and adaptive Gauss–Kronrod quadrature on plain tensors."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import legendre
from numpy.typing import NDArray
from torch import Tensor

from nthgrad._solvers.control import Outcome

Array = NDArray[np.float64]

_GAUSS_POINTS = 10
_ENTRIES_AT_ONCE = 2**21
_MANY_PARTS = 8  # These have enough nodes between them with two pieces each.
_PATIENCE = 2000  # Evaluations, after which an error at the level of noise is accepted.
# The first pieces, as distances from either end. If f is 0 at all their nodes, a peak may lie
# between them: the second set looks everywhere, and most closely at the ends and the middle.
_QUARTERS = [0, 0.25, 0.5]
_SEARCH = sorted(
    {i / 32 for i in range(17)}
    | {2.0**-k for k in range(6, 26)}
    | {0.5 - 16.0**-k for k in (2, 3, 4, 5)}
)


@functools.lru_cache(maxsize=32)
def gauss_legendre(n: int) -> tuple[Array, Array]:
    """Return nodes and weights on [−1, 1], by Newton's method on the three-term recurrence."""
    x = -np.cos(np.pi * (np.arange(n) + 0.75) / (n + 0.5))
    for _ in range(6):
        lower, value = np.ones(n), x
        for k in range(2, n + 1):
            lower, value = value, ((2 * k - 1) * x * value - (k - 1) * lower) / k
        slope = n * (lower - x * value) / ((1 - x) * (1 + x))
        x = x - value / slope
    return x, 2 / ((1 - x) * (1 + x) * slope**2)


@functools.cache
def _kronrod() -> tuple[Array, Array]:
    """Return 2n + 1 nodes, with the Kronrod weights and the Gauss weights as two rows."""
    n = _GAUSS_POINTS
    gauss_nodes, gauss_weights = gauss_legendre(n)
    # The new nodes are the roots of the polynomial that is orthogonal to Pₙ·Pₖ for all k ≤ n.
    x, w = gauss_legendre(2 * n)
    basis = legendre.legvander(x, n + 1)
    products = (basis[:, : n + 1].T * w * basis[:, n]) @ basis
    series = np.append(np.linalg.solve(products[:, :-1], -products[:, -1]), 1)
    roots = np.real(legendre.legroots(series))
    roots -= legendre.legval(roots, series) / legendre.legval(roots, legendre.legder(series))
    nodes, weights = np.sort(np.concatenate([gauss_nodes, roots])), np.zeros((2, 2 * n + 1))
    weights[0] = np.linalg.solve(legendre.legvander(nodes, 2 * n).T, 2 * np.eye(2 * n + 1)[0])
    weights[1, 1::2] = gauss_weights
    return nodes, weights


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
        self.length = torch.where(self.is_finite & far.isfinite(), far - near, 0)
        self._orientation = edges.diff(dim=0).nan_to_num(0).sign()
        self._origin = torch.where(self.is_finite, near, far.nan_to_num(0, 0, 0))
        self._infinity = torch.where(self.is_finite, 0, near.sign())
        self._lowest, self._highest = torch.nextafter(pairs, pairs.flip(1)).aminmax(dim=1)

    def locate(self, side: Tensor, distance: Tensor) -> Located:
        """Take sides of shape `(points,)` and distances that broadcast to `(points, batch)`."""
        near, far, length = self._infinity[side], self._infinity[side ^ 1], self.length[side]
        origin, rest, part = self._origin[side], 1 - distance, side >> 1
        offset = length * distance + near * rest / distance + far * distance / rest
        x = (origin + offset).clamp(self._lowest[part], self._highest[part])
        slope = length.abs() + near.abs() / distance / distance + far.abs() / rest / rest
        stretch = torch.where((near == 0) & (offset != 0), (x - origin) / offset, 1)
        return Located(x, slope * self._orientation[part], stretch)


@dataclass
class Integrand:
    """A function from points `(points, batch)` to values `(points, batch, size)`, on a domain."""

    function: Callable[[Tensor], Tensor]
    domain: Domain
    size: int
    pieces: Tensor | None = None  # Where `gauss_kronrod` starts from, and then where it ended.
    evaluations: int = 0

    @property
    def points_at_once(self) -> int:
        return max(1, _ENTRIES_AT_ONCE // (self.size * self.domain.batch))

    def on_unit_interval(self, located: Located) -> Tensor:
        self.evaluations += len(located.x)
        slope = located.slope.unsqueeze(-1)
        return torch.where(slope == 0, 0, self.function(located.x) * slope)


@dataclass(frozen=True)
class Accuracy:
    """What each element of an integral must reach."""

    epsilon: float
    rtol: float
    atol: float | None

    def allowed(self, value: Tensor, magnitude: Tensor, evaluations: int) -> Tensor:
        """`magnitude` is ∫|f|, which sets the rounding error of an integral that cancels."""
        rounding, floor = 50 * self.epsilon, self.atol or 0.0
        if self.atol is None and evaluations > _PATIENCE:
            # A derivative that is zero in exact arithmetic can be all noise.
            rounding = 1000 * self.epsilon
            floor = min(self.rtol, 1e-13 if self.epsilon < 1e-10 else 1e-6)
        bound = torch.maximum(self.rtol * value.abs(), min(rounding, self.rtol) * magnitude)
        return bound.clamp_min(max(floor, torch.finfo(value.dtype).tiny))


def outcome(value: Tensor, error: Tensor, allowed: Tensor, iterations: int) -> Outcome:
    converged = ((error <= allowed) & value.isfinite()).all(-1)
    return Outcome(value, converged, iterations, error.amax(-1))


def _estimate(integrand: Integrand, pieces: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Integrate over pieces, given as rows of side, distance of the centre, and half width.

    Returns the integral, its error and ∫|f| as `(pieces, 3, batch, size)`, and whether rounding
    has merged a piece's nodes.
    """
    nodes, weights = (pieces.new_tensor(array) for array in _kronrod())
    side, centre, half = pieces.unsqueeze(-1).unbind(1)
    distance = (centre + half * nodes).reshape(-1, 1)
    located = integrand.domain.locate(side.long().expand(-1, len(nodes)).flatten(), distance)
    f = integrand.on_unit_interval(located).reshape(len(pieces), len(nodes), -1)
    kronrod, gauss = (weights @ f).unbind(1)
    magnitude, spread = weights[0] @ f.abs(), weights[0] @ (f - kronrod[:, None] / 2).abs()
    # QUADPACK's estimate: above the rules' difference on a rough piece, below it on a smooth one.
    share = (200 * (kronrod - gauss).abs() / spread).nan_to_num(0).clamp_max(1) ** 1.5
    error = torch.maximum(spread * share, epsilon * magnitude)
    sums = torch.stack([kronrod, error, magnitude], 1) * half[:, None]
    x = located.x.reshape(len(pieces), len(nodes), -1)
    return sums.unflatten(-1, (-1, integrand.size)), (x[:, 0] == x[:, _GAUSS_POINTS]).all(-1)


def gauss_kronrod(integrand: Integrand, accuracy: Accuracy, maxiter: int = 2000) -> Outcome:
    """Bisect, at each round, every piece with more than its share of some element's tolerance."""

    def estimate(pieces: Tensor) -> tuple[Tensor, Tensor]:
        groups = pieces.split(max(1, integrand.points_at_once // (2 * _GAUSS_POINTS + 1)))
        sums, merged = zip(
            *(_estimate(integrand, g, accuracy.epsilon) for g in groups), strict=True
        )
        return torch.cat(sums), torch.cat(merged)

    def between(cuts: Sequence[float]) -> Tensor:
        spans = [((low + high) / 2, (high - low) / 2) for low, high in itertools.pairwise(cuts)]
        sides = range(2 * parts)
        return integrand.domain.ends.new_tensor([(s, *span) for s in sides for span in spans])

    parts, pieces = integrand.domain.parts, integrand.pieces
    # The derivative of a piecewise function is often zero, which is not worth a search.
    may_search = parts < (_MANY_PARTS if pieces is None else 2)
    if pieces is None:
        pieces = between(_QUARTERS if parts < _MANY_PARTS else _QUARTERS[::2])
    sums, _ = estimate(pieces)
    if may_search and not sums.any():
        sums, _ = estimate(pieces := between(_SEARCH))
    searched = integrand.evaluations
    bisections = rounds_not_finite = 0
    while True:
        integrand.pieces = pieces
        value, error, magnitude = sums.sum(0)
        allowed = accuracy.allowed(value, magnitude, integrand.evaluations - searched)
        result = outcome(value, error, allowed, bisections)
        # A node on a removable singularity is gone after a bisection. Other NaNs stay.
        is_finite = sums.isfinite().flatten(1).all(1)
        rounds_not_finite = 0 if is_finite.all() else rounds_not_finite + 1
        if result.converged.all() or bisections >= maxiter or rounds_not_finite > 2:
            return result
        shares = torch.where(error > allowed, sums[:, 1] / allowed, 0).flatten(1).amax(1)
        shares = torch.where(is_finite, shares, math.inf)
        count = min(max(1, int((shares > 1 / len(pieces)).sum())), maxiter - bisections)
        chosen, others = shares.argsort(descending=True).tensor_split([count])
        side, centre, half = pieces[chosen].unbind(1)
        halves = torch.cat(
            [torch.stack([side, centre + s * half, half / 2], 1) for s in (-0.5, 0.5)]
        )
        refined, merged = estimate(halves)
        if merged.any():
            return result
        pieces, sums = torch.cat([pieces[others], halves]), torch.cat([sums[others], refined])
        bisections += count
