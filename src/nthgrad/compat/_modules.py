"""Answering another project's imports."""

import sys
import types
from collections.abc import Callable, Mapping
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn


class _Ready(Loader):
    """Programs ask for a module's loader, to learn whether it is installed."""

    def exec_module(self, module: types.ModuleType) -> None:
        """It is complete already."""


def provide(name: str, members: Mapping[str, Any]) -> None:
    """Make `import name` give these. A module that was imported already gets them too."""
    if (module := sys.modules.get(name)) is None:
        module = sys.modules[name] = types.ModuleType(name, "Provided by nthgrad.")
        module.__spec__ = ModuleSpec(name, _Ready())
    vars(module).update(members)
    parent, _, own = name.rpartition(".")
    if parent in sys.modules:
        vars(sys.modules[parent]).setdefault(own, module)


def provide_extension(name: str, members: Mapping[str, Any], advice: str = "") -> None:
    """Stand in for a compiled module. Any other operator raises only when it is called."""
    if hasattr(sys.modules.get(name), "__file__"):
        provide(name, members)  # The real one is there, and keeps its other operators.
        return

    def missing(operator: str) -> Callable[..., NoReturn]:
        if operator.startswith("_"):
            raise AttributeError(f"module {name!r} has no attribute {operator!r}")

        def refuse(*_: object, **__: object) -> NoReturn:
            raise NotImplementedError(f"nthgrad does not provide {name}.{operator}.{advice}")

        return refuse

    provide(name, {**members, "__getattr__": missing})
