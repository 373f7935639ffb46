"""One call of attention, and its result by way of the tiles."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher
from nthgrad.attention import _rules


class AttentionCall(NamedTuple):
    """The arguments, after their checks. `batch` has the result's leading lengths."""

    batch: tuple[int, ...]
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    is_grouped: bool

    @property
    def tensors(self) -> list[Tensor]:
        return [self.query, self.key, self.value] + ([] if self.mask is None else [self.mask])

    def with_tensors(
        self, query: Tensor, key: Tensor, value: Tensor, *mask: Tensor
    ) -> "AttentionCall":
        return self._replace(query=query, key=key, value=value, mask=mask[0] if mask else None)


def in_tiles(call: AttentionCall, kept: Tensor | None = None) -> Tensor:
    """`kept` is dropout's mask, as `_tiles.py` packs it. Without it, a new one is drawn."""
    batch, query, key, value, mask, dropout, is_causal, scale, is_grouped = call
    real, leading = torch.promote_types(query.dtype, torch.float32), (1, 1, *batch)
    shape = math.prod(leading[:-1]), leading[-1]

    def packed(tensor: Tensor) -> Tensor:
        if is_grouped and tensor.shape[-3] != batch[-1]:
            tensor = tensor.repeat_interleave(batch[-1] // tensor.shape[-3], -3)
        if tensor.shape[:-2] != shape:
            tensor = tensor.expand(*batch, -1, -1).reshape(*shape, *tensor.shape[-2:])
        return tensor.to(real)

    scale = query.shape[-1] ** -0.5 if scale is None else scale
    operands = [packed(query), packed(key), packed(value)]
    if mask is not None:
        mask = mask[(None,) * (len(leading) + 2 - mask.ndim)]
        is_shared = math.prod(mask.shape[:-3]) == 1
        operands.append(
            (mask if is_shared else mask.expand(*leading[:-1], -1, -1, -1)).flatten(0, -4)
        )
    draws = [] if kept is None else [kept]
    for length in (query.shape[-2], key.shape[-2]) if dropout and kept is None else ():
        bounds, size = (-(2**31), 2**31), (*shape, length, 1)
        draws.append(torch.randint(*bounds, size, dtype=torch.int32, device=query.device))
    with dispatcher.without_autocast():
        output = _rules.attend(operands, draws, scale, is_causal, dropout)
    output = output * (0 if dropout == 1 else 1 / (1 - dropout)) if dropout else output
    return (output if batch == shape else output.reshape(*batch, *output.shape[2:])).to(query.dtype)
