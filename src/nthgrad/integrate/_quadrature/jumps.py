"""Finding an integrand's jumps from its values alone, where its operations do not show them."""

from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad.integrate._quadrature.gauss import Integrand

_NARROW = 2.0**-8  # A jump inside a piece has been bisected to below this half width.
_MOST_PIECES = 64
_CUTS = 16
_ROUNDS = 14  # Enough to narrow any piece to rounding.


class Jumps(NamedTuple):
    """Neighbouring numbers `(2, count, batch)`, and how far the integrand jumps between them."""

    sides: Tensor
    heights: Tensor  # `(count, batch)`, with 0 where an entry has none.


def heights(integrand: Integrand, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest changes along the first axis of `x`, and each entry's largest value."""
    changes, sizes = [], []
    for group in x.split(max(1, integrand.points_at_once // len(x)), 1):
        f = integrand.function(group.flatten(0, 1)).unflatten(0, group.shape[:2])
        f = f.nan_to_num(0, 0, 0)
        changes.append(f.diff(dim=0).abs().amax(-1))
        sizes.append(f.abs().amax((0, 1, 3)))
    return torch.cat(changes, 1), torch.stack(sizes).amax(0)


def at_cuts(integrand: Integrand, is_suspect: Tensor, epsilon: float) -> Jumps | None:
    """Look across the cuts between the parts. `is_suspect` marks them, along its last axis."""
    if not is_suspect.any():
        return None
    domain, is_suspect = integrand.domain, is_suspect.reshape(-1, is_suspect.shape[-1]).T
    stops = torch.arange(1, 2 * domain.parts, 2, device=is_suspect.device)
    middles = domain.locate(stops, domain.ends.new_full((1, 1), 0.41)).x
    cuts, rounding = domain.ends[1:-1:2], torch.finfo(middles.dtype).eps
    margin = 16 * rounding * torch.maximum(cuts.abs(), rounding * middles.abs().amax(0))
    sides = torch.where(is_suspect, torch.stack([cuts - margin, cuts + margin]), middles[1:])
    changes, size = heights(integrand, torch.cat([sides, middles[None, 1:]]))
    is_jump = changes[0] > 100 * epsilon * size
    return Jumps(sides, changes[0] * is_jump) if is_jump.any() else None


def inside_pieces(integrand: Integrand, pieces: Tensor, epsilon: float) -> Jumps | None:
    """Zoom in on each suspect's steepest part, for as long as the change across it lasts."""
    sides, cuts, least = _suspects(integrand, pieces), 1, None
    previous = sides.new_zeros(())
    for _ in range(_ROUNDS):
        shares = torch.linspace(0, 1, cuts + 1, dtype=sides.dtype, device=sides.device)
        x = sides[0].lerp(sides[1], shares[:, None, None])
        changes, size = heights(integrand, x)
        if least is None:  # Anything lower may be rounding.
            least = (epsilon**0.4 * size).clamp_min(epsilon**0.7)
        height, place = changes.max(0)
        lasts = (height > least) & (height > previous / 3)
        kept = lasts.any(1)
        if not kept.any():
            return None
        sides = x.gather(0, torch.stack([place, place + 1]))[:, kept]
        previous, cuts = height[kept], _CUTS
    return Jumps(sides, torch.where(lasts[kept], previous, 0))


def _suspects(integrand: Integrand, pieces: Tensor) -> Tensor:
    """Bracket the narrowest pieces, and the cuts between pieces, where a jump goes unnoticed."""
    narrowest = pieces[pieces[:, 2].argsort()[:_MOST_PIECES]]
    narrow = narrowest[narrowest[:, 2] < _NARROW]
    side, centre, half = pieces[pieces[:, 2].argsort(descending=True)[:_MOST_PIECES]].unbind(1)
    margin = 64 * torch.finfo(pieces.dtype).eps
    cuts = torch.stack([side, centre + half, (centre + half) * margin], 1)
    side, centre, half = torch.cat([narrow, cuts]).unbind(1)
    ends = (centre - half).clamp_min(half / 1024), centre + half
    x = torch.stack([integrand.domain.locate(side.long(), end[:, None]).x for end in ends])
    return x.nextafter(2 * x - x.flip(0))
