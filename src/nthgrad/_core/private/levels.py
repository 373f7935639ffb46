"""Code that runs in the middle of a transform's work on an operator, as a repair does.

There, `torch.func` has wrapped the tensors for its innermost transform and switched itself off, so
neither an `autograd.Function` nor another transform can start. They can one level further out.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils import _pytree

_C: Any = torch._C
_FRONT = _C.DispatchKey.FuncTorchDynamicLayerFrontMode
_BACK = _C.DispatchKey.FuncTorchDynamicLayerBackMode
_JVP = _C._functorch.TransformType.Jvp
_SWITCHED_OFF = _C._dispatch_keyset_full_after(_FRONT).add(_FRONT) - _C._dispatch_keyset_full_after(
    _BACK
)


def is_midway() -> bool:
    is_off = _C._dispatch_tls_is_dispatch_key_excluded
    return bool(_C._are_functorch_transforms_active() and is_off(_FRONT) and not is_off(_BACK))


def one_level_out(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` as ordinary code. To a transform that is midway, its results are fixed."""
    if not is_midway():
        return function(*arguments)
    transform = pyfunctorch.retrieve_current_functorch_interpreter()
    level, wrappers = transform.level(), _C._functorch
    given = _pytree.tree_map_only(Tensor, lambda t: wrappers._unwrap_for_grad(t, level), arguments)
    with transform.lower():
        excluded = _C._dispatch_tls_local_exclude_set() - _SWITCHED_OFF
        included = _C._dispatch_tls_local_include_set()
        with _C._ForceDispatchKeyGuard(included, excluded), _C._DisableAutocast():
            results = function(*given)
    return _pytree.tree_map_only(Tensor, lambda t: wrappers._wrap_for_grad(t, level), results)


def apply(function: Any, *arguments: object) -> Any:
    """Call an `autograd.Function` under `torch.func`, midway or not."""
    if not is_midway():
        return function.apply(*arguments)
    with enable_single_level_autograd_function():
        return _midway(function).apply(*arguments)


@functools.cache
def _midway(function: Any) -> Any:
    def forward(*arguments: object) -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return one_level_out(function.apply, *arguments)

    return for_one_level(function, forward)


def for_one_level(function: Any, forward: Callable[..., Any]) -> Any:
    """Return a Function with these rules, which only the innermost transform records."""
    rules = {name: getattr(function, name) for name in ("setup_context", "backward", "jvp")}
    members = {name: staticmethod(rule) for name, rule in (rules | {"forward": forward}).items()}
    members["__module__"] = function.__module__
    return type(function.__name__, (torch.autograd.function._SingleLevelFunction,), members)


def hides_dual_level(tensors: list[Tensor]) -> bool:
    """A compiled graph starts forward mode in C++, where `forward_ad` does not learn of it."""
    if forward_ad._current_level >= 0:
        return False
    if _C._are_functorch_transforms_active():
        return any(each.key() == _JVP for each in _C._functorch.get_interpreter_stack() or ())
    traced = (t for t in tensors if type(t).__name__ == "FunctionalTensor")
    return any(torch._unpack_dual(tensor, 0)[1] is not None for tensor in traced)


@contextmanager
def dual_level_shown() -> Iterator[None]:
    forward_ad._current_level = 0
    try:
        yield
    finally:
        forward_ad._current_level = -1


def outside_transforms() -> Any:
    return _C._DisableFuncTorch()


class _NumbersAsTensors(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.add, Tensor.sub, Tensor.mul, Tensor.div) and not isinstance(
            args[1], Tensor
        ):
            args = args[0], args[0].new_full((), args[1], dtype=torch.result_type(*args))
        return func(*args, **(kwargs or {}))


@contextmanager
def for_formulas() -> Iterator[None]:
    """Mend two things that go wrong midway.

    Autocast comes back on at the next level, so it is made to keep float32. And a compiler's
    dispatcher, which is in Python, cannot be handed the tangent of a plain number.
    """
    with ExitStack() as stack:
        if is_midway():
            for device in "cpu", "cuda", "mps", "xpu":
                stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
                torch.set_autocast_dtype(device, torch.float32)
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            if _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PythonDispatcher):
                stack.enter_context(_NumbersAsTensors())
        yield
