"""Arithmetic on the values of a kernel under construction, in any language.

Methods are named after PyTorch's, so that one formula serves tensors and kernels alike.
"""

import functools
import operator
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

import torch


class Element(NamedTuple):
    """The type of one lane. The two half-precision types are only loaded, stored and converted."""

    name: str
    ir: str
    bits: int
    floating: bool

    def of(self, lanes: int | None) -> str:
        return self.ir if lanes is None else f"<{lanes} x {self.ir}>"

    def literal(self, number: float) -> str:
        if not self.floating:
            return str(int(number))
        if self.bits == 32:  # LLVM spells a float as the double of the same value.
            (number,) = struct.unpack("f", struct.pack("f", number))
        return "0x" + struct.pack(">d", number).hex()


BOOL = Element("i1", "i1", 1, False)
I8 = Element("i8", "i8", 8, False)
U8 = Element("u8", "i8", 8, False)
I16 = Element("i16", "i16", 16, False)
U16 = Element("u16", "i16", 16, False)
I32 = Element("i32", "i32", 32, False)
U32 = Element("u32", "i32", 32, False)
I64 = Element("i64", "i64", 64, False)
F16 = Element("f16", "i16", 16, True)
BF16 = Element("bf16", "i16", 16, True)
F32 = Element("f32", "float", 32, True)
F64 = Element("f64", "double", 64, True)
ELEMENTS = {torch.float16: F16, torch.bfloat16: BF16, torch.float32: F32, torch.float64: F64}
ELEMENTS |= {torch.bool: I8, torch.int8: I8, torch.int32: I32, torch.int64: I64}
ELEMENTS |= {torch.uint8: U8, torch.int16: I16, torch.uint16: U16, torch.uint32: U32}


class Number(ABC):
    """Python numbers broadcast. `//`, `%` and `>>` are for integers that are not negative."""

    element: Element

    @abstractmethod
    def like(self, other: Self | float) -> Self:
        """Return `other` as a value that can be combined with this one."""

    @abstractmethod
    def _binary(self, symbol: str, other: Self | float) -> Self: ...

    @abstractmethod
    def _compare(self, symbol: str, other: Self | float) -> Self: ...

    @abstractmethod
    def where(self, condition: Self, other: Self | float) -> Self:
        """Return this value where `condition` holds, and `other` elsewhere."""

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is known only at run time")

    def __add__(self, other: Self | float) -> Self:
        return self._binary("+", other)

    def __sub__(self, other: Self | float) -> Self:
        return self._binary("-", other)

    def __mul__(self, other: Self | float) -> Self:
        return self._binary("*", other)

    def __truediv__(self, other: Self | float) -> Self:
        return self._binary("/", other)

    def __floordiv__(self, other: Self | float) -> Self:
        return self._binary("//", other)

    def __mod__(self, other: Self | float) -> Self:
        return self._binary("%", other)

    def __and__(self, other: Self | float) -> Self:
        return self._binary("&", other)

    def __or__(self, other: Self | float) -> Self:
        return self._binary("|", other)

    def __lshift__(self, other: Self | float) -> Self:
        return self._binary("<<", other)

    def __rshift__(self, other: Self | float) -> Self:
        return self._binary(">>", other)

    def __radd__(self, other: float) -> Self:
        return self + other

    def __rsub__(self, other: float) -> Self:
        return self.like(other) - self

    def __rmul__(self, other: float) -> Self:
        return self * other

    def __lt__(self, other: Self | float) -> Self:
        return self._compare("<", other)

    def __le__(self, other: Self | float) -> Self:
        return self._compare("<=", other)

    def __gt__(self, other: Self | float) -> Self:
        return self._compare(">", other)

    def __ge__(self, other: Self | float) -> Self:
        return self._compare(">=", other)

    def eq(self, other: Self | float) -> Self:
        return self._compare("==", other)

    def ne(self, other: Self | float) -> Self:
        return self._compare("!=", other)

    def clamp_min(self, low: Self | float) -> Self:
        """Unlike PyTorch's clamps, these turn NaN into the bound."""
        return self.where(self > low, low)

    def clamp_max(self, high: Self | float) -> Self:
        return self.where(self < high, high)


_Term = TypeVar("_Term", bound=Number)


def total(terms: Sequence[_Term]) -> _Term:
    return functools.reduce(operator.add, terms)
