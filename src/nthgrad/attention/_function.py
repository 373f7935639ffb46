"""Scaled dot-product attention, with PyTorch's signature."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import handle_torch_function, has_torch_function_variadic

from nthgrad._core import arguments
from nthgrad._core.private import dispatcher, internals, transforms
from nthgrad.attention import _fused
from nthgrad.attention._call import AttentionCall

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return softmax(scale · query keyᵀ + attn_mask) value, differentiable to any order.

    Where the device has a fused kernel, that gives the value and the plain gradient. No derivative
    stores the matrix of scores, so memory grows linearly with the length. Only a higher derivative
    of a GPU kernel's dropout keeps that kernel's mask, in a quarter of a byte for each score.

    Args:
        query: Shape `(..., L, E)`. The leading axes of all the tensors broadcast.
        key: Shape `(..., S, E)`.
        value: Shape `(..., S, V)`.
        attn_mask: Broadcasts to `(..., L, S)`. Booleans are True where a query sees a key.
            Numbers are added to the scores, and are differentiable. A query that sees no key
            gives zeros.
        dropout_p: The share of the weights to drop. A call's derivatives all drop the same ones.
        is_causal: Whether query i sees only the keys up to i.
        scale: None means 1 / √E.
        enable_gqa: Whether key and value may have fewer heads, along axis −3. Each then serves a
            group of neighbouring heads of the query.

    Returns:
        Shape `(..., L, V)`.

    >>> query, value = torch.zeros(1, 4), torch.tensor([[1.0], [3.0]])
    >>> nthgrad.scaled_dot_product_attention(query, torch.randn(2, 4), value)
    tensor([[2.]])
    """
    tensors = query, key, value, attn_mask
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    if has_torch_function_variadic(*tensors):
        given = *tensors, dropout_p, is_causal
        return handle_torch_function(scaled_dot_product_attention, tensors, *given, **options)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        arguments.check_floating(_NAME, name, tensor)
        arguments.check_device(_NAME, name, tensor, "query", query)
    if attn_mask is not None:
        arguments.check_dense(_NAME, "attn_mask", attn_mask)
        arguments.check_device(_NAME, "attn_mask", attn_mask, "query", query)
    if internals.autocast_is_on(query):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (_autocast(tensor, dtype) for tensor in (query, key, value))
        attn_mask = attn_mask if attn_mask is None else _autocast(attn_mask, dtype)
    dropout_p = arguments.as_real(_NAME, "dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{_NAME}: dropout_p must be from 0 to 1, got {dropout_p}.")
    is_causal = arguments.as_flag(_NAME, "is_causal", is_causal)
    if is_causal and attn_mask is not None:
        raise ValueError(f"{_NAME}: attn_mask must be None with is_causal=True, got a tensor.")
    scale = scale if scale is None else arguments.as_real(_NAME, "scale", scale)
    enable_gqa = arguments.as_flag(_NAME, "enable_gqa", enable_gqa)
    batch = _check_tensors(query, key, value, attn_mask, enable_gqa)
    return _choose(batch, (query, key, value, attn_mask, dropout_p, is_causal), scale, enable_gqa)


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_cast else tensor


def _check_tensors(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_grouped: bool
) -> tuple[int, ...]:
    """Return the result's leading lengths."""
    leading = []
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dtype != query.dtype:
            raise TypeError(
                f"{_NAME}: {name} must have the dtype of query, {query.dtype}, got {tensor.dtype}."
            )
        if tensor.ndim < 2 + is_grouped:
            raise ValueError(
                f"{_NAME}: {name} must have at least {2 + is_grouped} axes, got {tensor.ndim}."
            )
        if is_grouped and (not tensor.shape[-3] or query.shape[-3] % tensor.shape[-3]):
            raise ValueError(
                f"{_NAME}: the heads of {name} must divide query's {query.shape[-3]}, "
                f"got {tensor.shape[-3]}."
            )
        leading.append((*tensor.shape[:-3], query.shape[-3]) if is_grouped else tensor.shape[:-2])
    arguments.check_shape(_NAME, "key", key, (*key.shape[:-1], query.shape[-1]))
    arguments.check_shape(_NAME, "value", value, (*value.shape[:-2], key.shape[-2], "V"))
    if (batch := _broadcast(*leading)) is None:
        raise ValueError(
            f"{_NAME}: the leading axes of query, key and value must broadcast, "
            f"got {[tuple(each) for each in leading]}."
        )
    if mask is not None:
        if mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise TypeError(
                f"{_NAME}: attn_mask must have dtype bool, float32 or query's, got {mask.dtype}."
            )
        if _broadcast(mask.shape, full := (*batch, query.shape[-2], key.shape[-2])) != full:
            raise ValueError(f"{_NAME}: attn_mask must broadcast to {full}, got {(*mask.shape,)}.")
    return batch


def _broadcast(*shapes: Any) -> tuple[int, ...] | None:
    result = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if length != 1 and result[axis] != 1 and result[axis] != length:
                return None
            result[axis] = result[axis] if length == 1 else length
    return (*result,)


def _choose(batch: tuple[int, ...], given: Any, scale: float | None, is_grouped: bool) -> Tensor:
    query, _, value, *_ = given
    options: dict[str, Any] = {"scale": scale, "enable_gqa": is_grouped}
    is_empty = 0 in (*batch, *query.shape[-2:], *value.shape[-2:])
    if torch.compiler.is_dynamo_compiling() or dispatcher.is_symbolic(query) or is_empty:
        if not (transforms.active() or is_empty):
            return F.scaled_dot_product_attention(*given, **options)
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*given, **options)
    return _fused.attend(AttentionCall._make((batch, *given, scale, is_grouped)))
