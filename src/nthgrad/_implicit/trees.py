"""Unknowns that come as a dict, tuple or list of tensors, as one real vector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.packing import Packing
from nthgrad._solvers.arguments import check_tensor


def is_tree(value: object) -> bool:
    return isinstance(value, Mapping | tuple | list)


def leaves_of(caller: str, name: str, tree: object) -> list[Tensor]:
    """Require at least one tensor, and one precision."""
    leaves = [check_tensor(caller, name, leaf) for leaf in transforms.flatten(tree)[0]]
    if len({leaf.dtype.to_real() for leaf in leaves}) != 1:
        got = ", ".join(sorted({str(leaf.dtype) for leaf in leaves})) or "none"
        raise TypeError(f"{caller}: {name} must hold tensors of one precision, got {got}.")
    return leaves


def joined(caller: str, name: str, value: Any, batch_dims: int = 0) -> Any:
    """Lay the tensors of a tree end to end, behind their batch axes. Anything else stays."""
    if not is_tree(value):
        return value
    leaves = leaves_of(caller, name, value)
    return torch.cat(
        [leaf.unsqueeze(-1).flatten(min(batch_dims, leaf.ndim)) for leaf in leaves], -1
    )


class Tree:
    """The form of `example`, whose tensors share their first `batch_dims` axes."""

    def __init__(self, caller: str, name: str, example: Any, batch_dims: int = 0) -> None:
        self._caller, self._name, self._example = caller, name, example
        self.leaves = leaves_of(caller, name, example)
        self._structure = transforms.flatten(example)[1]
        self._batch = self.leaves[0].shape[:batch_dims]
        if any(t.ndim < batch_dims or t.shape[:batch_dims] != self._batch for t in self.leaves):
            raise ValueError(
                f"{caller}: the tensors of {name} must share their first {batch_dims} axes, got "
                f"shapes {[tuple(leaf.shape) for leaf in self.leaves]}."
            )
        self._layouts = [(leaf.shape, leaf.dtype) for leaf in self.leaves]
        like = [torch.empty(s[batch_dims:], dtype=d, device="meta") for s, d in self._layouts]
        self._packing = Packing(like, like[0].dtype.to_real())
        self.vector = self.pack(self.leaves)

    def pack(self, leaves: Sequence[Tensor]) -> Tensor:
        return self._packing.pack(leaves, self._batch)

    def unpack(self, vector: Tensor) -> Any:
        return transforms.unflatten(self._packing.unpack(vector), self._structure)

    def parts(self, name: str, value: Any, spreads: bool = False) -> list[Any]:
        """Return what `value` has in each tensor's place. With `spreads`, one may serve many."""
        return self._walk(name, self._example, value, spreads)

    def _walk(self, name: str, like: Any, given: Any, spreads: bool) -> list[Any]:
        if not is_tree(like):
            return [given]
        keys = list(like) if isinstance(like, Mapping) else [*range(len(like))]
        if spreads and not is_tree(given):
            given = dict.fromkeys(keys, given)
        elif isinstance(given, tuple | list) and not isinstance(like, Mapping):
            given = dict(enumerate(given))
        if not isinstance(given, Mapping) or set(given) != set(keys):
            got = f"entries {[*given]}" if is_tree(given) else type(given).__name__
            raise TypeError(
                f"{self._caller}: {name} must have the form of {self._name}, a "
                f"{type(like).__name__} with the entries {keys}, got {got}."
            )
        return [part for key in keys for part in self._walk(name, like[key], given[key], spreads)]

    def pack_like(self, name: str, value: Any) -> Tensor:
        """Pack a tree that must have the same form, shapes and dtypes."""
        parts = [check_tensor(self._caller, name, part) for part in self.parts(name, value)]
        for part, (shape, dtype) in zip(parts, self._layouts, strict=True):
            if part.shape != shape or part.dtype != dtype:
                raise (ValueError if part.dtype == dtype else TypeError)(
                    f"{self._caller}: {name} must have the shapes and dtypes of {self._name}, got "
                    f"{part.dtype} of shape {tuple(part.shape)} for {dtype} of {tuple(shape)}."
                )
        return self.pack(parts)
