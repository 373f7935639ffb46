"""What lies ahead of the steps, from a look along t before they are taken.

Error control sees only the points that a step evaluates, so a pulse between them goes unnoticed.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


class Sights(NamedTuple):
    """In rising order of progress."""

    stops: list[tuple[float, float]]  # The last progress before each switch, and the first after.
    marks: Array  # Points within a pulse or a wave,
    widths: Array  # and how long that lasts.

    def joined(self, marks: Array, widths: Array) -> "Sights":
        marks, widths = np.append(self.marks, marks), np.append(self.widths, widths)
        return Sights(self.stops, marks[order := marks.argsort()], widths[order])

    def reversed(self) -> "Sights":
        stops = [(-right, -left) for left, right in self.stops[::-1]]
        return Sights(stops, -self.marks[::-1], self.widths[::-1])


NOTHING = Sights([], np.empty(0), np.empty(0))


class Outlook:
    """`sights` hold up to the progress `until`. From there on, `look(s, h)` gives the next ones."""

    def __init__(
        self,
        sights: Sights = NOTHING,
        until: float = math.inf,
        look: Callable[[float, float], tuple[Sights, float]] | None = None,
    ) -> None:
        self.sights, self._until, self._look = sights, until, look

    def past_switch(self, s: float) -> float:
        """Return the first progress after the switch at s, or s if there is none."""
        stops = self.sights.stops
        index = bisect.bisect(stops, (s, math.inf)) - 1
        return max(s, stops[index][1]) if index >= 0 else s

    def cut(self, s: float, stop: float) -> float:
        """Shorten the step from s, so that it ends at a switch and passes over no pulse."""
        if s >= self._until and self._look:
            self.sights, self._until = self._look(s, stop - s)
        stops, marks, widths = self.sights
        stop = min(stop, self._until)
        if len(marks):
            passed = slice(*marks.searchsorted([s, stop]))
            stop = min(stop, np.maximum(s + widths[passed], marks[passed]).min(initial=stop).item())
        index = bisect.bisect(stops, (s, math.inf))
        return min(stop, stops[index][0]) if index < len(stops) else stop


def pulses(
    s: Array,
    values: Array,
    epsilon: float,
    stops: Sequence[tuple[float, float]],
    slack: Array | float = 0,
) -> tuple[Array, Array]:
    """Return marks and widths for a function's `values`, `(points, elements)`, at rising points.

    A pulse on any slope curves one way for as long as it lasts, between two turns the other way.
    A bend within `slack` does not count.
    """
    if len(s) < 3:  # A span can be shorter than the rounding of its times.
        return NOTHING.marks, NOTHING.widths
    gaps = np.diff(s)[:, None]
    with np.errstate(all="ignore"):
        values = np.where(np.isfinite(values), values, np.nan)
        slopes = np.diff(values, axis=0) / gaps
        for side in np.transpose(stops):  # The steps end at these anyway.
            slopes[(s.searchsorted(side) - 1).clip(0, len(gaps) - 1)] = np.nan
        steepest = np.fmax.reduce(np.abs(slopes), 0)
        rounding = 64 * epsilon * (np.fmax.reduce(np.abs(values), 0) + steepest * np.abs(s).max())
        bends = np.diff(slopes, axis=0)
        turns = np.sign(
            np.where(np.abs(bends) * np.minimum(gaps[1:], gaps[:-1]) > rounding + slack, bends, 0)
        )
    widths = np.full(len(turns), math.inf)
    for column in turns.T[(turns > 0).any(0) & (turns < 0).any(0)]:
        (places,) = column.nonzero()
        starts = places[1:][np.diff(column[places]) != 0]
        if len(starts) > 1:
            own = widths[starts[0] : starts[-1]]
            np.minimum(own, np.diff(s[1 + starts]).repeat(np.diff(starts)), out=own)
    is_marked = widths < math.inf
    return s[1:-1][is_marked], widths[is_marked]
