"""Scalars and vectors of a kernel under construction. Each operation appends LLVM code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from nthgrad._jit.numbers import BF16, BOOL, F16, F32, I32, I64, U8, U16, U32, Element, Number

if TYPE_CHECKING:
    from nthgrad._jit.llvm.builder import Builder


LINE_BYTES = 64
_ADDRESS = Element("p0", "ptr", 64, False)
# On floats, and on integers.
_OPCODES = {
    "+": ("fadd", "add"),
    "-": ("fsub", "sub"),
    "*": ("fmul", "mul"),
    "/": ("fdiv", ""),
    "//": ("", "udiv"),
    "%": ("", "urem"),
    "&": ("", "and"),
    "|": ("", "or"),
    "^": ("", "xor"),
    "<<": ("", "shl"),
    ">>": ("", "lshr"),
    "<": ("olt", "slt"),
    "<=": ("ole", "sle"),
    ">": ("ogt", "sgt"),
    ">=": ("oge", "sge"),
    "==": ("oeq", "eq"),
    "!=": ("une", "ne"),
}


class Value(Number):
    """A scalar (`lanes` is None) or a vector. Scalars and Python numbers broadcast."""

    def __init__(self, builder: Builder, element: Element, lanes: int | None, ref: str) -> None:
        self.builder, self.element, self.lanes, self.ref = builder, element, lanes, ref

    @property
    def type(self) -> str:
        return self.element.of(self.lanes)

    @property
    def width(self) -> int:
        return self.lanes or 1

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def _emit(self, instruction: str, element: Element | None = None) -> Value:
        return self.builder.emit(element or self.element, self.lanes, instruction)

    def like(self, other: Operand) -> Value:
        """Return `other` with at least this value's lanes; a number also takes its element."""
        if not isinstance(other, Value):
            return self.builder.constant(other, self.element, self.lanes)
        return other.broadcast(self.lanes) if self.lanes and not other.lanes else other

    def _pair(self, other: Operand) -> tuple[Value, Value]:
        right = self.like(other)
        return right.like(self), right

    def _binary(self, symbol: str, other: Operand) -> Value:
        left, right = self._pair(other)
        on_floats, on_integers = _OPCODES[symbol]
        opcode = on_floats + self.builder.float_flags if self.element.floating else on_integers
        return left._emit(f"{opcode} {left}, {right.ref}")

    def _compare(self, symbol: str, other: Operand) -> Value:
        left, right = self._pair(other)
        on_floats, on_integers = _OPCODES[symbol]
        opcode = f"fcmp {on_floats}" if self.element.floating else f"icmp {on_integers}"
        return left._emit(f"{opcode} {left}, {right.ref}", BOOL)

    def is_index(self, length: Operand) -> Value:
        """Whether 0 ≤ this integer < `length`, in one comparison."""
        left, right = self._pair(length)
        return left._emit(f"icmp ult {left}, {right.ref}", BOOL)

    def __invert__(self) -> Value:
        return self._binary("^", -1)

    def __neg__(self) -> Value:
        return self._emit(f"fneg {self}") if self.element.floating else 0 - self

    def where(self, condition: Value, other: Operand) -> Value:
        left, right = condition.like(self)._pair(other)
        return left._emit(f"select {condition}, {left}, {right}")

    def _intrinsic(self, name: str, lanes: int | None, *before: Value) -> Value:
        suffix = f"v{self.lanes}" * bool(self.lanes) + self.element.name
        return self.builder.call(f"llvm.{name}.{suffix}", self.element, lanes, *before, self)

    def addcmul(self, left: Value, right: Value) -> Value:
        """Return this + left · right, fused if the processor can, inside `Builder.exact` too."""
        return self._intrinsic("fmuladd", self.lanes, left, right)

    def floor(self) -> Value:
        return self._intrinsic("floor", self.lanes)

    def round(self) -> Value:
        """Round halves to even."""
        return self._intrinsic("nearbyint", self.lanes)

    def abs(self) -> Value:
        return self._intrinsic("fabs", self.lanes)

    __abs__ = abs

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def sqrt(self) -> Value:
        return self._intrinsic("sqrt", self.lanes)

    def min(self) -> Value:
        """Return the least lane of an integer vector."""
        return self._intrinsic("vector.reduce.smin", None)

    def max(self) -> Value:
        return self._intrinsic("vector.reduce.smax", None)

    def any(self) -> Value:
        return self._intrinsic("vector.reduce.or", None)

    def all(self) -> Value:
        return self._intrinsic("vector.reduce.and", None)

    def view(self, element: Element) -> Value:
        """Reinterpret the bits. A vector gets as many lanes as hold them."""
        lanes = self.lanes and self.lanes * self.element.bits // element.bits
        return self.builder.emit(element, lanes, f"bitcast {self} to {element.of(lanes)}")

    def _cast(self, opcode: str, element: Element) -> Value:
        return self._emit(f"{opcode} {self} to {element.of(self.lanes)}", element)

    def to(self, element: Element) -> Value:
        """Convert each lane. A float must be in range before it becomes an integer."""
        source = self.element
        if source == element:
            return self
        if source in (F16, BF16):
            return self._widen_half().to(element)
        if element in (F16, BF16):
            return self.to(F32)._narrow_to_half(element)
        if source.ir == element.ir:  # Only the meaning of the sign differs.
            return Value(self.builder, element, self.lanes, self.ref)
        if source in (BOOL, U8, U16, U32):
            return self._cast("uitofp" if element.floating else "zext", element)
        if source.floating != element.floating:
            return self._cast("sitofp" if element.floating else "fptosi", element)
        if element.bits > source.bits:
            return self._cast("fpext" if element.floating else "sext", element)
        return self._cast("fptrunc" if element.floating else "trunc", element)

    def _widen_half(self) -> Value:
        if self.element == BF16:
            return (self._cast("zext", I32) << 16).view(F32)
        return self.view(self.builder.target.native_half())._cast("fpext", F32)

    def _narrow_to_half(self, element: Element) -> Value:
        if element == F16:
            return self._cast("fptrunc", self.builder.target.native_half()).view(F16)
        bits = self.view(I32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return nearest_even.where(self.eq(self), 0x7FC0)._cast("trunc", BF16)

    def __getitem__(self, lane: int) -> Value:
        return self.builder.emit(self.element, None, f"extractelement {self}, i32 {lane}")

    def broadcast(self, lanes: int) -> Value:
        """Repeat a scalar."""
        insert = f"insertelement {self.element.of(1)} poison, {self}, i32 0"
        return self.builder.emit(self.element, 1, insert).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`, which has as many."""
        mask = self.builder.vector(picks, I32)
        instruction = f"shufflevector {self}, {self if other is None else other}, {mask}"
        return self.builder.emit(self.element, len(picks), instruction)

    def pick(self, picks: Value, other: Value) -> Value:
        """Do as `shuffle` does, with lanes chosen at run time. For whole vectors of floats."""
        name = f"llvm.x86.avx512.vpermi2var.{'ps' if self.element == F32 else 'pd'}.512"
        return self.builder.call(name, self.element, self.lanes, self, picks, other)


Operand: TypeAlias = Value | float
Index: TypeAlias = Value | int


class Pointer:
    """An address. Adding to it and indexing it count in elements."""

    __slots__ = ("builder", "element", "ref")

    def __init__(self, builder: Builder, element: Element, ref: str) -> None:
        self.builder, self.element, self.ref = builder, element, ref

    def __add__(self, offset: Index) -> Pointer:
        index = offset.to(I64) if isinstance(offset, Value) else f"i64 {offset}"
        ref = self.builder.assign(f"getelementptr {self.element.ir}, ptr {self.ref}, {index}")
        return Pointer(self.builder, self.element, ref)

    def load(self, lanes: int | None = None, *, pinned: bool = False) -> Value:
        """A `pinned` load stays inside its loop. LLVM would hoist it, and then spill it."""
        source = f"{self.element.of(lanes)}, ptr {self.ref}, align {self.element.bits // 8}"
        return self.builder.emit(self.element, lanes, f"load {'volatile ' * pinned}{source}")

    def gather(self, offsets: Value, element: Element) -> Value:
        """Load one `element`, which may be wider than this pointer's, at each offset."""
        builder, lanes = self.builder, offsets.width
        addresses = builder.emit(
            _ADDRESS, lanes, f"getelementptr {self.element.ir}, ptr {self.ref}, {offsets}"
        )
        arguments = (
            builder.constant(self.element.bits // 8, I32),
            builder.constant(1, BOOL, lanes),
            builder.constant(0, element, lanes),
        )
        name = f"llvm.masked.gather.v{lanes}{element.name}.v{lanes}p0"
        return builder.call(name, element, lanes, addresses, *arguments)

    def as_integer(self) -> Value:
        return self.builder.emit(I64, None, f"ptrtoint ptr {self.ref} to i64")

    @staticmethod
    def at(address: Value, element: Element) -> Pointer:
        """The inverse of `as_integer`."""
        builder = address.builder
        return Pointer(builder, element, builder.assign(f"inttoptr {address} to ptr"))

    def where(self, condition: Value, other: Pointer) -> Pointer:
        ref = self.builder.assign(f"select {condition}, ptr {self.ref}, ptr {other.ref}")
        return Pointer(self.builder, self.element, ref)

    def store(self, value: Operand) -> None:
        """Store `value`, converted to this pointer's element."""
        if not isinstance(value, Value):
            value = self.builder.constant(value, F32 if self.element.floating else self.element)
        stored = value.to(self.element)
        self.builder.append(f"store {stored}, ptr {self.ref}, align {self.element.bits // 8}")

    def load_masked(self, mask: Value) -> Value:
        """Load the lanes that `mask` selects, and touch no others. The rest are zero."""
        builder, element, lanes = self.builder, self.element, mask.width
        zeros = Value(builder, element, lanes, "zeroinitializer")
        name, arguments = self._masked("load", mask)
        return builder.call(name, element, lanes, *arguments, zeros)

    def store_masked(self, vector: Value, mask: Value) -> None:
        name, arguments = self._masked("store", mask)
        self.builder.call_void(name, vector.to(self.element), *arguments)

    def _masked(self, verb: str, mask: Value) -> tuple[str, list[Value]]:
        stored = self.element.ir if self.element.ir.startswith("i") else self.element.name
        alignment = self.builder.constant(self.element.bits // 8, I32)
        return f"llvm.masked.{verb}.v{mask.width}{stored}.p0", [self._address, alignment, mask]

    @property
    def _address(self) -> Value:
        return Value(self.builder, _ADDRESS, None, self.ref)

    def accumulate(self, value: Value) -> None:
        self.store(self.load(value.lanes) + value)

    def prefetch(self, *, near: bool = True) -> None:
        """Start to fetch this address, which need not be valid, to the first or second cache."""
        options = [self.builder.constant(option, I32) for option in (0, 3 if near else 2, 1)]
        self.builder.call_void("llvm.prefetch.p0", self._address, *options)

    def prefetch_range(self, count: int) -> None:
        for offset in range(0, count, LINE_BYTES * 8 // self.element.bits):
            (self + offset).prefetch(near=False)

    def clear(self, count: Index) -> None:
        """Zero `count` elements."""
        length = self.builder.index(count) * (self.element.bits // 8)
        byte, volatile = (
            self.builder.constant(0, e) for e in (Element("i8", "i8", 8, False), BOOL)
        )
        self.builder.call_void("llvm.memset.p0.i64", self._address, byte, length, volatile)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Operand) -> None:
        (self + offset).store(value)
