"""Seeing the operations that some code runs, and the memory that it reaches in other ways."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._library import custom_ops
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils import _python_dispatch

from nthgrad._core.private import transforms

_C: Any = torch._C


class OperationMode(_python_dispatch.TorchDispatchMode):
    """Within this block, `on_operation` runs each operation, below autograd and autocast."""

    def on_operation(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return "torch._dynamo" in sys.modules  # Importing it only to turn it off takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _C.DisableTorchFunction():
            return self.on_operation(func, args, kwargs or {})


def operation_mode() -> object:
    """Return the innermost dispatch mode, or None."""
    count = _C._len_torch_dispatch_stack()
    return _C._get_dispatch_stack_at(count - 1) if count else None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Suspend the innermost dispatch mode and function mode."""
    with _python_dispatch._pop_mode_temporarily(), _pop_mode_temporarily():
        yield


def without_function_modes() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C.DisableTorchFunction()
    return guard


def without_subclasses() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C.DisableTorchFunctionSubclass()
    return guard


def own_function_mode() -> TorchFunctionMode | None:
    """Return the innermost function mode, if it is one of this library's."""
    mode = _get_current_function_mode() if _C._is_torch_function_mode_enabled() else None
    return mode if type(mode).__module__.startswith("nthgrad.") else None


def show(mode: TorchFunctionMode, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Have the innermost function mode take a call as one of PyTorch's operations."""
    with _pop_mode_temporarily():
        return mode.__torch_function__(function, (), args, kwargs)


def is_below_autograd() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality))


def version(tensor: Tensor) -> int:
    """Count the writes to a tensor's memory."""
    return 0 if tensor.is_inference() else int(tensor._version)


def has_own_memory(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    is_subclass = _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)
    return is_dense and not (
        is_subclass or tensor._is_zerotensor() or transforms.is_wrapped(tensor)
    )


def place_in_memory(tensor: Tensor) -> Hashable:
    """Two tensors on one storage have the same elements if this is the same."""
    flags = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.storage_offset(), tensor.shape, tensor.stride(), flags


# Marking memory as copy-on-write shows when code asks for a pointer that it could write through,
# as every kernel must, be it C++, Triton or NumPy. No copy is made, since nothing shares it.


def _whole(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def seal(storage: UntypedStorage) -> bool:
    """Return whether this kind of memory takes a seal. NumPy's and shared memory do not."""
    if storage.device.type == "meta" or not storage.nbytes():
        return False
    try:
        torch._lazy_clone(_whole(storage))
    except RuntimeError:
        return False
    return True


def unseal(storage: UntypedStorage) -> bool:
    """Return whether the seal was unbroken."""
    is_unbroken = bool(_C._is_cow_tensor(_whole(storage)))
    storage.data_ptr()
    return is_unbroken


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that an operator overwrites."""
    named = arguments_by_name(operator, args, kwargs)
    names = [each.name for each in operator._schema.arguments if each.is_write]
    if named.get("training"):  # Batch norm's schema does not say so.
        names = [*{*names, "running_mean", "running_var"}]
    leaves, _ = transforms.flatten([named.get(name) for name in names])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def arguments_by_name(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (each.name for each in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def positional(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    named = arguments_by_name(operator, args, kwargs)
    return [named.get(each.name, each.default_value) for each in operator._schema.arguments]


def in_declared_order(operator: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {a.name: kwargs[a.name] for a in operator._schema.arguments if a.name in kwargs} | kwargs


def out_names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments if each.is_out]


def base_name(operator: Any) -> str:
    """Return "add_" for `aten.add_.Tensor`."""
    return str(operator._schema.name.partition("::")[2])


def is_composite(operator: Any) -> bool:
    """Whether autograd sees only the operators that this one calls."""
    has = _C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    return not _C._dispatch_has_kernel(name) or bool(has(name, "CompositeImplicitAutograd"))


def has_backward(operator: Any) -> bool:
    """Whether a custom operator has been given a derivative."""
    if definition := custom_ops.OPDEFS.get(operator.name()):
        return definition._backward_fn is not None
    has = _C._dispatch_has_kernel_for_dispatch_key
    return any(has(operator.name(), "Autograd" + device) for device in ("", "CPU", "CUDA"))


def has_python_backward(operator: Any) -> bool:
    """Whether a call leaves just one node, that of a backward from `register_autograd`."""
    if _C._is_any_autocast_enabled():  # Its casts come first, with nodes of their own.
        return False
    return _is_registered_in_python(operator.name())


@functools.cache
def _is_registered_in_python(name: str) -> bool:
    kernels = [line for line in _C._dispatch_dump(name).splitlines() if line.startswith("Autograd")]
    function = f"GeneratedBackwardFor_{name.replace('::', '_').replace('.', '_')}"
    functions = (each.__name__ for each in torch.autograd.Function.__subclasses__())
    return len(kernels) == 1 and any(
        each in (function, function + "_default") for each in functions
    )


def overload_for(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the overload that a call of `torch.ops.space.name` means."""
    if isinstance(operator, torch._ops.OpOverload):
        return operator
    names = operator.overloads()
    if len(names) > 1:
        names = [_C._jit_resolve_packet(operator._qualified_op_name, *args, **kwargs)]
    return getattr(operator, names[0])


def operator_name(operator: object) -> str | None:
    """Return "space::name" of a custom operator in any of its forms, with its overload if given."""
    if isinstance(operator, custom_ops.CustomOpDef):
        operator = operator._opoverload
    if isinstance(operator, torch._ops.OpOverload):
        return str(operator.name())
    return operator._qualified_op_name if isinstance(operator, OPERATOR_TYPES[1]) else None


def namespace(operator: Any) -> str:
    is_overload = isinstance(operator, torch._ops.OpOverload)
    return str(operator.namespace if is_overload else operator._qualified_op_name.partition(":")[0])


OPERATOR_TYPES: tuple[Any, Any] = torch._ops.OpOverload, torch._ops.OpOverloadPacket
