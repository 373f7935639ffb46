"""Where an integrand may have a jump that its operations do not show."""

import torch
from torch import Tensor

from nthgrad._switches import jumps
from nthgrad._switches.lines import UNREMARKABLE
from nthgrad.integrate._quadrature.integrand import Integrand

_NARROW = 2.0**-8  # A jump inside a piece has been bisected to below this half width.
_MOST_PIECES = 64
MARGIN = 64  # Roundings on either side of a cut between pieces, in which only this search looks.


def along(integrand: Integrand, least: Tensor) -> jumps.Along:
    """Return the integrand in units of the `least` jump that counts."""

    def values(_: Tensor, x: Tensor) -> Tensor:
        return torch.unflatten(integrand.function(x.flatten(0, 1)), 0, x.shape[:2]) / least

    return values


def least_jump(integrand: Integrand, share: float, pieces: Tensor | None = None) -> Tensor:
    """Return for each element that `share` of its size, or more if its rounding is larger.

    The `pieces` show the size of a narrow peak, whose flank is no jump.
    """
    size, rounding, _ = integrand.samples
    if pieces is not None:
        side, centre, half = pieces[pieces[:, 2].argsort()[: 16 * _MOST_PIECES]].unbind(1)
        x, slope, _ = integrand.domain.locate(side.long(), centre[:, None])
        f = integrand.function(x).abs().nan_to_num(0, 0)
        masses = f * (slope.abs() * half[:, None]).unsqueeze(-1)
        size = size.fmax((f * (masses / masses.sum(0))).sum(0))
    return torch.maximum(share * size, 100 * rounding).clamp(min=torch.finfo(size.dtype).tiny)


def at_cuts(integrand: Integrand, is_suspect: Tensor, least: Tensor) -> jumps.Jumps | None:
    """Look across the cuts between the parts. `is_suspect` marks them, along its last axis."""
    if not is_suspect.any():
        return None
    domain, is_suspect = integrand.domain, is_suspect.reshape(-1, is_suspect.shape[-1]).T
    stops = torch.arange(1, 2 * domain.parts, 2, device=is_suspect.device)
    middles = domain.locate(stops, domain.ends.new_full((1, 1), UNREMARKABLE)).x
    cuts, rounding = domain.ends[1:-1:2], torch.finfo(middles.dtype).eps
    margin = 16 * rounding * torch.maximum(cuts.abs(), rounding * middles.abs().amax(0))
    sides = torch.where(is_suspect, torch.stack([cuts - margin, cuts + margin]), middles[1:])
    # Beside a kink, the slope alone makes a change. That one grows with the margin.
    wider = torch.where(is_suspect, sides.lerp(sides.flip(0), -8), sides)
    found = jumps.find(along(integrand, least), sides, 1, 1)
    if found is None:
        return None
    change = along(integrand, least)(found.lines, wider[:, found.lines]).diff(dim=0)[0].abs()
    return found._replace(heights=found.heights * (change.amax(-1) < 4 * found.heights))


def inside_pieces(
    integrand: Integrand, pieces: Tensor, least: Tensor, rounds: int
) -> jumps.Jumps | None:
    """Search the narrowest pieces, and the cuts between pieces, where a jump goes unnoticed."""
    narrowest = pieces[pieces[:, 2].argsort()[:_MOST_PIECES]]
    narrow = narrowest[narrowest[:, 2] < _NARROW]
    side, centre, half = pieces[pieces[:, 2].argsort(descending=True)[:_MOST_PIECES]].unbind(1)
    margin = MARGIN * torch.finfo(pieces.dtype).eps
    cuts = torch.stack([side, centre + half, (centre + half) * margin], 1)
    side, centre, half = torch.cat([narrow, cuts]).unbind(1)
    ends = (centre - half).clamp_min(half / 1024), centre + half
    x = torch.stack([integrand.domain.locate(side.long(), end[:, None]).x for end in ends])
    return jumps.find(along(integrand, least), x.nextafter(2 * x - x.flip(0)), rounds, 1)
