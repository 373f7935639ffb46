"""Standing in front of PyTorch's own operators, inside its dispatcher.

Every call passes through there, however the caller came by the function.
"""

import functools
import importlib
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

from nthgrad._core.private import transforms

_C: Any = torch._C
_COMPOSITE = "CompositeImplicitAutograd"
FRONT = ("FuncTorchDynamicLayerFrontMode",)  # Before any transform of `torch.func` acts.
_KERNELS = {each.value: each for each in SDPBackend.__members__.values()}
AUTOGRAD = "AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU"
BELOW_AUTOGRAD = ("BackendSelect",)
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

Operator = Callable[..., Any]
Handler = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]

# Attention on the CPU. The first also returns each row's log-sum-exp, and the second takes it.
fused_attention: Operator = torch._scaled_dot_product_flash_attention_for_cpu
fused_attention_backward: Operator = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
)


def attention_kernel(query: Tensor, *args: Any, **kwargs: Any) -> SDPBackend:
    """Return the kernel that `F.scaled_dot_product_attention` would choose."""
    try:
        with _C._DisableFuncTorch():
            return _KERNELS[torch._fused_sdp_choice(query, *args, **kwargs)]
    except RuntimeError:  # The device has no choice, as MPS, or the caller has left it none.
        return SDPBackend.MATH


def takes_cudnn_for_ctc(scores: Tensor, targets: Tensor, *lists_and_blank: Any) -> bool:
    if not scores.is_cuda:
        return False
    scores, targets = map(transforms.first_entry, (scores, targets))
    others: Any = (*lists_and_blank, 0)[:3]
    with _C._DisableFuncTorch():
        scores = scores if scores.ndim == 3 else scores[:, None]
        return torch._use_cudnn_ctc_loss(scores, targets, *others)


@functools.cache
def skip_without_cotangent(names: tuple[str, ...]) -> None:
    """Have these backward operators return no gradients for an undefined cotangent, for good."""

    def guard(count: int, proceed: Operator, args: Any, kwargs: Any) -> Any:
        return (None,) * count if args[0] is None else proceed(*args, **kwargs)

    for overload in (each for name in names for each in overloads(name)):
        intercept(overload, functools.partial(guard, len(overload._schema.returns)))


@functools.cache
def library(space: str) -> torch.library.Library:
    return torch.library.Library(space, "IMPL")


def overloads(name: str) -> list[Any]:
    """Return those that this PyTorch has of "sqrt", or of "pow.Scalar", without the `out=` ones."""
    space, _, name = name.rpartition("::")
    if space == "torch_nn" and hasattr(torch.nn.functional, "linear_cross_entropy"):
        importlib.import_module("torch.nn.modules.linear_cross_entropy")  # It defines them.
    base, _, wanted = name.partition(".")
    packet = getattr(getattr(torch.ops, space or "aten"), base, None)
    found = [getattr(packet, n) for n in packet.overloads() if wanted in ("", n)] if packet else []
    return [
        each
        for each in found
        if _C._dispatch_has_kernel(each.name())  # The others belong to TorchScript.
        and not any(argument.is_out for argument in each._schema.arguments)
    ]


@functools.lru_cache(maxsize=1024)
def takes_numbers(name: str) -> bool:
    """Whether one of ATen's operators has this name, and makes tensors from real numbers."""
    schemas = map(str, _C._jit_get_schemas_for_operator(f"aten::{name}"))
    is_exempt = name in ("isclose", "tensor", "as_tensor")  # The last two are explicit copies.
    return not is_exempt and any(re.search(r"(float|Scalar)\b.*-> (Tensor|\()", s) for s in schemas)


def is_composite(overload: Any) -> bool:
    """Whether autograd sees only the operators that this one calls."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(overload.name(), _COMPOSITE))


def twins(overload: Any, name: str) -> list[Any]:
    """Return the overloads of `name` whose arguments are named and typed as this one's."""

    def arguments(each: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in each._schema.arguments]

    return [each for each in overloads(name) if arguments(each) == arguments(overload)]


def differentiable_operators() -> list[str]:
    """Return the names in the installed PyTorch's own list of derivatives."""
    listing = Path(torch.__file__).parent.parent / "torchgen/packaged/autograd/derivatives.yaml"
    return re.findall(r"^- name:\s*([^(]+)", listing.read_text("utf-8"), re.MULTILINE)


def intercept(overload: Any, handle: Handler, keys: Sequence[str] = AUTOGRAD) -> None:
    """Have `handle(proceed, args, kwargs)` get each call of an operator, for good.

    `proceed` goes on with this call. At autograd's keys, a call arrives once for each transform
    that differentiates, innermost first, and last for plain autograd. Nothing is ever removed,
    since that would free a kernel that another thread may be running.

    Arithmetic must not be intercepted there. The 2 in `x * 2` is a tensor in C++, which cannot be
    handed to Python once a transform has wrapped it.
    """
    arguments = overload._schema.arguments
    places = [place for place, each in enumerate(arguments) if str(each.type) == "Tensor"]
    if _C._should_allow_numbers_as_tensors(overload._opname):  # Then `handle` must see to them.
        places = []
    for key in keys:
        original = torch.library.get_kernel(overload, key).call_boxed

        def kernel(keys: Any, *args: Any, _original: Operator = original, **kwargs: Any) -> Any:
            for place in places:
                if place < len(args) and isinstance(args[place], (int, float, complex)):
                    args = _with_tensor(args, place)
            return handle(functools.partial(_original, keys), args, kwargs)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library(overload.namespace).impl(overload, kernel, key, with_keyset=True)


def _with_tensor(args: tuple[Any, ...], place: int) -> tuple[Any, ...]:
    # Alone, as in TorchScript's `item` of a constant, a number keeps its full precision.
    alone = torch.empty((), dtype=_WIDEST[type(args[place])], device="cpu")
    other = next((each for each in args if isinstance(each, Tensor)), alone)
    dtype = torch.result_type(other, args[place])
    number = torch.full((), args[place], dtype=dtype, device=other.device)
    return *args[:place], number, *args[place + 1 :]


def has_values(tensor: Tensor) -> bool:
    """Whether a branch may depend on this tensor's values. In a recorded graph it may not."""
    if (
        is_symbolic(tensor)
        or tensor.is_meta
        or _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY)
    ):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def may_hold(mask: Tensor) -> bool:
    """Whether a mask holds for some element, in any entry of a `vmap`, or has no values to tell."""
    return not has_values(mask) or bool(transforms.in_any_batch(mask).any())


def is_symbolic(tensor: Tensor) -> bool:
    """Whether a compiler is tracing this tensor, which then has no values."""
    while transforms.is_wrapped(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor") or _C._is_tracing()


def with_autograd() -> AbstractContextManager[None]:
    keys = _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality).add(
        _C.DispatchKey.ADInplaceOrView
    )
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    guard: AbstractContextManager[None] = _C._ForceDispatchKeyGuard(included, excluded - keys)
    return guard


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
    """Within this block, PyTorch's own operators are meant. `passing(False)` suspends that."""

    def __init__(self, is_passing: bool = True) -> None:
        self._is_passing = is_passing

    def __enter__(self) -> None:
        self._previous, _thread.is_passing = _thread.is_passing, self._is_passing

    def __exit__(self, *_: object) -> None:
        _thread.is_passing = self._previous
