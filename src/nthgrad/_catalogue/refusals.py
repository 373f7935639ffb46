"""Operators whose derivatives, beyond the plain gradient, are not known to be right."""

import functools
from typing import Any

from torch import Tensor

from nthgrad._catalogue.routing import OperatorCall, is_dense, is_inexact, tangent_of
from nthgrad._core.fork import mapped, tensors_in
from nthgrad._core.private import transforms
from nthgrad._core.undefined import undefined

_REFUSAL = (
    "nthgrad: no {} derivative of {} is known to be right. Write this step in other operators, or "
    "detach its inputs if it is meant to be constant."
)


def refuse(call: OperatorCall) -> Any:
    if any(tangent_of(tensor) is not None for tensor in call.tensors):
        raise NotImplementedError(_REFUSAL.format("forward-mode", call.operator))
    if not any(tensor.requires_grad for tensor in call.tensors):
        return call.proceed()
    inputs = _total(call.tensors)
    results = call.proceed()
    nodes = {tensor.grad_fn for tensor in tensors_in([results])} - {None}
    for node in nodes:
        message = _REFUSAL.format("second", call.operator)
        node.register_hook(functools.partial(_guard, message, inputs))  # type: ignore[union-attr]
    if nodes or inputs is None:
        return results
    zero = undefined(inputs, None, 1, _REFUSAL.format("first", call.operator))  # PyTorch has none.
    return mapped(lambda tensor: tensor - zero if is_inexact(tensor) else tensor, results)


def _total(tensors: Any) -> Tensor | None:
    """Return a number that depends on them all."""
    sums = [t.sum().real for t in tensors if t is not None and is_inexact(t) and is_dense(t)]
    return sum(sums[1:], sums[0]) if sums else None


def _guard(message: str, inputs: Tensor | None, gradients: Any, cotangents: Any) -> Any:
    if not transforms.derivatives_are_possible():
        return None
    total = _total([inputs, *cotangents, *gradients])
    zero = 0 if total is None else undefined(total, None, 1, message)
    return mapped(lambda gradient: gradient - zero if is_dense(gradient) else gradient, gradients)
