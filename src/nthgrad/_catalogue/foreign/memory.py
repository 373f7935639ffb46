"""Which `Value` each tensor holds at the moment, while code views and overwrites them."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import tape
from nthgrad._catalogue.foreign.tape import ForeignStep, Value
from nthgrad._core.private import observing

_aten = torch.ops.aten


class Root:
    """A tensor that is no view of another one on the tape."""

    def __init__(self, tensor: Tensor, value: Value, is_outside: bool) -> None:
        self.value, self.is_outside = value, is_outside
        self.is_inexact = tape.is_inexact(tensor)
        is_dense = observing.has_own_memory(tensor)
        self.layout = (tensor.shape, tensor.stride()) if is_dense else None
        self._offset = tensor.storage_offset() if is_dense else 0

    def whole(self, part: Tensor) -> Tensor:
        return part.as_strided(*self.layout, self._offset) if self.layout else part

    def copy(self, old: Tensor, others: Any) -> Tensor:
        """Return a copy of its value `old`, into which `others` can be written."""
        return tape.blank(*self.layout, old, others).copy_(old) if self.layout else old.clone()


class Viewing(NamedTuple):
    operator: Any
    args: Sequence[Any]  # Those after the tensor.
    kwargs: dict[str, Any]
    place: int  # Among the operator's results.

    def view(self, tensor: Tensor) -> Tensor:
        results = self.operator(tensor, *self.args, **self.kwargs)
        view: Tensor = results if isinstance(results, Tensor) else results[self.place]
        return view

    def read(self, tensor: Tensor) -> Tensor:
        """Do as `view` does, even if the tensor has other strides by now."""
        is_reshape = self.operator in (_aten.view.default, _aten._unsafe_view.default)
        return tensor.reshape(self.args[0]) if is_reshape else self.view(tensor)


class Alias:
    """A root, or a view of one."""

    def __init__(self, root: Root, viewings: tuple[Viewing, ...] = ()) -> None:
        self.root, self._viewings = root, viewings
        self._values: dict[Value, Value] = {}  # By the root's value.

    def further(self, viewing: Viewing) -> "Alias":
        return Alias(self.root, (*self._viewings, viewing))

    def value(self) -> Value:
        whole = self.root.value
        if self._viewings and whole not in self._values:
            value = whole
            for viewing in self._viewings:
                value = Value(whole.moves, ForeignStep(viewing.read, [value]))
            self._values[whole] = value
        return self._values.get(whole, whole)

    def within(self, whole: Tensor) -> Tensor:
        for viewing in self._viewings:
            is_reshape = viewing.operator is _aten._unsafe_view.default  # Autograd sees no view.
            whole = whole.view(viewing.args[0]) if is_reshape else viewing.view(whole)
        return whole


class Memory:
    """Knows tensors by their memory, so `detach` and `data` hide nothing. It keeps none alive."""

    def __init__(self) -> None:
        self._storages = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Alias]]()
        self._others: dict[int, tuple[Tensor, dict[Hashable, Alias]]] = {}

    def on_storage_of(self, tensor: Tensor) -> dict[Hashable, Alias]:
        if observing.has_own_memory(tensor):
            return self._storages.setdefault(tensor.untyped_storage(), {})
        return self._others.setdefault(id(tensor), (tensor, {}))[1]

    def find(self, tensor: Tensor) -> Alias | None:
        return self.on_storage_of(tensor).get(_place(tensor))

    def note(self, tensor: Tensor, alias: Alias) -> Alias:
        return self.on_storage_of(tensor).setdefault(_place(tensor), alias)

    def storages(self) -> Iterator[torch.UntypedStorage]:
        """Yield those that are not from outside."""
        for storage, aliases in [*self._storages.items()]:
            if any(not alias.root.is_outside for alias in aliases.values()):
                yield storage


def _place(tensor: Tensor) -> Hashable:
    return observing.place_in_memory(tensor) if observing.has_own_memory(tensor) else None


def writing(operator: Any, roots: Sequence[Root]) -> Callable[..., Any]:
    """Return a pure form of an operator that overwrites parts of these roots.

    It takes the roots' values, and then the operator's arguments with an `Alias` for each target.
    It returns the roots' new values, and then the operator's results.
    """
    outs = observing.out_names(operator)

    def run(olds: Sequence[Tensor], args: Any, kwargs: Any) -> Any:
        pairs = zip(roots, olds, strict=True)
        news = {root: root.copy(old, (args, kwargs)) for root, old in pairs}
        args, kwargs = tape.replaced(Alias, lambda a: a.within(news[a.root]), (args, kwargs))
        if not outs:
            return [*news.values()], operator(*args, **kwargs)
        targets = [kwargs.pop(name) for name in outs]  # Autograd refuses `out=`.
        results = tape.leaves(Tensor, operator.overloadpacket(*args, **kwargs))
        for target, result in zip(tape.leaves(Tensor, targets), results, strict=True):
            target.copy_(result)
        return [*news.values()], targets

    return run
