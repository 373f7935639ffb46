"""Closing in on features, along lines. This is bookkeeping, so it uses NumPy."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from nthgrad._switches import crossings
from nthgrad._switches.crossings import Array
from nthgrad.integrate._features import poles
from nthgrad.integrate._features.arguments import Table
from nthgrad.integrate._features.brackets import BROAD, Brackets, Rows, thinned
from nthgrad.integrate._features.found import Features, on_host

_ROW, _OVERLAP = 35, 3  # Points of the first look that are judged together.

# Takes the line and the place of some points, and returns their rows of the table.
Read = Callable[[Array, Array], Tensor]
# Hears of a stretch of the first look: its lines, their places `(rows, points)`, and the table.
Listener = Callable[[Array, Array, Tensor], None]


class Search:
    """Reads `at_once` points together, and divides a bracket more finely if that is many."""

    def __init__(
        self, table: Table, read: Read, at_once: int, epsilon: float, listener: Listener
    ) -> None:
        self._table, self._read, self._at_once, self._epsilon = table, read, at_once, epsilon
        self._listener = listener
        self._found: list[Features] = []
        self._gaps: list[poles.Gaps] = []
        self._touches: list[Features] = []

    def is_broad(self, x: Array) -> bool:
        """Whether no argument is far from 0 at these points. One with a narrow feature would be."""
        for _, u, units in self._tables(line := np.zeros(1, int), x[None]):
            if not _are_broad(u, units).all():
                return False
            self._listener(line, x[None], u)
        return True

    def _first_look(self, x: Array) -> Brackets | None:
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
                brackets = Brackets(*given, np.zeros(len(row)))
                rows, phases = self._rows(brackets, own, u, units, row)
                self._note(brackets, rows.at_start(), low == first)
                self._note(brackets, rows.resolved(True), ~rows.is_void)
                found.append(rows.divided(brackets, True, phases * rows.swings()))
        return thinned(found)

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
                touches = rows.touches(is_open)
                self._touches.append(touches._replace(line=own.line[touches.line]))
                found.append(rows.divided(own, (is_open & ~rows.is_void)[:, None], phases))
            brackets = thinned(found)
        return Features.joined(self._found)

    def zeros(self, most: int, tensors: Sequence[Tensor]) -> Features:
        """After `run`, return where divisors are 0. Of those that pass it, `most` stand for all."""

        def read(gaps: poles.Gaps, x: Array) -> Array:
            parts = self._tables(gaps.line, x)
            own = [u[np.arange(len(u)), :, gaps.entry[at], gaps.column[at]] for at, u, _ in parts]
            return np.concatenate([*map(on_host, own)])

        if not self._gaps:
            return Features.joined(self._touches)
        gaps = poles.chosen(self._gaps, self._table.edges(), most, tensors)
        return Features.joined([*self._touches, poles.zeros_in(gaps, read, self._epsilon)])

    def _tables(self, line: Array, x: Array) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield some rows, their arguments `(rows, points, entries, columns)`, and the units."""
        count = max(1, self._at_once // x.shape[1])
        for part in (slice(start, start + count) for start in range(0, len(x), count)):
            u = self._read(line[part].repeat(x.shape[1]), x[part].ravel())
            if u.numel() and self._table.may_have_features:
                u = u.reshape(*x[part].shape, -1, u.shape[-1])
                yield part, u, self._table.units(u)

    def _rows(
        self, brackets: Brackets, x: Array, u: Tensor, units: Tensor, row: Array
    ) -> tuple[Rows, Array]:
        entry, column = brackets.entry, brackets.column
        own, unit = map(on_host, (u[row, :, entry, column], units[row, entry, column]))
        kind, is_wavy = self._table.traits()[:, column]
        phases = on_host(self._table.phases(u)[row, :, entry]) if is_wavy.any() else 0
        with np.errstate(all="ignore"):
            rows = Rows(x, own, unit, kind)
            if len((gaps := rows.sign_changes(brackets)).line):
                self._gaps.append(gaps)
            return rows, phases * (is_wavy[:, None] * (np.diff(x) > 0))

    def _note(self, brackets: Brackets, found: Features, counts: Array) -> None:
        found = found.at(counts[found.line] & (found.width > 0) & np.isfinite(found.width))
        line, many = brackets.line[found.line], brackets.stands_for[found.line]
        self._found.append(found._replace(line=line, stands_for=many))


def _are_broad(u: Tensor, units: Tensor) -> Tensor:
    return (u.amax(1).maximum(-u.amin(1)) <= BROAD * units) | units.isinf()
