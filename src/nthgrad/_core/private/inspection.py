"""The private PyTorch API that the checker needs, to look inside graphs and allocations."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._vmap_internals import _vmap
from torch.utils._python_dispatch import TorchDispatchMode

from nthgrad._core.private import transforms

_C: Any = torch._C


def is_once_differentiable(tensors: Iterable[Tensor]) -> bool:
    """Whether one of `tensors` came out of a backward marked `once_differentiable`.

    The mark cuts the graph, so `autograd.grad` never reaches the node that would raise.
    """
    return any(map(transforms.refuses_derivative, transforms.graph_nodes(tensors)))


@contextmanager
def empty_is_nan() -> Iterator[None]:
    """Fill new uninitialised tensors with NaN, inside compiled kernels too."""
    # The public switch imports the compiler, which takes seconds.
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = _C._get_deterministic_fill_uninitialized_memory()
    _C._set_deterministic_algorithms(True, warn_only=True)
    _C._set_deterministic_fill_uninitialized_memory(True)
    try:
        yield
    finally:
        _C._set_deterministic_algorithms(enabled, warn_only=warn_only)
        _C._set_deterministic_fill_uninitialized_memory(fills)


@contextmanager
def empty_is_zero() -> Iterator[None]:
    """Fill with zeros the uninitialised tensors that Python code asks for."""
    mode: Any = _ZeroingMode
    with mode():
        yield


class _ZeroingMode(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func.__name__.startswith(("empty", "new_empty")) else result


@contextmanager
def declared_constants() -> Iterator[list[Tensor]]:
    """Collect the tensors that Functions pass to `mark_non_differentiable` in the block."""
    declared: list[Tensor] = []
    context: Any = torch.autograd.function.FunctionCtx
    original = context.mark_non_differentiable

    def recording(ctx: Any, *tensors: Tensor) -> None:
        declared.extend(tensors)
        original(ctx, *tensors)

    # Autograd keeps no trace of the mark, so such an output looks like one detached by mistake.
    context.mark_non_differentiable = recording
    try:
        yield declared
    finally:
        context.mark_non_differentiable = original


def legacy_vmap(fn: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    """The older vmap, under which `gradcheck` batches tangents."""
    return _vmap(fn)
