"""Truncated power series in several variables, and the machine that computes with them.

The formulas of this package are written once, on series. A series of order 0 is a value, and
each further coefficient is a partial derivative. Coefficients are lanes: a tensor on the portable
back end, and a vector of a kernel under construction on the CPU.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

Lanes: TypeAlias = Any  # A Tensor or a Value, through the methods that both have.
Index: TypeAlias = tuple[int, ...]  # How often each argument is differentiated.


def shifted(index: Index, place: int, step: int) -> Index:
    return (*index[:place], index[place] + step, *index[place + 1 :])


def factorial(index: Index) -> float:
    return float(math.prod(map(math.factorial, index)))


def rising(start: float, count: int) -> float:
    """Return start · (start + 1) ⋯, with `count` factors."""
    return math.prod((start + step for step in range(count)), start=1.0)


class Space(NamedTuple):
    """The monomials that a series keeps, lowest degree first."""

    indices: tuple[Index, ...]
    pairs: tuple[tuple[tuple[int, int], ...], ...]  # For each, the places of its two factors.

    @property
    def order(self) -> int:
        return sum(self.indices[-1])

    def binomial(self, variable: int | None, exponent: float) -> list[float]:
        """Return the coefficients of (1 + ε)^exponent, for one variable's ε or for none."""
        return [
            rising(exponent - sum(index) + 1, sum(index)) / factorial(index)
            if sum(index) == (0 if variable is None else index[variable])
            else 0.0
            for index in self.indices
        ]


@functools.lru_cache(maxsize=256)
def space_of(wanted: tuple[Index, ...]) -> Space:
    """Return the least space that holds `wanted`."""

    def divisors(index: Index) -> list[Index]:
        return list(itertools.product(*(range(count + 1) for count in index)))

    indices = sorted(
        {low for index in wanted for low in divisors(index)}, key=lambda i: (sum(i), i)
    )
    place = {index: number for number, index in enumerate(indices)}
    factors = [[place[low] for low in divisors(index)] for index in indices]
    return Space(tuple(indices), tuple(tuple(zip(f, f[::-1], strict=True)) for f in factors))


class Series(ABC):
    """The right operand of an operation may also be lanes or a number."""

    @property
    @abstractmethod
    def value(self) -> Lanes:
        """The constant term."""

    @abstractmethod
    def __getitem__(self, index: Index) -> Lanes: ...

    @abstractmethod
    def __add__(self, other: Self | Lanes) -> Self: ...

    @abstractmethod
    def __neg__(self) -> Self: ...

    @abstractmethod
    def __mul__(self, other: Self | Lanes) -> Self: ...

    @abstractmethod
    def __truediv__(self, other: Self) -> Self: ...

    @abstractmethod
    def sqrt(self) -> Self: ...

    @abstractmethod
    def where(self, condition: Lanes, other: Self) -> Self: ...

    def __sub__(self, other: Self | Lanes) -> Self:
        return self + -other


State: TypeAlias = Sequence[Any]  # Of series and lanes.


class Machine(ABC):
    """What the formulas need besides arithmetic."""

    is_complex = False
    single = False  # Whether the results will be rounded to float32.

    @abstractmethod
    def constant(self, number: float) -> Lanes: ...

    @abstractmethod
    def series(self, space: Space, scale: Lanes, coefficients: Sequence[float]) -> Series:
        """Return `scale` times the series with these coefficients."""

    @abstractmethod
    def lift(self, value: Lanes, like: Series) -> Series:
        """Return a constant series."""

    @abstractmethod
    def iterate(
        self,
        step: Callable[..., State],
        state: State,
        unfinished: Callable[..., Lanes],
        least: int,
        most: int,
    ) -> State:
        """Step each lane `least` times, then while it is unfinished, up to `most` times in all."""

    @abstractmethod
    def where(self, condition: Lanes, compute: Callable[[], State], otherwise: State) -> State:
        """Select `compute()` where `condition` holds. It does not run if no lane needs it."""

    def mean_on_circle(
        self, condition: Lanes, compute: Callable[..., Series], inputs: State, otherwise: Series
    ) -> Series:
        """Where `condition` holds, average `compute(machine, w, *inputs)` over |w| = 1."""
        raise NotImplementedError("only a complex machine has a circle")

    @abstractmethod
    def exponent(self, x: Lanes) -> Lanes:
        """Return ⌊log₂|x|⌋, within ±1022."""

    @abstractmethod
    def exp2(self, exponent: Lanes) -> Lanes:
        """For whole numbers within ±1022."""

    def real(self, x: Lanes) -> Lanes:
        return x.real if self.is_complex else x

    def is_negative(self, x: Lanes) -> Lanes:
        return (x.real < 0) & x.imag.eq(0) if self.is_complex else x < 0


class Monomials:
    """Products of whole powers of some bases.

    With `wide`, binary exponents are summed apart, so that only the result has to be in range.
    """

    def __init__(self, machine: Machine, bases: Sequence[Lanes], wide: bool) -> None:
        self._machine, self._bases, self._wide = machine, bases, wide
        self._powers: dict[tuple[int, int], tuple[Lanes, Lanes]] = {}

    def __call__(self, coefficient: Lanes, powers: Sequence[int]) -> Lanes:
        exponent = None
        for place, power in enumerate(powers):
            if power:
                mantissa, shift = self._power(place, power)
                coefficient = coefficient * mantissa
                exponent = shift if exponent is None else exponent + shift
        if exponent is None or not self._wide:
            return coefficient
        exponent = exponent.clamp_min(-3000.0).clamp_max(3000.0)
        third = (exponent * (1 / 3)).round()
        factor = self._machine.exp2(third)
        return coefficient * factor * factor * self._machine.exp2(exponent - third * 2)

    def _power(self, place: int, power: int) -> tuple[Lanes, Lanes]:
        if (place, power) not in self._powers:
            base, machine = self._bases[place], self._machine
            if power == 1 and self._wide:
                shift = machine.exponent(base)
                result = base * machine.exp2(-shift), shift
            elif power == 1:
                result = base, 0
            elif power < 0:
                mantissa, shift = self._power(place, -power)
                result = machine.constant(1) / mantissa, -shift
            else:
                (lower, shift), (once, step) = self._power(place, power - 1), self._power(place, 1)
                result = lower * once, shift + step
            self._powers[place, power] = result
        return self._powers[place, power]
