"""The tensors that a checkpointed function reaches without being given them.

Its second run comes later, when `functional_call` may have put a module's own parameters back, and
when a transform's tensors may have lost their tangents. So that run is handed the first run's.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._catalogue.foreign import tape
from nthgrad._core.private import layers, observing, transforms

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_nested")
_READ_NO_VALUES = {Tensor.size, Tensor.dim, *(getattr(Tensor, n).__get__ for n in _PROPERTIES)}


class _Run(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.made = weakref.WeakValueDictionary[int, Tensor]()
        self._level = transforms.current_level()

    def choose(self, tensor: Tensor) -> Tensor:
        """Return what an operation gets in place of this tensor."""
        raise NotImplementedError

    def is_own(self, tensor: Tensor) -> bool:
        """A transform that the function starts wraps its inputs, which is no operation."""
        return id(tensor) in self.made or transforms.level_of(tensor) > self._level

    def use(self, tree: Any) -> Any:
        with observing.without_function_modes():
            return tape.replaced(Tensor, self.choose, tree)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_NO_VALUES:
            return func(*args, **kwargs or {})
        args, kwargs = self.use((args, kwargs or {}))
        results = self.call(func, args, kwargs)
        used = {*map(id, tape.leaves(Tensor, (args, kwargs)))}  # `to` may return its input.
        self.made.update({id(t): t for t in tape.leaves(Tensor, results) if id(t) not in used})
        return results

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


class FirstRun(_Run):
    """Lists its `tensors`: the given ones, and the captured ones in the order of first use."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors, self.given_count = [*given], len(given)
        self.places = {id(tensor): place for place, tensor in enumerate(given)}
        self._versions = [*map(observing.version, given)]
        self._statistics: set[int] = set()

    def choose(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.places and not self.is_own(tensor):
            self.places[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
            self._versions.append(observing.version(tensor))
        return tensor

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if getattr(function, "__name__", "").endswith(("batch_norm", "instance_norm")):
            # These update their running statistics without counting the write.
            given = tape.leaves(Tensor, (args, kwargs))
            self._statistics |= {id(tensor) for tensor in given if not layers.moves(tensor)}
        return function(*args, **kwargs)

    def overwritten(self) -> list[int]:
        """Return the places of the tensors that it has written to."""
        pairs = enumerate(zip(self.tensors, self._versions, strict=True))
        return [
            n for n, (t, old) in pairs if id(t) in self._statistics or observing.version(t) != old
        ]


class LaterRun(_Run):
    """Uses `stand_ins` for the first run's tensors, or for whatever has replaced those.

    Attributes:
        used: The places of those that it has met.
        has_met_others: Whether it has used a tensor with a derivative that has no stand-in.
    """

    def __init__(self, first: FirstRun, stand_ins: Sequence[Tensor]) -> None:
        super().__init__()
        self._first, self._stand_ins = first, stand_ins
        self._places = {id(tensor): place for place, tensor in enumerate(stand_ins)} | first.places
        self._replacements: list[Tensor] = []  # Keeping them keeps their ids unique.
        self.used, self.has_met_others = {*range(first.given_count)}, False

    def choose(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._places:
            if self.is_own(tensor):
                return tensor
            place = max(self.used, default=-1) + 1
            is_cached = id(tensor) in self._first.made
            if is_cached or _kinds(self._stand_ins[place : place + 1]) != _kinds([tensor]):
                self.has_met_others |= layers.moves(tensor)
                return tensor
            self._places[id(tensor)] = place
            self._replacements.append(tensor)
        self.used.add(place := self._places[id(tensor)])
        return self._stand_ins[place]


def _kinds(tensors: Sequence[Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]
