"""The arguments of ∫₀^∞ Π (t + z_j)^(−b_j) dt as series, and the integral's singular cases."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from nthgrad.special._elliptic.formulas.duplication import stop_for
from nthgrad.special._elliptic.formulas.series import Index, Lanes, Machine, Series, space_of


class Factor(NamedTuple):
    """One (t + z)^(−b). With b = 1, a negative z asks for the principal value."""

    z: Lanes
    b: float
    variable: int | None  # The place of z in a multi-index.
    root: Lanes = None  # √z, where it is known better than z.


class Argument(NamedTuple):
    """z (1 + ε) and its root, which is that of −z for a principal value.

    The perturbation is relative, so the coefficients are z^α ∂^α / α!. They stay near the value
    in size however far apart the arguments are, and a zero argument stays a constant.
    """

    square: Series
    root: Series

    def where(self, condition: Lanes, other: "Argument") -> "Argument":
        return Argument(*(a.where(condition, b) for a, b in zip(self, other, strict=True)))


def any_of(conditions: Sequence[Lanes]) -> Lanes:
    return functools.reduce(operator.or_, conditions)


class Point:
    """Singular lanes get arguments of 1, and `settle` overwrites what comes of them."""

    def __init__(self, machine: Machine, factors: Sequence[Factor], wanted: Sequence[Index]):
        self._machine, self._factors = machine, factors
        space = space_of(tuple(wanted))
        self.order, self.stop = space.order, stop_for(machine, space.order)
        undefined = [z.ne(z) if machine.is_complex or b == 1 else ~(z >= 0) for z, b, *_ in factors]
        self.undefined = any_of(undefined)
        self.infinite = any_of([factor.z.abs().eq(math.inf) for factor in factors])
        self.pole = self._diverges(space.indices[0], 1)
        regular = ~(self.undefined | self.infinite | self.pole)

        self.negative: Lanes = None  # Where the integral is a principal value.
        self.arguments = []
        for given, b, variable, known_root in factors:
            z = under_root = given.where(regular, 1)
            if machine.is_complex:  # On the cut, take the upper side whatever the sign of zero.
                z = under_root = z.where(z.imag.ne(0), z.real)
            if b == 1:
                self.negative = machine.is_negative(z)
                under_root = z.where(~self.negative, -z)
            root = under_root.sqrt() if known_root is None else known_root.where(regular, 1)
            self.arguments.append(
                Argument(
                    machine.series(space, z, space.binomial(variable, 1)),
                    machine.series(space, root, space.binomial(variable, 0.5)),
                )
            )

    @property
    def roots(self) -> list[Series]:
        return [argument.root for argument in self.arguments]

    def _diverges(self, index: Index, limit: int) -> Lanes:
        """Whether the zero arguments' exponents, raised by differentiation, reach `limit`."""
        machine = self._machine
        exponents = [
            machine.real(machine.constant(b + _count(index, variable))).where(z.eq(0), 0)
            for z, b, variable, _ in self._factors
        ]
        return functools.reduce(operator.add, exponents) >= limit

    def settle(self, result: Lanes, index: Index, sign: Lanes, limit: int = 1) -> Lanes:
        """Overwrite a partial's singular lanes. `sign` is the partial's for positive arguments."""
        infinity = self._machine.real(self._machine.constant(math.inf)) * sign
        for z, b, variable, _ in self._factors:
            if b == 1 and _count(index, variable) % 2 == 0:
                infinity = infinity.where(~self._machine.is_negative(z), -infinity)
        result = result.where(~self._diverges(index, limit), infinity)
        return result.where(self.pole | ~self.infinite, 0).where(~self.undefined, math.nan)


def _count(index: Index, variable: int | None) -> int:
    return 0 if variable is None else index[variable]
