"""Starting one of `torch.func`'s transforms: seeing that it is about to, or doing it midway."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms, vmap

from nthgrad._core.private import lowering

_C: Any = torch._C
_ENTRANCES = {
    vmap: ["_flat_vmap"],
    eager_transforms: ["_vjp_with_argnums", "_jvp_with_argnums", "grad_and_value_impl"],
}


@functools.cache
def install() -> None:
    """Have each transform show its arguments to a lowering that is under way, for good."""
    for module, names in _ENTRANCES.items():
        for name in names:
            setattr(module, name, _announced(getattr(module, name)))


def _announced(start: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            args, kwargs = lowering.admitted("a transform", (args, kwargs), True)
        return start(*args, **kwargs)

    return call


def unbatched(tensor: Tensor) -> Tensor:
    while _C._functorch.is_batchedtensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def within_batches(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Change a hollow tensor that lies inside the wrappers of `vmap`s."""
    wrappers = _C._functorch
    if not lowering.is_hollow(unbatched(tensor)):
        return tensor
    if not wrappers.is_batchedtensor(tensor):
        return change(tensor)
    inner = within_batches(change, wrappers.get_unwrapped(tensor))
    axis, level = wrappers.maybe_get_bdim(tensor), wrappers.maybe_get_level(tensor)
    batched: Tensor = wrappers._add_batch_dim(inner, axis, level)
    return batched


class GradientLevel:
    """The inside of `torch.func.vjp`, for code that is not one function."""

    def __init__(self) -> None:
        self._level = _C._functorch._grad_increment_nesting()

    def holds(self, tensor: Tensor) -> bool:
        return bool(_C._functorch.maybe_get_level(tensor) >= self._level)

    def inside(self, tensor: Tensor) -> Tensor:
        wrapped: Tensor = _C._functorch._wrap_for_grad(tensor, self._level)
        return wrapped

    def leaf(self, tensor: Tensor) -> Tensor:
        leaf: Tensor = eager_transforms._create_differentiable(self.inside(tensor), self._level)
        return leaf

    def outside(self, tensor: Tensor) -> Tensor:
        unwrapped: Tensor = _C._functorch._unwrap_for_grad(tensor, self._level)
        return unwrapped

    def close(self) -> None:
        _C._functorch._grad_decrement_nesting()
