"""Looking along a solution for features, in t or in y, that are far narrower than its steps."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.values import examine
from nthgrad._solvers.vectors import epsilon, probe
from nthgrad._switches.crossings import Array
from nthgrad.integrate._features.arguments import Table
from nthgrad.integrate._features.found import NONE, Features, on_host
from nthgrad.integrate._features.interludes import interludes
from nthgrad.integrate._features.poles import poles_at
from nthgrad.integrate._features.search import Search
from nthgrad.integrate._ode.batch import Batch
from nthgrad.integrate._ode.equation import Slope, Theta
from nthgrad.integrate._ode.stepping.tolerance import Tolerance
from nthgrad.integrate._ode.stepping.trajectory import Stretch, derivative
from nthgrad.integrate._ode.survey import NUMBERS_AT_ONCE, WIDE, in_groups

_FEWEST, _MANY = 12, 96  # Points of the first look, for a large state and for a small one.
_FEW_AT_ONCE = 128
_PASSED = 8  # A step that is so many times a feature's width may have no stage on it.
HARMLESS = 30  # Tolerances: a pulse that would move the state by less is left alone.
_KINK_ERROR = 10  # A step across a kink may be off by so many times as much, with no pulse.
_ELSEWHERE = np.array([0.07, 0.5, 0.93])  # Shares of a step.
_BESIDE = np.array([-1.5, 0, 1.5])  # Widths of an interlude, which may be one half of a spike.
_BULGE = 4  # Halfway up a spike, a function is off by more than its size over this.
_SAMPLE = 2**16  # Crossings times arguments, for one stretch of the first look.
_THOROUGH = 1024  # Crossings there, once a pulse has been missed.

# Takes a table, points of progress and their states, and returns the table's rows.
Rows = Callable[[Table, Array, Tensor], Tensor]
# Takes points of progress and their states, and returns a row of values for each.
Read = Callable[[Array, Tensor], Array]
# Takes points of progress, their states and the curve's slopes. Returns fcn's slopes less those.
Defects = Callable[[Array, Tensor, Tensor], Tensor]


class Narrows(NamedTuple):
    features: Features  # That a step is too long for.
    interludes: Features  # That lie within one step.
    zeros: Callable[[], Features] = lambda: NONE  # Finds those of divisors.


def passed_over(
    curve: Stretch, rows: Rows, theta: Theta, may_branch: bool, is_thorough: bool = False
) -> Narrows:
    table, size = Table(has_switches=True), curve.polynomials.shape[-1]
    at_once = min(NUMBERS_AT_ONCE // size, _FEW_AT_ONCE if may_branch or size > WIDE else 4096)
    is_dear = at_once <= _FEW_AT_ONCE
    rounding = 64 * torch.finfo(curve.polynomials.dtype).eps
    knots, between = np.array(curve.knots), list[Features]()

    def read(s: Array) -> Tensor:
        groups = np.array_split(s, -(-len(s) // max(at_once, _FEWEST)))
        found = table.joined([rows(table, group, curve.at_each(group)) for group in groups])
        return found.reshape(len(s), math.prod(found.shape[1:-1]), found.shape[-1])

    def visit(_: Array, x: Array, u: Tensor) -> None:
        s, order = np.unique(x, return_index=True)
        count = u[0, 0].numel()
        most = min(at_once, _SAMPLE // count) if is_dear else NUMBERS_AT_ONCE // count
        most = max(most, _THOROUGH * is_thorough)
        instant = rounding / 16 * max(np.abs(s).max(), np.ptp(s))
        found = interludes(table, read, s, u.flatten(0, 1)[order], most, instant, knots, theta)
        between.append(found.at(2 * found.width < curve.lengths(found.place)))

    search = Search(table, lambda _, s: read(s), at_once, rounding / 64, visit)
    if is_dear and len(knots) < _FEWEST and search.is_broad(knots):
        return Narrows(NONE, Features.joined(between))
    found = search.run(_first_points(knots, _FEWEST if is_dear else _MANY)[None])
    found = found._replace(width=found.width.clip(rounding * np.abs(found.place)))
    is_passed = curve.lengths(found.place) > _PASSED * found.width
    zeros = partial(search.zeros, _THOROUGH if is_thorough else max(4, at_once // 32), theta)
    return Narrows(found.at(is_passed), Features.joined(between), zeros)


def _first_points(knots: Array, count: int) -> Array:
    """Return the steps' ends, and enough within long steps to make `count`."""
    gaps = np.diff(knots)
    counts = np.ceil(gaps / gaps.sum() * count).astype(int)
    step = np.arange(len(gaps)).repeat(counts)
    n = np.arange(len(step)) - (counts.cumsum() - counts)[step]
    # Uneven, so that no period fits them, and close to the ends, so that a dip there shows.
    s = knots[step] + gaps[step] * (n + 0.3 * np.sin(n * (n + step))) / counts[step]
    s = np.append(s, knots[-1])
    return np.union1d(s, s[[0, -1]] + 1e-3 * (s[[1, -2]] - s[[0, -1]]))


def rows_of(function: Slope, batch: Batch, sign: float) -> Rows:
    def rows(table: Table, s: Array, states: Tensor) -> Tensor:
        def at(t: Tensor, y: Tensor) -> Tensor:
            def row(y: Tensor, theta: Sequence[Tensor]) -> Tensor:
                return table.row(lambda mode: function(t, y, theta, mode), y)

            return batch.each(row, [y])

        return table.rows(at, batch.times(sign * s), batch.own(states))

    return rows


def on_each_entry(rows: Tensor) -> Array:
    """Join the rows that each entry of a `vmap` around them has."""
    return examine(lambda values: on_host(values.expanded(0).movedim(-2, 0).flatten(1)), rows)


def _along(curve: Stretch, read: Read, s: Array) -> Array:
    return np.concatenate([read(n, curve.at_each(n)) for n in in_groups(s, curve.at(s[0]))])


def bulges(curve: Stretch, read: Read, found: Features, is_pooled: bool) -> Array:
    """Mark the interludes in which a function is far from both sides of them.

    If it `is_pooled`, all its elements share one size.
    """
    if not len(found.place):
        return np.zeros(0, bool)
    s = (found.place + found.width * _BESIDE[:, None]).clip(curve.knots[0], curve.knots[-1])
    before, middle, after = _along(curve, read, s.ravel()).reshape(*s.shape, -1)
    bulge, size = np.abs(middle - (before + after) / 2), np.fmax(np.abs(before), np.abs(after))
    return (_BULGE * bulge > (size.max(-1, keepdims=True) if is_pooled else size)).any(-1)


class Judge:
    """Tells where fcn's slope is too far from the curve's, and much further than elsewhere."""

    def __init__(self, curve: Stretch, defects: Defects, tolerance: Tolerance) -> None:
        self._curve, self._defects, self._tolerance = curve, defects, tolerance

    def features(self, found: Features) -> Array:
        """Return those two marks, as rows. A width is a guess, so the whole step counts."""
        return self._are_missed(found.place, self._curve.lengths(found.place))

    def interludes(self, found: Features) -> Array:
        return self._are_missed(found.place, found.width / _KINK_ERROR)[1]

    def poles(self, zeros: Features) -> Features:
        """Look along the tangent at each zero, since steps that meet a pole bend wildly there."""

        def slopes(index: Array, s: Array) -> Array:
            states = curve.at_each(s0 := zeros.place[index])
            # At the times that floats can hold, one rounding error could recur like a constant.
            jitter = epsilon(states) * states.new_tensor(s) * probe(s.shape, states)
            states = states + self._slopes(s0) * (states.new_tensor(s - s0) + jitter)[:, None]
            return on_each_entry(self._defects(s, states, torch.zeros_like(states)))

        def read(index: Array, s: Array) -> Array:
            groups = (in_groups(each, curve.polynomials[0]) for each in (index, s))
            return np.concatenate([*map(slopes, *groups)])

        curve = self._curve
        ends = np.array([curve.knots[0], curve.knots[-1]])
        found = poles_at(zeros._replace(line=np.arange(len(zeros.line))), read, ends)
        return found._replace(line=zeros.line[found.line])

    def _are_missed(self, s: Array, durations: Array) -> Array:
        if not len(s):
            return np.zeros((2, 0), bool)
        groups = (in_groups(each, self._curve.polynomials[0]) for each in (s, durations))
        return np.concatenate([*map(self._judge, *groups)], 1)

    def _judge(self, s: Array, durations: Array) -> Array:
        marks = np.tile(self._are_harmful(errors := self._errors(s), s, durations), (2, 1))
        if len(suspects := marks[0].nonzero()[0]):
            s, knots = s[suspects], np.array(self._curve.knots)
            starts = knots[knots[1:-1].searchsorted(s, side="right")]
            others = starts + self._curve.lengths(s) * _ELSEWHERE[:, None]
            usual = self._errors(others.ravel()).unflatten(0, others.shape).median(0).values
            excess = (errors[suspects] - 8 * usual).clamp(min=0)
            marks[1, suspects] = self._are_harmful(excess, s, durations[suspects])
        return marks

    def _errors(self, s: Array) -> Tensor:
        return self._defects(s, self._curve.at_each(s), self._slopes(s)).abs()

    def _slopes(self, s: Array) -> Tensor:
        curve = self._curve
        slopes = curve._replace(polynomials=derivative(curve.polynomials)).at_each(s)
        return slopes / slopes.new_tensor(curve.lengths(s)[:, None])

    def _are_harmful(self, errors: Tensor, s: Array, durations: Array) -> Array:
        errors = errors * errors.new_tensor(durations[:, None])
        marks = self._tolerance.ratios(errors, self._curve.at_each(s).abs()) > HARMLESS
        # An element that has stayed at zero has only borrowed its tolerance.
        marks = marks | ((errors > 0) & (self._curve.polynomials == 0).all(1).all(0)).any(-1)
        return on_host(transforms.in_any_batch(marks))
