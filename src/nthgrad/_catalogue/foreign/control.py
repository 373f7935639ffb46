"""`torch.cond` and `torch.while_loop`, whose own gradients count as constants."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import choices
from nthgrad._core.private import lowering, transforms

_Function = Callable[..., Any]


def applies() -> bool:
    is_traced = torch.compiler.is_compiling() or lowering.are_operators_observed()
    return choices.are_in_force() and not is_traced


def cond(
    _: _Function, pred: Any, true_fn: _Function, false_fn: _Function, operands: Any = ()
) -> Any:
    if isinstance(pred, Tensor) and transforms.is_wrapped(pred):
        is_true, is_false = (transforms.in_any_batch(each) for each in (pred != 0, pred == 0))
        if is_true and is_false:
            (ones, form), (others, _form) = (
                transforms.flatten(f(*operands)) for f in (true_fn, false_fn)
            )
            pairs = zip(ones, others, strict=True)
            return transforms.unflatten([one.where(pred != 0, other) for one, other in pairs], form)
        pred = is_true
    return (true_fn if pred else false_fn)(*operands)


def while_loop(_: _Function, cond_fn: _Function, body_fn: _Function, carried_inputs: Any) -> Any:
    while cond_fn(*carried_inputs):
        carried_inputs = body_fn(*carried_inputs)
    return carried_inputs
