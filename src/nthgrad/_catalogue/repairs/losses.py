"""Losses and activations."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._catalogue.repairs.reductions import log_softmax

_NONE, _MEAN = 0, 1
_LOG_FLOOR = -100  # Of the logarithms in `binary_cross_entropy`.


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def mse(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return reduced((x - target).square(), reduction)


def huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    error = x - target
    inner = error.where(error.abs() < delta, error.detach().sign() * delta)
    return reduced(inner * (error - inner / 2), reduction)


def soft_margin(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return reduced(-F.logsigmoid(x * target), reduction)


def _floored_log(x: Tensor) -> Tensor:
    is_floor = x <= math.exp(_LOG_FLOOR)
    return x.masked_fill(is_floor, 1).log().masked_fill(is_floor, _LOG_FLOOR)


def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    losses = -target * _floored_log(x) - (1 - target) * _floored_log(1 - x)
    return reduced(losses if weight is None else losses * weight, reduction)


def poisson(
    x: Tensor, target: Tensor, is_logarithm: bool, is_full: bool, eps: float, reduction: int
) -> Tensor:
    losses = x.exp() - target * x if is_logarithm else x - target.xlogy(x + eps)
    if is_full:  # Stirling's formula for log(target!), which counts above 1.
        count = target.masked_fill(target <= 1, 1)
        stirling = count * count.log() - count + (2 * math.pi * count).log() / 2
        losses = losses + stirling.masked_fill(target <= 1, 0)
    return reduced(losses, reduction)


def cosine_embedding(
    a: Tensor, b: Tensor, target: Tensor, margin: float = 0, reduction: int = _MEAN
) -> Tensor:
    axis = target.ndim
    a, b = (x / ((x * x).sum(axis, True) + 1e-12).sqrt() for x in (a, b))
    cosine = (a * b).sum(axis)
    apart = (cosine - margin).clamp_min(0).where(target == -1, 0)
    return reduced((1 - cosine).where(target == 1, apart), reduction)


def multi_margin(
    x: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    x, target = torch.atleast_2d(x), target.reshape(-1, 1)
    is_other = torch.arange(x.shape[1], device=x.device) != target
    losses = ((margin - x.gather(1, target) + x).relu() ** p * is_other).mean(1)
    return reduced(losses if weight is None else losses * weight[target[:, 0]], reduction)


def multilabel_margin(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """A row of `target` lists classes, up to its first negative entry."""
    x, target = torch.atleast_2d(x, target)
    counts, classes = (target < 0).cumsum(1) == 0, target.clamp(min=0)
    is_other = torch.zeros_like(classes).scatter_add(1, classes, counts.long()) == 0
    gaps = 1 - x.gather(1, classes)[:, :, None] + x[:, None]
    return reduced(
        (gaps.relu() * (counts[:, :, None] & is_other[:, None])).mean(2).sum(1), reduction
    )


def linear_cross_entropy(
    x: Tensor,
    matrix: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    *rest: Any,
) -> Tensor:
    """The operator that reduces has the reduction's name before the index to ignore."""
    reduction, ignored = rest[:2] if isinstance(rest[0], str) else ("none", rest[0])
    scores = log_softmax(F.linear(x, matrix, bias), -1)
    return F.nll_loss(scores, target, weight, ignore_index=ignored, reduction=reduction)
