"""Inverses, solves and determinants.

With A = A₀ (1 + E), E has no value, so its powers end at the jet's order and so do these series.
"""

from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, transforms
from nthgrad._taylor.jet import Jet, product, total, value_of
from nthgrad._taylor.rules import fallback
from nthgrad._taylor.rules.products import times, transposed


def _relative_change(a: Jet) -> tuple[Tensor, Jet]:
    inverse = torch.linalg.inv_ex(a.value).inverse
    return inverse, times(inverse, a.change())


def _divided(change: Jet, first: Jet | Tensor) -> Jet:
    """Return (1 + change)⁻¹ first."""
    result = change.of(change.stack_for(first))
    for _ in range(change.algebra.order):
        result = total(first, times(change, result), -1)
    return result


def inverse(operator: Any, a: Jet) -> Jet:
    value = operator(a.value)
    return _divided(times(value, a.change()), value)


def solve(operator: Any, a: Any, b: Any, *, left: bool = True) -> Any:
    value = operator(value_of(a), value_of(b), left=left)
    if not left:
        return transposed(solve(operator, transposed(a), transposed(b)))
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    if is_vector:
        b = b.of(b.stack[..., None]) if isinstance(b, Jet) else b[..., None]
    if isinstance(a, Jet):
        inverted, change = _relative_change(a)
        result = _divided(change, times(inverted, b))
    else:
        result = times(torch.linalg.inv(a), b)
    return (result.of(result.stack[..., 0]) if is_vector else result).with_value(value)


def _logarithm(change: Jet) -> Jet:
    """Return log det(1 + change)."""
    result, power = change.of(change.stack.diagonal(0, -2, -1).sum(-1)), change
    for m in range(2, change.algebra.order + 1):
        power = times(power, change) if m > 2 else power
        traces = product(power, transposed(change)).stack.sum((-2, -1))
        result = total(result, change.of(traces), (-1) ** (m + 1) / m)
    return result


def slogdet(operator: Any, a: Jet) -> Any:
    if a.dtype.is_complex:
        return fallback.by_jvps(operator, a)
    sign, value = operator(a.value)
    return sign, total(_logarithm(_relative_change(a)[1]), value)


def det(operator: Any, a: Jet) -> Any:
    """Each order past the first loses a condition number to cancellation, unlike `any_order`'s."""
    if a.dtype.is_complex or not dispatcher.has_values(a.stack):
        return fallback.by_jvps(operator, a)
    inverted, change = _relative_change(a)
    norms = (torch.linalg.matrix_norm(t.detach(), 1) for t in (a.value, inverted))
    loss = (next(norms) * next(norms)) ** (a.algebra.order - 1)
    if transforms.in_any_batch(~(loss < torch.finfo(a.dtype).eps ** -0.25)).any():
        return fallback.by_jvps(operator, a)
    return product(_logarithm(change).fused("exp"), operator(a.value))
