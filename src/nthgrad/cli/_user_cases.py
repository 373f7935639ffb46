"""Finding the cases in a user's file or module."""

import importlib
import itertools
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import GeneratorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from nthgrad.check import Case
from nthgrad.check._calling import randomness
from nthgrad.check._calling.maps import summary

_MOST_YIELDED = 10_000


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
        home = names["__name__"]
        if name is not None:
            if name not in names:
                known = ", ".join(
                    key for key, value in names.items() if any(_cases(key, value, home))
                )
                raise LoadError(f"{source} has no {name!r}; its cases are: {known or 'none'}")
            names = {name: names[name]() if callable(names[name]) else names[name]}
        pairs = [pair for key, value in [*names.items()] for pair in _cases(key, value, home)]
    except LoadError:
        raise
    except (Exception, SystemExit) as error:
        raise LoadError(f"loading {source} raised {summary(error)}") from None
    found: dict[str, Case] = {}
    for path, label, case in pairs:
        if not any(case is other for other in found.values()):
            chosen = case.name or label
            longer = (f"{chosen} ({path})" + "'" * marks for marks in itertools.count())
            found[next(n for n in itertools.chain([chosen], longer) if n not in found)] = case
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


def _cases(
    path: str, value: Any, home: str, label: str = "", within: tuple[int, ...] = ()
) -> Iterator[tuple[str, str, Case]]:
    """Yield each case inside `value` with its path, and a shorter label if a dict gives one."""
    if isinstance(value, Case):
        yield path, label or path, value
    elif id(value) not in within and not path.startswith("__"):
        for place, key, item in _contents(path, value, home):
            yield from _cases(place, item, home, key, (*within, id(value)))


def _contents(path: str, value: Any, home: str) -> Iterator[tuple[str, str, Any]]:
    """Look into containers, and into the classes and objects of the module `home`."""
    kind = value if isinstance(value, type) else type(value)
    if isinstance(value, Mapping):
        yield from ((f"{path}[{key!r}]", str(key), item) for key, item in [*value.items()])
    elif isinstance(value, (GeneratorType, map, filter)):
        for number, item in enumerate(value):
            if not isinstance(item, (Case, list, tuple, dict)):
                break  # Perhaps an endless stream of data.
            if number == _MOST_YIELDED:
                raise LoadError(f"expected at most {_MOST_YIELDED} items from {path}, got more")
            yield f"{path}[{number}]", "", item
    elif isinstance(value, Collection) and not isinstance(
        value, (str, bytes, range, Tensor, np.ndarray)
    ):
        yield from ((f"{path}[{number}]", "", item) for number, item in enumerate(value))
    elif isinstance(value, SimpleNamespace) or kind.__module__ == home:
        attributes = getattr(value, "__dict__", {})
        yield from ((f"{path}.{name}", "", item) for name, item in attributes.items())
