"""PyTorch's private API for the kernels' operators."""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])
# Looked up once, since every call asks them.
_transforming: Callable[[], bool] = _C._are_functorch_transforms_active
_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
_tracing: Callable[[], bool] = _C._is_tracing
_autocasting: Callable[[], bool] = _C._is_any_autocast_enabled

# As `torch.are_deterministic_algorithms_enabled`. Then `torch.empty` fills its result with NaN.
wants_repeatable_results: Callable[[], bool] = _C._get_deterministic_algorithms
# Takes two tuples and a dtype. It needs half the time of `torch.empty_strided`, and never fills.
empty_strided_cpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu


def _plain_keys() -> int:
    keys = _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
    for device in ("CPU", "CUDA"):
        for prefix in ("", "Autograd", "Autocast"):
            keys = keys.add(getattr(_C.DispatchKey, prefix + device))
    return int(keys.raw_repr())


_SPECIAL_KEYS = ~_plain_keys()


def test_of_likeness(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a quick test for tensors that have all their memory, and are otherwise like these.

    That is in type, dispatch keys, device, dtype, shape and strides.
    """
    if len({*map(id, tensors)}) < len(tensors):  # PyTorch's test refuses a tensor given twice.
        tests = [test_of_likeness([tensor]) for tensor in tensors]
        return lambda *given: len(given) == len(tests) and all(map(operator.call, tests, given))
    guards = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    are_alike = guards.check
    needs = [(place, t.element_size(), _reach(t)) for place, t in enumerate(tensors) if t.numel()]

    def test(*given: Tensor) -> bool:
        if not are_alike(*given):
            return False
        for place, size, elements in needs:
            tensor = given[place]
            if (tensor.storage_offset() + elements) * size > tensor.untyped_storage().nbytes():
                return False
        return True

    return test


def bytes_held_and_needed(tensor: Tensor) -> tuple[int, int]:
    """Both are 0 for a tensor that is not meant to have memory of its own."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    if _tracing() or _C._dispatch_keys(tensor).raw_repr() & _SPECIAL_KEYS:
        return 0, 0
    with _C.DisableTorchFunction():  # A solver's watch would put another tensor in its place.
        needed = (int(tensor.storage_offset()) + _reach(tensor)) * tensor.element_size()
        return tensor.untyped_storage().nbytes(), needed if tensor.numel() else 0


def _reach(tensor: Tensor) -> int:
    """Count the elements of memory from a tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum(map(operator.mul, tensor.shape, steps := tensor.stride())) - sum(steps)


def extension_file() -> str:
    """Return the path of PyTorch's compiled Python module."""
    return str(_C.__file__)


def anything_intercepts() -> bool:
    """Whether a transform, a dispatch mode, a trace or autocast may change what a call does."""
    return _transforming() or _dispatch_modes() > 0 or _tracing() or _autocasting()


def are_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether these tensors' memory holds their values, and nothing traces or transforms them.

    Zero tensors, lazily negated views and batched tensors all have the type `Tensor`,
    so the dispatch keys decide.
    """
    if (
        _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or torch.compiler.is_compiling()
    ):
        return False
    keys = 0
    for tensor in tensors:
        keys |= _C._dispatch_keys(tensor).raw_repr()
    return not keys & _SPECIAL_KEYS


def needs_standard_operators() -> bool:
    """Whether the running trace is for ONNX or TorchScript, whose runtimes lack our kernels."""
    onnx = sys.modules.get("torch.onnx")
    return bool(_C._is_tracing() or (onnx and onnx.is_in_onnx_export()))


def may_be_differentiated(tensors: Iterable[Tensor]) -> bool:
    if forward_ad._current_level >= 0:
        return True
    for tensor in tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def autocast_is_on(tensor: Tensor) -> bool:
    if not _C._is_any_autocast_enabled() and not tensor.is_mps:
        return False
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def is_known(condition: bool) -> bool:
    """Return False for a question about a length that a compiled graph reads from a tensor."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # It takes a second.

    return guard_or_false(condition)


def promise(condition: bool) -> None:
    """Tell a compiler what holds for such a length."""
    torch._check(condition)


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Have a recorded graph raise unless the condition is true throughout."""
    torch._assert_async(condition.all(), message)


def _assert_of_batch(_: Any, __: Any, condition: Tensor, message: str) -> tuple[None, None]:
    assert_in_graph(condition, message)
    return None, None


if not _C._dispatch_has_kernel_for_dispatch_key("aten::_assert_async.msg", "FuncTorchBatched"):
    _ATEN = torch.library.Library("aten", "IMPL")
    torch.library.register_vmap("aten::_assert_async.msg", _assert_of_batch, lib=_ATEN)


def below_autograd() -> AbstractContextManager[None]:
    return cast("AbstractContextManager[None]", _C._AutoDispatchBelowAutograd())


def recorder(function: type[torch.autograd.Function]) -> Callable[..., tuple[Tensor, ...]]:
    """Return `function.apply` for use outside `torch.func`, less its slow binding of defaults."""
    base: Any = super(torch.autograd.Function, function)
    return cast("Callable[..., tuple[Tensor, ...]]", base.apply)


def save(ctx: Any, for_backward: tuple[Tensor, ...], for_forward: tuple[Tensor, ...]) -> None:
    """Do as `save_for_backward` and `save_for_forward` do, without their loops in Python."""
    ctx.to_save, ctx.saved_for_forward = for_backward, for_forward


def empty_slice_of(tensor: Tensor) -> Tensor:
    """Return `tensor[:0].clone()` with its place in the graph, also where gradients are off."""
    was_enabled = torch.is_grad_enabled()
    _C._set_grad_enabled(True)  # The public context manager takes as long as the slice.
    try:
        # `vmap` has no rule for the quicker one.
        return tensor[:0].clone() if _transforming() else torch.slice_copy(tensor, 0, 0, 0)
    finally:
        _C._set_grad_enabled(was_enabled)


def nested_forward_mode() -> AbstractContextManager[None]:
    """Keep outer tangents flowing inside a `jvp` rule, where PyTorch turns them off."""
    return forward_ad._set_fwd_grad_enabled(True)


def primal(tensor: Tensor) -> Tensor:
    """Drop the tangent of the innermost forward-mode level, and keep those outside it."""
    return cast(Tensor, forward_ad.unpack_dual(tensor, level=0).primal)


def version(tensor: Tensor) -> int:
    """Count the changes in place. A tensor from inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def base_unseen(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of. No mode or subclass sees the question."""
    with _C.DisableTorchFunction():
        return tensor._base


def viewed_like(view: Tensor, base: Tensor) -> Tensor:
    """Take the view of `base` that `view` is of its own base, which has the same layout."""
    return cast(Tensor, view._view_func_unsafe(base))


def gradient_is_used(node: object) -> bool:
    """Whether the running backward pass consumes the gradient that flows to `node`.

    `needs_input_grad` is also true for inputs that `autograd.grad` was not asked about.
    """
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # A leaf that `autograd.grad` was asked about, or no running pass.
        return True


def forget_compilers_view_of_torch() -> None:
    """Make Dynamo look up PyTorch's functions again, after they were replaced or restored."""
    if rules := sys.modules.get("torch._dynamo.trace_rules"):
        rules.get_torch_obj_rule_map.cache_clear()


def unbatch_legacy(
    tensors: Sequence[Tensor],
) -> tuple[list[Tensor], list[int | None], int, Callable[[Tensor], Tensor]]:
    """Peel one level of the older vmap, which `is_grads_batched` and `vectorize=True` use.

    Returns the tensors, their batch axes, the batch size, and a function that batches a result.
    """
    for level in range(1, 64):
        # A tensor that lacks this level comes back expanded to the length given here.
        peeled = [torch._remove_batch_dim(tensor, level, 0, 0) for tensor in tensors]
        if size := max(len(tensor) for tensor in peeled):
            return (
                [new if len(new) else old for new, old in zip(peeled, tensors, strict=True)],
                [0 if len(new) else None for new in peeled],
                size,
                lambda result: torch._add_batch_dim(result, 0, level),  # noqa: B023
            )
    raise ValueError("nthgrad: batched gradients need a batch of at least 1, got 0.")


def constant_when_compiled(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which takes a second to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
