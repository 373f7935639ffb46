"""A small matrix in each lane."""

from collections.abc import Iterator

from nthgrad._compiled.frame import Array, Frame
from nthgrad._jit.llvm.values import Index, Value

_FEW = 3  # Up to so many unknowns stay in registers.


class Square:
    """Its entries are stored row by row."""

    def __init__(self, frame: Frame, size: int) -> None:
        self._frame, self.size = frame, size
        self.entries = frame.array(size * size, size <= _FEW)

    def vector(self) -> Array:
        return self._frame.array(self.size, self.entries.unrolled)

    def row(self, index: Index) -> Array:
        return self.entries.part(index * self.size, self.size)

    def times(self, x: Array) -> Array:
        return self.vector().compute(lambda i: x.sum(lambda j: self.row(i)[j] * x[j]))

    def bound(self, x: Array) -> Array:
        """Return |this| · x."""
        return self.vector().compute(lambda i: x.sum(lambda j: self.row(i)[j].abs() * x[j]))

    def overlap(self, other: "Square") -> Value:
        """Return the trace of |this| · |other|. With an inverse, no units change that."""
        line = self.row(0)
        return line.sum(lambda i: line.sum(lambda j: (self.row(i)[j] * other.row(j)[i]).abs()))

    def inverse(self, is_symmetric: bool) -> "Square":
        """By Gauss and Jordan's method, which destroys this matrix.

        A symmetric one takes no pivots, and its inverse is NaN unless it is positive definite.
        """
        result, line = Square(self._frame, self.size), self.row(0)
        result.entries.compute(lambda _: 0)
        for i in line.indices():
            # Rows of one size keep the units of the equations out of the choice of pivots.
            scale = self._frame.real(1) if is_symmetric else 1 / self._row_size(i)
            result.row(i)[i] = scale
            self._scale(i, scale)
        for k in line.indices():
            for i in self._others(k, not is_symmetric, above=False):
                swaps = self.row(i)[k].abs() > self.row(k)[k].abs()
                for matrix in (self, result):
                    matrix._swap(i, k, swaps)
            pivot = self.row(k)[k]
            scale = (1 / pivot).where(pivot > 0, float("nan")) if is_symmetric else 1 / pivot
            for matrix in (self, result):
                matrix._scale(k, scale)
            for i in self._others(k, True, above=True):
                factor = self.row(i)[k]
                for matrix in (self, result):
                    matrix._subtract(i, k, factor)
        return result

    def _others(self, k: Index, is_wanted: bool, above: bool) -> Iterator[Index]:
        """Yield the rows below k, and perhaps those above."""
        for i in self.row(0).indices() if is_wanted else ():
            if isinstance(i, int) and isinstance(k, int):
                yield from [i] * (i != k if above else i > k)
            else:
                assert isinstance(i, Value)
                with self._frame.builder.when(i.ne(k) if above else i > k):
                    yield i

    def _row_size(self, i: Index) -> Value:
        return self.row(i).sum(lambda j: self.row(i)[j].abs())

    def _scale(self, i: Index, factor: Value) -> None:
        self.row(i).compute(lambda j: self.row(i)[j] * factor)

    def _subtract(self, i: Index, k: Index, factor: Value) -> None:
        self.row(i).compute(lambda j: self.row(i)[j] - self.row(k)[j] * factor)

    def _swap(self, i: Index, k: Index, lanes: Value) -> None:
        one, other = self.row(i), self.row(k)
        for j in one.indices():
            one[j], other[j] = other[j].where(lanes, one[j]), one[j].where(lanes, other[j])


def dot(a: Array, b: Array) -> Value:
    return a.sum(lambda i: a[i] * b[i])
