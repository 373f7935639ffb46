"""PyTorch's convolutions, with a switch that drops the weights' gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

__all__ = ["conv2d", "conv_transpose2d", "enabled", "no_weight_gradients"]

enabled = True  # Training scripts set it. These functions behave alike either way.
# Not local to a thread, because autograd runs each device's backward pass on its own.
weight_gradients_disabled = False

# The backward nodes of what computes a style.
_LAYERS = ("Addmm", "Mm", "Bmm", "Convolution", "Embedding")
_PerAxis = int | Sequence[int]


@contextmanager
def no_weight_gradients(disable: bool = True) -> Iterator[None]:
    """Give these convolutions' weights no gradient from backward passes run in this block.

    Later passes through the results, such as an R1 penalty's, reach the weights as usual. A weight
    that a style modulates keeps its gradient, since the style's passes through it.
    Code under `torch.compile` does not see the switch.
    """
    global weight_gradients_disabled
    previous = weight_gradients_disabled
    weight_gradients_disabled = previous or disable
    try:
        yield
    finally:
        weight_gradients_disabled = previous


def _switchable(weight: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return weight
    view = weight.view_as(weight)
    if view.grad_fn is not None:
        source, size = view.grad_fn.next_functions[0][0], view.numel()

        def drop(*_: object) -> tuple[None] | None:
            return (None,) if weight_gradients_disabled and _is_own(source, size) else None

        view.grad_fn.register_hook(drop)
    return view


def _is_own(source: Any, size: int) -> bool:
    """Whether a weight is one leaf of its size, at most rescaled by the layer's parameters."""
    waiting, seen, leaves = [source], {None, source}, []
    while waiting:
        node = waiting.pop()
        if node.name().startswith(_LAYERS):
            return False
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        waiting += (earlier := {edge for edge, _ in node.next_functions} - seen)
        seen |= earlier
    is_rescaled = len(leaves) == 1 or all(isinstance(leaf, torch.nn.Parameter) for leaf in leaves)
    return is_rescaled and any(leaf.numel() == size for leaf in leaves)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerAxis = 1,
    padding: _PerAxis = 0,
    dilation: _PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, obeying `no_weight_gradients`."""
    return torch.conv2d(input, _switchable(weight), bias, stride, padding, dilation, groups)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerAxis = 1,
    padding: _PerAxis = 0,
    output_padding: _PerAxis = 0,
    groups: int = 1,
    dilation: _PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, obeying `no_weight_gradients`."""
    options = stride, padding, output_padding, groups, dilation
    return torch.conv_transpose2d(input, _switchable(weight), bias, *options)
