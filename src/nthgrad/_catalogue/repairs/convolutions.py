"""Transposed convolutions, whose third derivative raises if they have an `output_padding`."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor


def has_output_padding(*arguments: Sequence[int]) -> bool:
    return len(arguments) > 5 and any(arguments[5])


def transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    extra: Sequence[int],
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Tensor:
    """Compute the whole result, and then move its edges."""
    axes = weight.ndim - 2
    convolve: Callable[..., Tensor] = getattr(F, f"conv_transpose{axes}d")
    whole = convolve(x, weight, None, stride, 0, 0, groups, dilation)
    padding, extra = ([*each] * (axes // len(each)) for each in (padding, extra))
    edges = [edge for p, e in zip(padding[::-1], extra[::-1], strict=True) for edge in (-p, e - p)]
    result = F.pad(whole, edges)
    return result if bias is None else result + bias[(..., *[None] * axes)]
