"""What a method offers in a kernel, and the explicit ones."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nthgrad._compiled.frame import Array
from nthgrad._compiled.scope import Scope
from nthgrad._graphs.scalars import SERIES, behind
from nthgrad._jit.llvm.values import Index, Value
from nthgrad._jit.numbers import total
from nthgrad.integrate._ode.compiled.features import Ranges
from nthgrad.integrate._ode.compiled.system import System
from nthgrad.integrate._ode.stepping.explicit import RungeKutta
from nthgrad.integrate._ode.stepping.tableaus import Tableau

Curve = Callable[[Index], Value]  # Gives each state at one time.
_SHORT_FIELD = 120  # Operations. Up to here each stage has its own code, and keeps to registers.
_FUNCTION = 25  # Operations in an elementary function, roughly.


def mixed(weights: Iterable[Any], term: Callable[[int], Value]) -> Value:
    """Return Σ weightᵢ · term(i), with no terms for weights of zero."""
    pairs = enumerate(weights)
    terms: list[Value] = [term(i) * w for i, w in pairs if isinstance(w, Value) or float(w)]
    return total(terms)


def polynomial(coefficients: Iterable[Any], x: Value) -> Value | float:
    """Return c₁ x + c₂ x² + …"""
    numbers = [*map(float, coefficients)]
    if not any(numbers):
        return 0.0
    return functools.reduce(lambda sum_, c: (sum_ + c) * x, numbers[-2::-1], x * numbers[-1])


class Method(abc.ABC):
    """Steps the states `y`. Its step h is negative when time runs backwards."""

    error_power: int
    safety: float

    def __init__(self, scope: Scope, system: System, y: Array) -> None:
        self.scope, self.system, self.y = scope, system, y
        self.frame, self.ranges = scope.frame, Ranges(scope.frame, system.features)
        self.after, self.error = (self.frame.array(y.count, y.unrolled) for _ in range(2))

    def slopes(self, t: Value, y: Array) -> Iterator[Value]:
        """Also add this point to `ranges`."""
        system, scope = self.system, self.scope.given([self.system.t], [t])
        watched = [feature.u for feature in system.features]
        values = scope.given(system.states, y).each([*watched, *system.slopes])
        self.ranges.note(itertools.islice(values, len(watched)))
        return values

    @abc.abstractmethod
    def start(self, t: Value, lanes: Value) -> None:
        """Forget any earlier step."""

    @abc.abstractmethod
    def attempt(self, t: Value, h: Value, lanes: Value) -> None:
        """Fill in `after` and `error`. The error is NaN if the step could not be computed."""

    @abc.abstractmethod
    def curve(self, h: Value, share: Value) -> Curve:
        """Interpolate the latest attempt, at this share of its length."""

    @abc.abstractmethod
    def accept(self, h: Value, lanes: Value) -> None:
        """Make the latest attempt's end the start of the next. The caller moves `y`."""


class Explicit(Method):
    safety = RungeKutta.safety

    def __init__(self, tableau: Tableau, *shared: Any) -> None:
        super().__init__(*shared)
        self._tableau, self.error_power, count = tableau, tableau.error_power, self.y.count
        nodes = behind(self.system.slopes)
        size = sum(_FUNCTION if n.kind in (SERIES, "pow") else bool(n.arguments) for n in nodes)
        self._is_short = self.y.unrolled and size <= _SHORT_FIELD
        self._stages = self.frame.array(count * (len(tableau.a) + 1), self._is_short)

    def _slope(self, stage: Index) -> Array:
        return self._stages.part(stage * self.y.count, self.y.count)

    def _mixed(self, weights: Iterable[Any], index: Index) -> Value:
        return mixed(weights, lambda stage: self._slope(stage)[index])

    def start(self, t: Value, lanes: Value) -> None:
        self._slope(0).fill(self.slopes(t, self.y), lanes)

    def attempt(self, t: Value, h: Value, lanes: Value) -> None:
        builder, tableau, y, after = self.frame.builder, self._tableau, self.y, self.after
        time = self.frame.cell(t)
        self.ranges.clear()

        def advance(stage: int) -> None:
            after.compute(lambda i: y[i] + h * self._mixed(tableau.a[stage], i))
            time.set(t + h * tableau.c[stage])

        for stage in builder.each(len(tableau.a), unrolled=self._is_short):
            if isinstance(stage, int):
                advance(stage)
            else:
                for each in range(len(tableau.a)):
                    with builder.when(stage.eq(each)):
                        advance(each)
            self._slope(stage + 1).fill(self.slopes(time.value, after))
        if tableau.error:
            self.error.compute(lambda i: h * self._mixed(tableau.error, i))

    def curve(self, h: Value, share: Value) -> Curve:
        columns = zip(*self._tableau.interpolant[1:], strict=True)
        weights = [polynomial(column, share) for column in columns]
        return lambda index: self.y[index] + h * self._mixed(weights, index)

    def accept(self, h: Value, lanes: Value) -> None:
        last = self._slope(len(self._tableau.a))
        for index in self.y.indices():
            self._slope(0).put(index, last[index], lanes)
