"""Watching one call of a user's function, to find and replace the tensors from outside it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._catalogue import sparse
from nthgrad._core.private import transforms
from nthgrad._implicit import operations
from nthgrad._implicit.calculus import alias
from nthgrad._implicit.trace import Trace

_STARTS_TRACKING = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_COPIES = (Tensor.clone, torch.clone)


class CallsAutograd(Exception):
    """The function differentiates something, so it must run with its inputs tracked."""


class Use(NamedTuple):
    """A use of a tensor that was neither given to this call nor made by its operations."""

    tensor: Tensor
    operation: str
    position: int  # How many such uses came before.


class Hooks(NamedTuple):
    """What the owner of a watched call wants done during it."""

    choose: Callable[[Use], Tensor]  # Returns the tensor to use instead: its stand-in.
    trace: Trace | None = None
    before_write: Callable[[Tensor], None] = lambda _: None
    mode: TorchFunctionMode | None = None  # Sees each operation next, with the stand-ins.


def name_of(operation: Any) -> str:
    name = getattr(operation, "__name__", "")
    return getattr(operation.__self__, "__name__", "") if name == "__get__" else name


def written_by(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that an operation overwrites, going by PyTorch's naming rules."""
    targets = kwargs.get("out")
    if kwargs.get("inplace") or _works_in_place(name):
        targets = args[0] if args else None
    if targets is None:
        return []
    return [t for t in transforms.flatten(targets)[0] if isinstance(t, Tensor)]


@functools.cache
def _works_in_place(name: str) -> bool:
    if name.endswith("__"):  # `__iand__` is the in-place form of `__and__`.
        return name == "__setitem__" or (name[2] == "i" and hasattr(Tensor, "__" + name[3:]))
    return name.endswith("_") and name != "requires_grad_"


class Watch(TorchFunctionMode):
    """Sees each PyTorch operation of a call, and hands it stand-ins for the outside tensors."""

    def __init__(self, given: Sequence[Tensor], hooks: Hooks, is_tracked: bool) -> None:
        """`is_tracked` says whether autograd follows the tensors `given` to the function."""
        super().__init__()
        self.has_intervened = False  # Whether the function would behave otherwise unwatched.
        self.has_exported = False  # Whether values went where autograd cannot follow.
        self.generators: set[torch.Generator] = set()  # Those that operations were given.
        self._saving = transforms.saving_hooks()
        self._positions = itertools.count()
        self._hooks, self._is_tracked = hooks, is_tracked
        # These hold the tensors, which keeps their ids unique.
        self._made = {id(tensor): (tensor, tensor) for tensor in given}
        self._outside: dict[int, Tensor] = {}  # The stand-ins, by their own ids.
        self._detached_from: dict[int, Tensor] = {}
        if hooks.trace:
            hooks.trace.begin(given)

    def made(self, tensor: Tensor) -> bool:
        return id(tensor) in self._made

    def stand_in(self, value: Any, operation: str = "") -> Any:
        if isinstance(value, Tensor):
            if id(value) in self._made:
                return self._made[id(value)][1]
            chosen = self._hooks.choose(Use(value, operation, next(self._positions)))
            self._outside[id(chosen)] = chosen
            return chosen
        kind = type(value)
        if kind is tuple or kind is list:
            return kind([self.stand_in(item, operation) for item in value])
        if kind is dict:
            return {key: self.stand_in(item, operation) for key, item in value.items()}
        if kind is slice:
            return slice(*self.stand_in((value.start, value.stop, value.step), operation))
        if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
            return self.stand_in(tuple(value), operation)
        return value

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = name_of(func)
        replaced = self.stand_in(args, name)
        kwargs = self.stand_in(kwargs, name) if kwargs else {}
        if kwargs.get("generator") is not None:
            self.generators.add(kwargs["generator"])
        if func is torch.autograd.grad or func in _STARTS_TRACKING:
            if not self._is_tracked:
                raise CallsAutograd
            if func is torch.autograd.grad:
                kwargs |= {"create_graph": True, "retain_graph": True}
            elif all((*args[1:], *kwargs.values())) and self._keep_tracking(args[0], replaced[0]):
                return self._finish(name, replaced[0], self.stand_in(args[0], name), [])
        elif func is Tensor.backward or func is torch.autograd.backward:
            raise RuntimeError(
                "nthgrad: a function given to a solver must not call backward(), whose results "
                "cannot be differentiated. Use torch.autograd.grad or torch.func.grad."
            )
        for tensor in (written := written_by(name, replaced, kwargs)):
            self._hooks.before_write(tensor)
        self.has_exported = self.has_exported or operations.exports_values(name, replaced)
        if transforms.saving_hooks() == self._saving:
            is_traced = self._hooks.trace is not None
            result = (
                operations.run(func, name, replaced, kwargs)
                if is_traced
                else func(*replaced, **kwargs)
            )
        else:  # `checkpoint` would run the function again later, with no stand-ins.
            self.has_intervened = True
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                result = func(*replaced, **kwargs)
        if id(result) in self._outside and not written and func not in _STARTS_TRACKING:
            with torch.enable_grad():  # `to` and `contiguous` can return their input itself.
                result = alias(result)
        if name.startswith("sparse_") and isinstance(result, Tensor):
            sparse.protect(result)
            self.has_intervened = True
        if self._is_tracked and replaced:
            if func in _DETACHES:
                self._detached_from[id(result)] = replaced[0]
            elif func in _COPIES and id(replaced[0]) in self._detached_from:
                self._detached_from[id(result)] = self._detached_from[id(replaced[0])]
        return self._finish(name, (replaced, kwargs) if kwargs else replaced, result, written)

    def _finish(self, name: str, arguments: Any, result: Any, written: list[Tensor]) -> Any:
        self._note(result)
        if self._hooks.trace:
            self._hooks.trace.add(name, arguments, result, written)
        return result

    def _keep_tracking(self, written: Tensor, tensor: Tensor) -> bool:
        """Read `x.detach().requires_grad_()` as x: the function's value still depends on it."""
        source = self._detached_from.get(id(tensor))
        if source is not None and source.requires_grad:
            with torch.enable_grad():
                self._made[id(written)] = (written, alias(source))
            return True
        return tensor.requires_grad

    def _note(self, result: Any) -> None:
        if isinstance(result, Tensor):
            if id(result) not in self._outside:
                self._made.setdefault(id(result), (result, result))
        elif isinstance(result, (tuple, list)):
            for item in result:
                self._note(item)
