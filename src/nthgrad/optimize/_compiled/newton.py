"""Newton's method in a kernel, and the derivatives of its root.

The graph gives what tensors must measure: a bound on each equation's rounding error. Times the
inverse Jacobian, that bounds each unknown's, and a root counts only if this is small.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nthgrad._compiled.frame import Array
from nthgrad._compiled.scope import Scope
from nthgrad._graphs.scalars import (
    SOLUTION,
    SWITCHES,
    Scalar,
    behind,
    depending,
    margins,
    substituted,
)
from nthgrad._graphs.slopes import Direction, Partial, jacobian, jets, noise, seeds_of, with_lower
from nthgrad._jit.llvm.values import Value
from nthgrad._solvers.nonlinear import search, verdict
from nthgrad._solvers.nonlinear.monitor import PATIENCE
from nthgrad.optimize._compiled.matrices import Square, dot

_EVALUATIONS = 100
_FEW = 8  # So many derivatives stay in registers.
_CONTRACTION = 0.1  # A step that is no smaller a share of the last shows a root that is not simple.
_STEADY = 1e-2  # Within the root's error, its Jacobian may change by no larger a share.
_REGULAR = 1e-3  # Rounding the Jacobian's entries may change its inverse by no larger a share.
_INEXACT = 1e-2  # The share of an unknown that the tolerance of an ODE inside may leave open.


class _Point(NamedTuple):
    square: Value  # Of the equations' norm.
    step: Array
    bound: Array  # Of the rounding in `step`.
    matrix: Square
    inverse: Square


class Equations:
    """f(y) = 0. If f is a gradient, only a minimum counts."""

    def __init__(
        self, scope: Scope, y: Sequence[Scalar], f: Sequence[Scalar], is_gradient: bool
    ) -> None:
        self._frame, self._y, self._f, self._is_gradient = scope.frame, y, f, is_gradient
        rows = jacobian(f, y)
        if is_gradient:
            rows = [[rows[max(i, j)][min(i, j)] for j in range(len(y))] for i in range(len(y))]
        self._slopes, self._noise = [slope for row in rows for slope in row], noise(f, y)
        self._scope = scope
        is_inexact = any(node.kind == SOLUTION for node in behind(f))
        self._share = self._frame.real(_INEXACT) if is_inexact else self._frame.setting("share")

    def vector(self) -> Array:
        return Square(self._frame, len(self._y)).vector()

    def _at(self, y: Array) -> _Point:
        frame, size = self._frame, len(self._y)
        matrix, copy, f, errors = (
            Square(frame, size),
            Square(frame, size),
            self.vector(),
            self.vector(),
        )
        values = self._scope.given(self._y, y).each([*self._f, *self._slopes, *self._noise])
        for array in (f, matrix.entries, errors):
            array.fill(next(values) for _ in range(array.count))
        copy.entries.compute(matrix.entries.__getitem__)
        inverse = copy.inverse(self._is_gradient)
        step = inverse.times(f)
        step.compute(lambda i: -step[i])
        # An infinite slope would make a step of zero.
        square = dot(f, f) + 0 * matrix.entries.sum(matrix.entries.__getitem__)
        return _Point(square, step, inverse.bound(errors), matrix, inverse)

    def _is_near(self, point: _Point, y: Array, reach: Array, rtol: Value) -> Value:
        """Whether each unknown's error is negligible, and its rounding is too."""
        step, bound = point.step, point.bound
        return point.square.eq(point.square) & y.all(
            lambda i: (
                verdict.holds(step[i], y[i].abs(), bound[i], rtol)
                & verdict.is_negligible(
                    bound[i], y[i].abs().clamp_min(reach[i].abs()), self._share, 0
                )
            )
        )

    def solve(self, y: Array, reach: Array, lanes: Value, longest: Value | None = None) -> Value:
        """Move `y` to a root, and return the lanes that got there.

        Steps are shortened until ‖f‖ falls, as on tensors. With a `longest` first step, whole steps
        must shrink fast instead. `reach` has a size for unknowns that end at zero.
        """
        frame, step, trial = self._frame, self.vector().compute(lambda _: 0), self.vector()
        going, is_solved = frame.cell(lanes), frame.cell(False)
        square, fraction, limit = (
            frame.cell(math.inf),
            frame.cell(1),
            frame.cell(0 if longest is None else longest),
        )
        with frame.repeat(_EVALUATIONS, is_long=longest is not None) as (_, leave):
            going.remove(frame.unsure.value)
            leave(live := going.value)
            share = fraction.value
            trial.compute(lambda i: y[i] + (step[i] * share).where(live, 0))
            point = self._at(trial)
            shrinks = step.all(
                lambda i: verdict.holds(
                    point.step[i],
                    step[i].abs(),
                    point.bound[i],
                    share.eq(1).to(share.element) * _CONTRACTION,
                )
            )
            # Any longer step may come from an f that only gets close to zero.
            is_near = self._is_near(
                point, trial, reach, frame.setting("epsilon") * verdict.ROUNDINGS
            )
            is_root = live & shrinks & is_near
            if longest is None:
                moves = live & search.has_fallen(point.square.sqrt(), square.value.sqrt(), share)
                going.set(live & (moves | (share > search.SHORTER ** (PATIENCE - 1.5))))
            else:
                length = dot(point.step, point.step).sqrt()
                going.set(moves := live & (length < limit.value))
                limit.set(length * 0.25)
            y.compute(lambda i: trial[i] + point.step[i].where(is_root, 0), moves | is_root)
            step.compute(point.step.__getitem__, moves)
            square.set(point.square, moves)
            fraction.set(frame.real(1).where(moves, share * search.SHORTER))
            frame.iterations.set(frame.iterations.value + 1, moves & ~is_root)
            frame.residual.set(point.square.sqrt(), is_root)
            is_solved.add(is_root)
            going.remove(is_root)
        return is_solved.value

    def derivatives(
        self, y: Array, reach: Array, variables: Sequence[Scalar], wanted: Sequence[Partial]
    ) -> Array:
        """At the root `y`. A derivative of f is zero, and is J times y's plus a *rest*."""
        frame, size, partials = self._frame, len(self._y), with_lower(wanted)[1:]
        inverse = self._regular_inverse(y, reach)
        symbols, rests = self._rests(variables, partials)
        found = frame.array(len(symbols), len(symbols) <= _FEW and inverse.entries.unrolled)
        clearances = self._margins(
            [variables[partial[0]] for partial in partials if not partial[1:]]
        )
        values = self._scope.given(self._y, y).given(symbols, found).each([*clearances, *rests])
        for _ in clearances:
            frame.unsure.add(~(next(values) > 0))
        done = 0
        for _, group in itertools.groupby(partials, len):  # A rest has only lower orders.
            count = len([*group])
            found.part(done * size, count * size).fill(itertools.islice(values, count * size))
            for place in frame.builder.each(count, unrolled=found.unrolled):
                part = found.part((place + done) * size, size)
                solved = inverse.times(self.vector().fill(part[i] for i in range(size)))
                part.fill(-solved[i] for i in range(size))
            done += count
        if [*wanted] == partials:
            return found
        starts = {partial: place * size for place, partial in enumerate(partials)}
        row = frame.array(len(wanted) * size, found.unrolled)
        return row.fill(found[starts[partial] + i] for partial in wanted for i in range(size))

    def _rests(
        self, variables: Sequence[Scalar], partials: Sequence[Partial]
    ) -> tuple[list[Scalar], list[Scalar]]:
        """Return symbols for y's derivatives, and the rest of f's beside each."""
        graph = self._y[0].graph
        unknowns = {partial: graph.symbols(len(self._y)) for partial in partials}
        symbols = [symbol for own in unknowns.values() for symbol in own]
        if len(partials[-1]) == 1:  # Much the quicker way, for the many variables of a fit's data.
            rows = jacobian(self._f, [variables[number] for (number,) in partials])
            return symbols, [slope for column in zip(*rows, strict=True) for slope in column]
        seeds = {n: seeds_of(unknowns | {(): [*self._y]}, n) for n, *_ in partials}
        directions = {n: Direction({variables[n]: 1} | own) for n, own in seeds.items()}
        totals = jets(self._f, [(), *partials], directions)
        return symbols, [
            rest
            for partial, own in unknowns.items()
            for rest in substituted(totals[partial], dict.fromkeys(own, graph.zero))
        ]

    def _margins(self, variables: Sequence[Scalar]) -> list[Scalar]:
        """Return what is positive unless the root lies on a switch that can move."""
        moving, found = depending(self._f, [*self._y, *variables], SWITCHES), []
        for node in behind(self._f):
            if node.kind not in SWITCHES or moving.isdisjoint(node.arguments):
                continue
            found += margins(node, node)
        pairs = zip(found, noise(found, self._y), strict=True)
        return [(m - error * verdict.ROUNDINGS).where(m < math.inf, 1) for m, error in pairs]

    def _regular_inverse(self, y: Array, reach: Array) -> Square:
        """Require a root, whose Jacobian is about the same at the edge of its error."""
        frame, size = self._frame, len(self._y)
        first, inverse = Square(frame, size), Square(frame, size)
        trial, errors = self.vector().compute(y.__getitem__), self.vector()

        def keep(point: _Point) -> None:
            frame.unsure.add(~self._is_near(point, y, reach, frame.setting("rtol")))
            condition = point.inverse.overlap(point.matrix)
            frame.unsure.add(~(condition * frame.setting("epsilon") <= _REGULAR))
            first.entries.compute(point.matrix.entries.__getitem__)
            inverse.entries.compute(point.inverse.entries.__getitem__)
            errors.compute(lambda i: point.step[i].abs() + point.bound[i])
            trial.compute(lambda i: y[i] + errors[i].where(point.step[i] > 0, -errors[i]) * 2)

        def compare(point: _Point) -> None:
            first.entries.compute(lambda k: point.matrix.entries[k] - first.entries[k])
            change = inverse.bound(first.bound(errors))
            frame.unsure.add(~y.all(lambda i: change[i] <= errors[i] * _STEADY))

        with frame.builder.loop(0, 2) as turn:
            point = self._at(trial)
            for is_first in frame.builder.either(turn.eq(0)):
                (keep if is_first else compare)(point)
        return inverse
