"""xitorch's ways to declare a callable's tensors. nthgrad's solvers find them unaided."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from nthgrad._implicit.closure import Closure

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DEPTH = 20


def get_pure_function(fcn: _Function) -> _Function:
    return fcn


def make_sibling(*pfuncs: Callable[..., Any]) -> Callable[[_Function], _Function]:
    return get_pure_function


def _named_tensors(value: object, name: str, seen: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    """Yield the floating-point tensors in `value`, named as `getparamnames` names them."""
    children: list[tuple[str, object]] = []
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.is_complex():
            yield name, value
    elif isinstance(value, nn.Module):
        members = (*value.named_parameters(), *value.named_buffers(), *vars(value).items())
        children = [(f"{name}.{key}", item) for key, item in members if isinstance(item, Tensor)]
    elif isinstance(value, dict):
        children = [(f"{name}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, (list, tuple)):
        children = [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    elif (hasattr(value, "__dict__") and not callable(value)) or isinstance(value, EditableModule):
        children = [(f"{name}.{key}", item) for key, item in vars(value).items()]
    if id(value) not in seen and len(seen) < _DEPTH:
        for child_name, child in children:
            yield from _named_tensors(child, child_name, (*seen, id(value)))


def named_tensors(owner: object) -> list[tuple[str, Tensor]]:
    return [(name[1:], tensor) for name, tensor in _named_tensors(owner, "", ())]


class EditableModule:
    """A class that can list the tensors that each of its methods uses."""

    def getparamnames(self, methodname: str, prefix: str = "") -> list[str]:
        raise NotImplementedError(f"{type(self).__name__} does not define getparamnames.")

    def getparams(self, methodname: str) -> list[Tensor]:
        """Return the tensors that `getparamnames` lists."""
        return [self._look_up(name) for name in self.getparamnames(methodname)]

    def getuniqueparams(self, methodname: str, onlyleaves: bool = False) -> list[Tensor]:
        unique = {id(tensor): tensor for tensor in self.getparams(methodname)}
        return [tensor for tensor in unique.values() if tensor.is_leaf or not onlyleaves]

    def assertparams(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Warn if `getparamnames` lists other tensors than this call of `method` uses."""
        if getattr(method, "__self__", None) is not self:
            raise RuntimeError(f"assertparams: method must be bound to this object, got {method}.")
        closure = Closure("assertparams", functools.partial(method, *args, **kwargs))
        closure.observe()
        names = {id(tensor): name for name, tensor in named_tensors(self)}
        used = {id(tensor) for tensor in closure.tensors} & names.keys()
        listed = {id(self._look_up(name)): name for name in self.getparamnames(method.__name__)}
        for problem, found in (
            ("does not include", [names[key] for key in used - listed.keys()]),
            ("has excess parameters", [listed[key] for key in listed.keys() - used]),
        ):
            if found:
                owner = f"{type(self).__name__}.{method.__name__}"
                listing = ", ".join(sorted(found))
                warnings.warn(f"getparamnames for {owner} {problem}: {listing}", stacklevel=2)

    def _look_up(self, name: str) -> Any:
        value: Any = self
        for key, attribute in re.findall(r"\[([^\]]+)\]|([^.\[]+)", name):
            if attribute:
                value = getattr(value, attribute)
            else:
                value = value[key[1:-1] if key[0] in "'\"" else int(key)]
        return value
