"""The private PyTorch API that the checker needs, to look inside graphs and allocations."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._vmap_internals import _vmap
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from nthgrad._core.private import transforms

_C: Any = torch._C


def is_once_differentiable(tensors: Iterable[Tensor]) -> bool:
    """Whether one of `tensors` came out of a backward marked `once_differentiable`.

    The mark cuts the graph, so `autograd.grad` never reaches the node that would raise.
    """
    return any(map(transforms.refuses_derivative, transforms.graph_nodes(tensors)))


def custom_functions(tensors: Iterable[Tensor]) -> set[Any]:
    """Return the classes of the `autograd.Function`s that made `tensors`."""
    nodes = transforms.graph_nodes(tensors)
    return {kind for node in nodes if (kind := getattr(node, "_forward_cls", None))}


def custom_operator_name(operator: Any) -> str:
    """Return "library::name" for an operator from outside ATen, and otherwise nothing."""
    name = getattr(getattr(operator, "overloadpacket", operator), "_qualified_op_name", "")
    return "" if name.startswith("aten::") else name


def children(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """Take apart one level of a container that pytree knows. Also returns the way back."""
    is_below = itertools.chain([False], itertools.repeat(True))
    parts, spec = _pytree.tree_flatten(value, lambda _: next(is_below))
    return None if spec.is_leaf() else (parts, lambda new: _pytree.tree_unflatten(new, spec))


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


def empty_is_zero() -> AbstractContextManager[object]:
    """Fill with zeros the uninitialised tensors that Python code asks for."""

    def zeroing(name: str, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        result = run(*arguments)
        return result.zero_() if name.startswith(("empty", "new_empty")) else result

    return watching_operations(zeroing)


class watching_operations(TorchDispatchMode):
    """Hands each of ATen's operations, forward and backward, to `handle(name, run, arguments)`."""

    def __init__(self, handle: Callable[[str, Callable[..., Any], Sequence[Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return "torch._dynamo" in sys.modules  # Importing it only to turn it off takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(func, **(kwargs or {}))
        return self._handle(func.__name__.partition(".")[0], run, args)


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
