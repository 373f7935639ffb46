"""The sum over a point's taps, and its adjoint, for tensors and Triton's tiles alike.

The sum goes one axis at a time, so few weights are held at once.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol

from nthgrad._jit.formulas import T, like
from nthgrad._stencils.axis import Axis, Cell
from nthgrad._stencils.modes import Orders

# A derivative of the interpolant, as the coefficient of each derivative in the cell's fractions.
Terms = Mapping[Orders, T | float]
# These get the taps' indices, x first, and last a mask of the taps that count.
Load = Callable[[Sequence[T], T], T]
Add = Callable[[Sequence[T], T, T], None]


class Sum(Protocol[T]):
    value: T

    def add(self, term: T) -> None: ...


class Machine(Protocol[T]):
    """What a back end supplies."""

    def pixels(self, axis: Axis[T], first: T) -> list[tuple[T, T]]:
        """As `axis.pixels`, with integer indices. One that does not count may be out of range."""

    def each(self, taps: Sequence[Sequence[T]], depth: int, dims: int) -> Iterator[Sequence[T]]:
        """Go through the taps of one axis, inside `depth` others: one by one, or all at once."""

    def sum(self) -> Sum[T]:
        """Start a sum over what `each` is about to yield."""

    def sum_channels(self, data: T) -> T: ...


def total(terms: Iterable[T]) -> T:
    return functools.reduce(operator.add, terms)


def flat_index(indices: Sequence[T], lengths: Sequence[T]) -> T:
    """Number the pixels with x running fastest. Both lists have x first."""
    flat = indices[-1]
    for index, length in zip(indices[-2::-1], lengths[-2::-1], strict=True):
        flat = flat * length + index
    return flat


class Stencils(Generic[T]):
    """Some points, each with its taps. Lists have x first."""

    def __init__(
        self,
        machine: Machine[T],
        located: Sequence[tuple[Axis[T], Cell[T]]],
        directions: Mapping[str, Sequence[T]],
        present: T | None = None,
    ) -> None:
        """`present` masks the points that exist."""
        self.machine: Machine[T] = machine
        self.dims, self._mode = len(located), located[0][0].mode
        self._directions: Mapping[str, Sequence[T]] = directions
        self._cells: list[Cell[T]] = [cell for _, cell in located]
        self._pixels: list[list[tuple[T, T]]] = [
            machine.pixels(axis, cell.first) for axis, cell in located
        ]
        defined: T = functools.reduce(operator.and_, [cell.defined for cell in self._cells])
        self._defined: T = defined if present is None else present & defined
        inside = [functools.reduce(operator.or_, [c for _, c in taps]) for taps in self._pixels]
        self._reaches: T = functools.reduce(operator.and_, inside, self._defined)

    def terms(self, axes: Sequence[int], without: str = "") -> Terms[T]:
        """Expand the derivative along `axes` and along the directions, less one."""
        directions = [vector for name, vector in self._directions.items() if name != without]
        return self._mode.expand([cell.gain for cell in self._cells], directions, axes)

    def blanked(self, result: T | None) -> T:
        """Give zero to points that read nothing, and NaN to those without a position."""
        blank = like(self._cells[0].fraction, 0).where(self._defined, math.nan)
        return blank if result is None else result.where(self._reaches, blank)

    def gather(self, wanted: Iterable[Terms[T]], load: Load[T]) -> Callable[[Terms[T]], T | None]:
        """Read the taps once. The result gives each `wanted` derivative, or None if it is zero."""

        def contract(needed: set[Orders], indices: list[Any], mask: T) -> dict[Orders, T]:
            if len(indices) == self.dims:
                return {(): load(indices, mask)}
            sums = {orders: self.machine.sum() for orders in sorted(needed)}
            for index, counts, weights in self._taps(len(indices), needed):
                inner = contract({o[:-1] for o in needed}, [index, *indices], mask & counts)
                for orders, running in sums.items():
                    running.add(inner[orders[:-1]] * weights[orders[-1]])
            return {orders: running.value for orders, running in sums.items()}

        needed = {orders for terms in wanted for orders in terms}
        partials = contract(needed, [], self._defined) if needed else {}
        return lambda terms: total(partials[o] * c for o, c in terms.items()) if terms else None

    def scatter(self, values: Iterable[tuple[Terms[T], T]], add: Add[T]) -> None:
        """The adjoint of `gather`: share out each value by the weights of its derivative."""

        def descend(shares: Sequence[tuple[Orders, T]], indices: list[Any], mask: T) -> None:
            merged = {o: total(share for own, share in shares if own == o) for o in dict(shares)}
            if len(indices) == self.dims:
                add(indices, merged[()], mask)
                return
            for index, counts, weights in self._taps(len(indices), merged):
                inner = [(o[:-1], share * weights[o[-1]]) for o, share in merged.items()]
                descend(inner, [index, *indices], mask & counts)

        if shares := [(o, value * c) for terms, value in values for o, c in terms.items()]:
            descend(shares, [], self._defined)

    def _taps(self, depth: int, needed: Iterable[Orders]) -> Iterator[tuple[T, T, dict[int, T]]]:
        """Go along one axis, outermost first: each tap's index, whether it counts, its weights."""
        axis, orders = self.dims - 1 - depth, sorted({each[-1] for each in needed})
        fraction = self._cells[axis].fraction
        taps: list[list[T]] = [[index, counts] for index, counts in self._pixels[axis]]
        for order in orders:
            for tap, weight in zip(taps, self._mode.weights(fraction, order), strict=True):
                tap.append(like(fraction, weight))
        for own in self.machine.each(taps, depth, self.dims):
            yield own[0], own[1], dict(zip(orders, own[2:], strict=True))
