"""The way that each call of a custom operator takes. PyTorch would give it a tangent of zero."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import (
    choices,
    definition,
    enclosed,
    flat,
    refusal,
    tape,
    torchvision,
    transformed,
)
from nthgrad._catalogue.foreign.enclosed import Gradients
from nthgrad._catalogue.foreign.recorder import Recorder
from nthgrad._catalogue.foreign.reverse import Backward, Rerun
from nthgrad._catalogue.foreign.setting import Setting
from nthgrad._catalogue.foreign.tape import Unfollowable
from nthgrad._core.private import dispatcher, layers, nodes, observing, transforms

# These have their derivatives, or move data behind autograd's back on purpose.
_OWN_NAMESPACES = {"aten", "prim", "prims", "torch_nn", "nthgrad", "profiler", "c10d", "fsdp"}


def is_foreign(name: str) -> bool:
    """Whether "space::name" is a custom operator with a derivative of its own, or with none."""
    space, _, base = name.partition("::")
    if space in _OWN_NAMESPACES:
        return False
    packet = getattr(getattr(torch.ops, space), base)
    return not all(observing.is_composite(getattr(packet, each)) for each in packet.overloads())


def applies(operator: Any) -> bool:
    return (
        choices.are_in_force()
        and observing.namespace(operator) not in _OWN_NAMESPACES
        and transforms.derivatives_are_possible()
        and not observing.is_below_autograd()
    )


def handle(run: Callable[..., Any], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`run` is PyTorch's own way to call the operator."""
    kernel, tensors = functools.partial(run, operator), [*tape.leaves(Tensor, (args, kwargs))]
    if isinstance(observing.operation_mode(), Recorder):
        return kernel(*args, **kwargs)
    if mode := observing.own_function_mode():
        return observing.show(mode, operator, args, kwargs)
    if not any(map(layers.moves, tensors)):
        return kernel(*args, **kwargs)
    overload = observing.overload_for(operator, args, kwargs)
    name = overload.name()
    is_transformed = transforms.active() or any(map(layers.has_tangent, tensors))
    if dispatcher.is_symbolic(tensors[0]):
        if not (transforms.tangents_flow() and any(map(layers.has_tangent, tensors))):
            return kernel(*args, **kwargs)
        return _without_derivative(overload, kernel, args, kwargs, "it is being compiled")
    if reference := choices.reference_for(name) or choices.reference_for(name.partition(".")[0]):
        return reference(kernel, args, kwargs)
    if name in torchvision.RULES:
        return torchvision.RULES[name](kernel, *observing.positional(overload, args, kwargs))
    if observing.is_composite(overload):
        return kernel(*args, **kwargs)
    if not observing.has_backward(overload):
        if not is_transformed:  # PyTorch raises or warns if a backward pass reaches it.
            return kernel(*args, **kwargs)
        return _without_derivative(overload, kernel, args, kwargs, "it has no backward")
    if len(kwargs) > 1:  # The operator's node has its arguments in the schema's order.
        kwargs = observing.in_declared_order(overload, kwargs)
        tensors = [*tape.leaves(Tensor, (args, kwargs))]
    function = flat.Flat(kernel, args, kwargs)
    own = definition.of_operator(_spelled(overload), function)
    if not is_transformed and observing.has_python_backward(overload):
        backward, outputs = Backward(own, tensors), kernel(*args, **kwargs)
        for node in {output.grad_fn for output in tape.leaves(Tensor, outputs)} - {None}:
            nodes.replace_backward(node, backward)
        return outputs
    if not is_transformed:
        recorded = functools.partial(_gradients, own, Setting(tensors))
        results = enclosed.call(own.name, function, recorded, tensors)
        return function.results.filled(results)
    try:
        results = transformed.call(own, tensors)
    except Unfollowable as cause:
        raise refusal.because_of(own.name, cause) from None
    return function.results.filled(results)


def _spelled(overload: Any) -> str:
    return f"torch.ops.{overload.name()}".replace("::", ".")


def _without_derivative(
    overload: Any, kernel: Callable[..., Any], args: Any, kwargs: Any, reason: str
) -> Any:
    failure, tensors = refusal.error(_spelled(overload), reason), flat.tensors_of((args, kwargs))
    if any(map(tape.is_inexact, observing.written_by(overload, args, kwargs))):
        raise failure
    with torch.no_grad(), transforms.without_tangents():
        results = kernel(*args, **kwargs)
    found = refusal.as_last_derivative(flat.tensors_of(results), tensors, failure)
    return flat.Tree(results).filled(found)


def _gradients(
    own: definition.Definition,
    setting: Setting,
    kept: Sequence[nodes.Kept],
    cotangents: Gradients,
    backward: Callable[[Gradients], Gradients],
) -> Gradients:
    tensors = [each.get() for each in kept]
    lost = [place for place, each in enumerate(kept) if each.has_changed()]
    rerun = Rerun(own, tensors, [t.requires_grad for t in tensors], setting, cotangents)
    with torch.no_grad(), transforms.without_tangents():
        found = backward(rerun.spared(cotangents))
    return rerun.with_derivatives(found, {}, lost)
