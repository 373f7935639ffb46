"""Diverting calls of PyTorch's Python functions, also for callers that bound them earlier.

After `swish = Swish.apply` or `from torch.utils.checkpoint import checkpoint`, replacing an
attribute comes too late. So the function itself gets new code. Nothing is ever put back.
"""

import contextlib
import ctypes
import functools
import gc
import importlib.abc
import importlib.machinery
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _compile

Handler = Callable[..., Any]  # Gets the original function, and then the call's arguments.
Condition = Callable[..., bool]

LAPLACE_DIVERGENCE = torch.distributions.kl._kl_laplace_laplace


def _uncompiled(handle: Handler) -> Callable[[], Handler]:
    """Keep Dynamo out of `handle`, without importing it."""
    disabled: Handler = _compile._disable_dynamo(handle)

    def choose() -> Handler:
        return disabled if "torch._dynamo" in sys.modules else handle

    return choose


def _never_compile(function: Any) -> None:
    """Dynamo leaves PyTorch's own frames alone, and must do the same with their stand-ins."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))


def _detour_code(has_cell: bool) -> types.CodeType:
    """New code must have as many closure cells as the old: one for `super()`, or none."""

    def detour(*args: Any, _diversion: Any, **kwargs: Any) -> Any:
        original, is_compiling, applies, choose = _diversion
        if not is_compiling() and applies():
            return choose()(original, *args, **kwargs)
        return original(*args, **kwargs)

    def detour_with_cell(*args: Any, _diversion: Any, **kwargs: Any) -> Any:
        original, is_compiling, applies, choose = _diversion
        if not is_compiling() and applies():
            return choose()(original, *args, **kwargs)
        return original(*args, **kwargs)
        return has_cell

    return (detour_with_cell if has_cell else detour).__code__


def divert(function: Any, handle: Handler, applies: Condition, is_compilable: bool = False) -> None:
    """While `applies()`, have `handle(original, *args, **kwargs)` get each call of `function`."""
    old = function.__code__
    original = types.FunctionType(
        old, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    diversion = original, torch.compiler.is_dynamo_compiling, applies, _uncompiled(handle)
    function.__signature__ = inspect.signature(function)
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_diversion": diversion}
    function.__code__ = _detour_code(bool(old.co_freevars)).replace(co_name=old.co_name)
    if not is_compilable:
        _never_compile(function)


def divert_method(owner: Any, name: str, handle: Handler, applies: Condition) -> None:
    """Do as `divert` does for a method that is looked up at each call, and may be compiled code.

    Here `applies` gets the instance.
    """
    original, choose = getattr(owner, name), _uncompiled(handle)

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if applies(self):
            return choose()(original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    _never_compile(method)
    setattr(owner, name, method)


def divert_apply(handle: Handler, applies: Condition) -> None:
    """Divert `apply` of every `autograd.Function`. The class comes first among the arguments."""
    method = vars(torch.autograd.Function)["apply"]
    if isinstance(method, classmethod):
        divert(method.__func__, handle, applies)
        return

    # Since PyTorch 2.14 it is compiled code, so what was bound to it has to be found.
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(None, cls)(*args, **kwargs)

    _never_compile(apply)
    divert(apply, handle, applies)
    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment,method-assign]
    was_frozen = gc.get_freeze_count()  # A search does not see frozen objects.
    gc.unfreeze()
    _rebind_applies()
    if was_frozen:
        gc.freeze()


def _rebind_applies() -> None:
    stale: list[Any] = [
        each
        for each in gc.get_objects()
        if type(each) is types.BuiltinMethodType
        and each.__name__ == "apply"
        and isinstance(each.__self__, type)
        and issubclass(each.__self__, torch.autograd.Function)
        and not each.__self__.__module__.startswith("nthgrad.")
    ]
    apply = vars(torch.autograd.Function)["apply"]
    fresh = {id(each): apply.__get__(None, each.__self__) for each in stale}
    replaced: list[object] = []  # Keeping these alive keeps their ids unique.
    while stale:
        replaced.append(stale)
        holders = [holder for holder in gc.get_referrers(*stale) if holder is not stale]
        # A class caches its attributes, so it must be told of a change in its dictionary.
        dictionaries = [holder for holder in holders if type(holder) is dict]
        for holder in [*(gc.get_referrers(*dictionaries) if dictionaries else ()), *holders]:
            _replace_in(holder, fresh)
        stale = [holder for holder in holders if isinstance(holder, tuple)]  # These are made anew.
        for old in stale:
            fresh[id(old)] = tuple.__new__(type(old), [fresh.get(id(item), item) for item in old])
    for frame in sys._current_frames().values():
        for running, _ in traceback.walk_stack(frame):
            variables = running.f_locals
            if names := [name for name, value in variables.items() if id(value) in fresh]:
                variables.update({name: fresh[id(variables[name])] for name in names})
                if sys.version_info < (3, 13):  # Until then, the variables are a copy.
                    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(running), 0)


def _replace_in(holder: Any, fresh: dict[int, Any]) -> None:
    def renewed(values: Sequence[Any]) -> tuple[Any, ...]:
        return (*(fresh.get(id(value), value) for value in values),)

    kind = type(holder)
    if issubclass(kind, dict | list):
        for key, value in [*(holder.items() if issubclass(kind, dict) else enumerate(holder))]:
            if id(value) in fresh:
                holder[key] = fresh[id(value)]
    elif kind is types.CellType:
        (holder.cell_contents,) = renewed([holder.cell_contents])
    elif kind is types.FunctionType:
        (holder.__defaults__,) = renewed([holder.__defaults__])
    elif kind is functools.partial:
        holder.__setstate__((*renewed([holder.func, holder.args]), holder.keywords, vars(holder)))
    elif kind is staticmethod:
        holder.__init__(*renewed([holder.__func__]))
    elif issubclass(kind, type):
        for name, value in [*vars(holder).items()]:
            if id(value) in fresh:
                setattr(holder, name, fresh[id(value)])
    elif kind.__dictoffset__:
        with contextlib.suppress(AttributeError):
            _replace_in(object.__getattribute__(holder, "__dict__"), fresh)


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[types.ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == self._name and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: types.ModuleType) -> None:
            execute(module)
            self._action(module)

        spec.loader.exec_module = execute_and_act
        return spec


def once_imported(name: str, action: Callable[[Any], None]) -> None:
    """Act on a module now, or when it is imported. Some of PyTorch's take seconds to import."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))
