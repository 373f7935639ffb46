"""The frame of a solver's kernel: each vector lane solves one entry of the batch.

The kernel takes only the easy road. A lane that meets anything else is marked *unsure*.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from nthgrad._compiled import interrupts
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.lanes import concatenate
from nthgrad._jit.llvm.loops import loop_with_exit
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import BOOL, F64, I64

WORD = 8  # Bytes.
_FEW = 8  # So many numbers are copied by straight code.
_INLINED_CALLS = 24  # Of elementary functions. More would take long to compile.
Leave = Callable[[Value], None]


class Cell:
    """A value, or a mask, that loops and branches may change."""

    def __init__(self, initial: Value) -> None:
        self._like = initial
        self._slot = initial.builder.assign(f"alloca {initial.type}", at_entry=True)
        self.set(initial)

    @property
    def value(self) -> Value:
        like = self._like
        return like.builder.emit(like.element, like.lanes, f"load {like.type}, ptr {self._slot}")

    def set(self, new: Value | float, where: Value | None = None) -> None:
        new = self._like.like(new)
        new = new if where is None else new.where(where, self.value)
        new.builder.append(f"store {new}, ptr {self._slot}")

    def add(self, mask: Value) -> None:
        self.set(self.value | mask)

    def remove(self, mask: Value) -> None:
        self.set(self.value & ~mask)


class Array:
    """Numbers for each lane. One that is `unrolled` stays in registers, if they suffice."""

    def __init__(self, frame: Frame, start: Pointer, count: int, unrolled: bool) -> None:
        self._frame, self._start, self.count, self.unrolled = frame, start, count, unrolled

    def __getitem__(self, index: Index) -> Value:
        return (self._start + index * self._frame.width).load(self._frame.width)

    def __setitem__(self, index: Index, value: Value | float) -> None:
        (self._start + index * self._frame.width).store(self._frame.real(value))

    def part(self, first: Index, count: int) -> Array:
        return Array(self._frame, self._start + first * self._frame.width, count, self.unrolled)

    def indices(self, count: int | None = None) -> Iterator[Index]:
        count = self.count if count is None else count
        return self._frame.builder.each(count, unrolled=self.unrolled or count <= 1)

    def fill(self, values: Iterable[Value | float], where: Value | None = None) -> Array:
        for index, value in enumerate(values):
            self.put(index, value, where)
        return self

    def put(self, index: Index, value: Value | float, where: Value | None) -> None:
        self[index] = value if where is None else self._frame.real(value).where(where, self[index])

    def compute(self, value: Callable[[Any], Value | float], where: Value | None = None) -> Array:
        for index in self.indices():
            self.put(index, value(index), where)
        return self

    def pick(self, index: Value) -> Value:
        """Return each lane's number at its own index, or NaN if there is none."""
        frame, inside = self._frame, index.clamp_min(0).clamp_max(self.count - 1)
        lanes = frame.builder.vector(range(frame.width), I64)
        addresses = (inside.to(I64) * frame.width + lanes) * WORD + self._start.as_integer()
        return frame.read(addresses).where(inside.eq(index), math.nan)

    def search(self, x: Value, counts_ties: bool) -> Value:
        """Count the numbers below x, which rise. All lie below a NaN, as in PyTorch."""
        found = self._frame.real(0)
        for power in reversed(range(self.count.bit_length())):
            knot = self.pick(found + (2**power - 1))
            is_below = ~(knot > x if counts_ties else knot >= x)
            found = (found + 2**power).where(is_below & (found + 2**power <= self.count), found)
        return found

    def lane(self, index: Index, lane: int) -> Value:
        return self._start[index * self._frame.width + lane]

    def sum(self, term: Callable[[Any], Value]) -> Value:
        total = Cell(self._frame.real(0))
        for index in self.indices():
            total.set(total.value + term(index))
        return total.value

    def all(self, condition: Callable[[Any], Value]) -> Value:
        total = Cell(self._frame.mask(True))
        for index in self.indices():
            total.set(total.value & condition(index))
        return total.value


class Frame:
    """Inside `blocks`, `entries` has each lane's entry. Lanes past the last entry repeat it."""

    entries: Value
    unsure: Cell
    iterations: Cell
    residual: Cell

    def __init__(self, builder: Builder, width: int) -> None:
        self.builder, self.width = builder, width
        builder.inlines = _INLINED_CALLS
        self.words = 0  # Of scratch memory, for each thread.
        self.size = 0  # The operations of graphs that have been written.
        task = builder.bounds()[0]
        self._scratch = builder.pointer("scratch", F64) + task * builder.integer("words")
        self._watch = interrupts.Watch(builder)

    def real(self, number: Value | float) -> Value:
        return self.builder.constant(0, F64, self.width).like(number)

    def mask(self, flag: bool) -> Value:
        return self.builder.constant(flag, BOOL, self.width)

    def cell(self, initial: Value | float) -> Cell:
        if isinstance(initial, Value) and initial.lanes:
            return Cell(initial)
        return Cell(self.mask(initial) if isinstance(initial, bool) else self.real(initial))

    def setting(self, name: str) -> Value:
        return self.real(self.builder.real(name))

    def array(self, count: int, unrolled: bool = False) -> Array:
        if unrolled:
            return Array(self, self.builder.array(F64, max(1, count) * self.width), count, True)
        return Array(self, self._reserve(count), count, False)

    def _reserve(self, count: int) -> Pointer:
        start, self.words = self._scratch + self.words, self.words + count * self.width
        return start

    def rows(self, count: int) -> Value:
        """Reserve a row of `count` numbers for each lane, and return their addresses."""
        offsets = self.builder.vector([lane * count * WORD for lane in range(self.width)], I64)
        return offsets + self._reserve(count).as_integer()

    def addresses(self, name: str) -> Value:
        """Return where each lane's row of an argument starts."""
        return self.entries * self.builder.integer(f"{name} stride") + self.builder.integer(name)

    def read(self, addresses: Value, index: Index = 0) -> Value:
        return concatenate([Pointer.at(addresses[n], F64)[index] for n in range(self.width)])

    def fetch(self, addresses: Value, count: int) -> Array:
        return self.array(count, count <= _FEW).compute(lambda index: self.read(addresses, index))

    def deliver(self, addresses: Value, row: Array, where: Value | None = None) -> None:
        if where is not None:
            addresses = addresses.where(where, self._reserve(row.count).as_integer())
        starts = [Pointer.at(addresses[lane], F64) for lane in range(self.width)]
        for index in row.indices():
            for lane, start in enumerate(starts):
                start[index] = row.lane(index, lane)

    def row(self, values: Sequence[Value]) -> Array:
        return self.array(len(values), len(values) <= _FEW).fill(values)

    def if_any(self, mask: Value) -> AbstractContextManager[None]:
        return self.builder.when(mask.any())

    @contextmanager
    def repeat(
        self, most: int = 1 << 62, *, is_long: bool = False
    ) -> Iterator[tuple[Value, Leave]]:
        """Yields the count, and a function that leaves the loop unless some lane is marked."""
        with loop_with_exit(self.builder, most) as (count, leave):
            if is_long:
                leave(self._watch.goes_on())
            yield count, lambda mask: leave(mask.any())

    @contextmanager
    def blocks(self) -> Iterator[None]:
        """Run the body for each vector of entries. An unsure entry's first result becomes NaN."""
        builder, count = self.builder, self.builder.integer("entries")
        with (
            self._watch.shares(count) as (first, last),
            builder.loop(first, last, self.width) as at,
        ):
            self.entries = (builder.vector(range(self.width), I64) + at).clamp_max(count - 1)
            self.unsure, self.iterations, self.residual = map(self.cell, (False, 0, 0))
            yield
            with self.if_any(unsure := self.unsure.value):
                self.deliver(self.addresses("out"), self.row([self.real(math.nan)]), unsure)
                self._watch.note_unsure()
            with builder.when(builder.integer("notes").ne(0)):
                notes = self.row([self.iterations.value, self.residual.value])
                self.deliver(self.entries * (2 * WORD) + builder.integer("notes"), notes)
