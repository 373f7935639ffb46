"""Giving some of PyTorch's operators the derivatives of a formula in sound ones.

The operator itself still runs, and so decides the errors, the layouts and any running statistics.
In reverse mode it also gives the values and the plain first gradient, so those stay as quick.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._catalogue import switch
from nthgrad._core.fork import as_tuple, mapped, tensors_in, with_derivatives_of
from nthgrad._core.private import checkpoints, dispatcher, transforms
from nthgrad._core.private.dispatcher import Operator, passing


class Replacement(NamedTuple):
    """Each function takes the operator's arguments.

    Attributes:
        formula: Returns the operator's results, or only the first few. Its inputs are at least
            float32.
        applies: Whether the operator is at fault for these arguments.
        is_whole: Whether `formula` takes over, with no help: it gets the operator first.
        is_unsafe: Whether not even the operator's plain backward may run, for these arguments.
    """

    formula: Operator
    applies: Callable[..., bool] = lambda *_, **__: True
    is_whole: bool = False
    is_unsafe: Callable[..., bool] = lambda *_, **__: False


TABLE: dict[str, Replacement] = {}  # By the operator's name in `torch.ops.aten`.


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call another replaced operator, from the formula of one that takes over."""
    operator = getattr(torch.ops.aten, name)
    return _replaced(TABLE[name], operator, operator, args, kwargs)


def may_run_forward() -> bool:
    """Whether the derivatives to come are other than plain autograd's reverse ones."""
    return transforms.tangents_flow() or (transforms.active() and torch.is_grad_enabled())


def _handle(
    entry: Replacement, proceed: Operator, operator: Operator, args: Any, kwargs: Any
) -> Any:
    if not switch.is_on() or dispatcher.is_passing():
        return proceed(*args, **kwargs)
    return _replaced(entry, proceed, operator, args, kwargs)


def _replaced(
    entry: Replacement, proceed: Operator, operator: Operator, args: Any, kwargs: Any
) -> Any:
    tensors = [*tensors_in([*args, *kwargs.values()])]
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if not (is_recorded or may_run_forward()) or not entry.applies(*args, **kwargs):
        return proceed(*args, **kwargs)
    checkpoints.recompute_within(switch.in_this_thread)
    with passing():
        if entry.is_whole:
            return entry.formula(operator, *args, **kwargs)
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
            return proceed(*args, **kwargs)
        if may_run_forward() or entry.is_unsafe(*args, **kwargs):
            models = operator(*mapped(Tensor.detach, args), **mapped(Tensor.detach, kwargs))
            return _shaped_like(models, _evaluate(entry.formula, args, kwargs))
        results = proceed(*args, **kwargs)
    return with_derivatives_of(functools.partial(_evaluate, entry.formula), results, args, kwargs)


def _evaluate(formula: Operator, args: Any, kwargs: Any) -> Any:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    with dispatcher.without_autocast():
        return formula(*mapped(widened, args), **mapped(widened, kwargs))


def _shaped_like(models: Any, results: Any) -> Any:
    """Give results the dtypes and strides of their models. The models fill in missing ones."""
    shaped = [*as_tuple(models)]
    for place, result in enumerate(as_tuple(results)):
        model, result = shaped[place], result.view_as(shaped[place])
        is_alike = result.stride() == model.stride()
        shaped[place] = (
            result.to(model.dtype) if is_alike else torch.empty_like(model).copy_(result)
        )
    return shaped[0] if isinstance(models, Tensor) else (*shaped,)
