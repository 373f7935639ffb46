"""The nodes that `autograd.Function`s leave in the graph, and the tensors that they keep."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nthgrad._core.private import observing, transforms

_C: Any = torch._C
_unsafe_view = torch.ops.aten._unsafe_view.default._op


def defines(function: Any, name: str) -> bool:
    """Whether a Function has its own `setup_context`, `jvp`, `vjp` or `vmap`."""
    return getattr(function, name) is not getattr(torch.autograd.Function, name)


def node_of(function: Any, output: Tensor) -> Any:
    """Return the node of the Function that made `output`, or None if it was not recorded."""
    return output.grad_fn if type(output.grad_fn) is function._backward_cls else None


def function_of(node: Any) -> Any:
    return node._forward_cls


def is_output(tensor: Tensor | None, node: Any) -> bool:
    return tensor is not None and tensor.grad_fn is node


class Unpacked:
    """A node as the `ctx` of its backward. A checkpoint gives up each saved tensor only once."""

    saved_tensors: tuple[Tensor, ...]

    def __init__(self, node: Any) -> None:
        vars(self).update(_node=node, saved_tensors=node.saved_tensors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._node, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._node, name)


def new_start(tensor: Tensor) -> Tensor:
    """Return an alias with no history. Unlike a leaf's node, its own does not keep it alive."""
    alias = tensor.detach()
    return transforms.apply(_Start, _ANCHOR, [alias]) if tensor.requires_grad else alias


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0]


def edge_of(tensor: Tensor) -> GradientEdge | None:
    return get_gradient_edge(tensor) if tensor.requires_grad else None


def reaches_other_leaves(outputs: Sequence[Tensor]) -> bool:
    """Whether the outputs depend on more than the results of `new_start`."""
    leaves = (getattr(node, "variable", _ANCHOR) for node in transforms.graph_nodes(outputs))
    return any(leaf is not _ANCHOR for leaf in leaves)


def takes_list_of_cotangents(function: Any) -> bool:
    return bool(getattr(function, "boxed_grads_call", False))


def replace_backward(node: Any, backward: Callable[..., Any]) -> None:
    """Have the engine call `backward(node, *cotangents)` for this node alone."""
    # The node owns what is set on it, so a strong reference would keep it alive for good.
    owner = weakref.ref(node)
    node.apply = lambda *cotangents: backward(owner(), *cotangents)
    node.apply_boxed = lambda cotangents: backward(owner(), *cotangents)


def pass_keeps_graph() -> bool:
    """Whether the running backward pass may be followed by another."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


class Kept:
    """A tensor with its place in the graph, saved as autograd would, but free to change later."""

    def __init__(self, tensor: Tensor) -> None:
        self._is_packed = bool(transforms.saving_hooks())
        if self._is_packed:  # As under `checkpoint`.
            self._held: Any = _Holder.hold(tensor)
            return
        # An update such as `x += f(x)` gives x a new place, which this alias does not follow.
        is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
        is_movable = is_dense and not (tensor.is_leaf or tensor.is_nested)
        self._held = _unsafe_view(tensor, tensor.shape) if is_movable else tensor
        self._witness, self._version = tensor.detach(), observing.version(tensor)

    def get(self) -> Tensor:
        tensor: Tensor = self._held.grad_fn.saved_tensors[0] if self._is_packed else self._held
        return tensor

    def has_changed(self) -> bool:
        return not self._is_packed and observing.version(self._witness) != self._version


class _Holder(torch.autograd.Function):
    """Its node only saves a tensor, through the hooks that are in force."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.detach()

    @classmethod
    def hold(cls, tensor: Tensor) -> Any:
        """The node lives only as long as this result."""
        return transforms.apply(cls, tensor, _ANCHOR)


_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
