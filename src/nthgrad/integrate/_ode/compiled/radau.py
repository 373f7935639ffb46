"""Radau IIA in a kernel. `stepping/radau.py` explains the method, and has its coefficients.

The Jacobian's zeros are known when the kernel is written, so its factors are straight code, and
cheap enough for every step. They take no pivots: a bad one only makes Newton's method fail, and the
matrix of a shorter step is closer to the identity. Every derivative uses the state's factors.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nthgrad._compiled.frame import Array
from nthgrad._graphs.scalars import Scalar
from nthgrad._graphs.slopes import EPSILON, jacobian
from nthgrad._jit.llvm.values import Index, Value
from nthgrad.integrate._ode.compiled.floors import Floors
from nthgrad.integrate._ode.compiled.methods import Curve, Method, mixed, polynomial
from nthgrad.integrate._ode.stepping import radau, rules

_STAGES = len(radau.C)
_NEWTON_STEPS = 10


class _Complex(NamedTuple):
    real: Scalar
    imag: Scalar

    def times(self, other: "_Complex") -> "_Complex":
        (a, b), (c, d) = self, other
        return _Complex(a * c - b * d, a * d + b * c)

    def less(self, left: "_Complex", right: "_Complex") -> "_Complex":
        product = left.times(right)
        return _Complex(self.real - product.real, self.imag - product.imag)

    def inverse(self) -> "_Complex":
        a, b = self
        if b is b.graph.zero:
            return _Complex(1 / a, b)
        scale = 1 / (a * a + b * b)
        return _Complex(a * scale, -b * scale)


def _factors(matrix: Sequence[Sequence[Scalar]], h: Scalar, shift: complex) -> list[list[_Complex]]:
    """Return L and U of 1 − h · shift · matrix in one table, with U's diagonal inverted."""
    rows = [
        [
            _Complex(float(i == j) - h * shift.real * x, -(h * shift.imag * x))
            for j, x in enumerate(row)
        ]
        for i, row in enumerate(matrix)
    ]
    for k, top in enumerate(rows):
        top[k] = top[k].inverse()
        for row in rows[k + 1 :]:
            row[k] = row[k].times(top[k])
            row[k + 1 :] = [x.less(row[k], top[j]) for j, x in enumerate(row) if j > k]
    return rows


def _solved(factors: Sequence[Sequence[_Complex]], right: Sequence[_Complex]) -> list[_Complex]:
    x, size = [*right], len(right)
    for i in range(size):
        for j in range(i):
            x[i] = x[i].less(factors[i][j], x[j])
    for i in reversed(range(size)):
        for j in range(i + 1, size):
            x[i] = x[i].less(factors[i][j], x[j])
        x[i] = x[i].times(factors[i][i])
    return x


def _dot(weights: Any, terms: Sequence[Scalar]) -> Scalar:
    return sum((x * float(w) for w, x in zip(weights, terms, strict=True)), terms[0].graph.zero)


class Radau(Method):
    error_power, safety = radau.Radau.error_power, radau.Radau.safety

    def __init__(self, floors: Floors, *shared: Any) -> None:
        super().__init__(*shared)
        self.floors = floors
        frame, system, count = self.frame, self.system, self.y.count
        self._z, self._earlier, self._stages = (frame.array(_STAGES * count) for _ in range(3))
        self._slope, self._state, self._scales = (frame.array(count) for _ in range(3))
        self._length, self._rate = frame.cell(0), frame.cell(1)  # Of the last step.
        graph, size = system.graph, len(system.y)
        self._h, matrix = graph.symbol(), jacobian(system.field, system.y)
        tables = [_factors(matrix, self._h, shift) for shift in radau.SHIFTS]
        parts = (part for table in tables for row in table for entry in row for part in entry)
        self._entries = [*{part: None for part in parts if part.arguments}]
        self._factors = frame.array(len(self._entries))
        self._residuals = [graph.symbols(size) for _ in range(_STAGES)]
        columns = [*zip(*self._residuals, strict=True)]
        x = [
            _solved(table, [_Complex(_dot(row.real, r), _dot(row.imag, r)) for r in columns])
            for table, row in zip(tables, radau.SPLIT, strict=True)
        ]
        self._changes = [
            _dot([*row.real, *-row.imag], [a.real, b.real, a.imag, b.imag])
            for row in radau.JOIN
            for a, b in zip(*x, strict=True)
        ]

    def _mixed(self, weights: Any, stages: Array, index: Index) -> Value:
        return mixed(weights, lambda stage: stages[index + stage * self.y.count])

    def start(self, t: Value, lanes: Value) -> None:
        self._slope.fill(self.slopes(t, self.y), lanes)
        self._earlier.compute(lambda _: 0, lanes)
        self._length.set(math.inf, lanes)
        self._rate.set(1, lanes)

    def attempt(self, t: Value, h: Value, lanes: Value) -> None:
        frame, system, y, z = self.frame, self.system, self.y, self._z
        here = self.scope.given([system.t, self._h], [t, h]).given(system.y, y)
        self._factors.fill(here.each(self._entries))
        ratio = h / self._length.value
        for stage, rows in enumerate(radau.AHEAD):
            weights = [polynomial(row, ratio) for row in rows]
            for i in y.indices():
                z[i + stage * y.count] = self._mixed(weights, self._earlier, i)
        going, is_solved = frame.cell(lanes), frame.cell(False)
        rate, last = frame.cell(self._rate.value.sqrt()), frame.cell(0)
        with frame.repeat(_NEWTON_STEPS) as (count, leave):
            leave(going.value)
            self._evaluate(t, h)
            length = self._improve(h, going.value)
            is_measured = frame.mask(True) & (count > 0)
            rate.set(length / last.value, going.value & is_measured)
            last.set(length)
            is_solved.add(going.value & rules.has_settled(length, rate.value, is_measured))
            going.set(going.value & ~is_solved.value & (length < math.inf))
        self._rate.set(rate.value.clamp_min(1e-6).clamp_max(1), lanes)
        lost = frame.real(0).where(is_solved.value, math.nan)
        self.after.compute(lambda i: y[i] + z[i + (_STAGES - 1) * y.count])
        start = radau.TO_CUBIC[0]
        self.error.compute(
            lambda i: (h * self._slope[i] - self._mixed(start, z, i)) * radau.DEFECT_TO_ERROR + lost
        )

    def _evaluate(self, t: Value, h: Value) -> None:
        """Fill in the slopes at the three stages, and the scale of each state's changes."""
        frame, y, count = self.frame, self.y, self.y.count
        self.ranges.clear()
        shares = frame.array(_STAGES).fill(radau.C.tolist())
        with frame.builder.loop(0, _STAGES) as stage:
            for i in y.indices():
                self._state[i] = y[i] + self._z[i + stage * count]
            slopes = self.slopes(t + h * shares[stage], self._state)
            self._stages.part(stage * count, count).fill(slopes)
        share = (4 * EPSILON / self.floors.accuracy).clamp_min(rules.NEWTON_SHARE)
        for i in y.indices():
            size = y[i].abs().clamp_min(self._state[i].abs())
            self._scales[i] = 1 / (self.floors.allowed(i, size) * share)

    def _improve(self, h: Value, lanes: Value) -> Value:
        """Take one of Newton's steps, and return its largest change over the tolerance."""
        frame, z, count, size = self.frame, self._z, self.y.count, len(self.system.y)
        length, total = frame.cell(0), frame.cell(0)
        with frame.builder.loop(0, count, size) as first:
            scope = self.scope.given(self._entries, self._factors)
            for stage, (symbols, row) in enumerate(zip(self._residuals, radau.A, strict=True)):
                places = (first + i for i in range(size))
                residuals = [
                    h * self._mixed(row, self._stages, i) - z[i + stage * count] for i in places
                ]
                scope = scope.given(symbols, residuals)
            for place, change in enumerate(scope(self._changes)):
                stage, i = divmod(place, size)
                z.put(at := first + (stage * count + i), z[at] + change, lanes)
                length.set((change.abs() * self._scales[first + i]).clamp_min(length.value))
                total.set(total.value + change)
        return length.value.clamp_max(1e300) + (
            total.value - total.value
        )  # A NaN must not pass as small.

    def curve(self, h: Value, share: Value) -> Curve:
        weights = [polynomial(column, share) for column in radau.TO_CUBIC.T]
        return lambda index: self.y[index] + self._mixed(weights, self._z, index)

    def accept(self, h: Value, lanes: Value) -> None:
        rate, end = 1 / h, radau.POWERS @ radau.TO_CUBIC
        self._slope.compute(lambda i: self._mixed(end, self._z, i) * rate, lanes)
        self._earlier.compute(self._z.__getitem__, lanes)
        self._length.set(h, lanes)
