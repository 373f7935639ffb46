"""The Levenberg–Marquardt method in a kernel. `_solvers/nonlinear/marquardt.py` explains it.

It takes the same steps as there, so that both find the same minimum. The residuals are written
once, and a lane uses them in turn to measure a step's bending and to try the step.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nthgrad._compiled.frame import Array, Cell
from nthgrad._compiled.scope import Scope
from nthgrad._graphs.scalars import Scalar
from nthgrad._graphs.slopes import EPSILON, jacobian
from nthgrad._jit.llvm.values import Index, Value
from nthgrad._solvers.nonlinear import marquardt
from nthgrad._solvers.nonlinear.verdict import ROUNDINGS
from nthgrad.optimize._compiled.matrices import Square, dot

_ITERATIONS = 200


class Term(NamedTuple):
    """A residual r, with the loss ρ(r²) and its slope."""

    residual: Scalar
    loss: Scalar
    weight: Scalar


class Marquardt:
    """Keeps its damping between runs."""

    def __init__(
        self,
        scope: Scope,
        y: Sequence[Scalar],
        terms: Sequence[Term],
        require_inside: Callable[[Array], None],
    ) -> None:
        self._scope, self._frame, self._y = scope, scope.frame, y
        self._require_inside, rows = require_inside, jacobian([term.residual for term in terms], y)
        self._is_robust = any(term.weight is not term.weight.graph.one for term in terms)
        self._nodes = [
            node
            for term, row in zip(terms, rows, strict=True)
            for node in (term.residual, *row, *(term.loss, term.weight.sqrt()) * self._is_robust)
        ]
        # A row of those for each residual: at y, and at the latest trial.
        self._here, self._there = (scope.frame.array(len(self._nodes)) for _ in range(2))
        self._count, self._normal = len(terms), Square(scope.frame, len(y))
        self._units, self._gradient = (self._normal.vector().compute(lambda _: 0) for _ in range(2))
        self._damping, self._growth = scope.frame.cell(marquardt.FIRST_DAMPING), scope.frame.cell(2)
        self._step, self._trial = self._normal.vector(), self._normal.vector()
        self._inverse = Square(scope.frame, len(y))
        self._going, self._bends = scope.frame.cell(False), scope.frame.cell(False)
        # For a step s: gᵀs, ‖J s‖², and the share of it that is taken.
        self._slope, self._square, self._share = (scope.frame.cell(0) for _ in range(3))
        self._cost, self._noise = scope.frame.cell(0), scope.frame.cell(0)

    def _row(self, table: Array, index: Index) -> Array:
        width = len(self._nodes) // self._count
        return table.part(index * width, width)

    def _weighted(self, index: Index, value: Value) -> Value:
        return value * self._row(self._here, index)[len(self._y) + 2] if self._is_robust else value

    def _residual(self, table: Array, index: Index) -> Value:
        return self._weighted(index, self._row(table, index)[0])

    def _slopes(self, index: Index) -> Array:
        row = self._row(self._here, index)
        return self._normal.vector().compute(lambda i: self._weighted(index, row[i + 1]))

    def _cost_of(self, table: Array) -> Value:
        cost = self._frame.cell(0)
        with self._frame.builder.loop(0, self._count) as index:
            row = self._row(table, index)
            cost.set(cost.value + (row[len(self._y) + 1] if self._is_robust else row[0] * row[0]))
        return cost.value * 0.5

    def _linearise(self) -> None:
        normal, gradient = self._normal, self._gradient
        normal.entries.compute(lambda _: 0)
        gradient.compute(lambda _: 0)
        with self._frame.builder.loop(0, self._count) as index:
            r, slopes = self._residual(self._here, index), self._slopes(index)
            for i in gradient.indices():
                gradient[i] = gradient[i] + slopes[i] * r
                for j in gradient.indices():
                    normal.row(i)[j] = normal.row(i)[j] + slopes[i] * slopes[j]
        self._units.compute(lambda i: normal.row(i)[i].sqrt().clamp_min(self._units[i]))

    def _damped_inverse(self) -> Square:
        matrix, units = Square(self._frame, len(self._y)), self._units
        matrix.entries.compute(self._normal.entries.__getitem__)
        for i in units.indices():
            unit = units[i].where(units[i] > 0, 1)
            matrix.row(i)[i] = matrix.row(i)[i] + self._damping.value * unit * unit
        return matrix.inverse(True)

    def _length(self, x: Array) -> Value:
        return x.sum(lambda i: (x[i] * self._units[i]) * (x[i] * self._units[i])).sqrt()

    def _turn(self, inverse: Square, step: Array) -> Array:
        """Return how the step bends, from the residuals at a share of it."""
        pull = self._normal.vector().compute(lambda _: 0)
        with self._frame.builder.loop(0, self._count) as index:
            r, nearby = (self._residual(table, index) for table in (self._here, self._there))
            slopes = self._slopes(index)
            curve = marquardt.curve_of(nearby, r, dot(step, slopes))
            pull.compute(lambda i: pull[i] - slopes[i] * curve.where(curve.abs() < math.inf, 0))
        return inverse.times(pull)

    def approach(self, y: Array, lanes: Value, least_gain: Value) -> Value:
        """Move `y` until a step gains less than this share of the cost. Mark where that came."""
        frame, builder = self._frame, self._frame.builder
        self._going.set(lanes)
        self._trial.compute(y.__getitem__)
        is_near, is_probe = frame.cell(False), Cell(builder.index(0).ne(0))
        with frame.repeat(2 * _ITERATIONS, is_long=True) as (count, leave):
            self._going.remove(frame.unsure.value)
            leave(self._going.value)
            self._require_inside(self._trial)
            self._there.fill(self._scope.given(self._y, self._trial).each(self._nodes))
            for has_probed in builder.either(is_probe.value):
                if has_probed:
                    self._bend(y)
                    is_probe.set(0)
                else:
                    is_near.add(self._judge(y, count.eq(0), least_gain))
                    self._propose(y)
                    is_probe.set(self._bends.value.any())
        return is_near.value

    def _gain(self) -> Value:
        gain: Value = marquardt.gain_of(self._slope.value, self._square.value, self._share.value)
        return gain

    def _judge(self, y: Array, is_first: Value, least_gain: Value) -> Value:
        """Take the trial or leave it. Return the lanes that have come near their minimum."""
        frame, damping, growth = self._frame, self._damping, self._growth
        new, gain, noise = self._cost_of(self._there), self._gain(), self._noise.value
        is_flat, live = gain.abs() <= noise, self._going.value & ~is_first
        is_lower, factor = marquardt.judged(
            self._cost.value, new, gain, noise, self._share.value, is_flat
        )
        accepted = (live & is_lower) | is_first
        ends = live & (is_flat | (is_lower & (gain < least_gain * new)))
        damping.set(
            (damping.value * factor.where(is_lower, growth.value)).clamp_min(4 * EPSILON), live
        )
        growth.set(frame.real(2).where(is_lower, growth.value * 2), live)
        self._going.remove(ends | ~(damping.value < EPSILON**-2))
        frame.iterations.set(frame.iterations.value + 1, live)
        self._cost.set(new, accepted)
        y.compute(self._trial.__getitem__, accepted)
        self._here.compute(self._there.__getitem__, accepted)
        is_near: Value = ends
        return is_near

    def _propose(self, y: Array) -> None:
        """Try the damped step next. If some lane's step may bend, first try a share of that."""
        step, cost = self._step, self._cost.value
        self._linearise()
        inverse = self._damped_inverse()
        self._inverse.entries.compute(inverse.entries.__getitem__)
        uphill = inverse.times(self._gradient)
        step.compute(lambda i: -uphill[i])
        self._slope.set(dot(self._gradient, step))
        self._square.set(dot(step, self._normal.times(step)))
        size = y.sum(lambda i: self._normal.row(i)[i] * y[i] * y[i]).sqrt()
        self._noise.set((cost + size * (cost * 2).sqrt()) * (ROUNDINGS * EPSILON))
        self._share.set(1)
        is_long = marquardt.may_bend(self._square.value.sqrt(), size, EPSILON)
        self._bends.set(
            bends := self._going.value & is_long & (self._gain().abs() > self._noise.value)
        )
        self._aim(y, self._frame.real(marquardt.PROBE).where(bends, 0).where(bends.any(), 1))

    def _bend(self, y: Array) -> None:
        step, turn = self._step, self._turn(self._inverse, self._step)
        turn.compute(lambda i: turn[i].where(self._bends.value, 0))
        self._share.set(share := marquardt.share_of_step(self._length(step), self._length(turn)))
        step.compute(lambda i: (step[i] + turn[i] * share) * share)
        self._aim(y, self._frame.real(1))

    def _aim(self, y: Array, share: Value) -> None:
        step = self._step
        self._going.set(going := self._going.value & step.all(lambda i: step[i].abs() < math.inf))
        self._trial.compute(lambda i: y[i] + (step[i] * share).where(going, 0))
