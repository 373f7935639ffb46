"""PyTorch's private API for code that calls a user's function under any transform."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, _compile
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad
from torch.utils import _pytree

from nthgrad._core.private import internals, levels

_C: Any = torch._C
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
unflatten: Callable[[Iterable[Any], Any], Any] = _pytree.tree_unflatten

# Whether a `torch.func` transform is running, and whether a tensor belongs to one.
active: Callable[[], bool] = _C._are_functorch_transforms_active
is_wrapped: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
is_legacy_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor


def apply(function: Any, *arguments: object) -> Any:
    """Call an `autograd.Function`, by the quickest way that is right."""
    if active():
        return levels.apply(function, *arguments)
    return internals.recorder(function)(*unwrap_dead_wrappers(arguments))


def tangents_flow() -> bool:
    return forward_ad._current_level >= 0 and bool(_C._is_fwd_grad_enabled())


def derivatives_are_possible() -> bool:
    return torch.is_grad_enabled() or tangents_flow()


def carries_derivative(tensor: Tensor) -> bool:
    """Whether autograd, a transform or forward mode may be following this tensor."""
    return (
        tensor.requires_grad
        or is_wrapped(tensor)
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def without_tangents() -> Any:
    return forward_ad._set_fwd_grad_enabled(False)


def saving_hooks() -> Any:
    """Return the hooks that autograd saves tensors with, such as those of `checkpoint`."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def outside_legacy_vmap() -> Any:
    """Allow random numbers, which the older vmap refuses even where nothing is batched."""
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C._dispatch_key_parse("VmapMode")))


def without_gradient_wrappers(tensor: Tensor) -> Tensor:
    while _C._functorch.is_gradtrackingtensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def current_level() -> int:
    return int(_C._functorch.maybe_current_level() or 0)


def unwrapped_to(tensor: Tensor, level: int) -> Tensor:
    """Remove the wrappers of the transforms that began after `level`."""
    while _C._functorch.maybe_get_level(tensor) > level:
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def level_of(tensor: Tensor) -> int:
    """Return the level of the innermost transform that `tensor` belongs to, or a number below 1."""
    return int(_C._functorch.maybe_get_level(tensor))


def is_of_another_thread(tensor: Tensor) -> bool:
    """Whether the tensor belongs to a transform that is running, but not in this thread."""
    return level_of(tensor) > current_level()


def first_entry(tensor: Tensor) -> Tensor:
    """Return the plain values in `tensor` for the first entry of every `vmap` around it."""
    axes = []
    while is_wrapped(tensor):
        if _C._functorch.is_batchedtensor(tensor):
            axes.append(_C._functorch.maybe_get_bdim(tensor))
        tensor = _C._functorch.get_unwrapped(tensor)
    with _C._DisableFuncTorch():
        tensor = tensor.detach()
        for axis in reversed(axes):
            tensor = tensor.select(axis, 0)
    return tensor


def every_entry(tensor: Tensor, rank: int) -> Tensor:
    """Return the plain values, with all but the last axes joined to those of every `vmap`."""
    shape, axes = tensor.shape[tensor.ndim - rank :], []
    while is_wrapped(tensor):
        if _C._functorch.is_batchedtensor(tensor):
            axes.append(_C._functorch.maybe_get_bdim(tensor))
        tensor = _C._functorch.get_unwrapped(tensor)
    with _C._DisableFuncTorch():
        for done, axis in enumerate(reversed(axes)):
            tensor = tensor.movedim(done + axis, done)
        return tensor.detach().reshape(-1, *shape)


def _batches_after(tensor: Tensor, level: int) -> list[tuple[int, int]]:
    """Return the level and size of each `vmap` of `tensor` since `level`, innermost first."""
    batches = []
    while (own := _C._functorch.maybe_get_level(tensor)) > level:
        inside = _C._functorch.get_unwrapped(tensor)
        if _C._functorch.is_batchedtensor(tensor):
            batches.append((own, inside.shape[_C._functorch.maybe_get_bdim(tensor)]))
        tensor = inside
    return batches


def with_batches_first(tensor: Tensor, like: Tensor, level: int) -> Tensor:
    """Take `tensor` out of the transforms since `level`, with an axis for each batch of `like`."""
    for own, size in _batches_after(like, level):
        tensor = _C._functorch._remove_batch_dim(unwrapped_to(tensor, own), own, size, 0)
    return unwrapped_to(tensor, level)


def batched_like(tensor: Tensor, like: Tensor, level: int) -> Tensor:
    """Undo `with_batches_first`."""
    for own, _ in reversed(_batches_after(like, level)):
        tensor = _C._functorch._add_batch_dim(tensor, 0, own)
    return tensor


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """Yield `tensor` as each transform around it sees it, and last as plain autograd does."""
    yield tensor
    while is_wrapped(tensor):
        yield (tensor := _C._functorch.get_unwrapped(tensor))


def constructor_indices(node: Any) -> Tensor:
    """Return the indices, in the order given, from the autograd node of a sparse constructor."""
    with _C._DisableFuncTorch():
        *_, made = layers(node._saved_result)
        indices: Tensor = made.detach()._indices()
    return indices


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def share_memory(one: Tensor, other: Tensor) -> bool:
    (*_, one), (*_, other) = layers(one), layers(other)
    if one.layout != torch.strided or other.layout != torch.strided:
        return one is other
    return bool(_C._is_alias_of(one, other))


def inside_custom_forward() -> bool:
    """Whether an `autograd.Function`'s `forward` is running. Tangents must be on outside it."""
    return not _C._is_fwd_grad_enabled()


def in_any_batch(mask: Tensor) -> Tensor:
    """Return where `mask` holds for some entry of every `vmap` around it, as a plain tensor."""
    axes = []
    while is_wrapped(mask):
        if _C._functorch.is_batchedtensor(mask):
            axes.append(_C._functorch.maybe_get_bdim(mask))
        mask = _C._functorch.get_unwrapped(mask)
    for axis in reversed(axes):
        mask = mask.any(axis)
    return mask


def map_first_axis(function: Callable[..., Tensor], *stacks: Tensor) -> Tensor:
    """Do as `torch.func.vmap` does for one result, at a fraction of its cost."""
    size = len(stacks[0])
    level = _C._functorch._vmap_increment_nesting(size, "error")
    try:
        result = function(*(_C._functorch._add_batch_dim(stack, 0, level) for stack in stacks))
        results: Tensor = _C._functorch._remove_batch_dim(result, level, size, 0)
        return results
    finally:
        _C._functorch._vmap_decrement_nesting()


def graph_nodes(outputs: Iterable[Tensor], inputs: Iterable[Tensor] = ()) -> Iterator[Any]:
    """Yield the autograd nodes behind `outputs`, stopping at `inputs`."""
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in inputs)}
    pending: list[Any] = [tensor.grad_fn for tensor in outputs]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


def refuses_derivative(node: Any) -> bool:
    """Whether `once_differentiable` put this node in the graph."""
    return bool(node.name() == "torch::autograd::Error")


def is_once_differentiable(node: Any) -> bool:
    backward = getattr(getattr(node, "_forward_cls", None), "backward", None)
    name = getattr(getattr(backward, "__code__", None), "co_qualname", "")
    return name.startswith("once_differentiable.") and "apply" not in vars(node)  # Not repaired.


def isolated(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run `function` without autocast, and as a graph break.

    Programs that never compile do not pay for importing Dynamo.
    """

    def in_full_precision(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with _C._DisableAutocast():
            return function(*args, **kwargs)

    uncompiled: Callable[_Arguments, _Result] = _compile._disable_dynamo(in_full_precision)

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
            return uncompiled(*args, **kwargs)
        return in_full_precision(*args, **kwargs)

    return call
