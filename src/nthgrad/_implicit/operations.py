"""What the catalogue says of the operations that a watch sees under their Python names.

`F.normalize` is in no table. Its first call shows that it runs `linalg_vector_norm`, `clamp_min`,
`expand` and `div`, of which the catalogue gives two a kink.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from nthgrad._catalogue.entries import Entry, find
from nthgrad._core.private import transforms
from nthgrad._core.private.census import Census

_DESCRIPTIONS = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "__len__"}
_FACTORIES = {"new_zeros", "new_ones", "new_full", "new_empty"}
_EXPORTS = {"item", "__float__", "__complex__", "tolist", "numpy", "__array__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor"}  # These copy the values out of a list.

# By name, and then by the named options. None stands for an operator that is not listed.
_entries: dict[str, dict[frozenset[str], set[Entry | None]]] = {}
_counted: set[tuple[Any, ...]] = set()


def run(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call it. The first time with each choice of named options, note what it is made of."""
    key = name, *(value for value in (*args, *kwargs.values()) if isinstance(value, str))
    is_ours = (getattr(function, "__module__", None) or "").startswith("nthgrad")
    if key in _counted or is_ours or transforms.active():
        return function(*args, **kwargs)
    with Census() as census:
        result = function(*args, **kwargs)
    found = {find(each) for each in census.names if not ignores_values(each.partition(".")[0])}
    _entries.setdefault(name, {}).setdefault(frozenset(key[1:]), set()).update(found)
    if census.names:  # On integers alone it has shown nothing.
        _counted.add(key)
    return result


def _made_of(name: str, constants: Sequence[Any] | None = None) -> set[Entry | None]:
    """With a call's `constants`, `div` is not blamed for another call's `rounding_mode`."""
    given = {each for each in constants or () if isinstance(each, str)}
    known = _entries.get(name, {}).items()
    found = [entries for options, entries in known if constants is None or options <= given]
    return set().union(*found) if found else {None}


def is_smooth(name: str, constants: Sequence[Any]) -> bool:
    return all(entry and entry.continuity == "smooth" for entry in _made_of(name, constants))


def is_linear(name: str) -> bool:
    """Whether it is linear in each of its tensors."""
    forms = "linear", "multilinear"
    return all(entry and entry.form in forms for entry in _made_of(name))


@functools.cache
def has_tag(name: str, tag: str) -> bool:
    packet = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return any(getattr(torch.Tag, tag) in overload.tags for overload in overloads)


def ignores_values(name: str) -> bool:
    return name.endswith("_like") or name in _FACTORIES or name in _DESCRIPTIONS


def copies_values(name: str) -> bool:
    return name in _CONSTRUCTORS


def exports_values(name: str, args: Sequence[Any]) -> bool:
    """Whether it hands a tensor's values on in a form that autograd cannot follow."""
    if copies_values(name):
        lists = [value for value in args if isinstance(value, (list, tuple))]
        return any(hasattr(leaf, "grad_fn") for leaf in transforms.flatten(lists)[0])
    return name in _EXPORTS
