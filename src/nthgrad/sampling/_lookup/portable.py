"""Looking up in plain PyTorch, some points at a time. Autograd differentiates it as it stands."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._core.memory import with_sign
from nthgrad._core.private import internals, transforms
from nthgrad.sampling import _outside
from nthgrad.sampling._lookup.query import TIE, Query, taps_along
from nthgrad.sampling._sample.form import unravel

_PIECE = 1 << 18  # Taps at a time.

# Along one axis: the taps' indices, whether they count, and their weights. Each is (taps, N, P).
AxisTaps = tuple[Tensor, Tensor, Tensor]
TapsAt = Callable[[Tensor], Sequence[AxisTaps]]  # Of the points' numbers, with x first.
_Combine = Callable[[Tensor, Tensor, Tensor], Tensor]  # Of the pixels, counts and weights.


def _combined(
    field: Tensor, points: Sequence[int], taps: int, taps_at: TapsAt, combine: _Combine
) -> Tensor:
    (batch, channels), count = field.shape[:2], math.prod(points)
    table, parts = field.flatten(2), []
    step = max(1, _PIECE // max(1, taps * batch * channels))
    starts = [*range(0, count, step)] if internals.is_known(count > step) else [0]
    for start, stop in zip(starts, [*starts[1:], count], strict=True):
        numbers = torch.arange(start, stop, device=field.device)
        (places, counts, weights), *others = taps_at(numbers)[::-1]
        for (index, is_inside, weight), length in zip(others, field.shape[3:], strict=True):
            places = (places[:, None] * length + index).flatten(0, 1)
            counts = (counts[:, None] & is_inside).flatten(0, 1)
            weights = (weights[:, None] * weight).flatten(0, 1)
        everywhere = places.transpose(0, 1).flatten(1)[:, None].expand(batch, channels, -1)
        pixels = table.gather(2, everywhere).unflatten(2, (len(places), stop - start)).movedim(2, 0)
        parts.append(combine(pixels, counts[:, :, None], weights[:, :, None]))
    return torch.cat(parts, -1).view(batch, channels, *points)


def elect(labels: Tensor, points: Sequence[int], taps: int, taps_at: TapsAt, fill: int) -> Tensor:
    """At each point, the label whose taps have the largest total weight wins."""
    signed = with_sign(labels)
    is_viewed = signed.dtype != labels.dtype

    def winners(votes: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        votes = votes.view(labels.dtype) if is_viewed else votes
        votes = votes.long() if is_viewed or votes.dtype == torch.bool else votes
        return _winners(votes.masked_fill(~counts, fill), weights).to(signed.dtype)

    found = _combined(signed, points, taps, taps_at, winners)
    return found.view(labels.dtype) if is_viewed else found


def _winners(votes: Tensor, weights: Tensor) -> Tensor:
    """Count one label at each point in each round, the smallest first. It also wins a tie."""
    label, largest = votes.amin(0), votes.amax(0)
    winners, most = label, (weights * (votes == label)).sum(0)
    may_stop = not (transforms.active() or torch.compiler.is_compiling() or votes.is_meta)
    for _ in range(len(votes) - 1):
        if may_stop and torch.equal(label, largest):
            break
        label = votes.where(votes > label, largest).amin(0)
        is_better = (total := (weights * (votes == label)).sum(0)) > most + TIE
        winners, most = label.where(is_better, winners), total.where(is_better, most)
    return winners


def look_up(
    query: Query,
    field: Tensor,
    position: Tensor,
    points: Sequence[int],
    real: torch.dtype,
    fill: _outside.Fill,
) -> Tensor:
    """Labels keep their dtype, and other results have `real`. The edge is left to the caller."""
    aligned = position.new_full((), int(query.aligned))
    axes = query.axes([position.new_full((), n) for n in field.shape[:1:-1]], aligned)
    lengths = [position.new_full((), n, dtype=torch.int64) for n in reversed(points)]

    def taps_at(numbers: Tensor) -> "list[AxisTaps]":
        if query.source == "affine":
            given = position.flatten(1).T[..., None]
        elif query.source == "flow":
            given = position.flatten(2)[..., numbers].transpose(0, 1)
        else:
            given = position.flatten(1, -2)[:, numbers].permute(2, 0, 1)
        digits = () if query.source == "grid" else unravel(numbers, lengths)
        places = [(index.to(position.dtype), n.to(position.dtype)) for index, n in digits]
        found = []
        for axis, x in zip(
            axes, query.positions(axes, aligned, places, given.unbind()), strict=True
        ):
            indices, counts, weights = map(torch.stack, taps_along(query, axis, x)[:3])
            found.append((indices.long(), counts, weights.to(real)))
        return found

    def weighted(pixels: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        return (pixels.where(counts, _outside.as_tensor(fill, pixels)) * weights).sum(0)

    if query.labels:
        assert not isinstance(fill, Tensor)
        label = int(_outside.in_dtype(fill, field.dtype))
        return elect(field, points, math.prod(query.sides), taps_at, label)
    fill = fill.view(-1, 1) if isinstance(fill, Tensor) else fill
    return _combined(field.to(real), points, math.prod(query.sides), taps_at, weighted)
