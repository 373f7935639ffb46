"""Reading a vector of neighbouring points with whole loads, instead of lane by lane.

Near the identity, a vector's points run along one row of the image, and may step to another. A
*window* is one vector of adjacent pixels. One starts at the first point and another ends at the
last, and one instruction of AVX-512 picks any lanes from the two.
"""

from collections.abc import Sequence

from nthgrad._jit.llvm.values import Pointer, Value
from nthgrad._jit.numbers import F32, I32, I64, Element


class Windows:
    """For the vector of boxes at `offsets`.

    The argument "last box" is the greatest offset that a box can have. No window reads past it.
    """

    def __init__(self, offsets: Pointer, real: Element, side: int) -> None:
        self._offsets, self._real, self._side = offsets, real, side
        self._width = offsets.builder.target.lanes(real)

    def find(self) -> Value:
        """Place the windows, and return whether they hold every box."""
        offsets, real = self._offsets, self._real
        room = self._width - self._side  # How far into a window a box may start.
        last = offsets.builder.integer("last box").to(offsets.element) - room
        self._starts = offsets[0].clamp_max(last), (offsets[self._width - 1] - room).clamp_min(0)
        first, second = (offsets.load(self._width) - start for start in self._starts)
        in_first = first.is_index(room + 1)
        self._picks = first.where(in_first, second + self._width).to(I32 if real == F32 else I64)
        return (in_first | second.is_index(room + 1)).all() & (last >= 0)

    def boxes(self, lines: Sequence[Pointer]) -> list[list[Value]]:
        """Do as `transposes.gather_boxes` does."""
        return [self._row(line) for line in lines]

    def _row(self, line: Pointer) -> list[Value]:
        first, second = ((line + start).load(self._width).to(self._real) for start in self._starts)
        return [first.pick(self._picks + column, second) for column in range(self._side)]
