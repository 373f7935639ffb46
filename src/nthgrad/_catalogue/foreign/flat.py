"""A call with any arguments and results, as a function from tensors to tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nthgrad._core.private import transforms


class Tree:
    """Nested containers, less their tensors."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = transforms.flatten(tree)
        self._is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]
        self._others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]

    def filled(self, tensors: Sequence[Any]) -> Any:
        given, others = iter(tensors), iter(self._others)
        leaves = [next(given if is_tensor else others) for is_tensor in self._is_tensor]
        return transforms.unflatten(leaves, self._structure)


def tensors_of(tree: Any) -> tuple[Tensor, ...]:
    return (*(leaf for leaf in transforms.flatten(tree)[0] if isinstance(leaf, Tensor)),)


class Flat:
    """Calls `function` with other tensors in the places of those among these arguments."""

    results: Tree  # Of the latest call.

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._arguments = function, Tree((args, kwargs))

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self._arguments.filled(tensors)
        results = self._function(*args, **kwargs)
        self.results = Tree(results)
        return tensors_of(results)
