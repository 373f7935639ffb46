"""Telling from an argument's values which intervals may hold a feature.

A feature lies where an argument u passes 0, or where |u| dips. While u changes much from one point
to the next there, the feature could be narrower than their gap, so that bracket is divided again.
"""

from typing import NamedTuple

import numpy as np

from nthgrad._switches import crossings
from nthgrad._switches.crossings import Array
from nthgrad.integrate._features.arguments import Kind
from nthgrad.integrate._features.found import Features
from nthgrad.integrate._features.poles import Gaps

BROAD = 16  # While u changes by less, a few points in between meet the peak of exp(−|u|).
_STEEP = 8  # Along a row, |u| varies by more than this factor around a zero or a narrow dip,
_SWING = 4  # and by more than this at almost any points of a wave that comes near 0.
_MARGIN = 0.01  # By which brackets overlap, so that no dip is at the very end of both.
_CROWD = 4096  # Brackets that one row may lead to. Beyond that, each follows one dip and one leap.
_WINDOW = 8  # Radians, which stand for a gap in which a wave has a crowd of periods.
_SWITCHES = Kind.KINK, Kind.JUMP


class Brackets(NamedTuple):
    line: Array
    low: Array
    high: Array
    entry: Array
    column: Array
    family: Array  # Numbers the row of the first look that it came from. 0 has only samples.
    stands_for: Array

    @staticmethod
    def joined(*parts: "Brackets") -> "Brackets":
        return Brackets(*map(np.concatenate, zip(*parts, strict=True)))

    def at(self, index: Array) -> "Brackets":
        return Brackets(*(field[index] for field in self))


class Rows:
    """Each bracket's argument u at its points x. A `unit` of 0 is for one that has no scale."""

    def __init__(self, x: Array, u: Array, unit: Array, kind: Array) -> None:
        self.x, self._unit, self._is_jump = x, unit[:, None], kind[:, None] == Kind.JUMP
        is_unscaled = kind == Kind.UNSCALED
        self._size = size = np.abs(u)
        changes = np.sign(u[:, 1:]) * np.sign(u[:, :-1]) < 0
        # A true zero is a singularity, which has no width, and rounding is no feature either.
        is_void = changes | (u[:, 1:] == u[:, :-1]) | (u[:, 1:] == 0)
        self.is_void = is_unscaled & is_void.any(1)
        self._u, self._is_unscaled = u, is_unscaled
        self._crossings = changes & ~is_unscaled[:, None]  # Of each gap.
        rises = np.abs(np.diff(u)) * ~self._is_jump  # A jump is the same at any speed.
        self._leaps = self._crossings & (rises > BROAD)
        middle, ahead = size[:, 1:-1], np.fmax.accumulate(size[:, :1:-1], 1)[:, ::-1]
        self._dips = (middle < size[:, :-2]) & (middle <= size[:, 2:]) & (middle < ahead)
        self._dips &= ~changes[:, 1:] & ~changes[:, :-1]
        # A switch has no tails, so a pulse with just one point inside may be of any width.
        self._dips |= changes[:, 1:] & changes[:, :-1] & np.isin(kind, _SWITCHES)[:, None]
        around = crossings.around(size)
        self._lowest = (np.fmin.reduce(size, 1) * ~self._crossings.any(1))[:, None]
        self._top = np.fmax.reduce(size, 1)[:, None]
        is_steep = self._top > _STEEP * self._lowest
        self._plunges = self._dips & is_steep & (around > self._above(middle))
        gaps = np.diff(x)
        self._dip_widths = (
            (gaps[:, 1:] + gaps[:, :-1]) * np.maximum(middle, self._unit) / (around - middle)
        )
        self._crossing_widths = gaps / rises

    def _above(self, size: Array) -> Array:
        """Return the size of u at which a feature with this least size is over."""
        return np.maximum(2 * size, BROAD * self._unit)

    def resolved(self, is_open: Array) -> Features:
        """Return those that need no closer look, with their rows as lines."""
        # With no scale, a plunge that has no end is only a zero that is touched.
        is_left = self._is_jump | (self._plunges & (is_open | (self._unit < 1)))
        row, point = (self._dips & ~is_left).nonzero()
        other_row, gap = (self._crossings & ~(self._leaps & is_open)).nonzero()
        # Either point beside a crossing may be the one inside a pulse.
        widths = self._dip_widths[row, point], *[self._crossing_widths[other_row, gap]] * 2
        is_dip = np.arange(len(row) + 2 * len(gap)) < len(row)
        row, point = np.concatenate([[row, point + 1], [other_row, gap], [other_row, gap + 1]], 1)
        return Features.of(row, self.x[row, point], np.concatenate(widths), is_dip)

    def sign_changes(self, brackets: Brackets) -> Gaps:
        """Return the gaps in which an argument with no scale passes 0."""
        is_negative, is_known = self._u < 0, np.isfinite(self._u) & self._is_unscaled[:, None]
        row, gap = (np.diff(is_negative) & is_known[:, 1:] & is_known[:, :-1]).nonzero()
        pair = row[:, None], gap[:, None] + np.arange(2)
        line, _, _, entry, column, *_ = brackets.at(row)
        return Gaps(line, entry, column, self.x[pair], self._u[pair])

    def touches(self, is_open: Array) -> Features:
        """Return where one ends its plunge, at 0 as far as rounding lets it. Rows are lines."""
        (row,) = (self._is_unscaled & (self.is_void | ~is_open)).nonzero()
        least = np.nan_to_num(self._size[row], nan=np.inf).argmin(1)
        return Features.of(row, self.x[row, least], np.diff(self.x[row]).max(1))

    def at_start(self) -> Features:
        """Return the same for peaks whose top is the first point, as after the cut of |x|."""
        is_past = (self._size > self._above(self._size[:, :1])) & (self._unit == 1)
        (row,) = (is_past & ~self._is_jump).any(1).nonzero()
        first, last = self.x[row, 0], self.x[row, (is_past.argmax(1)[row] - 1).clip(min=1)]
        return Features.of(row, first, last - first)

    def swings(self) -> Array:
        """Mark the rows whose u may come near 0 between points that are periods apart."""
        turns = self._dips.any(1, keepdims=True) | self._crossings.any(1, keepdims=True)
        return turns & (self._top > np.maximum(_SWING * self._lowest, BROAD * self._unit))

    def divided(self, brackets: Brackets, is_open: Array, phases: Array) -> Brackets:
        """Return the parts of the open `brackets` that need a closer look, and a sample of them.

        `phases` say how far a wave behind u moves on in each gap. Beyond 1, any dip could hide.
        """
        x, is_whole = self.x, is_open & (brackets.stands_for[:, None] == 0)
        count = self._plunges.sum(1, keepdims=True) + self._leaps.sum(1, keepdims=True)
        # Several may be a fraction of the true number, so then every gap is looked at.
        is_few, is_vast = count <= 2, phases > _CROWD
        is_rough = (~is_few | (phases > 1)) & ~is_vast
        gaps = np.where(count > 0, self._leaps, phases > 1)

        def parts(marks: Array, length: int, each: Array) -> Brackets:
            row, point = marks.nonzero()
            low, high = x[row, point], x[row, point + length]
            margin = (high - low) * _MARGIN
            low, high = (low - margin).clip(min=x[row, 0]), (high + margin).clip(max=x[row, -1])
            many = brackets.stands_for[row].clip(1) * np.broadcast_to(each, marks.shape)[row, point]
            return brackets.at(row)._replace(low=low, high=high, stands_for=many)

        windows = parts(is_vast & is_whole, 1, phases / _WINDOW)
        high = windows.low + (windows.high - windows.low) / windows.stands_for
        each = np.maximum(count, (phases > 1).sum(1, keepdims=True))
        return Brackets.joined(
            parts(self._plunges & is_few & is_whole, 2, 0),
            parts(((self._leaps & is_few) | is_rough) & is_whole, 1, 0),
            windows._replace(high=high, family=0 * windows.family),
            parts(self._plunges & (self._plunges.cumsum(1) == 1) & is_open, 2, each),
            parts(gaps & (gaps.cumsum(1) == 1) & is_open, 1, each),
        )


def thinned(parts: list[Brackets]) -> Brackets | None:
    """Drop the samples, except in a crowd. Its first few stay whole, since tails often die away."""
    if not any(len(part.line) for part in parts):
        return None
    every = Brackets.joined(*parts)
    whole = every.at(is_whole := every.stands_for == 0)
    counts = np.bincount(whole.family, minlength=every.family.max() + 1)
    limits, is_crowd = np.where(counts > 0, np.inf, -np.inf), counts > _CROWD
    lows = whole.low[np.lexsort((whole.low, whole.family))]
    limits[is_crowd] = lows[(counts.cumsum() - counts)[is_crowd] + _CROWD // 8]
    kept = every.at(is_whole == (every.low < limits[every.family]))
    kept = kept._replace(family=kept.family * (kept.stands_for == 0))
    return kept.at(np.unique(np.stack(kept[:5], 1), axis=0, return_index=True)[1])
