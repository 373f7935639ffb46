"""Keeping an operator's own value and plain gradient, and taking the rest from a formula."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, internals, lowering, transforms
from nthgrad._core.private.dispatcher import Operator, passing

BLANK = torch.empty(0, device="cpu")


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += tensors_in(value)
    return found


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if (kind := type(value)) is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    return kind([mapped(change, item) for item in value]) if kind in (list, tuple) else value


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def with_values_of(models: Any, results: Any) -> Any:
    """Return tensors just like the models, with the results' derivatives where there are any."""
    joined = [*as_tuple(models)]
    for place, result in enumerate(as_tuple(results)):
        if result is not None and (model := joined[place]) is not None:
            joined[place] = torch.empty_like(model).copy_(
                result.reshape(model.shape).to(model.dtype)
            )
            if not dispatcher.is_symbolic(model):  # A compiler rounds in its own way in any case.
                joined[place].detach().copy_(model)
    return joined[0] if isinstance(models, Tensor) else (*joined,)


def with_derivatives_of(evaluate: Operator, results: Any, args: Any, kwargs: Any) -> Any:
    """Return `results`, whose derivatives beyond the first are `evaluate(args, kwargs)`'s."""
    outputs, inputs = [*as_tuple(results)], tensors_in([*args, *kwargs.values()])
    places = [place for place, output in enumerate(outputs) if output.requires_grad]
    if not places or dispatcher.is_symbolic(inputs[0]):  # A compiled graph has one backward.
        return results
    if lowering.is_hollow(outputs[places[0]]):  # What it stands for has a graph of its own.
        return results
    skeleton = mapped(lambda _: BLANK, (args, kwargs))  # Only autograd may hold the tensors.

    def recompute(tensors: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(tensors)
        with passing():
            found = as_tuple(evaluate(*mapped(lambda _: next(remaining), skeleton)))
        return [found[place] for place in places if place < len(found)]

    forked = _fork(recompute, len(places), *(outputs[place] for place in places), *inputs)
    for place, output in zip(places, forked, strict=True):
        outputs[place] = output
    return outputs[0] if isinstance(results, Tensor) else (*outputs,)


def handed_on(tensor: Tensor) -> Tensor:
    """Return an input as a Function's result. A `detach` would cut a graph that is being traced."""
    return tensor.detach() if dispatcher.has_values(tensor) else tensor.clone()


class _Fork(torch.autograd.Function):
    """Sends a cotangent to the operator's backward, unless the gradient may be differentiated."""

    is_pure = True

    @staticmethod
    def forward(ctx: Any, recompute: Operator, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.recompute = recompute
        ctx.save_for_backward(*tensors[count:])
        ctx.set_materialize_grads(False)
        return (*map(handed_on, tensors[:count]),)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2 + len(cotangents) :]
        if not transforms.derivatives_are_possible():
            return None, None, *cotangents, *[None] * len(needed)
        edges = ctx.next_functions[len(cotangents) :]
        free = [n for n, (e, _) in enumerate(edges) if needed[n] and internals.gradient_is_used(e)]
        gradients = pulled(ctx.recompute, ctx.saved_tensors, free, cotangents)
        return None, None, *[None] * len(cotangents), *gradients


def pulled(
    recompute: Callable[[Sequence[Tensor]], Sequence[Tensor]],
    saved: Sequence[Tensor],
    free: Sequence[int],
    cotangents: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Inside a backward pass, return a formula's gradients in the inputs at the places `free`."""
    gradients: list[Tensor | None] = [None] * len(saved)
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each input gets a node of its own, since one may be, or be computed from, another.
        inputs = [t.view_as(t) if n in free else t for n, t in enumerate(saved)]
        pairs = [
            (output, cotangent.to(output.dtype).reshape(output.shape))
            for output, cotangent in zip(recompute(inputs), cotangents, strict=False)
            if cotangent is not None and output.requires_grad
        ]
    if pairs and free:
        outputs, seeds = zip(*pairs, strict=True)
        leaves, options = [inputs[n] for n in free], {"allow_unused": True}
        found = torch.autograd.grad(outputs, leaves, seeds, True, is_recorded, **options)
        for place, gradient in zip(free, found, strict=True):
            gradients[place] = gradient
    return gradients


_fork = internals.recorder(_Fork)
