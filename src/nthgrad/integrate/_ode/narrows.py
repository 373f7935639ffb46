"""Looking along a solution for features, in t or in y, that are far narrower than its steps."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nthgrad._implicit.calculus import for_each
from nthgrad._switches.crossings import Array
from nthgrad.integrate._features.arguments import Table
from nthgrad.integrate._features.search import NONE, Features, Search
from nthgrad.integrate._ode.batch import Batch
from nthgrad.integrate._ode.equation import Slope
from nthgrad.integrate._ode.stepping.trajectory import Stretch, derivative
from nthgrad.integrate._ode.survey import NUMBERS_AT_ONCE, WIDE, in_groups

_FEWEST, _MANY = 12, 96  # Points of the first look, for a large state and for a small one.
_FEW_AT_ONCE = 128
_PASSED = 8  # A step that is so many times a feature's width may have no stage on it.
HARMLESS = 30  # Tolerances: a pulse that would move the state by less is left alone.
_ELSEWHERE = np.array([0.07, 0.5, 0.93])  # Shares of a step.

# Takes a table, points of progress and their states, and returns the table's rows.
Rows = Callable[[Table, Array, Tensor], Tensor]


def passed_over(curve: Stretch, rows: Rows, may_branch: bool) -> tuple[Features, Array]:
    """Return the features that a step is too long for, and the length of that step."""
    table, size = Table(has_kinks=True), curve.polynomials.shape[-1]
    at_once = min(NUMBERS_AT_ONCE // size, _FEW_AT_ONCE if may_branch or size > WIDE else 4096)
    epsilon = torch.finfo(curve.polynomials.dtype).eps
    search = Search(table, lambda _, s: rows(table, s, curve.at_each(s)), at_once, epsilon)
    knots = np.array(curve.knots)
    is_dear = at_once <= _FEW_AT_ONCE
    if is_dear and len(knots) < _FEWEST and search.is_broad(knots[None]):
        return NONE, knots[:0]
    found = search.run(_first_points(knots, _FEWEST if is_dear else _MANY)[None])
    found = found._replace(width=found.width.clip(64 * epsilon * np.abs(found.place)))
    lengths = np.diff(knots)[knots[1:-1].searchsorted(found.place, side="right")]
    is_passed = lengths > _PASSED * found.width
    return found.at(is_passed), lengths[is_passed]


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


def are_missed(batch: Batch, sign: float, curve: Stretch, s: Array, accuracy: float) -> Array:
    """Mark the points where fcn's slope is much further from the curve's than elsewhere."""
    knots, slopes = np.array(curve.knots), curve._replace(polynomials=derivative(curve.polynomials))

    def slope(t: Tensor, y: Tensor) -> Tensor:
        return batch.evaluate(batch.equation.primal, t, y, None, None)

    def judge(s: Array) -> Array:
        step = knots[1:-1].searchsorted(s, side="right")
        lengths = np.diff(knots)[step]
        at = np.concatenate([s[None], knots[step] + lengths * _ELSEWHERE[:, None]]).ravel()
        y = batch.own(curve.at_each(at))
        f = for_each(slope, batch.times(sign * at), y).view(4, len(s), -1)
        own = batch.own(slopes.at_each(at)).reshape_as(f)
        errors = (f * f.new_tensor(sign * lengths[:, None]) - own).abs()
        harmless = HARMLESS * accuracy * y.reshape_as(f)[0].abs() + 8 * errors[1:].median(0).values
        return (errors[0] > harmless).any(-1).cpu().numpy()

    return np.concatenate([*map(judge, in_groups(s, batch.y0))])
