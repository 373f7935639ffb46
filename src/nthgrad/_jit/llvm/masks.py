"""Masks of lanes, kept in memory in the form that the processor applies fastest."""

from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.values import Index, Value
from nthgrad._jit.numbers import BOOL, F32, I32, I64, Element


class Masks:
    """Stack storage for `count` masks, each for a vector of `element`.

    AVX-512 takes a bit for each lane. Other processors take lanes of all ones or all zeros.
    `pinned` is as in `Pointer.load`.
    """

    def __init__(self, builder: Builder, element: Element, count: int, *, pinned: bool) -> None:
        self._builder, self._as_bits = builder, builder.target.has_masks
        self._pinned = pinned
        self._lanes = lanes = builder.target.lanes(element)
        if self._as_bits:
            self._start = builder.array(Element(f"i{lanes}", f"i{lanes}", lanes, False), count)
        else:
            self._start = builder.array(I32 if element == F32 else I64, count * lanes)

    def store(self, number: Index, mask: Value) -> None:
        stored = self._start.element
        if self._as_bits:
            self._start[number] = self._builder.emit(stored, None, f"bitcast {mask} to {stored.ir}")
        else:
            (self._start + number * self._lanes).store(-mask.to(stored))

    def _bits(self, number: Index) -> Value:
        stored = (self._start + number).load(pinned=self._pinned)
        return self._builder.emit(BOOL, self._lanes, f"bitcast {stored} to {BOOL.of(self._lanes)}")

    def keep(self, number: Index, vector: Value) -> Value:
        """Return `vector`, with zero in the lanes that the mask leaves out."""
        if self._as_bits:
            return vector.where(self._bits(number), 0)
        stored = (self._start + number * self._lanes).load(self._lanes, pinned=self._pinned)
        return (vector.view(stored.element) & stored).view(vector.element)

    def add_product(self, number: Index, total: Value, weight: Value, vector: Value) -> Value:
        """Return `total + weight · vector`, with `vector` zero where the mask leaves it out."""
        if self._as_bits:
            return (total + weight * vector).where(self._bits(number), total)
        return total + weight * self.keep(number, vector)
