"""A forward and its hand-written derivatives, be they a Function's or a custom operator's."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import tape
from nthgrad._core.private import nodes


class Context(torch.autograd.function.FunctionCtx):
    """The `ctx` of a call that leaves no node in autograd's graph."""

    to_save: Any = ()
    saved_for_forward: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    output_grad_dtypes = None
    saved_tensors: Sequence[Tensor] = ()

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = (*needs_input_grad,)

    def maybe_clear_saved_tensors(self) -> None:
        """They go with this object."""

    def saved(self) -> list[Tensor | None]:
        return [*self.to_save, *self.saved_for_forward]

    def for_rule(self, is_forward: bool) -> "Context":
        """Return a copy for a `jvp` or a `backward`, which may change its attributes."""
        context = copy.copy(self)
        for name, value in vars(self).items():
            if type(value) in (list, dict):
                setattr(context, name, copy.copy(value))
        context.saved_tensors = (*(self.saved_for_forward if is_forward else self.to_save),)
        return context


class Definition(NamedTuple):
    """Each function takes a `Context` first, as in the older style of `autograd.Function`."""

    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    jvp: Callable[..., Any] | None = None
    is_operator: bool = False  # Then the tape has the forward as one step, and not its insides.


def of_function(function: Any) -> Definition:
    def forward(context: Context, *args: Any) -> Any:
        if not nodes.defines(function, "setup_context"):
            return function.forward(context, *args)
        args = positional(function, args, {})
        output = function.forward(*args)
        function.setup_context(context, args, output)
        return output

    def backward(context: Context, *cotangents: Any) -> Any:
        rule = function.vjp if nodes.defines(function, "vjp") else function.backward
        is_boxed = nodes.takes_list_of_cotangents(function)
        return rule(context, [*cotangents]) if is_boxed else rule(context, *cotangents)

    jvp = function.jvp if nodes.defines(function, "jvp") else None
    return Definition(function.__name__, forward, backward, jvp)


def positional(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return the arguments of `function.apply` in their order, with their defaults."""
    context = [] if nodes.defines(function, "setup_context") else [None]
    bound = inspect.signature(function.forward).bind(*context, *args, **kwargs)
    bound.apply_defaults()
    return bound.args[len(context) :]


def of_operator(name: str, operator: Callable[..., Any]) -> Definition:
    """`operator` takes tensors and returns a tuple. Its own node in the graph is the backward."""

    def forward(context: Any, *tensors: Tensor) -> Any:
        pairs = zip(tensors, context.needs_input_grad, strict=True)
        context.leaves = [tensor.detach().requires_grad_(moves) for tensor, moves in pairs]
        with torch.enable_grad():
            context.results = operator(*context.leaves)
        outputs = tape.replaced(Tensor, Tensor.detach, context.results)
        context.non_differentiable = [
            output
            for output, result in zip(outputs, context.results, strict=True)
            if not result.requires_grad
        ]
        return outputs

    def backward(context: Any, *cotangents: Tensor | None) -> Any:
        return gradients(context.results, context.leaves, cotangents, create_graph=False)

    return Definition(name, forward, backward, is_operator=True)


def gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], create_graph: bool
) -> tuple[Tensor | None, ...]:
    """Do as `autograd.grad` does, with None for whatever takes no part."""
    pairs = [
        (output, cotangent)
        for output, cotangent in zip(outputs, cotangents, strict=True)
        if cotangent is not None and output.requires_grad
    ]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    if not (pairs and leaves):
        return (None,) * len(inputs)
    ends, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(ends, leaves, seeds, True, create_graph, allow_unused=True))
    return (*(next(found) if tensor.requires_grad else None for tensor in inputs),)


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
