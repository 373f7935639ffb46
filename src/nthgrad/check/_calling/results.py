"""The tensors in an operator's result, however it holds them."""

import enum
from collections.abc import Collection, Iterator, Mapping
from numbers import Number
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import is_tensor_like

_PLAIN = (Number, str, bytes, type(None), enum.Enum, np.generic, np.ndarray, range, slice)
_PLAIN_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_SEALED = (Iterator, ModuleType, nn.Module)


class Opaque(NamedTuple):
    """Stands for a value that may hold tensors out of sight, as a closure does."""

    kind: str


class Unmatched(NamedTuple):
    """Stands for the keys of a container, where the other result has different ones."""

    keys: list[Any]


def leaves(value: Any, path: str, like: Any = None, within: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield each leaf with its path. Where `like` has the same keys, they come in its order."""
    if id(value) in within:
        return
    if (parts := _parts(value)) is None:
        is_plain = isinstance(value, (Tensor, *_PLAIN, *_PLAIN_TORCH))
        yield path, value if is_plain else Opaque(type(value).__name__)
        return
    others = _parts(like) or {}
    if parts.keys() == others.keys():
        parts = {key: parts[key] for key in others}
    elif others and not any(isinstance(each, (tuple, list)) for each in (value, like)):
        yield path, Unmatched([*parts])
    is_wrapper = is_tensor_like(value) and sum(isinstance(p, Tensor) for p in parts.values()) == 1
    models = [*others.values(), *[None] * len(parts)]
    for (key, part), model in zip(parts.items(), models, strict=False):
        is_item = isinstance(value, Mapping) or isinstance(key, int)
        place = path if is_wrapper else f"{path}[{key!r}]" if is_item else f"{path}.{key}"
        if isinstance(part, Tensor) or not is_wrapper:
            yield from leaves(part, place, model, (*within, id(value)))


def _parts(value: Any) -> dict[Any, Any] | None:
    """Return a container's contents by key, position or attribute."""
    if isinstance(value, (Tensor, *_PLAIN)):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Collection) and not is_tensor_like(value):
        fields = getattr(value, "__match_args__", None) or getattr(value, "_fields", ())
        return dict(
            zip(fields, value, strict=True) if len(fields) == len(value) else enumerate(value)
        )
    if callable(value) or isinstance(value, _SEALED):
        return None
    has_state = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    state: Any = object.__getstate__(value) if has_state else None
    return ({**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state) or None
