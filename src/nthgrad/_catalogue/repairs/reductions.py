"""Reductions over groups of elements."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._catalogue.repairs.products import prod
from nthgrad._core.private.dispatcher import Operator

_BAG_MODES = "sum", "mean", "amax"


def logsumexp(x: Tensor, axes: list[int], keepdim: bool = False) -> Tensor:
    top = x.detach().real.logsumexp(axes, True).nan_to_num(0, 0, 0)
    total = (x - top).exp().sum(axes, keepdim)
    return total.log() + top.view_as(total)


def softmax(x: Tensor, dim: int, _to_float: object = None) -> Tensor:
    weights = (x - x.detach().amax(dim, True).nan_to_num(0, 0, 0)).exp() if x.numel() else x
    totals = weights.sum(dim, True)
    return weights / totals


def softmax_or_zeros(x: Tensor, dim: int, _dtype: object = None) -> Tensor:
    is_blind = (x == -torch.inf).all(dim, True)
    return softmax(x.masked_fill(is_blind, 0), dim) * ~is_blind


def log_softmax(x: Tensor, dim: int, _to_float: object = None) -> Tensor:
    centred = x - x.detach().amax(dim, True) if x.numel() else x
    return centred - centred.exp().sum(dim, True).log()


def max_unpool(
    operator: Operator, x: Tensor, indices: Tensor, size: list[int], *others: Any
) -> Any:
    """Where windows overlap, one place is written twice. Only the last write has a gradient."""
    output, axes = operator(x.detach(), indices, size, *others), len(size)
    places = indices.flatten(-axes)
    order = torch.arange(places.shape[-1], device=x.device).expand_as(places)
    last = places.new_full(output.flatten(-axes).shape, -1).scatter_reduce(
        -1, places, order, "amax"
    )
    return output.copy_(
        x.flatten(-axes).gather(-1, last.clamp(min=0)).where(last >= 0, 0).view(output.shape)
    )


def as_strided_scatter(
    base: Tensor, source: Tensor, size: list[int], stride: list[int], offset: int | None = None
) -> Tensor:
    """Scatter the numbers of the source's elements, to see where each one lands."""
    own = base.shape, base.stride(), base.storage_offset()
    views = own, (size, stride, own[2] if offset is None else offset)
    reach = max(start + sum(n * s for n, s in zip(*view, strict=True)) for *view, start in views)
    numbers = torch.zeros(reach + 1, dtype=torch.long, device=base.device)
    numbers.as_strided(*views[1]).copy_(torch.arange(1, source.numel() + 1).view(size))
    chosen = numbers.as_strided(*own)
    return F.pad(source.flatten(), (1, 0))[chosen].where(chosen > 0, base)


def scatter_reduce(
    base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce != "prod":
        return base.scatter_reduce(dim, index, source, reduce, include_self=include_self)
    # Give each element's factors slots of their own, and multiply those: nothing is divided.
    (whole, index, source), dim = torch.atleast_1d(base, index, source), dim if base.ndim else 0
    source = source[(*map(slice, index.shape),)]
    cells = torch.arange(whole.numel(), device=base.device).view(whole.shape)
    cells, order = cells.gather(dim, index.long()).flatten().sort()
    slots = torch.arange(len(cells), device=base.device) - torch.searchsorted(cells, cells)
    depth = int(slots.max()) + 1 if len(slots) else 1
    factors = source.new_ones(depth, whole.numel()).index_put(
        (slots, cells), source.flatten()[order]
    )
    kept = whole.flatten() if include_self else whole.flatten().index_fill(0, cells, 1)
    return torch.mul(kept, prod(factors, 0)).view(base.shape)


def is_product(_base: Tensor, _dim: int, *arguments: object, **_: object) -> bool:
    return arguments[2] == "prod"


def index_reduce(
    base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    base, source = torch.atleast_1d(base, source)
    spread = index.long().view(-1, *[1] * (source.ndim - 1)).movedim(0, dim).expand(source.shape)
    return scatter_reduce(base, dim, spread, source, reduce, include_self=include_self)


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    if offsets is None:
        assert lengths is not None
        offsets = F.pad(lengths.cumsum(-1), (1, 0))
    axis %= data.ndim
    places = torch.arange(data.shape[axis], device=data.device).expand(data.shape[: axis + 1])
    # Two more segments take what lies before the first and after the last.
    owners = torch.searchsorted(offsets.long().contiguous(), places.contiguous(), right=True)
    trailing = (..., *[None] * (data.ndim - axis - 1))
    count, name = (
        offsets.shape[-1] - 1,
        {"mean": "sum", "max": "amax", "min": "amin"}.get(reduce, reduce),
    )
    neutral = {"sum": 0, "prod": 1, "amax": -torch.inf, "amin": torch.inf}[name]
    shape = (*data.shape[:axis], count + 2, *data.shape[axis + 1 :])
    base = data.new_full(shape, neutral if initial is None else initial)
    totals = scatter_reduce(base, axis, owners[trailing].expand(data.shape), data, name)
    totals, sizes = totals.narrow(axis, 1, count), offsets.diff()[trailing]
    if reduce != "mean":
        return totals
    return (totals / sizes.clamp(min=1)).masked_fill((sizes == 0) & (initial is None), torch.nan)


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    scales: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> Tensor:
    rows = F.embedding(indices, weight, scale_grad_by_freq=by_frequency, sparse=sparse)
    places, count = (
        torch.arange(len(indices), device=indices.device),
        len(offsets) - has_last_offset,
    )
    bags = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    bags = bags.masked_fill(indices == padding, count)  # Those rows go to one more bag.
    rows, base = (
        rows if scales is None else rows * scales[:, None],
        rows.new_zeros(count + 1, rows.shape[1]),
    )
    owners = bags[:, None].expand(rows.shape)
    if _BAG_MODES[mode] != "amax":
        return base.scatter_reduce(0, owners, rows, _BAG_MODES[mode], include_self=False)[:count]
    # Among equal rows, the first has the whole gradient. An empty bag gets a row of zeros.
    tops = base.scatter_reduce(0, owners, rows.detach(), "amax", include_self=False)
    winners = places[:, None].where(rows == tops.gather(0, owners), len(rows))
    firsts = winners.new_full(base.shape, len(rows)).scatter_reduce(0, owners, winners, "amin")
    return F.pad(rows, (0, 0, 0, 1)).gather(0, firsts[:count])
