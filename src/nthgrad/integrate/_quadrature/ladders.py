"""Looking for an integrand's bulk where the scan does not reach: on a far smaller or larger scale.

exp(−x) on (0, 1e10) is 0 at every node of the scan. Such a bulk lies next to an end or to 0, so a
*ladder* of points closes in on each of those, by equal factors.
"""

import torch
from torch import Tensor

from nthgrad._solvers.vectors import OUTSIDE_DOMAIN
from nthgrad.integrate._quadrature.integrand import Domain, Integrand, decades

_STANDS_OUT = 10


class BulkAtZero(Exception):
    """Counted from a far end, points next to 0 lose their digits. The range needs a cut there."""


def hidden_bulks(integrand: Integrand, resolution: float) -> tuple[Tensor, Tensor] | None:
    """Return places and their distances from a ladder's foot, `(places, batch)`, or NaN."""
    domain, count = integrand.domain, decades(integrand.domain.ends)
    low, high = domain.ends.aminmax(dim=0)
    factors = 10 ** (torch.arange(2 * count).to(low)[:, None] / 2)
    is_finite = (high - low).isfinite()
    near = torch.where(is_finite, resolution * (high - low), 10.0**-count) / factors
    far = torch.where(is_finite, torch.inf, 10.0**count) * factors
    is_apart = (low < 0) & (high > 0)
    zero = torch.where(is_apart, 0, torch.nan).to(low)
    distances = torch.stack([near, near, near, near, far, far])
    x = torch.stack([low + near, high - near, zero + near, zero - near, far, -far])
    is_inside = (low < x) & (x < high)
    is_used = is_inside[:, 0].any(-1)
    x, distances, is_inside = x[is_used], distances[is_used], is_inside[is_used]
    if not len(x):
        return None
    try:
        f = integrand.function(x.where(is_inside, domain.inside).flatten(0, 1))
    except OUTSIDE_DOMAIN:  # No integral need come so close.
        return None
    masses = f.unflatten(0, x.shape[:2]).abs() * (distances * is_inside)[..., None]
    top, rung = (masses := masses.nan_to_num(0, 0)).max(1, keepdim=True)
    # Rounding can grow towards the foot too, but does not fall again.
    is_past = torch.arange(2 * count, device=x.device)[:, None, None] > rung
    falls = (is_past & (masses > 0) & (_STANDS_OUT**2 * masses < top)).any(1)
    is_hidden = (top[:, 0] > _STANDS_OUT * masses[:, 0]) & (falls | (masses[:, 0] == 0))
    if not is_hidden.any():
        return None
    is_chosen = torch.zeros_like(masses).scatter_(1, rung, is_hidden[:, None].to(masses)).any(-1)
    places, sizes = (t.where(is_chosen, torch.nan).flatten(0, 1) for t in (x, distances))
    if integrand.may_ask_for_cut and ((places.abs() == sizes) & domain.ends.all(0)).any():
        raise BulkAtZero
    is_kept = is_chosen.flatten(0, 1).any(1)
    return places[is_kept], sizes[is_kept]


def closing_in(domain: Domain, pieces: Tensor, places: Tensor, sizes: Tensor) -> Tensor:
    """Bisect the pieces around each place, until they are about as short as its size."""
    while True:
        side, centre, half = pieces.unbind(1)
        ends = ((centre + s * half).clamp(min=torch.finfo(half.dtype).tiny) for s in (-1, 1))
        x = torch.stack([domain.locate(side.long(), end[:, None]).x for end in ends])
        low, high = x.aminmax(dim=0)
        is_wide = torch.zeros_like(side, dtype=torch.bool)
        for place, size in zip(places, sizes, strict=True):
            is_wide |= ((low - size <= place) & (place <= high + size) & (high - low > size)).any(1)
        if not (is_wide := is_wide & (centre + half / 2 != centre)).any():
            return pieces
        pieces = torch.cat([pieces[~is_wide], halves(pieces[is_wide])])


def halves(pieces: Tensor) -> Tensor:
    side, centre, half = pieces.unbind(1)
    return torch.cat([torch.stack([side, centre + s * half / 2, half / 2], 1) for s in (-1, 1)])
