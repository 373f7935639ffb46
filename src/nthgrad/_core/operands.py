"""What a family declares about its operands, and the rules that follow from it.

Take T = Σ value · f(x), whose gradient in `value` is the operator f. T is *linear* in `value`, so
perturbing `value` by δ just replaces it with δ. `x` is a *point*: perturbing it gives
Σ value · f′(x) · δ, in which δ is a new operand, a *direction*, named "x:0". T is linear in that
too. A *constant*, such as a mask, is never perturbed.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from nthgrad._core.memory import dense_strides

_Item = TypeVar("_Item")


class Layout(NamedTuple):
    """How a tensor lies in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Operand(NamedTuple):
    """
    Attributes:
        role: A "summary" is a constant that fixes every derivative in the points, as the sign of
            x does for a ReLU. A call that returns one saves it, and not the points.
        axes: Each is a length, or the name of one of the call's sizes, which may hold several.
        dtype: Of its gradient. Or the operands to take it from where this one is absent; after
            those, the first floating one.
        memory: The places in `axes`, outermost first, if its gradient is not laid out in order.
        factor: Linear operands that name the same one are its parts, and are replaced together.
        always_read: Whether even its own gradient needs it. Otherwise that call does without.
    """

    role: Literal["linear", "point", "constant", "summary"]
    axes: tuple[str | int, ...]
    dtype: torch.dtype | tuple[str, ...] = ()
    memory: tuple[int, ...] = ()
    factor: str = ""
    always_read: bool = False


def declared_as(name: str) -> str:
    """Return the point that a direction moves, or any other operand's own name."""
    return name.partition(":")[0]


def direction_of(name: str) -> str:
    """Return a direction's number, or "" for any other operand."""
    return name.partition(":")[2]


def directions(names: Iterable[str]) -> list[str]:
    """Return the directions' numbers. Each has a part for every point that it moves."""
    return sorted({*map(direction_of, names)} - {""})


def working_dtype(operands: Mapping[str, Any]) -> torch.dtype:
    """Return the dtype to compute in: half precision is only for storage."""
    dtypes = (operand.dtype for operand in operands.values() if operand.dtype.is_floating_point)
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


class Declaration:
    def __init__(
        self,
        operands: Mapping[str, Operand],
        stacks: Sequence[str] = (),
        splits: Sequence[str] = (),
    ) -> None:
        """
        Args:
            operands: By name.
            stacks: The sizes that the entries of a `vmap` may join, best first.
            splits: The sizes along which DTensors may be sharded.
        """
        self._operands, self.stacks, self.splits = operands, stacks, splits

    # These are made late, since Dynamo may trace `__init__` and cannot make a cache.
    @functools.cached_property
    def unread(self) -> Callable[..., frozenset[str]]:
        return functools.cache(self._unread)

    @functools.cached_property
    def unsaved(self) -> Callable[..., tuple[int, ...]]:
        return functools.cache(self._unsaved)

    def __getitem__(self, name: str) -> Operand:
        return self._operands[declared_as(name)]

    def factor(self, name: str) -> str:
        """Return "" for the points, and otherwise the linear factor that `name` is a part of."""
        is_point = self[name].role == "point"
        return direction_of(name) if is_point else self[name].factor or name

    def with_role(self, names: Iterable[str], *roles: str) -> list[str]:
        """Pick from `names`. Directions are left out."""
        return [name for name in names if self[name].role in roles and not direction_of(name)]

    def lengths(self, name: str, sizes: object) -> list[tuple[int, ...]]:
        """Return the lengths that each of an operand's `axes` stands for."""
        found = (
            operator.attrgetter(a)(sizes) if isinstance(a, str) else a for a in self[name].axes
        )
        return [each if isinstance(each, tuple) else (each,) for each in found]

    def layout(self, name: str, sizes: object, dtype: torch.dtype) -> Layout:
        lengths = self.lengths(name, sizes)
        owners = [place for place, each in enumerate(lengths) for _ in each]
        order = self[name].memory or range(len(lengths))
        nesting = sorted(range(len(owners)), key=lambda axis: order.index(owners[axis]))
        shape = tuple(length for each in lengths for length in each)
        return Layout(shape, dense_strides(shape, nesting), dtype)

    def dtype(self, name: str, given: Mapping[str, torch.dtype]) -> torch.dtype:
        """Return the dtype of the gradient in `name`, for operands that have the `given` ones."""
        if isinstance(sources := self[name].dtype, torch.dtype):
            return sources
        floating = [other for other, dtype in given.items() if dtype.is_floating_point]
        return next(given[other] for other in (name, *sources, *floating) if other in floating)

    def along(
        self, operands: Mapping[str, _Item], deltas: Mapping[str, _Item], wanted: Sequence[str]
    ) -> Iterator[tuple[dict[str, _Item], tuple[str, ...]]]:
        """Yield each term of ∇T · deltas: its operands, and the `wanted` ones it depends on."""
        for factor in dict.fromkeys(map(self.factor, deltas)):
            parts = {name: delta for name, delta in deltas.items() if self.factor(name) == factor}
            if factor:
                kept = {n: t for n, t in operands.items() if n in parts or self.factor(n) != factor}
                names = tuple(name for name in wanted if self.factor(name) != factor)
            else:
                number, kept, names = len(directions(operands)), {**operands}, (*wanted,)
                parts = {f"{name}:{number}": delta for name, delta in parts.items()}
            if names:
                yield kept | parts, names

    def summarised(self, names: Collection[str]) -> list[str]:
        return self.with_role(names, "point") if self.with_role(names, "summary") else []

    def _unread(self, names: tuple[str, ...], wanted: tuple[str, ...]) -> frozenset[str]:
        """Return the operands whose values a call does not need."""
        linear = [n for n in self.with_role(names, "linear") if not self[n].always_read]
        if points := self.summarised(names):  # Otherwise a back end counts the directions.
            linear += filter(direction_of, names)
        alone = [name for name in linear if {*map(self.factor, wanted)} == {self.factor(name)}]
        return frozenset(alone + points)

    def _unsaved(
        self, names: tuple[str, ...], outputs: tuple[str, ...], needed: tuple[str, ...]
    ) -> tuple[int, ...]:
        """Return the places in `names` of those that the `needed` gradients do not read."""
        own: dict[str, int | None] = {name: place for place, name in enumerate(names)}
        read = {
            term[name]
            for term, wanted in self.along(own, dict.fromkeys(outputs), needed)
            for name in term.keys() - self.unread((*term,), wanted)
        }
        return tuple(place for place in range(len(names)) if place not in read)
