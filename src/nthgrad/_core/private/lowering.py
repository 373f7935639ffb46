"""Seeing a Python call as ATen's operators, while what stands in for them runs as ordinary code.

`__torch_dispatch__` lies below autograd and `torch.func`. So they are set aside while a call goes
down to it on tensors with no memory, and are brought back around each operator's stand-in.
"""

import contextlib
import functools
import marshal
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, _compile
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from nthgrad._core.private import transforms

_C: Any = torch._C
_Key = _C.DispatchKey
_Hollow = TypeVar("_Hollow", bound="Hollow")
_Function = TypeVar("_Function", bound=Callable[..., Any])

softmax_or_zeros: Callable[[Tensor, int], Tensor] = torch.ops.aten._safe_softmax.default
bag_without_gradient: Any = torch.ops.aten._embedding_bag_forward_only.default


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def geometry_of(tensor: Tensor) -> Geometry:
    return Geometry((*tensor.shape,), tensor.stride(), int(tensor.storage_offset()))


class Hollow(Tensor):
    """A tensor with no memory, which plain autograd cannot differentiate."""


class Lowering(TorchFunctionMode):
    """A mode under which hollow tensors are about."""

    def admit(self, what: str, given: Any, is_followable: bool) -> Any:
        """Return the arguments for code that shows no Python calls, and at best its operators."""
        raise NotImplementedError


def is_hollow(tensor: Tensor) -> bool:
    return isinstance(tensor, Hollow)


def under_way() -> list[Any]:
    """Return the lowerings around this call, the outermost first."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return [mode for mode in modes if isinstance(mode, Lowering)]


def is_under_way() -> bool:
    return bool(under_way())


def admitted(what: str, given: Any, is_followable: bool) -> Any:
    if _C._is_torch_function_mode_enabled():
        for mode in reversed(under_way()):
            given = mode.admit(what, given, is_followable)
    return given


def hollow(kind: type[_Hollow], geometry: Geometry, like: Tensor) -> _Hollow:
    """Return a tensor with no memory, and the dtype and device of `like`."""
    make: Callable[..., _Hollow] = Tensor._make_wrapper_subclass
    with _C.DisableTorchFunction():
        return make(kind, *geometry, dtype=like.dtype, device=like.device)


def reshape_hollow(tensor: Tensor, geometry: Geometry) -> None:
    with _C._DisableTorchDispatch():
        tensor.as_strided_(*geometry)


def geometry_after(view: Any, base: Geometry, own: Geometry, args: Any, kwargs: Any) -> Any:
    """Return the geometry, or a list of them, that a view operator gives a tensor inside `base`."""
    try:  # As bytes, since 1 and True are equal keys, and a list is no key.
        literals = marshal.dumps((args, kwargs), 2)
    except ValueError:
        return _geometry_after(view, base, own, args, kwargs)
    return _remembered_geometry(view, base, own, literals)


@functools.lru_cache(maxsize=4096)
def _remembered_geometry(view: Any, base: Geometry, own: Geometry, literals: bytes) -> Any:
    return _geometry_after(view, base, own, *marshal.loads(literals))


def _geometry_after(view: Any, base: Geometry, own: Geometry, args: Any, kwargs: Any) -> Any:
    with unseen():
        found = view(torch.empty(base.shape, device="meta").as_strided(*own), *args, **kwargs)
        return geometry_of(found) if isinstance(found, Tensor) else [*map(geometry_of, found)]


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Within this block, no transform and no mode acts."""
    with _C.DisableTorchFunction(), _C._DisableFuncTorch(), _C._DisableTorchDispatch():
        yield


def memory_of(tensor: Tensor) -> Hashable:
    """Return a key that tensors share if they may share elements."""
    *_, plain = transforms.layers(tensor)
    with _C.DisableTorchFunction():
        return plain.untyped_storage()._cdata if plain.layout == torch.strided else id(plain)


def are_operators_observed() -> bool:
    return bool(_C._len_torch_dispatch_stack() or _C._is_tracing())


def uncompiled(function: _Function) -> _Function:
    """Make `function` a graph break. Programs that never compile do not import Dynamo."""
    disabled = _compile._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_loaded = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (disabled if is_loaded else function)(*args, **kwargs)

    return call  # type: ignore[return-value]


class Surroundings:
    """The transforms and dispatch keys at one moment."""

    def __init__(self) -> None:
        self._level, self._dual_level = transforms.current_level(), forward_ad._current_level
        self._layers: list[Any] = []
        self._included = _C._dispatch_tls_local_include_set()
        with _C._DisableAutocast():
            self._excluded = _C._dispatch_tls_local_exclude_set()
        self.is_plain = not self._level and self._dual_level < 0

    def are_current(self) -> bool:
        return (transforms.current_level(), forward_ad._current_level) == (
            self._level,
            self._dual_level,
        )

    def has_inner_dual_level(self) -> bool:
        """Whether plain tensors may have gained tangents since."""
        return transforms.current_level() == self._level and not self.are_current()

    def can_be_regained(self) -> bool:
        """A level of `torch.func` cannot be put below another."""
        return not self._level or transforms.current_level() == self._level

    def deepen(self) -> None:
        """Count the transforms that have begun since as part of that moment."""
        self._level = transforms.current_level()

    @contextlib.contextmanager
    def regained(self) -> Iterator[None]:
        """Within this block, autograd records as at that moment. Its transforms must be on."""
        with (
            contextlib.nullcontext() if self._level else self.outside_inner_transforms(),
            _C._InferenceMode(False),
            _C._ForceDispatchKeyGuard(self._included, self._excluded),
            _C._EnableTorchFunction(),
            torch.enable_grad(),
        ):
            yield

    def _pop(self) -> None:
        while self._level and _C._functorch.peek_interpreter_stack() is not None:
            self._layers.append(_C._functorch.pop_dynamic_layer_stack())

    def _push(self) -> None:
        while self._layers:
            _C._functorch.push_dynamic_layer_stack(self._layers.pop())

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Within this block, a hollow tensor meets composite operators too. Autocast still acts."""
        self._pop()
        try:
            with _C.DisableTorchFunction(), _C._AutoDispatchBelowADInplaceOrView():
                yield
        finally:
            self._push()

    @contextlib.contextmanager
    def brought_back(self, is_recording: bool) -> Iterator[None]:
        """Within this block, code runs as at that moment, but with no autocast."""
        was_recording = torch.is_grad_enabled()
        with _C._ForceDispatchKeyGuard(self._included, self._excluded), _C._EnableTorchFunction():
            self._push()
            _C._set_grad_enabled(is_recording)
            try:
                yield
            finally:
                _C._set_grad_enabled(was_recording)
                self._pop()

    @contextlib.contextmanager
    def restored(self, is_recording: bool) -> Iterator[None]:
        """Within this block, code runs as at a plain moment, whatever has begun since."""
        with (
            self.outside_inner_transforms(),
            _C._InferenceMode(False),
            self.brought_back(is_recording),
            _C.DisableTorchFunction(),
            _C._DisableTorchDispatch(),
        ):
            yield

    @contextlib.contextmanager
    def outside_inner_transforms(self) -> Iterator[None]:
        """Set aside the transforms that began since a plain moment."""
        layers = []
        while _C._functorch.peek_interpreter_stack() is not None:
            layers.append(_C._functorch.pop_dynamic_layer_stack())
        try:
            with _C.DisableTorchFunction():
                yield
        finally:
            for layer in reversed(layers):
                _C._functorch.push_dynamic_layer_stack(layer)


class Schema(NamedTuple):
    name: str  # Such as "add_".
    overload: str
    arguments: tuple[str, ...]
    defaults: tuple[Any, ...]
    written: tuple[str, ...]
    is_view: bool
    is_composite: bool


@functools.cache
def schema_of(operator: Any) -> Schema:
    arguments, name = operator._schema.arguments, operator._schema.name
    return Schema(
        name.removeprefix("aten::"),
        operator._overloadname,
        (*(each.name for each in arguments),),
        (*(each.default_value for each in arguments),),
        (*(each.name for each in arguments if each.is_write),),
        operator.is_view or name in ("aten::_unsafe_view", "aten::unsafe_split"),
        _C._dispatch_has_kernel(operator.name())
        and _C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"),
    )


def decompose(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run a composite operator's own code."""
    return operator._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
