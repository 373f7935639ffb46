"""Standing in front of PyTorch's own operators, inside its dispatcher.

Every call passes through there, however the caller came by the function.
"""

import functools
import importlib
import operator
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nthgrad._core.private import transforms

_C: Any = torch._C
_FRONT = "FuncTorchDynamicLayerFrontMode"  # Before any transform of `torch.func` acts.
_KEYS = _FRONT, "AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU"

Operator = Callable[..., Any]

# Attention on the CPU. The first also returns each row's log-sum-exp, and the second takes it.
fused_attention: Operator = torch._scaled_dot_product_flash_attention_for_cpu
fused_attention_backward: Operator = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
)


@functools.cache
def _library(space: str) -> torch.library.Library:
    return torch.library.Library(space, "IMPL")


def intercept(name: str, handle: Callable[[Operator, Operator, Any, Any], Any]) -> None:
    """Have `handle(proceed, operator, args, kwargs)` get each call of an operator, for good.

    `proceed` goes on with this call, and `operator` starts another. Nothing is ever removed,
    since that would free a kernel that another thread may be running.
    """
    space, _, name = name.rpartition("::")
    if space == "torch_nn":  # These are defined on import.
        importlib.import_module("torch.nn.modules.linear_cross_entropy")
    path = f"{space or 'aten'}.{name if '.' in name else name + '.default'}"
    overload = operator.attrgetter(path)(torch.ops)
    for key in _KEYS:
        original = torch.library.get_kernel(overload, key).call_boxed

        def kernel(keys: Any, *args: Any, original: Operator = original, **kwargs: Any) -> Any:
            return handle(functools.partial(original, keys), overload, args, kwargs)

        _library(space or "aten").impl(overload, kernel, key, with_keyset=True)


def is_symbolic(tensor: Tensor) -> bool:
    """Whether a compiler is tracing this tensor, which then has no values."""
    *_, plain = transforms.layers(tensor)
    return type(plain).__name__ in ("FakeTensor", "FunctionalTensor") or _C._is_tracing()


def without_autocast() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _C._DisableAutocast()
    return guard


def may_take_fast_path() -> bool:
    """The transformer layers have a fused path for inference, which takes no notice of tangents."""
    is_plain = not _C._are_functorch_transforms_active() and forward_ad._current_level < 0
    return torch.backends.mha._is_fastpath_enabled and is_plain


class _Thread(threading.local):
    is_passing = False


_thread = _Thread()


def is_passing() -> bool:
    return _thread.is_passing


class passing:
    """Within this block, PyTorch's own operators are meant."""

    def __enter__(self) -> None:
        self._previous, _thread.is_passing = _thread.is_passing, True

    def __exit__(self, *_: object) -> None:
        _thread.is_passing = self._previous
