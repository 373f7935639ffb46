"""Operators written in others that have rules. These take and return tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._catalogue.repairs import constants, elementwise, losses, norms, products, reductions
from nthgrad._core.private import lowering


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        if attn_mask is not None:
            raise ValueError("attention takes no mask with is_causal=True")
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores + (attn_mask.to(scores.dtype).log() if is_boolean else attn_mask)
    weights = lowering.softmax_or_zeros(scores, -1).to(value.dtype)
    return F.dropout(weights, dropout_p) @ value


def _dropout(x: Tensor, share: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
    scales, mask = torch.native_dropout(torch.ones_like(x), share, is_training)
    return x * scales, mask


def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    grouped = x.unflatten(1, (groups, -1))
    y = F.layer_norm(grouped, grouped.shape[2:], eps=eps).flatten(1, 2)
    return norms.affine(y, weight, bias, x.ndim - 2).to(x.dtype)


def _batch_norm(x: Tensor, weight: Any, bias: Any, *options: Any) -> Tensor:
    mean, variance, is_training, _, eps, _ = options
    if is_training and mean is not None:
        torch.batch_norm(x.detach(), None, None, *options)  # It updates the running statistics.
    running = () if is_training else (mean, variance)
    return norms.batch_norm(x, weight, bias, eps, *running).to(x.dtype)


def _length(x: Tensor, _: float = 2, dim: Any = None, keepdim: bool = False, **__: Any) -> Tensor:
    return (x * x).sum(dim, keepdim).sqrt()


def _variance(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    mean = x.mean(dim, True)
    count = x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    return (x - mean).square().sum(dim, keepdim) / max(count, 0)


def _log_sum_exp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top = x.detach().amax(dim, True).nan_to_num(0, 0, 0)
    result = (x - top).exp().sum(dim, True).log() + top
    return result if keepdim else result.squeeze(dim)


def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False, **options: Any) -> Tensor:
    result = products.prod(x, dim, keepdim, **options)
    return result.reshape(x.detach().prod(*(() if dim is None else (dim, keepdim))).shape)


def _cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def _is_euclidean(_: Tensor, p: float = 2, *__: Any, dtype: Any = None, **___: Any) -> bool:
    return p == 2 and dtype is None


# They are for real tensors with at least one axis.
COMPOSITIONS: dict[str, Callable[..., Any]] = {
    "native_dropout": _dropout,
    "scaled_dot_product_attention": _attention,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "linalg_vector_norm": _length,
    "cdist": lambda a, b, *_: _length(a[..., None, :] - b[..., None, :, :], 2, -1),
    "var.correction": _variance,
    "std.correction": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    "logsumexp.default": _log_sum_exp,
    "_log_softmax": reductions.log_softmax,
    "prod": _prod,
    "cumprod": products.cumprod,
    "linalg_cross": _cross,
    "cosine_similarity": constants.cosine_similarity,
    "glu": elementwise.glu,
    "mse_loss": losses.mse,
    "_prelu_kernel": lambda x, weight: x.where(x > 0, x * weight),  # Its JVP differs at 0.
    "exp2": lambda x: (x * math.log(2)).exp(),
    "addcmul": lambda x, a, b, value=1: x.add(a * b, alpha=value),
    "addcdiv": lambda x, a, b, value=1: x.add(a / b, alpha=value),
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "baddbmm": lambda x, a, b, beta=1, alpha=1: (a @ b * alpha).add(x if beta else 0, alpha=beta),
}
CONDITIONS: dict[str, Callable[..., bool]] = {
    "linalg_vector_norm": _is_euclidean,
    "cdist": lambda a, b, p=2, *_: p == 2,
    "_log_softmax": lambda x, dim, to_float: not to_float,
    "linalg_cross": lambda a, b, dim=-1: a.ndim == b.ndim and a.shape[dim] == b.shape[dim] == 3,
}
