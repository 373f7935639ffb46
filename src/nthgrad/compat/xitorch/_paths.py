"""Tensors inside an object, named as `getparamnames` names them: `layers[0].weight`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

_DEPTH = 20


def named_tensors(owner: object) -> list[tuple[str, Tensor]]:
    """List the floating-point tensors that `owner` holds, at any depth."""
    return [(name[1:], tensor) for name, tensor in _walk(owner, "", ())]


def _walk(value: object, name: str, seen: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    children: list[tuple[str, object]] = []
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.is_complex():
            yield name, value
    elif isinstance(value, nn.Module):
        members = (*value.named_parameters(), *value.named_buffers(), *vars(value).items())
        children = [(f"{name}.{key}", item) for key, item in members if isinstance(item, Tensor)]
    elif isinstance(value, dict):
        children = [(f"{name}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, (list, tuple)):
        children = [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    elif hasattr(value, "__dict__") and (not callable(value) or hasattr(value, "getparamnames")):
        children = [(f"{name}.{key}", item) for key, item in vars(value).items()]
    if id(value) not in seen and len(seen) < _DEPTH:
        for child_name, child in children:
            yield from _walk(child, child_name, (*seen, id(value)))


def _steps(name: str) -> list[tuple[Any, str]]:
    """Each step is an item's key and "", or None and an attribute's name."""
    return [
        (None if attribute else key[1:-1] if key[0] in "'\"" else int(key), attribute)
        for key, attribute in re.findall(r"\[([^\]]+)\]|([^.\[]+)", name)
    ]


def _follow(value: Any, steps: Sequence[tuple[Any, str]]) -> Any:
    for key, attribute in steps:
        value = getattr(value, attribute) if attribute else value[key]
    return value


def look_up(owner: object, name: str) -> Any:
    return _follow(owner, _steps(name))


def assign(owner: object, name: str, tensor: Tensor) -> None:
    *steps, (key, attribute) = _steps(name)
    holder = _follow(owner, steps)
    if not attribute:
        holder[key] = tensor
        return
    try:
        setattr(holder, attribute, tensor)
    except TypeError:  # A module's parameter. This hides it, until a parameter is assigned again.
        vars(holder)[attribute] = tensor


def unique(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def repeated_like(caller: str, tensors: Sequence[Tensor], new: Sequence[Tensor]) -> list[Tensor]:
    """Return `tensors`, with `new` in the places of `unique(tensors)`."""
    old = unique(tensors)
    if len(new) != len(old):
        raise RuntimeError(f"{caller}: expected {len(old)} distinct tensors, got {len(new)}.")
    replacement = dict(zip(map(id, old), new, strict=True))
    return [replacement[id(tensor)] for tensor in tensors]
