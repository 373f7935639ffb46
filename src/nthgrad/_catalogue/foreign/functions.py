"""The way that each call of an `autograd.Function` takes."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import choices, definition, refusal, reverse, transformed
from nthgrad._catalogue.foreign.definition import as_tuple
from nthgrad._catalogue.foreign.recorder import Recorder
from nthgrad._catalogue.foreign.tape import Unfollowable
from nthgrad._core.private import dispatcher, layers, lowering, nodes, observing, transforms

# PyTorch's own Functions are hooks, collectives and compiled graphs, which must run only once.
_LEFT_ALONE = re.compile(r"torch\.(?!distributions\.)|nthgrad\.")


def handle(apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`apply` is PyTorch's own."""
    reference = choices.reference_for(function)
    if _LEFT_ALONE.match(function.__module__) and not reference:
        args, kwargs = lowering.admitted(function.__name__, (args, kwargs), False)
        return apply(function, *args, **kwargs)
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if not tensors or dispatcher.is_symbolic(tensors[0]):
        return apply(function, *args, **kwargs)
    if isinstance(recorder := observing.operation_mode(), Recorder):
        return recorder.on_function(functools.partial(handle, apply, function), args, kwargs)
    if mode := observing.own_function_mode():
        return observing.show(mode, function.apply, args, kwargs)
    if kwargs:
        args = definition.positional(function, args, kwargs)
    is_transformed = transforms.active() or (
        transforms.tangents_flow() and any(map(layers.has_tangent, tensors))
    )
    if not (is_transformed or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))):
        return apply(function, *args)
    if reference:
        return reference(functools.partial(apply, function), args, {})
    if not is_transformed:
        return reverse.call(apply, function, args)
    if layers.innermost_is_vmap() and nodes.defines(function, "vmap"):
        return apply(function, *args)  # That rule leads back here, with the batch as a tensor.
    try:
        return transformed.call(definition.of_function(function), args)
    except Unfollowable as cause:
        if not (nodes.defines(function, "vmap") or function.generate_vmap_rule):
            raise refusal.because_of(function.__name__, cause) from None
        return apply(_first_order(function, refusal.because_of(function.__name__, cause)), *args)


def _first_order(function: Any, failure: Exception) -> Any:
    """Return a Function that PyTorch batches in its own way, and whose second derivatives raise."""
    own = definition.of_function(function)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        function.setup_context(ctx, inputs, output)
        ctx.nthgrad_inputs = inputs

    def last(rule: Callable[..., Any]) -> Any:
        def run(ctx: Any, *seeds: Any) -> Any:
            results = as_tuple(rule(ctx, *seeds))
            found = refusal.as_last_derivative(results, [*ctx.nthgrad_inputs, *seeds], failure)
            return found[0] if len(found) == 1 else (*found,)

        return staticmethod(run)

    members = {"setup_context": staticmethod(setup_context), "__module__": __name__}
    members |= {"backward": last(own.backward)} | ({"jvp": last(own.jvp)} if own.jvp else {})
    return type(function.__name__, (function,), members)
