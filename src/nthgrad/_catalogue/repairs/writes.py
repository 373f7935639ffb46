"""Writes by index that reach one place twice. PyTorch gives the lost write a gradient too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue import routing
from nthgrad._catalogue.routing import OperatorCall, Treatment
from nthgrad._core.private import dispatcher, transforms

# From a tensor like the target and the other arguments: what is overwritten, and by what.
_Pairing = Callable[..., tuple[Tensor, Tensor] | None]


def _index_put(x: Tensor, indices: Any, source: Tensor, accumulate: bool = False) -> Any:
    kinds = {index.dtype in (torch.bool, torch.uint8) for index in indices if index is not None}
    if accumulate or False not in kinds or (True in kinds and not dispatcher.has_values(x)):
        return None
    old = torch.ops.aten.index(x, indices)
    return old, source.reshape(source.shape[max(0, source.ndim - old.ndim) :]).expand(old.shape)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return x.gather(dim, index), source[(*map(slice, index.shape[: source.ndim]),)]


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    return None if accumulate else (x.take(index), source)


def _last_wins(pair: _Pairing) -> Treatment:
    def places(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor] | None:
        return pair(torch.arange(x.numel(), device=x.device).view(x.shape), *args, **kwargs)

    def collides(x: Tensor, *args: Any, **kwargs: Any) -> bool:
        source = [each for each in args if isinstance(each, Tensor)][-1]
        if not (source.requires_grad and routing.is_dense(x) and source.dtype == x.dtype):
            return False
        try:
            found = places(x, *args, **kwargs)
        except (IndexError, RuntimeError):  # The operator words the error.
            return False
        if not found or found[0].numel() != found[1].numel() or found[0].numel() < 2:
            return False
        cells = found[0].flatten()
        if not dispatcher.has_values(cells):
            return True
        counts = cells.new_zeros(x.numel()).scatter_add(0, cells, torch.ones_like(cells))
        return bool(transforms.in_any_batch(counts > 1).any())

    def treat(call: OperatorCall) -> Tensor:
        x, found = call.args[0], places(*call.args, **call.kwargs)
        assert found
        cells, source = (each.flatten() for each in found)
        order = torch.arange(len(cells), device=x.device)
        last = cells.new_full((x.numel(),), -1).scatter_reduce(0, cells, order, "amax")
        written = source.to(x.device).gather(0, last.clamp(min=0)).view(x.shape)
        return torch.where(last.view(x.shape) < 0, x, written)

    return routing.Only(collides, treat)


TREATMENTS = {
    "index_put": _last_wins(_index_put),
    "scatter.src": _last_wins(_scatter),
    "index_copy": _last_wins(lambda x, dim, index, source: (x.index_select(dim, index), source)),
    "put": _last_wins(_put),
}
