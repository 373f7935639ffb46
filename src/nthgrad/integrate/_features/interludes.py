"""Visiting a function between each two crossings of its switches, along one line.

`(x > a) & (x < a + w)` is false on either side of a window, and three `relu`s can add up to a
spike. No one argument shows that. It happens in an *interlude*, between two crossings, so points
are added until there is one between any two crossings.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nthgrad._switches.crossings import Array
from nthgrad.integrate._features.arguments import Table
from nthgrad.integrate._features.found import NONE, Features, on_host, trait_of

_NEIGHBOURS = 8  # These are sampled together, as the knots of one element's spline should be.
_GOLDEN = (5**0.5 - 1) / 2
_POINTS_EACH = 8  # For a crossing. A switch that is only rounding would take any number.
_THIRDS = np.array([0.31, 0.68])


def interludes(
    table: Table,
    read: Callable[[Array], Tensor],
    x: Array,
    u: Tensor,
    most: int,
    instant: float,
    known: Array = NONE.place,
    tensors: Sequence[Tensor] = (),
) -> Features:
    """Return a point inside each that holds none of the `known` points, and its length.

    `u` is what `read` gives at the rising points x: `(points, entries, columns)`. Beyond the `most`
    crossings, only a sample of the switches counts. Crossings within an `instant` are one.
    The sample includes the switches that the function's own `tensors` set apart.
    """
    rises = [u[..., span].diff(dim=0).abs_() for span in table.regions()]
    counts = [on_host(rise.nansum(0)) for rise in rises]
    if (total := sum(count.sum() for count in counts)) < 2:
        return NONE
    share = total if total <= most else max(2, most / sum(count.any() for count in counts))
    traits = _traits(table, u[0], counts, tensors) if total > most else []
    parts = [_sample(*pair, share, traits) for pair in zip(table.regions(), counts, strict=True)]
    entry, *columns = np.concatenate(parts, 1)

    def chosen(u: Tensor) -> Array:
        return on_host(u[:, entry, np.stack(columns)]).astype(float)

    room = _POINTS_EACH * max(most, len(entry), _NEIGHBOURS)
    found, has_all = _separated(lambda x: chosen(read(x)), x, chosen(u), room, instant, known)
    if has_all and len(entry) == sum(map(np.count_nonzero, counts)):
        return found
    crossed = on_host(torch.stack([rise.nansum((1, 2)) for rise in rises]).sum(0))
    own = x[1:-1].searchsorted(found.place)
    return found._replace(stands_for=(crossed[own] / np.bincount(own)[own]).clip(1))


def _separated(
    read: Callable[[Array], Array], x: Array, rows: Array, room: int, instant: float, known: Array
) -> tuple[Features, bool]:
    """Return the interludes that `room` more points can find, and whether those are all.

    `rows` has the switches' gaps and regions at x, as `read` gives them: `(points, 2, switches)`.
    """
    has_all = True
    for turn in itertools.count():
        interval, at, skips = _crossings(x, *rows.swapaxes(0, 1))
        is_shared = (np.diff(interval) == 0) & (np.diff(at) > instant)
        # Straight lines may be slow to close in, and do not show the levels that were skipped.
        divided = np.union1d(skips, interval[1:][is_shared]) if turn else skips
        divided = divided[np.diff(x)[divided] > 4 * instant, None]
        inner = x[divided] + np.diff(x)[divided] * _THIRDS
        new = np.union1d((at[1:] + at[:-1])[is_shared] / 2, inner)
        if len(new) > room // 2:  # It is better to finish a few than to begin all.
            has_all, lengths = False, np.diff(x)[x[1:-1].searchsorted(new)]
            new = new[lengths.argsort(kind="stable")[: min(room, max(_NEIGHBOURS, room // 8))]]
        if not len(new):
            break
        x, order = np.unique(np.append(x, new), return_index=True)
        rows, room = np.concatenate([rows, read(new)])[order], room - len(new)
    is_sure = ~np.isin(interval, skips)
    (first,) = ((np.diff(interval) > 0) & is_sure[1:] & is_sure[:-1]).nonzero()
    starts, stops = interval[first] + 1, interval[first + 1]  # The points inside each.
    is_new = known.searchsorted(x[starts]) == known.searchsorted(x[stops], side="right")
    first, place = first[is_new], x[(starts + stops)[is_new] // 2]
    return Features.of(0, place, np.diff(at)[first].clip(instant)), has_all


def _traits(table: Table, u: Tensor, counts: list[Array], tensors: Sequence[Tensor]) -> list[Array]:
    """Return vectors of what may tell switches apart: a mask, heights, or the widths of windows."""
    fit = [t for t in tensors if any(_is_for_each(t.numel(), count) for count in counts)]
    traits = [t for t in fit if t.layout == torch.strided]
    gaps = [u[:, 2 * span.start - span.stop : span.start].abs() for span in table.regions()]
    traits += [(a - b).abs() for a, b in itertools.pairwise(gaps) if a.shape == b.shape]
    return [*map(trait_of, traits)]


def _is_for_each(length: int, switches: Array) -> bool:
    """Whether a vector has an element for each switch, or for each few neighbours."""
    count: int = switches.size
    return 0 < count <= length * _NEIGHBOURS and count % length == 0


def _sample(span: slice, counts: Array, most: float, traits: list[Array]) -> Array:
    """Choose an operation's switches, with about `most` crossings and from the same places in each.

    Returns three rows: their entries, and the columns of their gaps and regions.
    """
    (place,) = counts.ravel().nonzero()
    place = place[((place // _NEIGHBOURS + 1) * _GOLDEN % 1).argsort(kind="stable")]
    own = counts.ravel()[place]
    is_chosen = own.cumsum(dtype=float) - own < most
    for trait in (each for each in traits if len(place) and _is_for_each(len(each), counts)):
        owner = place // (counts.size // len(trait))
        is_chosen |= np.isin(owner, owner[[trait[owner].argmin(), trait[owner].argmax()]])
    entry, switch = np.divmod(place[is_chosen], counts.shape[1])
    return np.stack([entry, span.start + switch - counts.shape[1], span.start + switch])


def _crossings(x: Array, gaps: Array, regions: Array) -> tuple[Array, Array, Array]:
    """Return each crossing's interval and place, in order, and the intervals that skip a region."""
    rises = np.abs(np.diff(regions, axis=0))
    interval, switch = (rises > 0).nonzero()
    before, after = (np.abs(gaps[interval + k, switch]) for k in (0, 1))
    with np.errstate(all="ignore"):
        at = x[interval] + np.diff(x)[interval] * np.nan_to_num(before / (before + after), nan=0.5)
    order = np.lexsort((at, interval))
    return interval[order], at[order], (rises > 1).any(1).nonzero()[0]
