"""Tensors inside nested arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import is_tensor_like

Visitor = Callable[[str, Any], Any]


def rebuild(value: Any, path: str, visit: Visitor) -> Any:
    """Return `value` with each leaf replaced by `visit(its path, leaf)`.

    A container in which nothing is replaced is returned itself.
    """
    if isinstance(value, Tensor):
        return visit(path, value)
    if isinstance(value, Mapping):
        items = {key: rebuild(item, f"{path}[{key!r}]", visit) for key, item in value.items()}
        if all(items[key] is item for key, item in value.items()):
            return value
        mapping = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in items.items():
            mapping[key] = item
        return mapping
    if isinstance(value, (tuple, list)):
        fields = getattr(value, "__match_args__", ())
        named = len(fields) == len(value)
        entries = [
            rebuild(item, f"{path}.{fields[index]}" if named else f"{path}[{index}]", visit)
            for index, item in enumerate(value)
        ]
        if all(new is old for new, old in zip(entries, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(entries)
    if not isinstance(value, type) and (is_tensor_like(value) or dataclasses.is_dataclass(value)):
        return _rebuild_object(value, path, visit)
    return visit(path, value)


def _rebuild_object(value: Any, path: str, visit: Visitor) -> Any:
    state: Any = object.__getstate__(value) or {}
    attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
    wrapper = is_tensor_like(value) and sum(isinstance(a, Tensor) for a in attributes.values()) == 1
    rebuilt = {
        name: rebuild(item, path if wrapper else f"{path}.{name}", visit)
        for name, item in attributes.items()
    }
    if all(rebuilt[name] is item for name, item in attributes.items()):
        return visit(path, value)
    twin = object.__new__(type(value))
    for name, item in rebuilt.items():
        object.__setattr__(twin, name, item)
    return twin


def leaves(value: Any, path: str) -> list[tuple[str, Any]]:
    """Return each leaf of `value` with its path."""
    found = []

    def collect(place: str, leaf: Any) -> Any:
        found.append((place, leaf))
        return leaf

    rebuild(value, path, collect)
    return found
