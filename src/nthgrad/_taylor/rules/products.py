"""Matrix products and convolutions."""

from typing import Any

import torch
from torch import Tensor

from nthgrad._taylor.algebra import row_terms
from nthgrad._taylor.jet import Jet, jet_among, product, rank, total
from nthgrad._taylor.rules import fallback, multiplying


def linear(_: Any, x: Jet | Tensor, weight: Jet | Tensor, bias: Any = None) -> Any:
    if isinstance(x, Jet) and isinstance(weight, Tensor) and weight.ndim == 2:
        count, width = x.shape[:-1].numel(), len(weight)
        is_joined = isinstance(bias, Tensor) and (bias.shape, bias.dtype) == ((width,), x.dtype)
        rows = x.stack.reshape(x.rows * count, x.shape[-1])
        rows = multiplying.affine(rows, weight.T, bias if is_joined else None, count)
        result: Jet | Tensor = x.of(rows.view(x.rows, *x.shape[:-1], width))
        bias = None if is_joined else bias
    else:
        result = times(x, weight if weight.ndim == 1 else transposed(weight))
    return result if bias is None else total(result, bias)


def transposed(x: Jet | Tensor) -> Any:
    return x.of(x.stack.mT) if isinstance(x, Jet) else x.mT


def times(a: Jet | Tensor, b: Jet | Tensor) -> Any:
    """Do as `torch.matmul` does."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a @ b
    if isinstance(b, Tensor) and b.ndim == 2:
        return linear(None, a, b.T)
    if a.ndim == 1:
        return _reshaped(
            times(_reshaped(a, "unsqueeze", -2), b), "squeeze", -2 if b.ndim > 1 else -1
        )
    if b.ndim == 1:
        return _reshaped(times(a, _reshaped(b, "unsqueeze", -1)), "squeeze", -1)
    jet = jet_among(a, b)
    left, right = (x.spread(rank(a, b)) if isinstance(x, Jet) else x for x in (a, b))
    if isinstance(a, Jet) and isinstance(b, Jet):
        return jet.of(multiplying.tabled(row_terms(jet.algebra, jet.rows), left, right))
    return jet.of(left @ right)


def _reshaped(x: Jet | Tensor, method: str, axis: int) -> Any:
    return x.of(getattr(x.stack, method)(axis)) if isinstance(x, Jet) else getattr(x, method)(axis)


def matmul(_: Any, a: Jet | Tensor, b: Jet | Tensor) -> Any:
    if isinstance(a, Tensor) and a.layout != torch.strided and isinstance(b, Jet) and b.ndim <= 2:
        columns = a @ b.stack.transpose(0, 1).flatten(1)
        return b.of(columns.view(len(a), b.rows, *b.shape[1:]).transpose(0, 1))
    return times(a, b)


def addmm(_: Any, bias: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    result = times(a, b)
    if alpha != 1:
        result = product(result, alpha) if isinstance(result, Jet) else result * alpha
    return total(result, bias, beta) if beta else result


def convolution(operator: Any, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    if isinstance(weight, Jet) or not isinstance(x, Jet):
        return fallback.up_to(2, operator, x, weight, bias, *options)
    rows = operator(x.stack.flatten(0, 1), weight, None, *options)
    result = x.of(rows.view(x.rows, x.shape[0], *rows.shape[1:]))
    for _ in range(x.ndim - 2 if bias is not None else 0):
        bias = _reshaped(bias, "unsqueeze", -1)
    return result if bias is None else total(result, bias)
