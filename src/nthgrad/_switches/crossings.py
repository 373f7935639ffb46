"""Finding where a function's switches change their regions, along a line.

A switch, such as `x < a`, has at each x a region, here true or false, and a gap, here |x − a|.
Where two neighbouring points have different regions, the gaps aim the next points. Where they have
the same but a gap dips, two crossings may lie between them, so the search looks closer.

Several lines, the *entries*, are searched at once. This is bookkeeping, so it uses NumPy.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Array = Any  # A NumPy array. Its own type loses track of reductions.

_MOST_CROSSINGS = 4096  # For each entry, and also
_MOST_READINGS = 2**22  # in crossings times switches.
_MOST_IN_TAILS = 128  # Intervals where the function is negligible, and may well switch for ever.
# Shares of an interval. They are uneven, so that no period hides between them, and come close to
# the ends, so that a dip there has a point on either side.
_LOOK = np.array([0, 0.001, 0.11, 0.26, 0.34, 0.5, 0.63, 0.72, 0.86, 0.999, 1])
_AIM = np.array([-3e-2, -1e-3, -1e-6, 0, 0, 1e-6, 1e-3, 3e-2])
_MISFIT = 0.01  # The share of a gap by which five points of a smooth one may be off a cubic.
_LOOKS_EACH = 16  # Intervals that the search for one crossing may have open.
_APART = 8  # Crossings within so many resolutions of each other count as one.


class Readings(NamedTuple):
    """A function's switches at points of some shape. One that was not reached has NaN."""

    x: Array
    region: Array  # With a last axis for the switches, like the gap.
    gap: Array  # Negative where it may be only rounding.

    def at(self, *index: Any) -> "Readings":
        return Readings(*(field[index] for field in self))

    def widened(self, count: int) -> "Readings":
        """Make room for switches that have turned up since."""
        if not (missing := count - self.gap.shape[-1]):
            return self
        margins = [(0, 0)] * self.x.ndim + [(0, missing)]
        padded = (np.pad(field, margins, constant_values=np.nan) for field in self[1:])
        return Readings(self.x, *padded)


class Brackets(NamedTuple):
    """Intervals, each within an entry."""

    entry: Array
    ends: Readings  # Of shape (count, 2).

    @property
    def rises(self) -> Array:
        """For each switch, whether its region rises (1) or falls (−1) from left to right."""
        return np.sign(np.nan_to_num(self.ends.region[:, 1] - self.ends.region[:, 0]))

    @property
    def guess(self) -> Array:
        """Where the first switch that changes would cross, if its gap were linear."""
        x, rows = self.ends.x, np.arange(len(self.entry))
        gaps = np.abs(self.ends.gap[rows, :, (self.rises != 0).argmax(-1)])
        share = np.nan_to_num(gaps[:, 0] / gaps.sum(-1), nan=0.5)
        width = x[:, 1] - x[:, 0]
        return np.where(share < 0.5, x[:, 0] + share * width, x[:, 1] - (1 - share) * width)

    def at(self, index: Array) -> "Brackets":
        return Brackets(self.entry[index], self.ends.at(index))


class TooMany(Exception):
    """There are more crossings than can be followed. Holds the brackets that showed it."""


# Takes the entry of each row and its points, `(rows, points)`.
Read = Callable[[Array, Array], Readings]


def resolution(x: Array, length: Array) -> Array:
    """How closely a crossing at x is found. Next to 0, floating point has no limit of its own."""
    epsilon = np.finfo(x.dtype).eps
    return np.maximum(2 * epsilon * np.abs(x), epsilon**2 * length).astype(x.dtype)


def uneven(count: int, jitter: float) -> Array:
    """Return the ends of `count` intervals from 0 to 1, shifted so that no period fits them."""
    steps = np.arange(count + 1.0)
    return (steps + jitter * np.sin(steps * steps) * (steps < count)) / count


def around(sizes: Array) -> Array:
    """Return the largest of each inner point's four neighbours, along the second axis.

    A dip halfway between two points leaves them equal, so the next ones count too.
    """
    padded = np.pad(sizes, [(0, 0), (1, 1), *[(0, 0)] * (sizes.ndim - 2)])
    return np.fmax.reduce([padded[:, k : k + sizes.shape[1] - 2] for k in (0, 1, 3, 4)])


def find_crossings(
    read: Read, first: Readings, lengths: Array, sizes: Callable[[], Array], most: int | None = None
) -> Brackets:
    """Return a narrow bracket for each crossing, in order.

    Args:
        read: Evaluates the function.
        first: Its readings at rising points that span each entry, `(entries, points)`.
        lengths: Each entry's typical length.
        sizes: Returns the function's magnitudes at the first points, with an axis for its elements.
        most: The crossings that one entry may have.
    """
    with np.errstate(all="ignore"):
        search = _Search(read, lengths, lambda: _body(first.x, sizes()), most or _MOST_CROSSINGS)
        return search.run(first)


def may_cross(read: Callable[[Array], Readings], ends: Array) -> Array:
    """Mark the intervals, `(count, 2)`, where `first_crossing` would need more than one look."""
    return _are_open(read(_points(ends)))


def first_crossing(
    read: Callable[[Array], Readings], low: float, high: float, width: float, looks: int
) -> Readings | None:
    """Return the readings on either side of the first crossing, at most `width` apart.

    `read` takes points of one line, as `(1, points)`. What follows the crossing does not matter.
    The first look has at least `looks` points.
    """

    def read_rows(_: Array, x: Array) -> Readings:
        line = read(x.reshape(1, -1))
        return Readings(x, *(field.reshape(*x.shape, -1) for field in line[1:]))

    if not _are_open(rows := read(_points(np.array([[low, high]]), looks))).any():
        return None
    with np.errstate(all="ignore"):
        found = _FirstSearch(read_rows, width).run(rows)
    return found.ends.at(0) if len(found.entry) else None


def _points(ends: Array, count: int = 0) -> Array:
    low, high, shares = ends[:, :1], ends[:, 1:], _LOOK
    if count > len(shares):
        shares = np.union1d(shares, (np.arange(count) + 0.5) / count)
    return (low * (1 - shares) + high * shares).clip(low, high)


def _are_open(rows: Readings) -> Array:
    marks = (changes := _changes(rows)).any((1, 2))
    with np.errstate(all="ignore"):
        marks[_unresolved(np.arange(len(marks)), rows, changes, True)[0]] = True
    return marks


def _joined(parts: list[Brackets]) -> Brackets:
    count = max(part.ends.gap.shape[-1] for part in parts)
    fields = zip(*(part.ends.widened(count) for part in parts), strict=True)
    entry = np.concatenate([part.entry for part in parts])
    return Brackets(entry, Readings(*map(np.concatenate, fields)))


def _changes(rows: Readings) -> Array:
    """Mark each switch whose region differs between neighbouring points."""
    return np.abs(np.diff(rows.region, axis=1)) > 0


def _between(entry: Array, rows: Readings, chosen: Array) -> Brackets:
    row, place = chosen.nonzero()
    return Brackets(entry[row], rows.at(row[:, None], place[:, None] + [0, 1]))


def _body(x: Array, sizes: Array) -> Array:
    """Return each entry's interval beyond which the function has faded away.

    Zeros do not show that: they may lie between windows.
    """
    sizes = np.nan_to_num(sizes, nan=0, posinf=0)
    sizes = np.nan_to_num(sizes / sizes.max(1, keepdims=True)).max(-1)  # Each has its own units.
    mass = sizes * np.gradient(x, axis=1)
    matters = mass > np.finfo(x.dtype).eps ** 1.25 * mass.sum(-1, keepdims=True)
    # Points crowd at a finite end, which makes their mass small, but not their size.
    is_faint = (sizes > 0) & (sizes < np.finfo(x.dtype).eps * sizes.max(-1, keepdims=True))
    low = np.where(is_faint & (matters.cumsum(-1) == 0), x, -np.inf).max(-1)
    high = np.where(is_faint & (matters[:, ::-1].cumsum(-1) == 0)[:, ::-1], x, np.inf).min(-1)
    return np.stack([low, high], -1)


class _Search:
    def __init__(self, read: Read, lengths: Array, body: Callable[[], Array], most: int) -> None:
        self._most = most
        self._read, self._lengths, self._find_body = read, lengths, functools.cache(body)
        self._found: list[Brackets] = []
        self._counts = np.zeros(len(lengths), np.int64)
        self._is_crowded = np.zeros((len(lengths), 2), bool)  # The tail on either side.

    def run(self, rows: Readings) -> Brackets:
        entry = np.arange(len(self._lengths))
        while len(entry):
            is_noise = (rows.gap[:, 1:] <= 0) & (rows.gap[:, :-1] <= 0)
            changes = _changes(rows) & ~is_noise
            wide = _between(entry, rows, changes.any(-1))
            self._found.append(narrow := self._narrow(wide))
            spans = [
                _leftovers(wide, narrow),
                _unresolved(entry, rows, changes, len(self._found) == 1),
            ]
            entry, ends = map(np.concatenate, zip(*spans, strict=True))
            margin = 4 * _APART * self._resolution(entry[:, None], ends)
            ends = ends + margin * [1, -1]
            kept = self._affordable(entry, ends, wide, _LOOKS_EACH)
            kept &= np.diff(ends)[:, 0] > 8 * margin.max(-1)
            entry, ends = entry[kept], ends[kept]
            if len(entry):
                rows = self._read(entry, _points(ends).astype(rows.x.dtype))
        found = _joined(self._found)
        return self._merged(found.at(~self._is_abandoned(found.entry, found.ends.x)))

    def _resolution(self, entry: Array, x: Array) -> Array:
        return resolution(x, self._lengths[entry])

    def _in_tails(self, entry: Array, ends: Array) -> Array:
        body = self._find_body()[entry]
        return np.stack([ends[:, 1] <= body[:, 0], ends[:, 0] >= body[:, 1]], -1)

    def _is_abandoned(self, entry: Array, ends: Array) -> Array:
        if not self._is_crowded.any():
            return np.zeros(len(entry), bool)
        return (self._in_tails(entry, ends) & self._is_crowded[entry]).any(-1)

    def _affordable(self, entry: Array, ends: Array, evidence: Brackets, each: int = 2) -> Array:
        """Mark the intervals to go on with, and raise if there are too many: `each` make one."""
        if np.bincount(entry, minlength=1).max() > _MOST_IN_TAILS:
            crowds = np.zeros(self._is_crowded.shape)
            np.add.at(crowds, entry, self._in_tails(entry, ends))
            self._is_crowded |= crowds > _MOST_IN_TAILS
        kept = ~self._is_abandoned(entry, ends)
        counts = self._counts + np.bincount(entry[kept], minlength=len(self._counts)) // each
        switches = max(1, evidence.ends.gap.shape[-1])
        if counts.max() > min(self._most, _MOST_READINGS // switches):
            raise TooMany(_joined([evidence, *self._found]))
        return kept

    def _narrow(self, brackets: Brackets) -> Brackets:
        """Split brackets until each holds one crossing, as narrowly as rounding allows."""
        done = []
        while True:
            brackets = brackets.at(self._affordable(brackets.entry, brackets.ends.x, brackets))
            x = brackets.ends.x
            width = x[:, 1] - x[:, 0]
            is_narrow = width <= self._resolution(brackets.entry, np.abs(x).max(-1))
            done.append(narrow := brackets.at(is_narrow))
            np.add.at(self._counts, narrow.entry, 1)
            if is_narrow.all():
                return _joined(done)
            brackets, x, width = brackets.at(~is_narrow), x[~is_narrow], width[~is_narrow]
            guess = brackets.guess
            points = guess[:, None] + width[:, None] * _AIM
            points[:, 3:5] += self._resolution(brackets.entry, guess)[:, None] * [-0.4, 0.4]
            points = np.concatenate([points, x[:, :1] / 2 + x[:, 1:] / 2], -1).astype(x.dtype)
            inside = self._read(brackets.entry, np.sort(points.clip(x[:, :1], x[:, 1:])))
            ends = brackets.ends.widened(inside.gap.shape[-1])
            pairs = zip(ends, inside, strict=True)
            rows = Readings(*(np.concatenate([e[:, :1], i, e[:, 1:]], 1) for e, i in pairs))
            brackets = _between(brackets.entry, rows, _changes(rows).any(-1))

    def _merged(self, found: Brackets) -> Brackets:
        found = found.at(np.lexsort((*found.ends.x.T[::-1], found.entry)))
        left, right = found.ends.x.T
        is_apart = left[1:] - right[:-1] > _APART * self._resolution(found.entry, left)[1:]
        # Cancellation can make a gap exactly 0 over many steps of x. Its two ends are one crossing.
        is_zero = found.ends.gap == 0
        is_flat = (is_zero[:-1, 1] & is_zero[1:, 0] & ~is_zero[:-1, 0] & ~is_zero[1:, 1]).any(-1)
        reach = 64 * np.finfo(left.dtype).eps * (np.abs(left) + self._lengths[found.entry])
        is_apart &= ~(is_flat & (left[1:] - right[:-1] <= reach[1:]))
        starts = np.append(True, is_apart | (np.diff(found.entry) != 0))[: len(left)].nonzero()[0]
        stops = np.append(starts[1:], len(left))[: len(starts)] - 1
        merged = Brackets(found.entry[starts], found.ends.at(np.stack([starts, stops], -1), [0, 1]))
        return merged.at(merged.rises.any(-1))


class _FirstSearch(_Search):
    """Along one line, where all that lies beyond a change is given up."""

    def __init__(self, read: Read, width: float) -> None:
        everywhere = np.array([[-np.inf, np.inf]])
        super().__init__(read, np.zeros(1), lambda: everywhere, _MOST_CROSSINGS)
        self._width, self._limit = width, np.inf

    def _resolution(self, entry: Array, x: Array) -> Array:
        return np.maximum(super()._resolution(entry, x), self._width)

    def _is_abandoned(self, entry: Array, ends: Array) -> Array:
        return ends[:, 0] >= self._limit

    def _affordable(self, entry: Array, ends: Array, evidence: Brackets, each: int = 2) -> Array:
        self._limit = evidence.ends.x[:, 1].min(initial=self._limit)
        return super()._affordable(entry, ends, evidence, each)

    def _merged(self, found: Brackets) -> Brackets:
        return found.at(found.ends.x[:, 0].argsort())


def _leftovers(wide: Brackets, narrow: Brackets) -> tuple[Array, Array]:
    """Return the entries and ends of what is left of `wide` between its crossings."""
    entry = np.concatenate([wide.entry, narrow.entry])
    starts = np.concatenate([wide.ends.x[:, 0], narrow.ends.x[:, 1]])
    stops = np.concatenate([wide.ends.x[:, 1], narrow.ends.x[:, 0]])
    ends = np.stack([x[np.lexsort((x, entry))] for x in (starts, stops)], -1)
    return np.sort(entry), ends


def _unresolved(
    entry: Array, rows: Readings, changes: Array, is_first: bool
) -> tuple[Array, Array]:
    """Return the entries and ends of the intervals that may hide a pair of crossings.

    Those lie around a dip in a gap that is deep beside the gap, or sharp beside the rest of its
    row. Where one switch dips or changes again within a few points, or often, every interval may.
    """
    gap, is_calm = rows.gap, ~changes.any(-1)
    before, middle, after = gap[:, :-2], gap[:, 1:-1], gap[:, 2:]
    depth = around(gap) - middle
    spread = 0 if is_first else np.fmax.reduce(gap, 1)[:, None] - middle
    is_dip = (middle > 0) & (middle < before) & (middle < after)
    is_dip &= (depth > 1000 * np.finfo(gap.dtype).eps * middle) & ~changes[:, 1:] & ~changes[:, :-1]
    is_deep = is_dip & (depth > middle / 4)
    is_followed = (
        (is_deep | (is_dip & (depth > spread / 3))).any(-1) & is_calm[:, 1:] & is_calm[:, :-1]
    )
    turns = np.pad(changes, [(0, 0), (4, 3), (0, 0)])
    turns[:, 4:-4] |= is_deep
    so_far = turns.cumsum(1, np.int16)
    is_restless = so_far[:, -1:] > 6
    if gap.shape[1] == len(_LOOK):
        is_restless |= _is_aliased(rows, changes)[:, None]
    is_rough = ((so_far[:, 7:] - so_far[:, :-7] > 1) | is_restless).any(-1) & is_calm
    is_followed &= ~(is_rough[:, 1:] & is_rough[:, :-1])
    is_rough &= ~(np.pad(is_followed, [(0, 0), (1, 0)]) | np.pad(is_followed, [(0, 0), (0, 1)]))
    (row, place), (other_row, other) = is_followed.nonzero(), is_rough.nonzero()
    ends = np.concatenate([place[:, None] + [0, 2], other[:, None] + [0, 1]])
    row = np.concatenate([row, other_row])
    return entry[row], rows.x[row[:, None], ends]


def _is_aliased(rows: Readings, changes: Array) -> Array:
    """Mark the gaps that turn within their row, and somewhere follow no cubic.

    Points that are periods apart may show one dip of a wave, or none, and hide the others.
    """
    flips = np.pad(changes, [(0, 0), (1, 0), (0, 0)]).cumsum(1, np.int8) % 2
    gap = np.abs(rows.gap) * (1 - 2 * flips)
    rises = np.diff(gap, axis=1)
    row, switch = ((rises > 0).any(1) & (rises < 0).any(1)).nonzero()
    marks = np.zeros(gap.shape[::2], bool)
    if len(row):
        x, gap = (sliding_window_view(a, 5, 1) for a in (rows.x[row], gap[row, :, switch]))
        apart = (x[..., None] - x[..., None, :]) / np.ptp(x, -1)[..., None, None] + np.eye(5)
        weights = 1 / apart.prod(-1)  # Of a fourth divided difference, which is 0 for a cubic.
        misfit = np.abs((weights * gap).sum(-1)) / np.abs(weights).sum(-1)
        marks[row, switch] = (misfit > _MISFIT * np.abs(gap).max(-1)).any(-1)
    return marks
