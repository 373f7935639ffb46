"""Seeing the ATen operators that a call reaches, below every composite function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode


class Interceptor(TorchDispatchMode):
    """Hands each of ATen's operators to `handle`, with its arguments."""

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class Census(Interceptor):
    """Collects the names of the operators that get real or complex numbers, as "div.Tensor".

    `draws` has the names of those that may draw random numbers.
    """

    def __init__(self) -> None:
        super().__init__(self._count)
        self.names: set[str] = set()
        self.draws: set[str] = set()

    def _count(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in _pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
        if any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
            self.names.add(func.__name__)
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            self.draws.add(func.__name__)
        return func(*args, **kwargs)
