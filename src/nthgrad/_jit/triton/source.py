"""Writing a Triton kernel's source. Each operation appends a line."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager

from nthgrad._jit.numbers import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    Element,
    Number,
)

_TYPES = {
    BOOL: "tl.int1",
    I8: "tl.int8",
    U8: "tl.uint8",
    I16: "tl.int16",
    U16: "tl.uint16",
    I32: "tl.int32",
    U32: "tl.uint32",
    I64: "tl.int64",
    F16: "tl.float16",
    BF16: "tl.bfloat16",
    F32: "tl.float32",
    F64: "tl.float64",
}
_MUTABLE = "total_"
RECIPROCAL = "factor", "shift"


def reciprocal(divisor: int) -> tuple[int, int]:
    """Return m and s with n // divisor = (n · m // 2³² + n) >> s below 2³¹. m wraps to int32."""
    shift = (divisor - 1).bit_length()
    factor = (((1 << shift) - divisor) << 32) // divisor + 1
    return factor - (factor >> 31 << 32), shift


class Tile(Number):
    """A scalar or a block of values. Shapes broadcast."""

    def __init__(self, program: Program, element: Element, name: str) -> None:
        self.program, self.element, self._name = program, element, name
        self.factors: tuple[Tile, Tile] | None = None  # If it is a product.
        self.summands: tuple[Tile, int] = self, 0  # If it is `shifted`.
        self.argument = ""  # Its name, if it is an integer argument.

    def __str__(self) -> str:
        return self._name

    def _emit(self, expression: str, element: Element | None = None) -> Tile:
        return self.program.emit(element or self.element, expression)

    def like(self, other: Tile | float) -> Tile:
        return other if isinstance(other, Tile) else self.program.constant(other, self.element)

    def _binary(self, symbol: str, other: Tile | float) -> Tile:
        if symbol == "/" and self.element == F32:  # The plain operator is approximate.
            return self._emit(f"tl.div_rn({self}, {self.like(other)})")
        if symbol in ("//", "%") and self.element == I32 and (name := self.like(other).argument):
            # A GPU takes 25 instructions to divide, so this multiplies by a reciprocal.
            factor, shift = (self.program.integer(f"{name} {part}") for part in RECIPROCAL)
            high = f"tl.umulhi({self.view(U32)}, {factor.view(U32)})"
            quotient = self._emit(f"({high} + {self.view(U32)}) >> {shift.view(U32)}", U32)
            return quotient.view(I32) if symbol == "//" else self - quotient.view(I32) * other
        result = self._emit(f"{self} {symbol} {self.like(other)}")
        result.factors = (self, self.like(other)) if symbol == "*" else None
        return result

    def _compare(self, symbol: str, other: Tile | float) -> Tile:
        return self._emit(f"{self} {symbol} {self.like(other)}", BOOL)

    def where(self, condition: Tile, other: Tile | float) -> Tile:
        return self._emit(f"tl.where({condition}, {self}, {self.like(other)})")

    def shifted(self, step: int) -> Tile:
        """Add a number, and remember it, so that neighbours can share the work on an address."""
        result = Tile(self.program, self.element, str(self + step if step else self))
        result.summands = self.summands[0], self.summands[1] + step
        return result

    def is_index_of(self, length: Tile) -> Tile:
        """Return 0 ≤ self < length, in one comparison."""
        unsigned = f".to(tl.uint{self.element.bits}, bitcast=True)"
        return self._emit(f"{self}{unsigned} < {length}{unsigned}", BOOL)

    def clamp_max(self, high: Tile | float) -> Tile:
        if self.program.interpreted:  # Its minimum would keep NaN.
            return super().clamp_max(high)
        return self._emit(f"tl.minimum({self}, {self.like(high)})")

    def __invert__(self) -> Tile:
        return self.eq(0)

    def __neg__(self) -> Tile:
        return self._emit(f"-{self}")

    def abs(self) -> Tile:
        return self._emit(f"tl.abs({self})")

    def floor(self) -> Tile:
        return self._emit(f"tl.floor({self})")

    def sqrt(self) -> Tile:
        return self._emit(f"tl.sqrt_rn({self})" if self.element == F32 else f"tl.sqrt({self})")

    def sin(self) -> Tile:
        return self._emit(f"tl.sin({self})")

    def cos(self) -> Tile:
        return self._emit(f"tl.cos({self})")

    def round(self) -> Tile:
        """Round halves to even. The library's function is missing from the interpreter."""
        below = self.floor()
        odd = ((below * 0.5).floor() * 2).ne(below)
        rest = self - below
        return (below + 1).where((rest > 0.5) | (rest.eq(0.5) & odd), below)

    def to(self, element: Element) -> Tile:
        return (
            self
            if element == self.element
            else self._emit(f"{self}.to({_TYPES[element]})", element)
        )

    def view(self, element: Element) -> Tile:
        return self._emit(f"{self}.to({_TYPES[element]}, bitcast=True)", element)

    def sum(self, *axes: int) -> Tile:
        """Sum over axes of the program's whole shape, and keep them."""
        total = self
        for axis in axes:
            total = total._emit(f"tl.sum({total}, {axis}, keep_dims=True)")
        return total

    def max(self, axis: int) -> Tile:
        return self._emit(f"tl.max({self}, {axis}, keep_dims=True)")


# The parts of an offset are added to the pointer in turn. A constant last one costs nothing.
Offset = Tile | Sequence[Tile]


def offset_in_parts(start: Tile, indices: Sequence[Tile], strides: Sequence[Tile]) -> list[Tile]:
    """Return start + Σ index · stride, with each index's shift as a part of its own."""
    shifts = []
    for index, stride in zip(indices, strides, strict=True):
        base, step = index.summands
        start += base * stride
        shifts += [stride * step] if step else []
    return [start, *shifts]


class Total:
    """A sum that loops may add to. Its shape is fixed, as Triton requires."""

    def __init__(self, program: Program, element: Element, shape: Sequence[int]) -> None:
        self._program, self._shape, self._empty_at = program, [*shape], program.depth
        self.value = program.variable(element, f"tl.full({list(shape)}, 0, {_TYPES[element]})")

    def add(self, term: Tile) -> None:
        """Only here is a product fused with its addition, so positions round as on the CPU."""
        if self._empty_at == self._program.depth:  # The compiler would keep 0 + term.
            self._program.append(f"{self.value} = tl.broadcast_to({term}, {self._shape})")
        elif term.factors:
            a, b = (f"tl.broadcast_to({factor}, {self._shape})" for factor in term.factors)
            self._program.append(f"{self.value} = tl.fma({a}, {b}, {self.value})")
        else:
            self._program.append(f"{self.value} += {term}")
        self._empty_at = 0


class Program:
    """Arguments are declared by their first use. `tensors` gives each pointer's element.

    Integers have the element `index`. They are never specialised on, so that new sizes reuse
    the kernel; what a kernel should know of them, it states as a multiple. Only those named in
    `ones` are constants.
    """

    def __init__(
        self, tensors: Mapping[str, Element], index: Element, ones: Set[str], interpreted: bool
    ) -> None:
        self.tensors, self.index, self._ones, self.interpreted = tensors, index, ones, interpreted
        self.pointers: dict[str, str] = {}
        self.integers: dict[tuple[str, int], str] = {}
        self.reals: dict[tuple[str, Element], str] = {}
        self._numbers, self.depth = itertools.count(), 1
        self._known: dict[str, Tile] = {}
        self._invariants: dict[str, str] = {}
        self._lines: list[str] = []

    def source(self, name: str) -> str:
        integers = [f"{parameter}: {_TYPES[self.index]}" for parameter in self.integers.values()]
        reals = [f"{given}: tl.int{real.bits}" for (_, real), given in self.reals.items()]
        header = f"def {name}({', '.join([*self.pointers.values(), *integers, *reals])}):"
        invariants = [f"    {name} = {value}" for value, name in self._invariants.items()]
        return "\n".join([header, *invariants, *self._lines, ""])

    def append(self, line: str) -> None:
        self._lines.append("    " * self.depth + line)

    def variable(self, element: Element, initial: str, prefix: str = _MUTABLE) -> Tile:
        tile = Tile(self, element, f"{prefix}{next(self._numbers)}")
        self.append(f"{tile} = {initial}")
        return tile

    def emit(self, element: Element, expression: str) -> Tile:
        """Repeated expressions share a line, which spares the compiler and the interpreter."""
        if expression not in self._known or _MUTABLE in expression:
            self._known[expression] = self.variable(element, expression, "v")
        return self._known[expression]

    def _invariant(self, element: Element, expression: str) -> Tile:
        name = self._invariants.setdefault(expression, f"c{len(self._invariants)}")
        return Tile(self, element, name)

    def constant(self, number: float, element: Element) -> Tile:
        # A bare float would be rounded to float32.
        literal = repr(int(number)) if not element.floating else repr(float(number))
        if not math.isfinite(number):
            literal = f"float('{literal}')"
        return self._invariant(element, f"tl.full([], {literal}, {_TYPES[element]})")

    def integer(self, name: str, multiple: int = 1) -> Tile:
        """Return the integer argument `name`, which the caller promises is such a multiple."""
        if name in self._ones:
            return self.constant(1, self.index)
        parameter = self.integers.setdefault((name, multiple), _identifier(f"{name} by {multiple}"))
        value = self._invariant(self.index, f"{parameter}.to({_TYPES[self.index]}) * {multiple}")
        value.argument = name
        return value

    def real(self, name: str, element: Element) -> Tile:
        """Return the real argument `name`. It comes as bits, as Triton rounds floats to float32."""
        parameter = self.reals.setdefault((name, element), _identifier(f"{name} bits"))
        bits = f"{parameter}.to(tl.int{element.bits})"
        return self._invariant(element, f"{bits}.to({_TYPES[element]}, bitcast=True)")

    def number(self) -> Tile:
        """Return this instance's place in the launch."""
        return self.emit(I32, "tl.program_id(0)").to(self.index)

    def lanes(self, shape: Sequence[int], axis: int) -> Tile:
        """Count along one axis of a block."""
        spread = ", ".join(":" if other == axis else "None" for other in range(len(shape)))
        return self.emit(I32, f"tl.arange(0, {shape[axis]})[{spread}]").to(self.index)

    @contextmanager
    def loop(self, stop: Tile | int, step: int = 1) -> Iterator[Tile]:
        # Triton 3.6's interpreter cannot take `range` of an argument under a recent NumPy.
        counter = self.variable(self.index, str(self.constant(0, self.index)), "turn")
        with self._block(f"while {counter} < {stop}:"):
            yield counter
            self.append(f"{counter} += {step}")

    def replace_rarely(self, value: Tile, is_rare: Tile, other: Callable[[], Tile]) -> Tile:
        """Return `other()` where `is_rare` holds. Only a block that has such a lane computes it."""
        result = self.variable(value.element, str(value))
        with self._block(f"if tl.max({is_rare.to(F32)}) > 0:"):
            self.append(f"{result} = {other().where(is_rare, value)}")
        return self.emit(value.element, str(result))

    def by_vector_atomics(self) -> Iterator[bool]:
        """Go through two branches: for GPUs that add four floats in one instruction, and others."""
        if not self.interpreted:
            with self._block("if tl.target_info.cuda_capability_geq(9, 0):"):
                yield True
        with self._block("if True:" if self.interpreted else "else:"):
            yield False

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self.append(header)
        self.depth += 1
        outside = dict(self._known)
        yield
        self.depth -= 1
        self._known = outside

    def _address(self, name: str, offset: Offset) -> str:
        address = self.pointers.setdefault(name, _identifier(name))
        for part in [offset] if isinstance(offset, Tile) else offset:
            address = str(self.emit(I64, f"{address} + {part}"))
        return address

    def _mask(self, mask: Tile | None) -> Tile | None:
        # The interpreter turns a scalar comparison into integers when it broadcasts it.
        return mask.ne(0) if mask is not None and self.interpreted else mask

    def load(self, name: str, offset: Offset, mask: Tile | None = None) -> Tile:
        """Lanes outside `mask` are zero."""
        if mask is None:
            return self.emit(self.tensors[name], f"tl.load({self._address(name, offset)})")
        return self.emit(
            self.tensors[name], f"tl.load({self._address(name, offset)}, {self._mask(mask)}, 0)"
        )

    def store(self, name: str, offset: Offset, value: Tile, mask: Tile | None = None) -> None:
        """Store `value`, converted to the tensor's element."""
        element = self.tensors[name]
        if element == BF16:
            value = value.to(F32)
            if self.interpreted:  # The interpreter truncates where hardware rounds.
                bits = value.view(I32)
                value = (bits + 0x7FFF + ((bits >> 16) & 1)).view(F32).where(value.eq(value), value)
        self.append(
            f"tl.store({self._address(name, offset)}, {value.to(element)}, {self._mask(mask)})"
        )

    def atomic(self, verb: str, name: str, offset: Offset, value: Tile, mask: Tile) -> None:
        address = self._address(name, offset)
        self.append(f"tl.atomic_{verb}({address}, {value}, {self._mask(mask)}, sem='relaxed')")


def _identifier(name: str) -> str:
    return "".join(letter if letter.isalnum() else "_" for letter in name) + "_"
