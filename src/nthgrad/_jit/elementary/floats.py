"""The bits of floats, and constants split so that products with them are exact."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar, cast

from nthgrad._jit.formulas import V
from nthgrad._jit.llvm.values import Value
from nthgrad._jit.numbers import F32, F64, I32, I64, Element, Number

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Format(NamedTuple):
    integer: Element
    fraction: int  # The bits after the point.
    bias: int

    @property
    def eps(self) -> float:
        return 2.0**-self.fraction

    @property
    def half(self) -> int:
        """The product of two numbers with this many bits is exact."""
        return (self.fraction + 1) // 2

    @property
    def rounder(self) -> float:
        """Adding this rounds a number to an integer, which then lies in the sum's lowest bits."""
        return 1.5 / self.eps


FORMATS = {F32: Format(I32, 23, 127), F64: Format(I64, 52, 1023)}


def shared(function: _Function) -> _Function:
    """Give a function one body in a CPU kernel. Its arguments broadcast, and may be numbers."""

    @functools.wraps(function)
    def write(*arguments: Value) -> tuple[Value, ...]:
        results = function(*arguments)
        return results if isinstance(results, tuple) else (results,)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        values = [each for each in arguments if isinstance(each, Number)]
        widest = max(values, key=lambda each: getattr(each, "lanes", None) or 0)
        given = [widest.like(each) for each in arguments]
        if not isinstance(widest, Value):
            return function(*given)
        first, *others = widest.builder.function(write, *cast(list[Value], given))
        return (first, *others) if others else first

    return cast(_Function, call)


def bits(x: V) -> V:
    return x.view(FORMATS[x.element].integer)


def signed_as(size: V, x: V) -> V:
    """`size` must have no sign of its own."""
    return (bits(size) | (bits(x) & -(1 << x.element.bits - 1))).view(x.element)


def head(x: V, count: int) -> V:
    """Keep the first `count` significant bits."""
    return (bits(x) & -(1 << FORMATS[x.element].fraction + 1 - count)).view(x.element)


def pieces(number: Fraction, *counts: int) -> list[float]:
    """Return terms with these many significant bits, and then the rest."""
    terms = []
    for count in counts:
        fraction, exponent = math.frexp(number)
        terms.append(math.ldexp(round(fraction * 2**count), exponent - count))
        number -= Fraction(terms[-1])
    return [*terms, float(number)]
