"""Watching one call of a user's function: which tensors it takes from outside, and replacing them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._implicit.calculus import alias

_STARTS_TRACKING = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_COPIES = (Tensor.clone, torch.clone)


class CallsAutograd(Exception):
    """The function differentiates something, so it must run with its inputs tracked."""


class Use(NamedTuple):
    """The first use of a tensor that no visible operation of this call made."""

    tensor: Tensor
    operation: str


class Watch(TorchFunctionMode):
    """Lists outside tensors by first use. `choose(position, use)` gives each one's stand-in."""

    def __init__(
        self, given: Iterable[Tensor], choose: Callable[[int, Use], Tensor], tracked: bool | None
    ) -> None:
        """`tracked` says whether autograd follows the inputs; None, that nobody knows the need."""
        super().__init__()
        self.uses: list[Use] = []
        self.numbers: list[complex] = []  # The Python numbers that operations were given.
        self._choose = choose
        self._tracked = tracked
        # Holding each tensor keeps its id unique.
        self._seen = {id(tensor): (tensor, tensor) for tensor in given}
        self._detached_from: dict[int, Tensor] = {}

    def made(self, tensor: Tensor) -> bool:
        return id(tensor) in self._seen and all(use.tensor is not tensor for use in self.uses)

    def stand_in(self, value: Any, operation: Any = None) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._seen:
                use = Use(value, getattr(operation, "__name__", ""))
                self._seen[id(value)] = (value, self._choose(len(self.uses), use))
                self.uses.append(use)
            return self._seen[id(value)][1]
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
        replaced = self.stand_in(args, func)
        kwargs = self.stand_in(kwargs, func) if kwargs else {}
        if func is torch.autograd.grad or func in _STARTS_TRACKING:
            if self._tracked is None:
                raise CallsAutograd
            if func is torch.autograd.grad:
                kwargs |= {"create_graph": True, "retain_graph": True}
            elif all((*args[1:], *kwargs.values())) and self._keep_tracking(args[0], replaced[0]):
                return self._note(self._seen[id(args[0])][1])
        elif func is Tensor.backward or func is torch.autograd.backward:
            raise RuntimeError(
                "nthgrad: a function given to a solver must not call backward(), whose results "
                "cannot be differentiated. Use torch.autograd.grad or torch.func.grad."
            )
        result = self._note(func(*replaced, **kwargs))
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
                self._seen[id(written)] = (written, alias(source))
            return True
        return tensor.requires_grad

    def _note(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            self._seen.setdefault(id(result), (result, result))
        elif isinstance(result, (tuple, list)):
            for item in result:
                self._note(item)
        return result
