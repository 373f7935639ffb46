"""The connectionist temporal classification loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._catalogue import routing
from nthgrad._catalogue.repairs.reductions import log_softmax, logsumexp
from nthgrad._core import fork
from nthgrad._core.private import dispatcher, transforms

_IMPOSSIBLE = -1e30  # A logarithm of zero whose derivatives are not NaN.
Lengths = Tensor | Sequence[int]


def ctc_loss(
    operator: dispatcher.Operator,
    scores: Tensor,
    targets: Tensor,
    frames: Lengths,
    lengths: Lengths,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Tensor, Tensor]:
    """PyTorch's gradient has an extra exp(scores), which only a `log_softmax` before it cancels."""
    is_plain = not routing.may_run_forward()
    given = scores if is_plain else scores.detach()
    losses, paths = operator(given, targets, frames, lengths, blank, zero_infinity)
    frames, lengths = (torch.as_tensor(n, device=scores.device).view(-1) for n in (frames, lengths))
    inputs = scores, _padded(targets.to(scores.device), lengths), frames, lengths, blank
    if not is_plain:
        return fork.with_values_of(losses, _ctc(*inputs)), paths
    counts = (torch.arange(len(scores), device=scores.device)[:, None] < frames) & losses.isfinite()
    extra = scores.where(counts[..., None], -math.inf).exp().sum((0, 2))
    losses = losses - (extra - extra.detach())
    return fork.with_derivatives_of(lambda a, _: _ctc(*a), losses, inputs, {}), paths


def has_unreadable_lengths(scores: Tensor, _: Tensor, *rest: Any) -> bool:
    """Under `torch.func`, PyTorch needs the lengths as tensors on the scores' device."""
    return transforms.active() and any(getattr(n, "device", 0) != scores.device for n in rest[:2])


def with_readable_lengths(
    _: dispatcher.Operator, scores: Tensor, targets: Tensor, *rest: Any
) -> Any:
    is_listed = not isinstance(rest[0], Tensor)
    if is_listed and dispatcher.takes_cudnn_for_ctc(scores, targets, *rest[:3]):
        scores = log_softmax(scores, -1)  # With tensors, cuDNN is not taken.
    lengths = [torch.as_tensor(each).to(scores.device) for each in rest[:2]]
    with dispatcher.passing(False):
        return torch.ops.aten.ctc_loss.Tensor(scores, targets, *lengths, *rest[2:])


def cudnn_ctc_loss(
    scores: Tensor, targets: Tensor, frames: Lengths, lengths: Lengths, blank: int, *_: bool
) -> Tensor:
    """cuDNN takes a softmax of the scores by itself, so its gradient has no extra term."""
    frames, lengths = (torch.as_tensor(n, device=scores.device).view(-1) for n in (frames, lengths))
    targets = _padded(targets.to(scores.device), lengths)
    return _ctc(log_softmax(scores, -1), targets, frames, lengths, blank)


def _padded(targets: Tensor, lengths: Tensor) -> Tensor:
    """Give each sequence a row, as long as the longest."""
    places = torch.arange(int(lengths.max()), device=targets.device)
    if targets.ndim == 1:
        starts = lengths.cumsum(0) - lengths
        targets = targets[(starts[:, None] + places).clamp(max=len(targets) - 1)]
    return targets[:, : len(places)].where(places < lengths[:, None], 0).long()


def _ctc(scores: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Sum over the paths through blank, label, blank, …, which may skip between unequal labels."""
    labels = torch.stack([torch.full_like(targets, blank), targets], 2).flatten(1)
    labels, count = F.pad(labels, (0, 1), value=blank), 2 * targets.shape[1] + 1
    may_skip = labels != F.pad(labels, (2, 0), value=blank)[:, :count]
    steps = scores.gather(2, labels.expand(len(scores), -1, -1)).clamp(min=_IMPOSSIBLE)
    paths = F.pad(scores.new_zeros(len(labels), 1), (0, count - 1), value=_IMPOSSIBLE)
    for frame, step in enumerate(steps.unbind()):
        before = F.pad(paths, (2, 0), value=_IMPOSSIBLE)
        sources = paths, before[:, 1:-1], before[:, :-2].where(may_skip, _IMPOSSIBLE)
        paths = (logsumexp(torch.stack(sources), [0]) + step).where(frame < frames[:, None], paths)
    ends = 2 * lengths[:, None] + torch.arange(2, device=lengths.device)
    total = logsumexp(F.pad(paths, (1, 0), value=_IMPOSSIBLE).gather(1, ends), [1])
    return -total.where(total > _IMPOSSIBLE / 2, 0)
