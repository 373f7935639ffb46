"""Stencils in Triton kernels. Sums go one axis at a time, so few weights are held at once."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

from nthgrad._jit.numbers import total
from nthgrad._jit.triton_source import Program, Tile, Total
from nthgrad.sampling import _stencil
from nthgrad.sampling._stencil import Orders

Terms = Mapping[Orders, Tile | float]

_MOST_UNROLLED_TAPS = 16


def combine(terms: Terms, partials: Mapping[Orders, Tile]) -> Tile | None:
    products = [partials[orders] * coefficient for orders, coefficient in terms.items()]
    return total(products) if products else None


class Stencils:
    """A block of points. Lists are x first, and `present` masks the points that exist."""

    def __init__(
        self,
        program: Program,
        mode: str,
        located: Sequence[tuple[_stencil.Axis[Tile], _stencil.Cell[Tile]]],
        directions: dict[str, Sequence[Tile]],
        present: Tile,
    ) -> None:
        self._program, self._mode, self._directions = program, mode, directions
        self._cells = [cell for _, cell in located]
        self._pixels = [
            [(index.to(program.index), counts) for index, counts in axis.pixels(cell.first)]
            for axis, cell in located
        ]
        self.defined = functools.reduce(operator.and_, [c.defined for c in self._cells], present)
        self._reaches = self.defined
        for taps in self._pixels:
            self._reaches &= functools.reduce(operator.or_, [counts for _, counts in taps])

    def terms(self, axes: Sequence[int], without: str = "") -> Terms:
        """Expand the derivative along `axes` and the directions, less one."""
        directions = [vector for name, vector in self._directions.items() if name != without]
        return _stencil.expand(self._mode, [cell.gain for cell in self._cells], directions, axes)

    def blanked(self, result: Tile | None) -> Tile:
        """Give zero to points that read nothing, and NaN to those without a position."""
        blank = self._cells[0].fraction.like(0).where(self.defined, float("nan"))
        return blank if result is None else result.where(self._reaches, blank)

    def _taps(self, axis: int, orders: set[int]) -> Iterator[tuple[Tile, Tile, dict[int, Tile]]]:
        """Yield each tap's index along an axis, whether it counts, and its weight at each order."""
        fraction, pixels = self._cells[axis].fraction, self._pixels[axis]
        weights = {
            k: [*map(fraction.like, _stencil.weights(self._mode, fraction, k))]
            for k in sorted(orders)
        }
        if axis < 2 or len(pixels) ** len(self._cells) <= _MOST_UNROLLED_TAPS:
            for tap, (index, counts) in enumerate(pixels):
                yield index, counts, {order: each[tap] for order, each in weights.items()}
            return
        with self._program.loop(len(pixels)) as turn:

            def pick(options: Sequence[Tile]) -> Tile:
                chosen = options[0]
                for tap, option in enumerate(options[1:], 1):
                    chosen = option.where(turn.eq(tap), chosen)
                return chosen

            index, counts = map(pick, zip(*pixels, strict=True))
            yield index, counts, {order: pick(each) for order, each in weights.items()}

    def partials(
        self,
        wanted: set[Orders],
        load: Callable[[Sequence[Tile], Tile], Tile],
        shape: Sequence[int],
    ) -> dict[Orders, Tile]:
        """Return derivatives in the fractions. `load(indices, mask)` gives a tile of `shape`."""

        def contract(
            needed: set[Orders], indices: tuple[Tile, ...], mask: Tile
        ) -> dict[Orders, Tile]:
            axis = len(self._cells) - len(indices) - 1
            if axis < 0:
                return {(): load(indices, mask)}
            sums = {
                o: Total(self._program, self._cells[0].fraction.element, shape)
                for o in sorted(needed)
            }
            for index, counts, weights in self._taps(axis, {orders[-1] for orders in needed}):
                inner = contract(
                    {orders[:-1] for orders in needed}, (index, *indices), mask & counts
                )
                for orders, variable in sums.items():
                    variable.add(inner[orders[:-1]] * weights[orders[-1]])
            return {orders: variable.value for orders, variable in sums.items()}

        return contract(wanted, (), self.defined) if wanted else {}

    def spread(
        self,
        values: Sequence[tuple[Terms, Tile]],
        add: Callable[[Sequence[Tile], Tile, Tile], None],
    ) -> None:
        """The adjoint of `partials`: call `add(indices, share, mask)` for each tap."""

        def descend(
            shares: Sequence[tuple[Orders, Tile]], indices: tuple[Tile, ...], mask: Tile
        ) -> None:
            axis = len(self._cells) - len(indices) - 1
            merged = {
                orders: total([share for other, share in shares if other == orders])
                for orders in dict(shares)
            }
            if axis < 0:
                add(indices, merged[()], mask)
                return
            for index, counts, weights in self._taps(axis, {orders[-1] for orders in merged}):
                inner = [
                    (orders[:-1], share * weights[orders[-1]]) for orders, share in merged.items()
                ]
                descend(inner, (index, *indices), mask & counts)

        if shares := [
            (o, value * factor) for terms, value in values for o, factor in terms.items()
        ]:
            descend(shares, (), self.defined)
