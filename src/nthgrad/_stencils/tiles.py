"""The sum over taps in a Triton kernel. Channels lie along the last axis of a tile."""

from collections.abc import Iterator, Sequence

from nthgrad._jit.numbers import Element
from nthgrad._jit.triton.source import Program, Tile, Total
from nthgrad._stencils.axis import Axis

_MOST_UNROLLED_TAPS = 16


class Tiles:
    def __init__(self, program: Program, real: Element, shape: Sequence[int]) -> None:
        self._program, self._real, self._shape = program, real, shape

    def pixels(self, axis: Axis[Tile], first: Tile) -> list[tuple[Tile, Tile]]:
        whole = self._program.index
        if not axis.drops_taps:
            return [(index.to(whole), counts) for index, counts in axis.pixels(first)]
        indices = map(first.to(whole).shifted, range(axis.taps))
        return [(index, index.is_index_of(axis.size.to(whole))) for index in indices]

    def each(
        self, taps: Sequence[Sequence[Tile]], depth: int, dims: int
    ) -> Iterator[Sequence[Tile]]:
        if dims - depth < 3 or len(taps) ** dims <= _MOST_UNROLLED_TAPS:
            yield from taps
            return
        with self._program.loop(len(taps)) as turn:
            chosen = taps[0]
            for number, tap in enumerate(taps[1:], 1):
                pairs = zip(tap, chosen, strict=True)
                chosen = [new.where(turn.eq(number), old) for new, old in pairs]
            yield chosen

    def sum(self) -> Total:
        return Total(self._program, self._real, self._shape)

    def sum_channels(self, data: Tile) -> Tile:
        return data.sum(len(self._shape) - 1)
