"""Giving some of PyTorch's operators the derivatives of a formula in sound ones.

The operator itself still runs, and so decides the errors, the layouts and any running statistics.
In reverse mode it also gives the values and the plain first gradient, so those stay as quick.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, internals, transforms
from nthgrad._core.private.dispatcher import Operator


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
# What Python calls the functions that lead to them, where that differs.
OTHER_NAMES: set[str] = set()


class _Thread(threading.local):
    depth = 0  # Of blocks that hold for this thread alone.
    is_passing = False  # Whether the operator itself is meant.


_thread, _lock, _intercepted = _Thread(), threading.Lock(), set[str]()
_BLANK = torch.empty(0, device="cpu")
holders: set[object] = set()  # While there are any, the replacements hold in every thread.


def install() -> None:
    with _lock:
        for name in TABLE.keys() - _intercepted:
            dispatcher.intercept(name, functools.partial(_handle, TABLE[name]))
            _intercepted.add(name)


@functools.cache
def notice(function: str) -> None:
    """Install the replacements if this function of PyTorch's leads to one."""
    if function in OTHER_NAMES or any(name.partition(".")[0] == function for name in TABLE):
        install()


class in_this_thread:
    """Within this block, the replacements hold if they are installed."""

    def __enter__(self) -> None:
        _thread.depth += 1

    def __exit__(self, *_: object) -> None:
        _thread.depth -= 1


@contextmanager
def passing() -> Iterator[None]:
    previous, _thread.is_passing = _thread.is_passing, True
    try:
        yield
    finally:
        _thread.is_passing = previous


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
    if not (holders or _thread.depth) or _thread.is_passing:
        return proceed(*args, **kwargs)
    return _replaced(entry, proceed, operator, args, kwargs)


def _replaced(
    entry: Replacement, proceed: Operator, operator: Operator, args: Any, kwargs: Any
) -> Any:
    tensors = [*_tensors([*args, *kwargs.values()])]
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if not (is_recorded or may_run_forward()) or not entry.applies(*args, **kwargs):
        return proceed(*args, **kwargs)
    dispatcher.recompute_within(in_this_thread)
    with passing():
        if entry.is_whole:
            return entry.formula(operator, *args, **kwargs)
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
            return proceed(*args, **kwargs)
        if may_run_forward() or entry.is_unsafe(*args, **kwargs):
            models = operator(*_mapped(Tensor.detach, args), **_mapped(Tensor.detach, kwargs))
            return _shaped_like(models, _evaluate(entry.formula, args, kwargs))
        results = proceed(*args, **kwargs)
    return with_derivatives_of(functools.partial(_evaluate, entry.formula), results, args, kwargs)


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors(value)


def _mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: _mapped(change, item) for key, item in value.items()}
    is_sequence = type(value) in (list, tuple)
    return type(value)(_mapped(change, item) for item in value) if is_sequence else value


def _evaluate(formula: Operator, args: Any, kwargs: Any) -> Any:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    with dispatcher.without_autocast():
        return formula(*_mapped(widened, args), **_mapped(widened, kwargs))


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _shaped_like(models: Any, results: Any) -> Any:
    """Give results the dtypes and strides of their models. The models fill in missing ones."""
    shaped = [*_as_tuple(models)]
    for place, result in enumerate(_as_tuple(results)):
        model, result = shaped[place], result.view_as(shaped[place])
        is_alike = result.stride() == model.stride()
        shaped[place] = (
            result.to(model.dtype) if is_alike else torch.empty_like(model).copy_(result)
        )
    return shaped[0] if isinstance(models, Tensor) else (*shaped,)


def with_derivatives_of(evaluate: Operator, results: Any, args: Any, kwargs: Any) -> Any:
    """Return `results`, whose derivatives beyond the first are `evaluate(args, kwargs)`'s."""
    outputs, inputs = [*_as_tuple(results)], [*_tensors([*args, *kwargs.values()])]
    places = [place for place, output in enumerate(outputs) if output.requires_grad]
    if not places or dispatcher.is_symbolic(inputs[0]):  # A compiled graph has one backward.
        return results
    skeleton = _mapped(lambda _: _BLANK, (args, kwargs))  # Only autograd may hold the tensors.

    def recompute(tensors: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(tensors)
        with passing():
            found = _as_tuple(evaluate(*_mapped(lambda _: next(remaining), skeleton)))
        return [found[place] for place in places if place < len(found)]

    forked = _fork(recompute, len(places), *(outputs[place] for place in places), *inputs)
    for place, output in zip(places, forked, strict=True):
        outputs[place] = output
    return outputs[0] if isinstance(results, Tensor) else (*outputs,)


class _Fork(torch.autograd.Function):
    """Sends a cotangent to the operator's backward, unless the gradient may be differentiated."""

    @staticmethod
    def forward(ctx: Any, recompute: Operator, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.recompute = recompute
        ctx.save_for_backward(*tensors[count:])
        ctx.set_materialize_grads(False)
        return (*(output.detach() for output in tensors[:count]),)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2 + len(cotangents) :]
        gradients: list[Tensor | None] = [None] * len(needed)
        if not transforms.derivatives_are_possible():
            return None, None, *cotangents, *gradients
        edges = ctx.next_functions[len(cotangents) :]
        free = [n for n, (e, _) in enumerate(edges) if needed[n] and internals.gradient_is_used(e)]
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            # Each input gets a node of its own, since one may be, or be computed from, another.
            inputs = [t.view_as(t) if n in free else t for n, t in enumerate(ctx.saved_tensors)]
            pairs = [
                (output, cotangent.to(output.dtype).reshape(output.shape))
                for output, cotangent in zip(ctx.recompute(inputs), cotangents, strict=False)
                if cotangent is not None and output.requires_grad
            ]
        if pairs and free:
            outputs, seeds = zip(*pairs, strict=True)
            leaves, options = [inputs[n] for n in free], {"allow_unused": True}
            found = torch.autograd.grad(outputs, leaves, seeds, True, is_recorded, **options)
            for place, gradient in zip(free, found, strict=True):
                gradients[place] = gradient
        return None, None, *[None] * len(cotangents), *gradients


_fork = internals.recorder(_Fork)
