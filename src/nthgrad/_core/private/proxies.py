"""Tensors with no values, and the cheapest ways into and out of PyTorch's modes."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from nthgrad._core.private import transforms

_C: Any = torch._C
_VMAP = _C._functorch.TransformType.Vmap
_Hollow = TypeVar("_Hollow", bound=Tensor)

push_mode: Callable[[object], None] = _C._push_on_torch_function_stack
pop_mode: Callable[[], object] = _C._pop_torch_function_stack
without_modes: Callable[[], Any] = _C.DisableTorchFunction
tangents_are_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
innermost_level: Callable[[], int | None] = _C._functorch.maybe_current_level


def is_intercepted() -> bool:
    """Whether a mode, a trace or `functionalize` expects to see what a call does."""
    if _C._len_torch_dispatch_stack() or _C._is_tracing():
        return True
    if _C._len_torch_function_stack():
        modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
        if any(type(mode).__name__ != "DeviceContext" for mode in modes):
            return True
    kinds = _C._functorch.TransformType
    return any(t.key() == kinds.Functionalize for t in _C._functorch.get_interpreter_stack() or ())


def hollow(kind: type[_Hollow], shape: torch.Size, dtype: torch.dtype) -> _Hollow:
    """Return a tensor of this subclass that has no memory."""
    make: Any = Tensor._make_wrapper_subclass
    tensor: _Hollow = make(kind, shape, dtype=dtype, device="cpu")
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_flat_memory(tensor: Tensor) -> bool:
    """Whether its memory is there, and holds its values in their order."""
    if not tensor.is_contiguous() or tensor.is_neg() or tensor._is_zerotensor():
        return False
    needed = tensor.storage_offset() * tensor.element_size() + tensor.nbytes
    return bool(needed <= tensor.untyped_storage().nbytes())


def is_lent(tensor: Tensor) -> bool:
    """Whether it shares its memory with NumPy or another library."""
    *_, plain = transforms.layers(tensor)
    return plain.layout == torch.strided and not plain.untyped_storage().resizable()


def mapped_entries() -> int:
    """Count the entries of all the `vmap`s around this call."""
    count = 1
    for transform in _C._functorch.get_interpreter_stack() or ():
        if transform.key() == _VMAP:
            count *= _C._functorch.CVmapInterpreterPtr(transform).batchSize()
    return count


def name_of_operator(operator: Any) -> str:
    return str(operator._schema.name).removeprefix("aten::")


def writes(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


class Isolated:
    """Within this block, tensors are plain whatever transforms and modes are running."""

    def __enter__(self) -> None:
        self._guards = [_C._DisableFuncTorch(), without_modes(), torch.inference_mode(False)]
        self._guards.append(torch.no_grad())
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)
