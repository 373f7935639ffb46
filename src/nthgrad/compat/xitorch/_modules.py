"""xitorch's ways to declare and swap a callable's tensors. nthgrad's solvers find them unaided."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nthgrad._core.lazy import cached_property
from nthgrad._core.pickling import pickled_part
from nthgrad._implicit.closure import Closure
from nthgrad.compat.xitorch._paths import assign, look_up, named_tensors, repeated_like, unique
from nthgrad.compat.xitorch.debug.modes import is_debug_enabled


class GetSetParamsError(Exception):
    """A method changes its object's tensors."""


class EditableModule:
    """A class that can list, and replace, the tensors that each of its methods uses."""

    def getparamnames(self, methodname: str, prefix: str = "") -> list[str]:
        raise NotImplementedError(f"{type(self).__name__} does not define getparamnames.")

    def cached_getparamnames(self, methodname: str, refresh: bool = False) -> list[str]:
        cache: dict[str, list[str]] = vars(self).setdefault("_paramnames_", {})
        if refresh or methodname not in cache:
            cache[methodname] = self.getparamnames(methodname)
        return cache[methodname]

    def getparams(self, methodname: str) -> list[Tensor]:
        """Return the tensors that `getparamnames` lists."""
        return [look_up(self, name) for name in self.cached_getparamnames(methodname)]

    def setparams(self, methodname: str, *params: Tensor) -> int:
        """Replace those tensors by the first of `params`. Returns how many were given."""
        for name, tensor in zip(self.cached_getparamnames(methodname), params, strict=False):
            assign(self, name, tensor)
        return len(params)

    def getuniqueparams(self, methodname: str, onlyleaves: bool = False) -> list[Tensor]:
        tensors = self.getparams(methodname)
        distinct = [tensors[place] for place in dict.fromkeys(self._first_places(methodname))]
        return [tensor for tensor in distinct if tensor.is_leaf or not onlyleaves]

    def setuniqueparams(self, methodname: str, *uniqueparams: Tensor) -> int:
        places = self._first_places(methodname)
        if len(uniqueparams) != len(set(places)):
            raise RuntimeError(
                f"setuniqueparams: expected {len(set(places))} tensors, got {len(uniqueparams)}."
            )
        new = dict(zip(dict.fromkeys(places), uniqueparams, strict=True))
        return self.setparams(methodname, *(new[place] for place in places))

    def assertparams(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Warn if `getparamnames` lists other tensors than this call of `method` uses."""
        if getattr(method, "__self__", None) is not self:
            raise RuntimeError(f"assertparams: method must be bound to this object, got {method}.")
        owner = f"{type(self).__name__}.{method.__name__}"
        before = {name: tensor.detach().clone() for name, tensor in named_tensors(self)}
        closure = Closure("assertparams", functools.partial(method, *args, **kwargs))
        closure.observe()
        after = {name: tensor.detach() for name, tensor in named_tensors(self)}
        try:
            torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
        except AssertionError as error:
            raise GetSetParamsError(f"{owner} changes its object's tensors. {error}") from None
        names = {id(tensor): name for name, tensor in named_tensors(self)}
        used = {id(tensor) for tensor in closure.tensors} & names.keys()
        listed = {id(look_up(self, name)): name for name in self.getparamnames(method.__name__)}
        for problem, found in (
            ("does not include", [names[key] for key in used - listed.keys()]),
            ("has excess parameters", [listed[key] for key in listed.keys() - used]),
        ):
            if found:
                listing = ", ".join(sorted(found))
                warnings.warn(f"getparamnames for {owner} {problem}: {listing}", stacklevel=2)

    def _first_places(self, methodname: str) -> list[int]:
        """Say where each tensor first occurs. It is kept, so that equal stand-ins stay apart."""
        cache: dict[str, list[int]] = vars(self).setdefault("_first_places_", {})
        if methodname not in cache:
            first: dict[int, int] = {}
            tensors = self.getparams(methodname)
            cache[methodname] = [first.setdefault(id(t), i) for i, t in enumerate(tensors)]
        return cache[methodname]


def check_in_debug_mode(fcn: Callable[..., Any], *arguments: Any) -> None:
    if is_debug_enabled() and isinstance(owner := getattr(fcn, "__self__", None), EditableModule):
        owner.assertparams(fcn, *arguments)


@pickled_part
class PureFunction:
    """A callable, with access to the tensors of the objects behind `sources`."""

    def __init__(self, function: Callable[..., Any], sources: Sequence[Callable[..., Any]]) -> None:
        self._function, self._sources = function, sources
        self._earlier: list[list[Tensor]] = []
        self._may_change = True

    def __call__(self, *params: Any) -> Any:
        return self._function(*params)

    def objparams(self) -> list[Tensor]:
        return unique(self._tensors())

    def set_objparams(self, objparams: Sequence[Tensor]) -> None:
        tensors = self._tensors()
        self._assign(repeated_like("set_objparams", tensors, objparams))
        self._earlier.append(tensors)

    def restore_objparams(self) -> None:
        self._assign(self._earlier.pop())

    @contextmanager
    def useobjparams(self, objparams: Sequence[Tensor]) -> Iterator[None]:
        if not self._may_change:
            raise RuntimeError("useobjparams: called inside disable_state_change.")
        self.set_objparams(objparams)
        try:
            yield
        finally:
            self.restore_objparams()

    @contextmanager
    def disable_state_change(self) -> Iterator[None]:
        previous, self._may_change = self._may_change, False
        try:
            yield
        finally:
            self._may_change = previous

    @cached_property
    def places(self) -> list[tuple[object, str]]:
        """Each tensor's owner, and its name there."""
        places: list[tuple[object, str]] = []
        for source in self._sources:
            owner: Any = getattr(source, "__self__", source)
            if isinstance(source, PureFunction):
                places += source.places
            elif _declares_tensors(owner):
                method = "__call__" if owner is source else source.__name__
                places += [(owner, name) for name in owner.cached_getparamnames(method)]
            elif isinstance(owner, nn.Module):
                places += [(owner, n) for n, _ in owner.named_parameters(remove_duplicate=False)]
        return places

    def _tensors(self) -> list[Tensor]:
        return [look_up(owner, name) for owner, name in self.places]

    def _assign(self, tensors: Sequence[Tensor]) -> None:
        for (owner, name), tensor in zip(self.places, tensors, strict=True):
            assign(owner, name, tensor)


def _declares_tensors(owner: Any) -> Any:
    return isinstance(owner, EditableModule) and (
        type(owner).getparamnames is not EditableModule.getparamnames
    )


def get_pure_function(fcn: Callable[..., Any]) -> PureFunction:
    """Wrap `fcn`, so that `objparams` and `useobjparams` reach its object's tensors."""
    if not callable(fcn):
        raise RuntimeError(f"get_pure_function: fcn must be callable, got {type(fcn).__name__}.")
    return fcn if isinstance(fcn, PureFunction) else PureFunction(fcn, [fcn])


def make_sibling(*pfuncs: Callable[..., Any]) -> Callable[[Callable[..., Any]], PureFunction]:
    """Decorate a function that uses the tensors of the objects behind `pfuncs`."""
    if not pfuncs:
        raise TypeError("make_sibling: needs 1 or more functions, got none.")
    return lambda fcn: PureFunction(fcn, pfuncs)
