"""Watching one call of a user's function, to find and replace the tensors from outside it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._core import transforms
from nthgrad._implicit.calculus import alias

_STARTS_TRACKING = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_COPIES = (Tensor.clone, torch.clone)
# Questions about a tensor, which code asks more or less often depending on the autograd mode.
_QUESTIONS = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device", "layout"),
    *("requires_grad", "grad_fn", "is_complex", "is_floating_point"),
}
# Operations through which a tensor's values can steer Python.
_READS = {
    *("__bool__", "__int__", "__index__", "__float__", "__complex__", "__contains__", "__array__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *("nonzero", "argwhere", "masked_select", "unique"),
}


class CallsAutograd(Exception):
    """The function differentiates something, so it must run with its inputs tracked."""


class Use(NamedTuple):
    """A use of a tensor that no visible operation of this call made."""

    tensor: Tensor
    operation: str


class Watch(TorchFunctionMode):
    """Lists the uses of outside tensors. `choose(position, use)` gives each one's stand-in."""

    def __init__(
        self, given: Iterable[Tensor], choose: Callable[[int, Use], Tensor], tracked: bool | None
    ) -> None:
        """`tracked` says whether autograd follows the inputs; None, that nobody knows the need."""
        super().__init__()
        self.uses: list[Use] = []
        self.numbers: list[complex] = []  # The Python numbers that operations were given.
        self.reads_values = False
        self._choose = choose
        self._tracked = tracked
        self._level = transforms.current_level()
        # These hold the tensors, which keeps their ids unique.
        self._made = {id(tensor): (tensor, tensor) for tensor in given}
        self._outside: dict[int, Tensor] = {}  # The latest stand-ins.
        self.buried: dict[int, Tensor] = {}  # Outside tensors in an inner transform's wrappers.
        self._detached_from: dict[int, Tensor] = {}

    def made(self, tensor: Tensor) -> bool:
        return id(tensor) in self._made

    def _tensor_stand_in(self, tensor: Tensor, operation: Any) -> Tensor:
        if id(tensor) in self._made:
            return self._made[id(tensor)][1]
        name = getattr(operation, "__name__", "")
        name = getattr(operation.__self__, "__name__", "") if name == "__get__" else name
        if name not in _QUESTIONS or id(tensor) not in self._outside:
            use = Use(tensor, name)
            self._outside[id(tensor)] = self._choose(len(self.uses), use)
            self.uses.append(use)
            core = transforms.unwrapped_to(tensor, self._level)
            if core is not tensor and transforms.is_wrapped(core) and not self.made(core):
                self.buried[id(core)] = core
        return self._outside[id(tensor)]

    def stand_in(self, value: Any, operation: Any = None) -> Any:
        if isinstance(value, Tensor):
            return self._tensor_stand_in(value, operation)
        kind = type(value)
        if kind is tuple or kind is list:
            return kind([self.stand_in(item, operation) for item in value])
        if kind is dict:
            return {key: self.stand_in(item, operation) for key, item in value.items()}
        if kind is slice:
            return slice(*self.stand_in((value.start, value.stop, value.step), operation))
        if isinstance(value, (int, float, complex)):
            if kind is not bool and value == value:
                self.numbers.append(value)
        elif isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
            return self.stand_in(tuple(value), operation)
        return value

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.reads_values |= getattr(func, "__name__", "") in _READS
        replaced = self.stand_in(args, func)
        kwargs = self.stand_in(kwargs, func) if kwargs else {}
        if func is torch.autograd.grad or func in _STARTS_TRACKING:
            if self._tracked is None:
                raise CallsAutograd
            if func is torch.autograd.grad:
                kwargs |= {"create_graph": True, "retain_graph": True}
            elif all((*args[1:], *kwargs.values())) and self._keep_tracking(args[0], replaced[0]):
                return self._note(self.stand_in(args[0], func))
        elif func is Tensor.backward or func is torch.autograd.backward:
            raise RuntimeError(
                "nthgrad: a function given to a solver must not call backward(), whose results "
                "cannot be differentiated. Use torch.autograd.grad or torch.func.grad."
            )
        result = func(*replaced, **kwargs)
        if id(result) in self._outside and not func.__name__.endswith("_"):
            with torch.enable_grad():  # `to` and `contiguous` return their input, or its stand-in.
                result = alias(result)
        self._note(result)
        if self._tracked and replaced:
            if func in _DETACHES:
                self._detached_from[id(result)] = replaced[0]
            elif func in _COPIES and id(replaced[0]) in self._detached_from:
                self._detached_from[id(result)] = self._detached_from[id(replaced[0])]
        return result

    def _keep_tracking(self, written: Tensor, tensor: Tensor) -> bool:
        """Read `x.detach().requires_grad_()` as x: the function's value still depends on it."""
        source = self._detached_from.get(id(tensor))
        if source is not None and source.requires_grad:
            with torch.enable_grad():
                self._made[id(written)] = (written, alias(source))
            return True
        return tensor.requires_grad

    def _note(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            if id(result) not in self._outside:
                self._made.setdefault(id(result), (result, result))
        elif isinstance(result, (tuple, list)):
            for item in result:
                self._note(item)
        return result
