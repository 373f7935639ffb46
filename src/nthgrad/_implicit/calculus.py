"""Products with a callable's Jacobian, in whichever autograd system is running.

Outside `torch.func` these use plain autograd, which also accepts old-style `Function`s.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import lowering, transforms

Pull = Callable[[Any], tuple[Tensor, ...]]

ONCE_DIFFERENTIABLE = (
    "nthgrad: this needs a second derivative of your function, which calls an autograd.Function "
    "marked once_differentiable. Make its backward differentiable."
)
_CHUNK = 128  # Products at a time: each holds a copy of the function's intermediates.


def alias(tensor: Tensor) -> Tensor:
    """Return another tensor object with the same values and derivatives."""
    return tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def recording_if_needed(*tensors: Tensor) -> Any:
    """Keep `pullback`'s own leaves out of a result that no gradient can flow through."""
    tracked = transforms.active() or any(tensor.requires_grad for tensor in tensors)
    return torch.set_grad_enabled(tracked and torch.is_grad_enabled())


def is_functional() -> bool:
    """Whether plain autograd is out of reach, so that `pullback` goes through `torch.func`."""
    return transforms.active() or torch.is_inference_mode_enabled() or lowering.is_under_way()


def _outside_inference_mode(function: Callable[..., Any], *arguments: Any) -> Any:
    # In inference mode, PyTorch 2.11's `vjp` gives zeros.
    if not torch.is_inference_mode_enabled():
        return function(*arguments)
    with torch.inference_mode(False), torch.no_grad():
        return function(*arguments)


def pullback(function: Callable[..., Any], *inputs: Tensor) -> tuple[Any, Pull]:
    """Do as `torch.func.vjp` does, for a function that returns a tensor or a tuple of them."""
    if is_functional():
        output, pull = _outside_inference_mode(torch.func.vjp, function, *inputs)[:2]
        return output, functools.partial(_outside_inference_mode, pull)
    with torch.enable_grad():
        # Aliases make these partial derivatives, even where one input depends on another.
        leaves = [alias(tensor) for tensor in inputs]
        leaves = [leaf if leaf.requires_grad else leaf.requires_grad_() for leaf in leaves]
        output = function(*leaves)
    outputs = _as_tuple(output)
    used = [index for index, tensor in enumerate(outputs) if tensor.requires_grad]
    # Autograd would skip such a node, as no path leads through it to the leaves.
    nodes = list(transforms.graph_nodes(outputs, leaves))
    if any(map(transforms.refuses_derivative, nodes)):
        raise NotImplementedError(ONCE_DIFFERENTIABLE)

    def plain_pull(cotangent: Any) -> tuple[Tensor, ...]:
        cotangents = _as_tuple(cotangent)
        if torch.is_grad_enabled() and any(map(transforms.is_once_differentiable, nodes)):
            # A `once_differentiable` Function marks its gradient as final only if the cotangent
            # requires one.
            cotangents = tuple(c + torch.zeros((), requires_grad=True) for c in cotangents)
        gradients: Sequence[Tensor | None] = [None] * len(leaves)
        if used:
            gradients = torch.autograd.grad(
                [outputs[index] for index in used],
                leaves,
                [cotangents[index] for index in used],
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        return tuple(
            torch.zeros_like(leaf) if gradient is None else gradient
            for leaf, gradient in zip(leaves, gradients, strict=True)
        )

    return output, plain_pull


def pullback_of_leaves(function: Callable[..., Tensor], *leaves: Tensor) -> tuple[Tensor, Pull]:
    """Do as `pullback` does, more quickly: below every transform, and with none of its checks."""
    with torch.enable_grad():
        output = function(*leaves)
    if not output.requires_grad:
        return output, lambda _: tuple(map(torch.zeros_like, leaves))
    return output, functools.partial(
        torch.autograd.grad, output, leaves, retain_graph=True, materialize_grads=True
    )


def transpose(pull: Pull, output: Any) -> Pull:
    """Turn u ↦ Jᵀu into v ↦ Jv. Unlike `torch.func.jvp`, this works inside a plain dual level."""
    if isinstance(output, Tensor):
        return pullback(pull, torch.zeros_like(output))[1]
    return pullback(lambda *seeds: pull(seeds), *map(torch.zeros_like, output))[1]


def pushforward(
    function: Callable[..., Any], inputs: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Return the derivative of each output of `function` along `tangents`."""
    return with_tangents(function, inputs, tangents)[1]


def with_tangents(
    function: Callable[..., Any], inputs: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Any, tuple[Tensor, ...]]:
    """Return the value of `function`, and what `pushforward` does."""
    output, pull = pullback(function, *inputs)
    return output, transpose(pull, output)(tuple(tangents))


def restricted(
    function: Callable[..., Any], arguments: Sequence[Any], free: Sequence[int]
) -> Callable[..., Any]:
    """Return `function` of the arguments at the positions `free`, with the others held."""

    def call(*values: Tensor) -> Any:
        given = dict(zip(free, values, strict=True))
        return function(*(given.get(index, held) for index, held in enumerate(arguments)))

    return call


def push_through(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], tangents: Mapping[int, Tensor]
) -> Tensor:
    """Return the derivative of `function(*inputs)` along the tangents of some of them."""
    partial = restricted(function, inputs, [*tangents])
    return pushforward(partial, [inputs[place] for place in tangents], [*tangents.values()])[0]


def pull_through(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], seed: Tensor, free: Sequence[int]
) -> dict[int, Tensor]:
    """Return the gradients of `function(*inputs)` in those at the places `free`."""
    _, pull = pullback(restricted(function, inputs, free), *(inputs[place] for place in free))
    return dict(zip(free, pull(seed), strict=True))


def for_each(function: Callable[..., Tensor], *stacks: Tensor, at_once: int = _CHUNK) -> Tensor:
    """Apply `function` to each entry along the first axis of the stacks."""
    count = len(stacks[0])
    if count == 1:
        return function(*(stack[0] for stack in stacks)).unsqueeze(0)
    if count > 2:
        try:
            if count <= at_once:
                return transforms.map_first_axis(function, *stacks)
            chunks = zip(*(stack.split(at_once) for stack in stacks), strict=True)
            return torch.cat([transforms.map_first_axis(function, *chunk) for chunk in chunks])
        # Not all of a user's code can be batched. Any other error comes again from the loop below.
        except RuntimeError:
            pass
    return torch.stack([function(*entries) for entries in zip(*stacks, strict=True)])


def _as_tuple(value: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (value,) if isinstance(value, Tensor) else tuple(value)
