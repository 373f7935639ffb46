"""The connectionist temporal classification loss, and LSTMs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._catalogue import routing
from nthgrad._catalogue.repairs.reductions import logsumexp
from nthgrad._core import fork
from nthgrad._core.private import dispatcher, internals, transforms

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
        return routing.with_values_of(losses, _ctc(*inputs)), paths
    counts = (torch.arange(len(scores), device=scores.device)[:, None] < frames) & losses.isfinite()
    extra = scores.where(counts[..., None], -math.inf).exp().sum((0, 2))
    losses = losses - (extra - extra.detach())
    return fork.with_derivatives_of(lambda a, _: _ctc(*a), losses, inputs, {}), paths


def ctc_loss_of_lists(_: dispatcher.Operator, scores: Tensor, targets: Tensor, *rest: Any) -> Any:
    """Under `torch.func`, PyTorch fails to make tensors of the two lists of lengths."""
    lengths = [torch.tensor(each) for each in rest[:2]]
    with dispatcher.passing(False):
        return torch.ops.aten.ctc_loss.Tensor(scores, targets, *lengths, *rest[2:])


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


def lstm(operator: dispatcher.Operator, *arguments: Any) -> Any:
    """Under `torch.func`, PyTorch's own takes neither a batch nor a packed sequence."""
    has_dropout = any(type(each) is float and each for each in arguments)  # Its only real number.
    if not (routing.may_run_forward() or has_dropout):
        return fork.with_derivatives_of(_lstm, operator(*arguments), arguments, {})
    results, (x, start, parameters, *options) = _lstm(arguments), arguments
    if isinstance(start, Tensor) or not internals.autocast_is_on(x):
        return results
    # The dtypes then depend on the library that PyTorch picks.
    start, parameters = ([*map(transforms.first_entry, each)] for each in (start, parameters))
    models = operator(transforms.first_entry(x), start, parameters, *options[:2], 0.0, *options[3:])
    return (*(result.to(model.dtype) for result, model in zip(results, models, strict=True)),)


def _lstm(arguments: Any, _: object = None) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(arguments[1], Tensor):
        return _packed_lstm(
            arguments[0], transforms.first_entry(arguments[1]).tolist(), *arguments[2:]
        )
    x, *others, is_batch_first = arguments
    x = x.transpose(0, 1) if is_batch_first else x
    output, hidden, cells = _packed_lstm(x.flatten(0, 1), [x.shape[1]] * len(x), *others)
    output = output.unflatten(0, x.shape[:2])
    return output.transpose(0, 1) if is_batch_first else output, hidden, cells


def _packed_lstm(
    x: Tensor,
    sizes: list[int],
    start: Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` has the rows of each step in turn. Those of a step belong to the first sequences."""
    directions, hidden, cells = 1 + is_bidirectional, [*start[0].unbind()], [*start[1].unbind()]
    count = len(parameters) // (layers * directions)
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, is_training) if layer else x, []
        for n in range(layer * directions, (layer + 1) * directions):
            across, recurrent, *rest = parameters[n * count : (n + 1) * count]
            bias, order = rest[0] + rest[1] if has_biases else None, -1 if n % directions else 1
            steps = []
            for gates in F.linear(x, across, bias).split(sizes)[::order]:
                rows = len(gates)
                enter, keep, new, leave = (gates + hidden[n][:rows] @ recurrent.T).chunk(4, 1)
                cell = keep.sigmoid() * cells[n][:rows] + enter.sigmoid() * new.tanh()
                state = leave.sigmoid() * cell.tanh()
                steps.append(state @ rest[-1].T if len(rest) % 2 else state)  # With `proj_size`.
                hidden[n] = torch.cat([steps[-1], hidden[n][rows:].to(steps[-1].dtype)])
                cells[n] = torch.cat([cell, cells[n][rows:]])
            outputs.append(torch.cat(steps[::order]))
        x = torch.cat(outputs, 1)
    return x, torch.stack(hidden), torch.stack(cells)
