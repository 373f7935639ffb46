"""Normalisations. The statistics that these operators save for their backward are constants."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue import switch
from nthgrad._core.private import levels, transforms
from nthgrad._core.private.dispatcher import Operator


def _standardised(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centred = x - x.mean(axes, True)
    return centred * ((centred * centred).mean(axes, True) + eps).rsqrt()


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int) -> Tensor:
    spread = (..., *[None] * trailing)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return affine(_standardised(x, [*range(-len(shape), 0)], eps), weight, bias, 0)


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *running: Tensor
) -> Tensor:
    if running:
        mean, variance = running
        unit = affine(
            affine(x, None, -mean, x.ndim - 2), (variance + eps).rsqrt(), None, x.ndim - 2
        )
    else:
        unit = _standardised(x, [0, *range(2, x.ndim)], eps)
    return affine(unit, weight, bias, x.ndim - 2)


def count_batch(resume: Operator, args: Any, kwargs: Any) -> Any:
    """This is `add_`. Under `torch.func`, it may not change a module's count of its batches."""
    count, step = args
    if isinstance(step, Tensor):
        return resume(count, step, **kwargs)
    is_count = not (transforms.is_wrapped(count) or count.ndim or count.is_floating_point())
    with levels.outside_transforms() if is_count and switch.is_on() else nullcontext():
        return torch.ops.aten.add_.Scalar(count, step, kwargs.get("alpha", 1))


def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
    *_, groups, eps = options
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    unit = _standardised(grouped, [*range(2, x.ndim + 1)], eps).flatten(1, 2)
    return affine(unit, weight, bias, x.ndim - 2)


def group_norm_backward(resume: Operator, args: Any, kwargs: Any) -> Any:
    """Before PyTorch 2.16, the CPU's backward of a channels-last `group_norm` ends the process
    unless it is asked for the input's gradient.
    """
    *others, (is_wanted, *wanted) = args
    gradient, *gradients = resume(*others, [is_wanted or not others[1].is_contiguous(), *wanted])
    return gradient if is_wanted else None, *gradients


def _gradients(
    cotangent: Tensor, x: Tensor, weight: Tensor | None, axes: list[int], scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients in `x` and, before any sum, in `weight`.

    `scale` is 1 / sqrt(variance + eps), and gets that function's derivatives here.
    """
    centred = x - x.mean(axes, True)
    variance = (centred * centred).mean(axes, True)
    scale = (variance - variance.detach() + scale.detach().view_as(variance) ** -2).rsqrt()
    unit, seed = centred * scale, cotangent if weight is None else cotangent * weight
    projected = seed - seed.mean(axes, True) - unit * (seed * unit).mean(axes, True)
    return scale * projected, cotangent * unit


def layer_norm_backward(
    cotangent: Tensor, x: Tensor, shape: Sequence[int], _: Tensor, scale: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    of_x, of_weight = _gradients(cotangent, x, rest[0], [*range(-len(shape), 0)], scale)
    return of_x, of_weight.sum_to_size(shape), cotangent.sum_to_size(shape)


def batch_norm_backward(
    cotangent: Tensor, x: Tensor, weight: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    mean, variance, _, scale, has_own_statistics, eps, *_ = rest
    axes, spread = [0, *range(2, x.ndim)], (..., *[None] * (x.ndim - 2))
    if has_own_statistics:
        weight = None if weight is None else weight[spread]
        of_x, of_weight = _gradients(cotangent, x, weight, axes, scale)
    else:
        scaled = cotangent * (variance + eps).rsqrt()[spread]
        of_x, of_weight = affine(scaled, weight, None, x.ndim - 2), scaled * (x - mean[spread])
    return of_x, of_weight.sum(axes), cotangent.sum(axes)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    axes = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    return v * (g * (torch.sum(v * v, axes, True) if axes else v * v).rsqrt())
