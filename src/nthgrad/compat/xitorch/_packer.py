"""xitorch's `Packer`."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad.compat.xitorch import _paths


class Packer:
    """Take the tensors out of lists, dicts and attributes, and rebuild copies around others.

    With `unique=True`, a tensor that occurs several times counts once.
    """

    def __init__(self, obj: Any) -> None:
        self._tensors: list[Tensor] = [holder[key] for holder, key in _places([obj], ())]
        self._boxed = self._copy([obj])

    def get_param_tensor_list(self, unique: bool = True) -> list[Tensor]:
        return _paths.unique(self._tensors) if unique else list(self._tensors)

    def get_param_tensor(self, unique: bool = True) -> Tensor | None:
        """Return the tensors, flattened and joined. A single one keeps its shape."""
        tensors = self.get_param_tensor_list(unique)
        if len(tensors) < 2:
            return tensors[0] if tensors else None
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def construct_from_tensor_list(self, tensors: Sequence[Tensor], unique: bool = True) -> Any:
        expected, got = (
            [tuple(t.shape) for t in ts] for ts in (self.get_param_tensor_list(unique), tensors)
        )
        if got != expected:
            raise RuntimeError(f"Packer: tensors must have the shapes {expected}, got {got}.")
        if unique:
            tensors = _paths.repeated_like("Packer", self._tensors, tensors)
        boxed = self._copy(self._boxed)
        for (holder, key), tensor in zip(list(_places(boxed, ())), tensors, strict=True):
            holder[key] = tensor
        return boxed[0]

    def construct_from_tensor(self, a: Tensor, unique: bool = True) -> Any:
        old = self.get_param_tensor_list(unique)
        if not old:
            return self.construct_from_tensor_list([])
        sizes = [tensor.numel() for tensor in old]
        if a.numel() != sum(sizes):
            raise RuntimeError(f"Packer: a must have {sum(sizes)} elements, got {a.numel()}.")
        parts = zip(a.reshape(-1).split(sizes), old, strict=True)
        return self.construct_from_tensor_list([new.view_as(like) for new, like in parts], unique)

    def _copy(self, boxed: list[Any]) -> list[Any]:
        return copy.deepcopy(boxed, {id(tensor): tensor for tensor in self._tensors})


def _places(value: Any, ancestors: tuple[int, ...]) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key of each tensor."""
    # `deepcopy` shares functions and classes, so writing into them would change the original.
    if id(value) in ancestors or inspect.isroutine(value) or inspect.isclass(value):
        return
    holder = value if isinstance(value, (list, dict)) else getattr(value, "__dict__", {})
    for key in range(len(holder)) if isinstance(holder, list) else holder:
        if isinstance(holder[key], Tensor):
            yield holder, key
        else:
            yield from _places(holder[key], (*ancestors, id(value)))
