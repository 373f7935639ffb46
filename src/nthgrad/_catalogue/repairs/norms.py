"""Normalisations."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _standardised(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centred = x - x.mean(axes, True)
    return centred * ((centred * centred).mean(axes, True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int) -> Tensor:
    spread = (..., *[None] * trailing)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Tensor:
    return _affine(_standardised(x, [*range(-len(shape), 0)], eps), weight, bias, 0)


def uses_own_statistics(*arguments: object) -> bool:
    return bool(arguments[5])


def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: float) -> Tensor:
    axes = [0, *range(2, x.ndim)]
    return _affine(_standardised(x, axes, options[-2]), weight, bias, x.ndim - 2)


def instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: float) -> Tensor:
    return group_norm(x, x.shape[1], weight, bias, options[-2])


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Tensor:
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    unit = _standardised(grouped, [*range(2, x.ndim + 1)], eps).flatten(1, 2)
    return _affine(unit, weight, bias, x.ndim - 2)


def may_crash(x: Tensor, *_: object, **__: object) -> bool:
    """Up to PyTorch 2.13 at least, the CPU's backward of a channels-last `group_norm` ends the
    process when it is asked for the weight's gradient alone.
    """
    return x.is_cpu and not x.is_contiguous() and torch.__version__ < "2.16"


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """A `dim` of −1 stands for one norm of the whole tensor."""
    axes = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    squares = (v * v.conj()).real
    return v * (g * (squares.sum(axes, dim != -1) if axes else squares).rsqrt())
