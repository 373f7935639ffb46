"""Private names that earlier releases left in users' files."""

import functools
import pkgutil
import re
import sys
from types import ModuleType

# A pickle names the module that defined each function and class. These have since moved.
_MODULES = {
    "check._json": "check",
    "check._report": "check",
    "integrate._ivp": "integrate",
    "sampling._deformable": "",
    "sampling._deformable.function": "",
    "sampling._grid": "",
    "sampling._warp": "",
    "special._integrals": "special",
}


def restore_modules() -> None:
    """Let each old module be imported, with the names of the public one that now has its own."""
    for old, public in _MODULES.items():
        module = sys.modules[f"nthgrad.{old}"] = ModuleType(f"nthgrad.{old}")
        vars(module)["__getattr__"] = functools.partial(_public, f"nthgrad.{public}".rstrip("."))


def _public(module: str, name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(name)
    return pkgutil.resolve_name(f"{module}:{name}")


def operand(name: str) -> str:
    """Return today's name for an operand in an exported program. Directions had three spellings."""
    if old := re.fullmatch(r"([a-z]+)\.?(\d+)", name):
        return f"{'position' if old[1] == 'direction' else old[1]}:{old[2]}"
    return name
