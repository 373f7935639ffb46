"""Series of vectors in a CPU kernel under construction. Every coefficient is its own code."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.loops import loop_with_exit
from nthgrad._jit.llvm.values import Value
from nthgrad._jit.numbers import F64, I64
from nthgrad.special._elliptic.formulas.series import Index, Lanes, Machine, Series, Space, State

_Term = Value | None  # None is a coefficient known to be zero.
_FRACTION_BITS, _BIAS = 52, 1023
_WHOLE = 2.0**_FRACTION_BITS  # Adding this moves a whole number into the low bits.


def _sum(terms: Iterable[_Term]) -> _Term:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def _product(a: _Term, b: _Term | float) -> _Term:
    return None if a is None or b is None else a * b


class _Listed(Series):
    def __init__(self, space: Space, terms: Iterable[_Term]) -> None:
        self.space, self.terms = space, list(terms)

    def _like(self, terms: Iterable[_Term]) -> Self:
        return type(self)(self.space, terms)

    def dense(self) -> list[Value]:
        return [self.value.like(0) if term is None else term for term in self.terms]

    @property
    def value(self) -> Value:
        assert self.terms[0] is not None
        return self.terms[0]

    def __getitem__(self, index: Index) -> Value:
        return self.dense()[self.space.indices.index(index)]

    def __add__(self, other: Self | Lanes) -> Self:
        if isinstance(other, _Listed):
            return self._like(map(_sum, zip(self.terms, other.terms, strict=True)))
        return self._like([self.value + other, *self.terms[1:]])

    def __neg__(self) -> Self:
        return self._like(None if term is None else -term for term in self.terms)

    def __mul__(self, other: Self | Lanes) -> Self:
        if not isinstance(other, _Listed):
            return self._like(_product(term, other) for term in self.terms)
        return self._like(
            _sum(_product(self.terms[i], other.terms[j]) for i, j in pairs)
            for pairs in self.space.pairs
        )

    def __truediv__(self, other: Self) -> Self:
        terms: list[_Term] = [self.value / other.value]
        inverse, negated = self.value.like(1) / other.value, (-other).terms
        for term, pairs in zip(self.terms[1:], self.space.pairs[1:], strict=True):
            known = (_product(negated[i], terms[j]) for i, j in pairs[1:])
            terms.append(_product(_sum([term, *known]), inverse))
        return self._like(terms)

    def sqrt(self) -> Self:
        root = self.value.sqrt()
        terms: list[_Term] = [root]
        inverse = root.like(0.5) / root
        for term, pairs in zip(self.terms[1:], self.space.pairs[1:], strict=True):
            known = _sum(_product(terms[i], terms[j]) for i, j in pairs[1:-1])
            terms.append(_product(_sum([term, _product(known, -1.0)]), inverse))
        return self._like(terms)

    def where(self, condition: Value, other: Self) -> Self:
        pairs = zip(self.dense(), other.dense(), strict=True)
        return self._like(mine.where(condition, theirs) for mine, theirs in pairs)


class _Registers:
    """A state that a loop or a branch may change."""

    def __init__(self, initial: State) -> None:
        self._like = initial
        self._variables = [Variable(vector) for vector in self._flat(initial)]

    @staticmethod
    def _flat(state: State) -> list[Value]:
        return [
            v for item in state for v in (item.dense() if isinstance(item, _Listed) else [item])
        ]

    def read(self) -> State:
        vectors = (variable.value for variable in self._variables)
        return [
            _Listed(item.space, [next(vectors) for _ in item.terms])
            if isinstance(item, _Listed)
            else next(vectors)
            for item in self._like
        ]

    def write(self, state: State, condition: Value) -> None:
        for variable, vector in zip(self._variables, self._flat(state), strict=True):
            variable.value = vector.where(condition, variable.value)


class Vectors(Machine):
    """Computes in float64. A lane's result does not depend on its neighbours."""

    def __init__(self, builder: Builder, width: int, single: bool) -> None:
        self._builder, self._width, self.single = builder, width, single

    def constant(self, number: float) -> Value:
        return self._builder.constant(number, F64, self._width)

    def series(self, space: Space, scale: Value, coefficients: Sequence[float]) -> Series:
        return _Listed(space, (scale * number if number else None for number in coefficients))

    def lift(self, value: Value, like: Series) -> Series:
        assert isinstance(like, _Listed)
        return _Listed(like.space, [value, *[None] * (len(like.terms) - 1)])

    def iterate(
        self,
        step: Callable[..., State],
        state: State,
        unfinished: Callable[..., Lanes],
        least: int,
        most: int,
    ) -> State:
        builder, registers = self._builder, _Registers(state)
        with loop_with_exit(builder, most) as (count, leave_unless):
            current = registers.read()
            active = unfinished(*current) | (count < least)
            leave_unless(active.any())
            registers.write(step(*current), active)
        return registers.read()

    def where(self, condition: Value, compute: Callable[[], State], otherwise: State) -> State:
        registers = _Registers(otherwise)
        with self._builder.when(condition.any()):
            registers.write(compute(), condition)
        return registers.read()

    def exponent(self, x: Value) -> Value:
        field = x.abs().view(I64) >> _FRACTION_BITS
        biased = (field | x.like(_WHOLE).view(I64)).view(F64)
        return (biased - (_WHOLE + _BIAS)).clamp_min(-1022).clamp_max(1022)

    def exp2(self, exponent: Value) -> Value:
        return ((exponent + (_WHOLE + _BIAS)).view(I64) << _FRACTION_BITS).view(F64)
