"""Finding the cases in a user's file or module."""

import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from nthgrad.check import Case
from nthgrad.check._calling import randomness
from nthgrad.check._calling.maps import summary


class LoadError(Exception):
    """The target names no cases."""


def load(target: str, seed: int) -> dict[str, Case]:
    """Return the cases of `FILE_OR_MODULE[:NAME]`, by their names."""
    # A name is an identifier, so the colon of a Windows drive is no separator.
    match = re.fullmatch(r"(.+):([^\W\d]\w*)", target)
    source, name = match.groups() if match else (target, None)
    randomness.seed_globals(seed)
    try:
        names = _run(source)
        if name is not None:
            if name not in names:
                known = ", ".join(key for key, value in names.items() if any(_cases(key, value)))
                raise LoadError(f"{source} has no {name!r}; its cases are: {known or 'none'}")
            value = names[name]() if callable(names[name]) else names[name]
            names = {name: list(value) if isinstance(value, Iterator) else value}
    except LoadError:
        raise
    except (Exception, SystemExit) as error:
        raise LoadError(f"loading {source} raised {summary(error)}") from None
    found: dict[str, Case] = {}
    for label, case in (pair for key, value in names.items() for pair in _cases(key, value)):
        if not any(case is other for other in found.values()):
            chosen = case.name or label
            found[f"{chosen} ({label})" if chosen in found else chosen] = case
    if not found:
        raise LoadError(f"expected nthgrad.check.Case objects in {target}, got none")
    return found


def _run(source: str) -> dict[str, Any]:
    path = Path(source)
    if path.is_file():
        sys.path.insert(0, str(path.resolve().parent))
        loader = SourceFileLoader("_nthgrad_cases", source)
        module = sys.modules[loader.name] = ModuleType(loader.name)
        module.__file__ = source
        loader.exec_module(module)
        return vars(module)
    if path.suffix == ".py" or not all(part.isidentifier() for part in source.split(".")):
        raise LoadError(f"expected a Python file or module, got {source!r}, which is neither")
    sys.path.insert(0, str(Path.cwd()))
    return vars(importlib.import_module(source))


def _cases(label: str, value: Any) -> Iterator[tuple[str, Case]]:
    if isinstance(value, Case):
        yield label, value
    elif isinstance(value, Mapping):
        yield from ((str(key), item) for key, item in value.items() if isinstance(item, Case))
    elif isinstance(value, (list, tuple)):
        yield from ((f"{label}[{n}]", c) for n, c in enumerate(value) if isinstance(c, Case))
