"""Interpolating a map of labels: the label whose taps have the largest total weight wins."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._stencils.axis import position_dtype
from nthgrad.sampling._sample.form import Form, locate, unravel

_PIECE = 1 << 18  # Taps at a time.

# Along one axis: the taps' indices, whether they count, and their weights. Each is (taps, N, P).
AxisTaps = tuple[Tensor, Tensor, Tensor]


def check(function: str, labels: Tensor, prefilter: bool, fill: object) -> int:
    """Return the label of the outside."""
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"{function}: input must be integer with labels=True, got {labels.dtype}.")
    if prefilter:
        raise ValueError(f"{function}: prefilter must be False with labels=True, got True.")
    limits = None if labels.dtype == torch.bool else torch.iinfo(labels.dtype)
    low, high = (limits.min, limits.max) if limits else (0, 1)
    if not isinstance(fill, int | float) or not low <= fill <= high or fill % 1:
        raise ValueError(f"{function}: fill must be a label of {labels.dtype}, got {fill!r}.")
    return int(fill)


def elect(
    labels: Tensor,
    points: Sequence[int],
    taps: int,
    taps_at: Callable[[Tensor], Sequence[AxisTaps]],
    fill: int,
) -> Tensor:
    """`taps_at` gives the taps, x first, of the points that have the given numbers."""
    (batch, channels), count = labels.shape[:2], math.prod(points)
    table, result = labels.flatten(2), labels.new_empty(batch, channels, 0)
    comparable = (
        labels.dtype if labels.dtype.is_signed or labels.dtype == torch.uint8 else torch.int64
    )
    step = max(1, _PIECE // max(1, taps * batch * channels))
    for start in range(0, count, step):
        numbers = torch.arange(start, min(start + step, count), device=labels.device)
        (places, counts, weights), *others = taps_at(numbers)[::-1]
        for (index, is_inside, weight), length in zip(others, labels.shape[3:], strict=True):
            places = (places[:, None] * length + index).flatten(0, 1)
            counts = (counts[:, None] & is_inside).flatten(0, 1)
            weights = (weights[:, None] * weight).flatten(0, 1)
        everywhere = places[:, :, None].expand(-1, batch, channels, -1)
        votes = table.expand(len(places), -1, -1, -1).gather(3, everywhere).to(comparable)
        votes = (votes - fill) * counts[:, :, None] + fill
        winners = _winners(votes, weights[:, :, None]).to(labels.dtype)
        result = result if start else winners.new_empty(batch, channels, count)
        result[..., start : start + step] = winners
    return result.view(batch, channels, *points)


def _winners(votes: Tensor, weights: Tensor) -> Tensor:
    """Count one label at each point in each round, the smallest first. It also wins a tie."""
    label, largest = votes.amin(0), votes.amax(0)
    winners, most = label, (weights * (votes == label)).sum(0)
    may_stop = not (transforms.active() or torch.compiler.is_compiling() or votes.is_meta)
    for _ in range(len(votes) - 1):
        if may_stop and torch.equal(label, largest):
            break
        label = ((votes - largest) * (votes > label) + largest).amin(0)
        total = (weights * (votes == label)).sum(0)
        winners, most = label.where(total > most, winners), total.maximum(most)
    return winners


def sample(
    form: Form, labels: Tensor, position: Tensor, points: Sequence[int], fill: int
) -> Tensor:
    real = position_dtype(
        position.dtype, (*labels.shape[2:], *points[: form.dims * (form.source != "grid")])
    )
    position = position.detach().to(real)
    aligned = position.new_full((), int(form.aligned))
    axes = [form.axis(position.new_full((), n), aligned) for n in labels.shape[:1:-1]]
    lengths = [position.new_full((), n, dtype=torch.int64) for n in reversed(points)]

    def taps_at(numbers: Tensor) -> list[AxisTaps]:
        if form.source == "affine":
            vectors = position.flatten(1).T[..., None]
        elif form.source == "flow":
            vectors = position.flatten(2)[..., numbers].transpose(0, 1)
        else:
            vectors = position.flatten(1, -2)[:, numbers].permute(2, 0, 1)
        digits = () if form.source == "grid" else unravel(numbers, lengths)
        places = [(index.to(real), length.to(real)) for index, length in digits]
        cells = locate(form, axes, aligned, places, ["position"], lambda _: vectors.unbind()).cells
        found = []
        for axis, cell in zip(axes, cells, strict=True):
            indices, counts = (
                torch.stack(each) for each in zip(*axis.pixels(cell.first), strict=True)
            )
            weights = [w + 0 * cell.fraction for w in form.interpolation.weights(cell.fraction, 0)]
            found.append((indices.long(), counts & cell.defined, torch.stack(weights)))
        return found

    return elect(labels, points, form.taps, taps_at, fill)
