"""Layer norm and softmax."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nthgrad._taylor.jet import Jet, product, total, with_bias
from nthgrad._taylor.rules import fallback


def layer_norm(
    operator: Any,
    x: Any,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Any:
    shapes = [x.shape[-len(shape) :], *(t.shape for t in (weight, bias) if t is not None)]
    if not isinstance(x, Jet) or any([*own] != [*shape] for own in shapes):
        return fallback.by_jvps(operator, x, shape, weight, bias, eps)
    length = math.prod(shape)
    y = x.fused("standardise", eps, 1 / max(length, 1), length=length)
    y = y if weight is None else product(y, weight)
    if isinstance(bias, Tensor) and isinstance(weight, Tensor):
        y = y.of(with_bias(y.stack, bias))
    elif bias is not None:
        y = total(y, bias)
    return y.of(y.stack.to(x.dtype))


def softmax(operator: Any, x: Jet, dim: int, option: Any = None, *, is_safe: bool = False) -> Any:
    if option or not x.ndim:  # It asks for another dtype.
        return fallback.by_jvps(operator, x, dim, option)
    axis = range(1, x.ndim + 1)[dim]
    y = x.of(x.stack.movedim(axis, -1)).fused("softmax", is_safe, length=x.shape[dim])
    return x.of(y.stack.movedim(-1, axis))
