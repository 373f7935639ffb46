"""Closing in on features, along lines. This is bookkeeping, so it uses NumPy.

A feature lies where an argument u passes 0, or where |u| dips. While u changes much from one point
to the next there, the feature could be narrower than their gap, so that bracket is divided again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nthgrad._implicit.values import examine
from nthgrad._switches import crossings
from nthgrad._switches.crossings import Array
from nthgrad.integrate._features.arguments import Kind, Table

BROAD = 16  # While u changes by less, a few points in between meet the peak of exp(−|u|).
_STEEP = 8  # Along a row, |u| varies by more than this factor around a zero or a narrow dip.
_ROW, _OVERLAP = 35, 3  # Points of the first look that are judged together.
_WINDOW = 8  # Radians, which stand for a gap in which a wave has a crowd of periods.
_MARGIN = 0.01  # By which brackets overlap, so that no dip is at the very end of both.
_CROWD = 4096  # Brackets that one row may lead to. Beyond that, each follows one dip and one leap.
_SWING = 4  # By this factor it varies at almost any points of a wave that comes near 0.
_RUNG = 4.0  # Of a ladder.
_SWITCHES = Kind.KINK, Kind.JUMP

# Takes the line and the place of some points, and returns their rows of the table.
Read = Callable[[Array, Array], Tensor]
# Hears of a stretch of the first look: its lines, their places `(rows, points)`, and the table.
Listener = Callable[[Array, Array, Tensor], None]


class Features(NamedTuple):
    line: Array
    place: Array
    width: Array  # Over which u changes by its unit, or else by its own size.
    is_dip: Array
    stands_for: Array  # About how many, if it is a sample of some that were not looked for, or 0.

    @property
    def is_sample(self) -> Array:
        return self.stands_for > 0

    @staticmethod
    def of(
        line: Array, place: Array, width: Array, is_dip: Array = False, stands_for: Array = 0
    ) -> "Features":
        """Each may be one value for all."""
        line, is_dip = np.asarray(line, int), np.asarray(is_dip, bool)
        return Features(*np.broadcast_arrays(line, place, width, is_dip, stands_for))

    @staticmethod
    def joined(parts: Sequence["Features"]) -> "Features":
        return Features.of(*np.unique(np.concatenate([*map(np.stack, (NONE, *parts))], 1), axis=1))

    def at(self, index: Array) -> "Features":
        return Features(*(field[index] for field in self))

    def ladders(self, longest: Array) -> tuple[Array, Array]:
        """Return places that close in on each from both sides, and how far from it they are.

        They are multiples of powers of 2, so features that lie close together share most.
        """
        sizes = 2 ** np.ceil(np.log2(self.width[:, None])) * _RUNG ** np.arange(64)
        nearest, is_needed = np.round(self.place[:, None] / sizes), 2 * sizes < longest[:, None]
        rungs = [np.stack([(nearest + k) * sizes, sizes])[:, is_needed] for k in (-1, 1)]
        places, sizes = np.unique(np.concatenate(rungs, 1), axis=1)
        return places, sizes


NONE = Features.of(0, np.empty(0), np.empty(0))


class _Brackets(NamedTuple):
    line: Array
    low: Array
    high: Array
    entry: Array
    column: Array
    family: Array  # Numbers the row of the first look that it came from. 0 has only samples.
    stands_for: Array

    @staticmethod
    def joined(*parts: "_Brackets") -> "_Brackets":
        return _Brackets(*map(np.concatenate, zip(*parts, strict=True)))

    def at(self, index: Array) -> "_Brackets":
        return _Brackets(*(field[index] for field in self))


class _Rows:
    """Each bracket's argument u at its points x. A `unit` of 0 is for one that has no scale."""

    def __init__(self, x: Array, u: Array, unit: Array, kind: Array) -> None:
        self.x, self._unit, self._is_jump = x, unit[:, None], kind[:, None] == Kind.JUMP
        is_unscaled = kind == Kind.UNSCALED
        self._size = size = np.abs(u)
        changes = np.sign(u[:, 1:]) * np.sign(u[:, :-1]) < 0
        # A true zero is a singularity, which has no width, and rounding is no feature either.
        is_void = changes | (u[:, 1:] == u[:, :-1]) | (u[:, 1:] == 0)
        self.is_void = is_unscaled & is_void.any(1)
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

    def at_start(self) -> Features:
        """Return the same for peaks whose top is the first point, as after the cut of |x|."""
        is_past = (self._size > self._above(self._size[:, :1])) & (self._unit == 1)
        (row,) = (is_past & ~self._is_jump).any(1).nonzero()
        first, last = self.x[row, 0], self.x[row, (is_past.argmax(1)[row] - 1).clip(min=1)]
        return Features.of(row, first, last - first)

    def swings(self) -> Array:
        turns = self._dips.any(1, keepdims=True) | self._crossings.any(1, keepdims=True)
        return turns & (self._top > np.maximum(_SWING * self._lowest, BROAD * self._unit))

    def divided(self, brackets: _Brackets, is_open: Array, phases: Array) -> _Brackets:
        """Return the parts of the open `brackets` that need a closer look, and a sample of them.

        `phases` say how far a wave behind u moves on in each gap. Beyond 1, any dip could hide.
        """
        x, is_whole = self.x, is_open & (brackets.stands_for[:, None] == 0)
        count = self._plunges.sum(1, keepdims=True) + self._leaps.sum(1, keepdims=True)
        # Several may be a fraction of the true number, so then every gap is looked at.
        is_few, is_vast = count <= 2, phases > _CROWD
        is_rough = (~is_few | (phases > 1)) & ~is_vast
        gaps = np.where(count > 0, self._leaps, phases > 1)

        def parts(marks: Array, length: int, each: Array) -> _Brackets:
            row, point = marks.nonzero()
            low, high = x[row, point], x[row, point + length]
            margin = (high - low) * _MARGIN
            low, high = (low - margin).clip(min=x[row, 0]), (high + margin).clip(max=x[row, -1])
            many = brackets.stands_for[row].clip(1) * np.broadcast_to(each, marks.shape)[row, point]
            return brackets.at(row)._replace(low=low, high=high, stands_for=many)

        windows = parts(is_vast & is_whole, 1, phases / _WINDOW)
        high = windows.low + (windows.high - windows.low) / windows.stands_for
        each = np.maximum(count, (phases > 1).sum(1, keepdims=True))
        return _Brackets.joined(
            parts(self._plunges & is_few & is_whole, 2, 0),
            parts(((self._leaps & is_few) | is_rough) & is_whole, 1, 0),
            windows._replace(high=high, family=0 * windows.family),
            parts(self._plunges & (self._plunges.cumsum(1) == 1) & is_open, 2, each),
            parts(gaps & (gaps.cumsum(1) == 1) & is_open, 1, each),
        )


class Search:
    """Reads `at_once` points together, and divides a bracket more finely if that is many."""

    def __init__(
        self,
        table: Table,
        read: Read,
        at_once: int,
        epsilon: float,
        listener: Listener | None = None,
    ) -> None:
        self._table, self._read, self._at_once, self._epsilon = table, read, at_once, epsilon
        self._listener = listener or (lambda *_: None)
        self._found: list[Features] = []

    def is_broad(self, x: Array) -> bool:
        """Whether no argument is far from 0 at these points. One with a narrow feature would be."""
        for _, u, units in self._tables(line := np.zeros(1, int), x[None]):
            if not _are_broad(u, units).all():
                return False
            self._listener(line, x[None], u)
        return True

    def _first_look(self, x: Array) -> _Brackets | None:
        """Take a first look, at rising points that are the same on each line: `(lines, points)`."""
        length, first = min(_ROW, x.shape[1]), x[0, 0]
        starts = np.append(np.arange(0, x.shape[1] - length, _ROW - _OVERLAP), x.shape[1] - length)
        line = np.arange(len(x)).repeat(len(starts))
        x, found, count = x[:, starts[:, None] + np.arange(length)].reshape(-1, length), [], 1
        for part, u, units in self._tables(line, x):
            self._listener(line[part], x[part], u)
            row, entry, column = on_host((~_are_broad(u, units)).nonzero()).T
            if len(row):
                own = x[part][row]
                low, high = own[:, 0], own[:, -1]
                family, count = count + np.arange(len(row)), count + len(row)
                given = line[part][row], low, high, entry, column, family
                brackets = _Brackets(*given, np.zeros(len(row)))
                rows, phases = self._rows(brackets, own, u, units, row)
                self._note(brackets, rows.at_start(), low == first)
                self._note(brackets, rows.resolved(True), ~rows.is_void)
                found.append(rows.divided(brackets, True, phases * rows.swings()))
        return _thinned(found)

    def run(self, x: Array) -> Features:
        brackets, count = self._first_look(x), 32 if self._at_once > 16 * _ROW else 10
        shares = np.union1d(crossings.uneven(count, 0.2), [0.001, 0.999])  # A dip at an end shows.
        while brackets is not None:
            spans, owner = np.unique(np.stack(brackets[:3], 1), axis=0, return_inverse=True)
            x, found = spans[:, 1:2] + np.diff(spans[:, 1:]) * shares, []
            for part, u, units in self._tables(spans[:, 0].astype(int), x):
                is_own = (part.start <= owner) & (owner < part.stop)
                own, row = brackets.at(is_own), owner[is_own]
                rows, phases = self._rows(own, x[row], u, units, row - part.start)
                is_open = own.high - own.low > 64 * self._epsilon * np.abs(rows.x).max(1)
                met = rows.resolved(is_open[:, None])
                width = np.fmin(met.width, (own.high - own.low)[met.line] / count)
                self._note(own, met._replace(width=width), ~rows.is_void)
                found.append(rows.divided(own, (is_open & ~rows.is_void)[:, None], phases))
            brackets = _thinned(found)
        return Features.joined(self._found)

    def _tables(self, line: Array, x: Array) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield some rows, their arguments `(rows, points, entries, columns)`, and the units."""
        count = max(1, self._at_once // x.shape[1])
        for part in (slice(start, start + count) for start in range(0, len(x), count)):
            u = self._read(line[part].repeat(x.shape[1]), x[part].ravel())
            if u.numel():
                u = u.reshape(*x[part].shape, -1, u.shape[-1])
                yield part, u, self._table.units(u)

    def _rows(
        self, brackets: _Brackets, x: Array, u: Tensor, units: Tensor, row: Array
    ) -> tuple[_Rows, Array]:
        entry, column = brackets.entry, brackets.column
        own, unit = map(on_host, (u[row, :, entry, column], units[row, entry, column]))
        kind, is_wavy = self._table.traits()[:, column]
        phases = on_host(self._table.phases(u)[row, :, entry]) if is_wavy.any() else 0
        with np.errstate(all="ignore"):
            return _Rows(x, own, unit, kind), phases * (is_wavy[:, None] * (np.diff(x) > 0))

    def _note(self, brackets: _Brackets, found: Features, counts: Array) -> None:
        found = found.at(counts[found.line] & (found.width > 0) & np.isfinite(found.width))
        line, many = brackets.line[found.line], brackets.stands_for[found.line]
        self._found.append(found._replace(line=line, stands_for=many))


def on_host(tensor: Tensor) -> Array:
    """A solve that autograd follows may search from inside a transform."""
    return examine(lambda values: values.tensors[0].cpu().numpy(), tensor)


def _are_broad(u: Tensor, units: Tensor) -> Tensor:
    return (u.amax(1).maximum(-u.amin(1)) <= BROAD * units) | units.isinf()


def _thinned(parts: list[_Brackets]) -> _Brackets | None:
    """Drop the samples, except in a crowd. Its first few stay whole, since tails often die away."""
    if not any(len(part.line) for part in parts):
        return None
    every = _Brackets.joined(*parts)
    whole = every.at(is_whole := every.stands_for == 0)
    counts = np.bincount(whole.family, minlength=every.family.max() + 1)
    limits, is_crowd = np.where(counts > 0, np.inf, -np.inf), counts > _CROWD
    lows = whole.low[np.lexsort((whole.low, whole.family))]
    limits[is_crowd] = lows[(counts.cumsum() - counts)[is_crowd] + _CROWD // 8]
    kept = every.at(is_whole == (every.low < limits[every.family]))
    kept = kept._replace(family=kept.family * (kept.stands_for == 0))
    return kept.at(np.unique(np.stack(kept[:5], 1), axis=0, return_index=True)[1])
