"""Finding where a divisor is zero, and whether the function has a pole there.

1 + (1e-6 / x)¹² is exactly 1 at any points that miss x = 0. But sin(x) / x has no pole, so the
function's values next to the zero decide.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from nthgrad._switches.crossings import Array
from nthgrad.integrate._features.found import Features, trait_of

_AROUND = np.array([-1e-2, -1e-5, 1e-5, 1e-2])  # Shares of a gap, from where a straight line is 0.
_SPREAD = np.array([0.2, 0.4, 0.6, 0.8])  # For a divisor that is far from straight.
# Distances from a zero, in units of its uncertainty. Round ones would all be rounded alike.
_RUNGS = 20 * np.pi * 4.0 ** np.arange(16)
_AT_ONCE = 16
_INWARDS = 3  # So many more rungs would come to the zero's uncertainty.
_STEEP = 1e3  # Rounding errors over a small power of the distance grow by less than this.
# A power grows by the same factor each time, and rounding errors do not. From one rung to the next,
# 1 / x grows by 4, and what grows by less has an area. A steep one sinks into rounding sooner.
# These are the least factor, how many in a row must be alike, and by what ratio they may differ.
_POWERS = (3.5, 5, 1.5), (12, 3, 1.25), (_STEEP, 2, 1.5)


class Gaps(NamedTuple):
    """Neighbouring points x between which a divisor u changes its sign. Both are `(gaps, 2)`."""

    line: Array
    entry: Array
    column: Array
    x: Array
    u: Array


def chosen(parts: list[Gaps], edges: Array, most: int, tensors: Sequence[Tensor]) -> Gaps:
    """Take the operations in turn, each with its earliest zeros. Their columns lie between `edges`.

    First come the elements that the function's own `tensors` set apart, such as a pole's strength.
    """
    gaps = Gaps(*map(np.concatenate, zip(*parts, strict=True)))
    operation = edges.searchsorted(gaps.column, side="right") - 1
    width, place = np.diff(edges)[operation], gaps.column - edges[operation]
    is_apart = np.zeros(len(place), bool)
    if len(place) > most:
        fit = (t for t in tensors if t.layout == torch.strided and t.numel() in width)
        for trait in map(trait_of, fit):
            is_apart |= (width == len(trait)) & np.isin(place, [trait.argmin(), trait.argmax()])
    order = np.lexsort((gaps.x[:, 0], ~is_apart, operation))
    most += len({*gaps.column[is_apart]})
    turn = np.arange(len(order)) - operation[order].searchsorted(operation[order])
    return Gaps(*(field[order[turn.argsort(kind="stable")[:most]]] for field in gaps))


def zeros_in(gaps: Gaps, read: Callable[[Gaps, Array], Array], epsilon: float) -> Features:
    """`read` gives the gaps' divisors at a row of places for each. A width is an uncertainty."""
    x, u = gaps.x.copy(), gaps.u.copy()
    least = 4 * epsilon * np.abs(x).max(1)
    while len(rows := (x[:, 1] - x[:, 0] > least).nonzero()[0]):
        with np.errstate(all="ignore"):
            straight = np.nan_to_num(u[rows, :1] / -np.diff(u[rows]), nan=0.5)
        shares = np.sort(np.hstack([straight + _AROUND, 0 * straight + _SPREAD])).clip(0, 1)
        inner = x[rows, :1] + np.diff(x[rows]) * shares
        found = read(Gaps(*(field[rows] for field in gaps)), inner)
        places, values = (
            np.hstack([ends[rows, :1], new, ends[rows, 1:]])
            for ends, new in ((x, inner), (u, found))
        )
        pair = ((values < 0) != (values[:, :1] < 0)).argmax(1)[:, None] + np.array([-1, 0])
        x[rows], u[rows] = (np.take_along_axis(each, pair, 1) for each in (places, values))
    return Features.of(gaps.line, x[:, 0], least)


def poles_at(zeros: Features, read: Callable[[Array, Array], Array], ends: Array) -> Features:
    """Return the zeros towards which the function grows like 1 / distance or faster.

    `read` takes lines and places between the `ends`, and returns a row of values for each.
    """
    parts = (zeros.at(slice(n, n + _AT_ONCE)) for n in range(0, len(zeros.line), _AT_ONCE))
    found = Features.joined([part.at(_are_poles(part, read, ends)) for part in parts])
    return found._replace(width=found.width * _RUNGS[0])


def _are_poles(zeros: Features, read: Callable[[Array, Array], Array], ends: Array) -> Array:
    places = zeros.place + zeros.width * np.multiply.outer(_RUNGS, [-1, 1])[..., None]
    lines = np.broadcast_to(zeros.line, places.shape).ravel()
    f = read(lines, places.clip(*ends).ravel()).reshape(*places.shape, -1)
    with np.errstate(all="ignore"):
        # In differences, the smooth part of the function drops out.
        rises = f[:-1] - f[1:]
        growth, is_large = rises[:-1] / rises[1:], np.abs(rises) > np.abs(f[1:])
        is_large[0] |= np.abs(rises[0] * growth[0] ** _INWARDS) > np.abs(f[1])
        is_pole = np.any([_is_power(growth, is_large, *power) for power in _POWERS], 0)
        # Infinity alone may be a rounding error over an exact zero.
        top = np.abs(np.nan_to_num(f, posinf=0, neginf=0)).max(0)
        overflows = np.isinf(f[0]) & ~(top < _STEEP**2 * np.abs(f[-1]))
    return is_pole | (overflows | np.isinf(f[-1])).any((0, 2))


def _is_power(growth: Array, is_large: Array, least: float, count: int, ratio: float) -> Array:
    """Mark the zeros with `count` like factors in a row, on both sides, up to a large value."""
    runs = sliding_window_view(growth, count, axis=0)
    low, high = runs.min((1, -1)), runs.max((1, -1))
    return ((low > least) & (high < ratio * low) & is_large[: len(runs)].all(1)).any((0, 2))
