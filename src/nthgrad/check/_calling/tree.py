"""The tensors in nested arguments and results.

PyTorch's pytree takes containers apart. This adds names, and the objects that it leaves whole.
"""

import copy
import dataclasses
import enum
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from numbers import Number
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import is_tensor_like

from nthgrad._core.private import inspection

_PLAIN = (Tensor, Number, str, bytes, type(None), enum.Enum, np.generic, np.ndarray, range, slice)
_PLAIN_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_SEALED = (Iterator, ModuleType, nn.Module, type)


class Opaque(NamedTuple):
    """Stands for a value that may hold tensors out of sight, as a closure does."""

    kind: str


class Unmatched(NamedTuple):
    """Stands for the keys of a container, where the other result has different ones."""

    keys: list[Any]


class _Node(NamedTuple):
    parts: dict[Any, Any]  # By key, position or attribute.
    build: Callable[[list[Any]], Any]


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Return arguments with each leaf changed. A container with no change in it stays itself."""
    if not (node := _opened(value, is_result=False)):
        return change(value)
    parts = [mapped(change, part) for part in node.parts.values()]
    is_same = all(new is old for new, old in zip(parts, node.parts.values(), strict=True))
    return value if is_same else node.build(parts)


def leaves(
    value: Any, path: str, is_result: bool = False, like: Any = None, within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path. Where `like` has the same keys, they come in its order."""
    if id(value) in within:
        return
    if not (node := _opened(value, is_result)):
        is_seen = not is_result or isinstance(value, (*_PLAIN, *_PLAIN_TORCH))
        yield path, value if is_seen else Opaque(type(value).__name__)
        return
    parts, others = node.parts, model.parts if (model := _opened(like, is_result)) else {}
    if parts.keys() == others.keys():
        parts = {key: parts[key] for key in others}
    elif others and not any(isinstance(each, (tuple, list)) for each in (value, like)):
        yield path, Unmatched([*parts])
    is_wrapper = is_tensor_like(value) and sum(isinstance(p, Tensor) for p in parts.values()) == 1
    models = [*others.values(), *[None] * len(parts)]
    for (key, part), other in zip(parts.items(), models, strict=False):
        is_item = isinstance(value, Mapping) or isinstance(key, int)
        place = path if is_wrapper else f"{path}[{key!r}]" if is_item else f"{path}.{key}"
        if isinstance(part, Tensor) or not (is_wrapper and is_result):
            yield from leaves(part, place, is_result, other, (*within, id(value)))


def _opened(value: Any, is_result: bool) -> _Node | None:
    """A result is only read, so any object opens. An argument must also be put together again."""
    if isinstance(value, (*_PLAIN, *_SEALED)):
        return None
    if isinstance(value, Mapping):
        return _Node(dict(value), partial(_with_items, value))
    is_record = is_tensor_like(value) or dataclasses.is_dataclass(value)
    found = None if is_record else inspection.children(value)
    if not found and not is_record and isinstance(value, Collection if is_result else tuple | list):
        found = [*value], type(value)
    if found:
        fields = getattr(value, "__match_args__", None) or getattr(value, "_fields", ())
        keys = fields if len(fields) == len(found[0]) else range(len(found[0]))
        return _Node(dict(zip(keys, found[0], strict=True)), found[1])
    has_state = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    if not (has_state and (is_record or (is_result and not callable(value)))):
        return None
    state: Any = object.__getstate__(value)
    parts = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
    return _Node(parts, partial(_with_attributes, type(value), [*parts])) if parts else None


def _with_items(model: Mapping[Any, Any], items: list[Any]) -> Mapping[Any, Any]:
    mapping = copy.copy(model) if isinstance(model, dict) else {}
    for key, item in zip(model, items, strict=True):
        mapping[key] = item
    return mapping


def _with_attributes(kind: type, names: list[str], items: list[Any]) -> Any:
    twin: object = object.__new__(kind)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(twin, name, item)
    return twin
