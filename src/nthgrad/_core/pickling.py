"""The names under which our functions and classes are pickled. None depends on our folders."""

import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeVar

_Definition = TypeVar("_Definition")

# Holds what is private, but lies inside objects that users save.
parts = sys.modules["nthgrad._parts"] = ModuleType("nthgrad._parts")


def pickled_part(definition: _Definition) -> _Definition:
    """Mark a private function or class that ends up in pickles. Its name must then never change."""
    _rename(definition, parts)
    return definition


def use_public_names(package: str) -> None:
    """Give everything that `package` and its modules export the name of a module that does so."""
    # An adapter also exports some of our own names, so adapters come last.
    modules = _public_modules(sys.modules[package])
    for module in sorted(modules, key=lambda m: ".compat." in m.__name__):
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if getattr(value, "__qualname__", None) == name and _is_private(value.__module__):
                _rename(value, module)


def _public_modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for name in getattr(module, "__all__", ()):
        if isinstance(member := getattr(module, name), ModuleType):
            yield from _public_modules(member)


def _is_private(module: str) -> bool:
    return module.startswith("nthgrad.") and "._" in module


def _rename(definition: Any, module: ModuleType) -> None:
    if vars(module).setdefault(definition.__name__, definition) is not definition:
        raise RuntimeError(f"{module.__name__} has another {definition.__name__} already.")
    home = definition.__module__
    name = _ModuleName(module.__name__, home)
    if inspect.isclass(definition):
        for member in vars(definition).values():
            method = getattr(member, "__func__", member)
            if isinstance(method, FunctionType) and method.__module__ == home:
                method.__module__ = name
    line = vars(definition).get("__firstlineno__")  # Python 3.13 drops it with `__module__`.
    # pytest-xdist sends a warning's module to another process, and takes only plain strings.
    is_warning = inspect.isclass(definition) and issubclass(definition, Warning)
    definition.__module__ = module.__name__ if is_warning else name
    if line is not None:
        definition.__firstlineno__ = line


class _ModuleName(str):
    """Reads as a public module's name, but as a key of `sys.modules` finds the defining module.

    `pickle` writes the text of `__module__`. `inspect.getsource` and `doctest` look it up, and
    with a plain string they would search the public module's file, which has only imports.
    """

    home: str

    def __new__(cls, public: str, home: str) -> "_ModuleName":
        self = super().__new__(cls, public)
        self.home = home
        return self

    def __hash__(self) -> int:
        return hash(self.home)

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.home)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)
