"""The first pieces of an adaptive integral: so many that no peak lies between their nodes.

A finite range is divided evenly. An infinite one is divided by *decades* of the distance from each
end, which leaves no unit of length. The pieces that show nothing new are then joined again.
"""

import collections
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._solvers.vectors import OUTSIDE_DOMAIN
from nthgrad.integrate._quadrature.integrand import Accuracy, Integrand, decades

# Takes rows of side, centre and half width to each one's sums: first the integral, its error, ∫|f|.
Estimate = Callable[[Tensor], Tensor]

_PIECE = 21  # Resolutions that a piece is long, and so about one for each of its nodes.


def between(like: Tensor, side: int, cuts: Sequence[float]) -> Tensor:
    """Return the pieces between these distances from one end."""
    spans = [(side, (a + b) / 2, abs(b - a) / 2) for a, b in itertools.pairwise(cuts)]
    return like.new_tensor(spans)


def overlaid(first: Tensor, second: Tensor) -> Tensor:
    """Return the pieces between the cuts of both."""
    cuts, parts = collections.defaultdict(list), []
    for side, centre, half in torch.cat([first, second]).tolist():
        cuts[int(side)].append(centre + half)
    rounding = 64 * torch.finfo(first.dtype).eps
    for side, own in cuts.items():
        pairs = itertools.pairwise([*sorted(own), math.inf])
        parts.append(between(first, side, [0, *(a for a, b in pairs if b > a * (1 + rounding))]))
    return torch.cat(parts)


def scan(integrand: Integrand, accuracy: Accuracy, estimate: Estimate) -> tuple[Tensor, Tensor]:
    """Return the pieces, with their sums."""
    domain, count = integrand.domain, 1 / (2 * _PIECE * accuracy.resolution)  # For half a range.
    ends, lengths = domain.ends.abs(), domain.length.abs()
    is_unbounded = ~domain.is_finite.all(0)
    whole = torch.where(
        is_unbounded,
        ends.view(-1, 2, domain.batch).amax(1).repeat_interleave(2, 0),
        lengths.sum(0) / 2,
    )
    is_long = ends.isinf() | ends[torch.arange(len(ends), device=ends.device) ^ 1].isinf()
    is_long |= is_unbounded & (ends < lengths / 16)
    shares = (lengths / whole).nan_to_num(0).amax(1).clamp(max=1).tolist()
    even, walks = [], []
    for side, (is_walked, share) in enumerate(zip(is_long.any(1).tolist(), shares, strict=True)):
        if is_walked:
            walks.append(_Walk(ends, side, math.ceil(count), accuracy, estimate))
        else:
            steps = max(1, math.ceil(count * share))
            even.append(between(ends, side, [k / steps / 2 for k in range(steps + 1)]))
    found = [(pieces := torch.cat(even), estimate(pieces))] if even else []
    total = sum((sums[:, 2].nan_to_num(0, 0).sum(0) for _, sums in found), ends.new_zeros(()))
    going, at_once = walks, decades(ends) if integrand.is_cheap else 1
    while going:
        for walk in going:
            total = total + walk.advance(at_once, total)
        going = [walk for walk in going if not walk.is_over]
    found += [walk.joined(total) for walk in walks]
    return torch.cat([pieces for pieces, _ in found]), torch.cat([sums for _, sums in found])


class _Walk:
    """From the middle of a part towards one end, a decade at a time."""

    def __init__(
        self, like: Tensor, side: int, count: int, accuracy: Accuracy, estimate: Estimate
    ) -> None:
        self._like, self._side, self._count = like, side, count
        self._accuracy, self._estimate = accuracy, estimate
        # For each decade: its pieces and last one for all beyond it, and their sums.
        self._pieces: list[Tensor] = []
        self._sums: list[Tensor] = []
        self._is_open: list[Tensor] = []  # The elements whose values could still be trusted.
        self._mass: Tensor | None = None  # Of the latest decade.
        self._has_failed = False

    def advance(self, more: int, total: Tensor) -> Tensor:
        """Look at `more` decades, and return what they add to the `total` of ∫|f|."""
        done, count, epsilon = len(self._pieces), self._count, self._accuracy.epsilon
        pieces = [self._decade(k) for k in range(done, done + more)]
        try:
            sums = self._estimate(torch.cat(pieces)).split(count + 1)
        except OUTSIDE_DOMAIN:  # No integral need come so far out.
            if more > 1:
                return self.advance(1, total)
            if not done:
                raise
            self._has_failed = True
            return 0 * total
        gained = 0 * total
        for own, each in zip(pieces, sums, strict=True):
            mass, error = each[:-1, 2].sum(0), each[:-1, 1].median(0).values
            is_open = torch.ones_like(mass, dtype=torch.bool)
            if self._mass is not None:
                # Far out, rounding takes over a function such as (exp(x) − 1 − x) / x².
                is_rough = error > 1000 * epsilon * each[:-1, 2].median(0).values
                is_rough &= (mass < self._mass) & (error > epsilon * (total + gained))
                is_open = self._is_open[-1] & mass.isfinite() & ~is_rough
            self._pieces.append(own)
            self._sums.append(each)
            self._is_open.append(is_open)
            self._mass, gained = mass, gained + (mass * is_open).nan_to_num(0, 0)
        return gained

    @property
    def is_over(self) -> bool:
        is_last = self._has_failed or len(self._pieces) >= decades(self._like)
        return is_last or not self._is_open[-1].any()

    def joined(self, total: Tensor) -> tuple[Tensor, Tensor]:
        """Keep the decades up to the first beyond which one piece tells as much as all of them."""
        sums, is_open = torch.stack(self._sums), torch.stack(self._is_open)
        fine, rest = sums[:, :-1].sum(1), sums[:, -1]
        slack = max(self._accuracy.rtol / 10, 50 * self._accuracy.epsilon) * total
        # A decade shows something if its pieces do not account for the change in the rest.
        is_new = ~((rest[:-1, 0] - fine[1:, 0] - rest[1:, 0]).abs() + fine[1:, 1] <= slack)
        (new,) = (
            (is_new & is_open[1:] & rest[1:, 0].isfinite()).flatten(1).any(1).nonzero().unbind(1)
        )
        last = int(new[-1]) + 1 if len(new) else 0
        pieces, kept = (
            torch.cat([*(each[:-1] for each in parts[:last]), parts[last]])
            for parts in (self._pieces, self._sums)
        )
        return pieces, kept

    def _decade(self, k: int) -> Tensor:
        ratios = (10 ** -(k + j / self._count) for j in range(self._count + 1))
        return between(self._like, self._side, [*(r / (1 + r) for r in ratios), 0])
