"""A call with any arguments and results, as a function from tensors to tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nthgrad._catalogue.foreign import tape
from nthgrad._core.private import transforms

_LEAVES = Tensor, int, float, str, type(None)


class Tree:
    """Nested containers, less their tensors."""

    def __init__(self, tree: Any) -> None:
        self._is_simple = _is_simple(tree)
        if self._is_simple:  # PyTorch's general way takes longer than a small kernel.
            self._structure = tape.replaced(Tensor, lambda _: _PLACE, tree)
            return
        leaves, self._structure = transforms.flatten(tree)
        self._is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]
        self._others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]

    def filled(self, tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        if self._is_simple:
            return tape.replaced(_Place, lambda _: next(given), self._structure)
        others = iter(self._others)
        leaves = [next(given if is_tensor else others) for is_tensor in self._is_tensor]
        return transforms.unflatten(leaves, self._structure)


class _Place:
    """Where a tensor was."""


_PLACE = _Place()


def _is_simple(tree: Any) -> bool:
    if (kind := type(tree)) in (tuple, list, dict):
        return all(map(_is_simple, tree.values() if kind is dict else tree))
    return isinstance(tree, _LEAVES)


def tensors_of(tree: Any) -> tuple[Tensor, ...]:
    leaves = tree if _is_simple(tree) else transforms.flatten(tree)[0]
    return (*tape.leaves(Tensor, leaves),)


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
