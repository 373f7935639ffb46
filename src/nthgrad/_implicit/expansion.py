"""A function that is known through stand-ins, each exact to some order at the current point.

`expand(order)` returns a function in ordinary operations whose value and derivatives are right:
up to `order` in the first tensor, and at every order in the others. A derivative is such a
function again, from a stand-in of one order more, so no order runs out.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core.private import internals, transforms
from nthgrad._implicit.calculus import alias, pullback, pushforward, restricted

StandIn = Callable[..., tuple[Tensor, ...]]
Expand = Callable[[int], StandIn]


def expansion(expand: Expand, *tensors: Tensor) -> tuple[Tensor, ...]:
    results: tuple[Tensor, ...]
    if has_torch_function(tensors):
        results = handle_torch_function(expansion, tensors, expand, *tensors)
    elif any(map(transforms.is_legacy_batched, tensors)):
        peeled, axes, _, rebatch = internals.unbatch_legacy(tensors)
        results = tuple(rebatch(t.contiguous()) for t in expansion(_batched(expand, axes), *peeled))
    else:
        results = transforms.apply(_Expansion, expand, *tensors)
    return results


def _batched(expand: Expand, axes: Sequence[int | None]) -> Expand:
    return lambda order: torch.func.vmap(expand(order), tuple(axes))


def _derivative(
    expand: Expand,
    tensors: Sequence[Tensor],
    free: list[int],
    seeds: Sequence[Tensor],
    reverse: bool,
) -> tuple[Tensor, ...]:
    count = len(tensors)

    def expand_derivative(order: int) -> StandIn:
        function = expand(order + (0 in free))

        def stand_in(*given: Tensor) -> tuple[Tensor, ...]:
            partial, inputs = restricted(function, given[:count], free), [given[i] for i in free]
            if reverse:
                return pullback(partial, *inputs)[1](given[count:])
            return pushforward(partial, inputs, given[count:])

        return stand_in

    return expansion(expand_derivative, *tensors, *seeds)


class _Expansion(torch.autograd.Function):
    @staticmethod
    def forward(expand: Expand, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(t.detach().clone() for t in expand(0)(*(t.detach() for t in tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.expand, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in output]

    @staticmethod
    @transforms.isolated
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = [alias(tensor) for tensor in ctx.saved_tensors]
        seeds = [
            tensors[0].new_zeros(shape, dtype=dtype) if cotangent is None else cotangent
            for cotangent, (shape, dtype) in zip(cotangents, ctx.layouts, strict=True)
        ]
        free = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        gradients = dict(
            zip(free, _derivative(ctx.expand, tensors, free, seeds, True), strict=True)
        )
        return None, *map(gradients.get, range(len(tensors)))

    @staticmethod
    @transforms.isolated
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        given = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}
        with internals.nested_forward_mode():
            tensors = [internals.primal(tensor) for tensor in ctx.saved_tensors]
            return _derivative(ctx.expand, tensors, [*given], [*given.values()], False)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], expand: Expand, *tensors: Tensor) -> Any:
        return expansion(_batched(expand, axes[1:]), *tensors), 0
