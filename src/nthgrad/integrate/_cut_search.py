"""Finding the numbers behind `Cuts`, for each entry of a batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._implicit.values import Values
from nthgrad._switches import crossings
from nthgrad._switches.crossings import Array, Brackets, resolution
from nthgrad._switches.lines import Integrand, Reader, within
from nthgrad._switches.reading import Columns, Site
from nthgrad.integrate._quadrature.integrand import Domain, decades

LIMIT_STEPS = 16  # A switch within so many steps of rounding from a limit moves with the limit.
# The first points, as distances from either end.
_MIDDLE = crossings.uneven(64, 0.3)[1:33].tolist()
_MODEST = [5e-4, 4e-3, *_MIDDLE]  # These go no nearer to an end than the quadrature's own.
_RUNG = 16.0


class _Event(NamedTuple):
    sides: tuple[float, float]
    site: Site
    element: int
    side: int  # Where its gap is smooth: on the left (0) or on the right (1).
    group: Sequence[tuple[Site, int, int]]  # Its cut's switches, in order, and how each rises.


class _Entry(NamedTuple):
    """One integral's cuts."""

    edges: list[tuple[float, bool]]  # Each with whether it is fixed.
    events: list[_Event]


class Search:
    """`run` takes a, b, θ and the points. It leaves the other fields of `Found`."""

    def __init__(
        self, integrand: Integrand, has_switches: bool, free: Sequence[bool], points_move: bool
    ) -> None:
        self.columns, self.is_partial, self.orders = Columns(), False, math.inf
        self._integrand, self._has_switches = integrand, has_switches
        self._free, self._points_move = free, points_move

    def run(self, values: Values) -> list[Tensor]:
        """Return the fields of `Cuts`, and then each event's column and side."""
        a, b, points = (values.expanded(place) for place in (0, 1, -1))
        require_limits(a, b)
        if points.isnan().any():
            raise ValueError("quad: points must be numbers, got a NaN.")
        entries = self._entries(values.only(slice(-1)))
        events = [event for entry in entries for event in entry.events]
        self.columns = Columns(site for event in events for site, _, _ in event.group)
        limits = torch.stack([a, b, within(a, b)], -1).reshape(-1, 3).cpu().numpy()
        given = points.reshape(len(limits), points.shape[-1]).cpu().numpy()
        fields = self._tables(entries, limits, given)
        return [torch.from_numpy(f).to(a.device).reshape(*a.shape, *f.shape[1:]) for f in fields]

    def _entries(self, values: Values) -> list[_Entry]:
        if not (self._has_switches and all(values.sizes)):
            return [_Entry([], []) for _ in range(math.prod(values.sizes))]
        try:
            return self._together(values)
        except RuntimeError:  # Not all of a user's code can be batched. A real fault recurs below.
            if not values.levels:
                raise
        return [entry for part in values.entries() for entry in self._entries(part)]

    def _together(self, values: Values) -> list[_Entry]:
        reader = Reader(self._integrand, values)
        a, b = values.expanded(0).flatten(), values.expanded(1).flatten()
        x, lengths = _first_points(torch.minimum(a, b), torch.maximum(a, b))
        every = np.arange(len(x))
        try:
            first = reader.read(every, x)
        except Exception:  # The function may fail so close to an end. A real fault recurs here.
            outer = x.shape[1] // 2 - len(_MODEST)
            first = reader.read(every, x[:, outer:-outer])
        entries = [_Entry([], []) for _ in x]
        try:
            found = crossings.find_crossings(
                reader.read, first, lengths, lambda: reader.sizes(first.x)
            )
        except crossings.TooMany as excess:
            moving = self._moving_columns(reader, excess.args[0])
            crossed = (excess.args[0].rises != 0).any(0) & moving[: excess.args[0].rises.shape[1]]
            sites = (site for site, span in reader.columns.spans.items() if crossed[span].any())
            self.orders = min([self.orders, *(site.smoothness for site in sites)])
            self.is_partial = True
            return entries
        if len(found.entry):
            found = found._replace(ends=found.ends.widened(reader.columns.count))
            with np.errstate(all="ignore"):
                events = self._events(reader, found, lengths)
                for entry, x, own in zip(found.entry, found.guess, events, strict=True):
                    entries[entry].edges.append((x, not own))
                    entries[entry].events.extend(own)
        return entries

    def _moving_columns(self, reader: Reader, found: Brackets) -> Array:
        moving = np.zeros(reader.columns.count, bool)
        if any(self._free) and len(found.entry):
            # One crossing of each switch is enough to see what its gap depends on.
            rows = np.unique((found.rises != 0).argmax(0))
            for site in reader.sites_that_move(
                found.entry[rows], found.ends.x[rows, 0], self._free
            ):
                moving[reader.columns.spans.get(site, slice(0))] = True
        return moving

    def _events(self, reader: Reader, found: Brackets, lengths: Array) -> list[list[_Event]]:
        """Return each crossing's events that move.

        A switch whose gap jumps across zero only follows another, and is no event.
        """
        rises, moving = found.rises, self._moving_columns(reader, found)
        events: list[list[_Event]] = [[] for _ in rises]
        cut, column = (rises * (rises * moving).any(-1, keepdims=True)).nonzero()
        if not len(cut):
            return events
        entry, ends = found.entry[cut], found.ends.x[cut]
        beyond = ends + 4 * resolution(ends, lengths[entry, None]) * np.array([-1, 1], ends.dtype)
        x = np.concatenate([ends, beyond], -1)
        both = reader.gaps_and_slopes(entry.repeat(4), x.flatten(), column.repeat(4))
        gap, slope = (array.reshape(-1, 4) for array in both)
        owners = [(site, i) for site in reader.columns.spans for i in range(site.size)]
        precision = np.array([max(owners[c][0].epsilon, np.finfo(x.dtype).eps) for c in column])
        reach = np.sqrt(precision) * np.maximum(np.abs(ends[:, 0]), lengths[entry])
        # The gap must come to zero here, at a steady slope.
        is_smooth = np.abs(gap[:, :2] / slope[:, :2]) <= reach[:, None]
        is_smooth &= np.abs(slope[:, 2:] / slope[:, :2] - 1) < 0.5
        groups: list[list[tuple[Site, int, int]]] = [[] for _ in rises]
        for i in is_smooth.any(-1).nonzero()[0]:
            group, (left, right) = groups[cut[i]], ends[i]
            site, element = owners[column[i]]
            if moving[column[i]]:
                sides = right if group else left, right
                side = int(is_smooth[i].argmax())
                events[cut[i]].append(_Event(sides, site, element, side, group))
            group.append((site, element, int(rises[cut[i], column[i]])))
        return events

    def _tables(self, entries: Sequence[_Entry], limits: Array, points: Array) -> list[Array]:
        count = max((len(entry.events) for entry in entries), default=0)
        shape = len(entries), count + points.shape[1] * self._points_move
        places = limits[:, 2:].repeat(shape[1], 1)
        sides, is_real = places[..., None].repeat(2, -1), np.zeros(shape, bool)
        holds = np.zeros((*shape, 2, self.columns.count), np.int8)
        column, side = np.zeros((len(entries), count), np.int64), np.zeros_like(is_real[:, :count])
        for i, (entry, (a, b, _)) in enumerate(zip(entries, limits, strict=True)):
            for j, event in enumerate(entry.events):
                sides[i, j], is_real[i, j] = event.sides, True
                places[i, j], side[i, j] = event.sides[event.side], event.side
                column[i, j] = own = self.columns.spans[event.site].start + event.element
                flipped = 1
                for site, element, rise in event.group:
                    at = self.columns.spans[site].start + element
                    before = -1 if at == own else flipped
                    holds[i, j, :, at] = before * rise, flipped * rise
                    flipped = -1 if at == own else flipped
            margins = resolution(points[i], _length(a, b))
            for j, (x, margin) in enumerate(zip(points[i], margins, strict=True), count):
                if not min(a, b) + 8 * margin < x < max(a, b) - 8 * margin:
                    continue
                near = [edge for edge in entry.edges if abs(edge[0] - x) <= 8 * margin]
                entry.edges[:] = [edge for edge in entry.edges if edge not in near]
                is_followed = not all(is_fixed for _, is_fixed in near)
                entry.edges.append((x, not (is_followed or self._points_move)))
                if self._points_move and not is_followed:
                    places[i, j], is_real[i, j] = x, True
                    sides[i, j] = x - 2 * margin, x + 2 * margin
            entry.edges.extend((x, False) for x in _rungs(a, b, [x for x, _ in entry.edges]))
        return [*_padded_edges(entries, limits), places, sides, holds, is_real, column, side]


def require_limits(a: Tensor, b: Tensor) -> None:
    if a.isnan().any() or b.isnan().any():
        raise ValueError("quad: a and b must be numbers or infinities, got a NaN.")


def _length(a: Array, b: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.abs(b - a), nan=1, posinf=1)


def _first_points(low: Tensor, high: Tensor) -> tuple[Array, Array]:
    """Return rising points for each entry, and its typical length."""
    epsilon, lengths = torch.finfo(low.dtype).eps, _length(low.cpu().numpy(), high.cpu().numpy())
    # An infinite range has no unit of length, so it gets points in every decade.
    powers = range(8, 2 * decades(low) + 1, 8 if (high - low).isfinite().all() else 1)
    first = [0, *(10 ** (-k / 2) for k in reversed(powers)), *_MODEST]
    distances = low.new_tensor([*first, *first[::-1]]).clamp_min(LIMIT_STEPS * epsilon**2)
    side = torch.arange(2, device=low.device).repeat_interleave(len(first))
    x = Domain(torch.stack([low, high])).locate(side, distances[:, None]).x.T
    lowest, highest = (
        torch.where(end.isfinite(), end + LIMIT_STEPS * (end.nextafter(other) - end), end)[:, None]
        for end, other in ((low, high), (high, low))
    )
    x = x.clamp(lowest, highest).clamp(low[:, None], high[:, None]).nan_to_num(0, 0, 0)
    return x.sort().values.cpu().numpy(), lengths


def _rungs(a: float, b: float, edges: Sequence[float]) -> list[float]:
    """An infinite range has most of its nodes near 0, or its end nearest that. These keep it so."""
    if a == b or (math.isfinite(a) and math.isfinite(b)):
        return []
    origin = min(max(0.0, min(a, b)), max(a, b))
    rungs = []
    for sign, reach in ((1, max([origin, *edges]) - origin), (-1, origin - min([origin, *edges]))):
        count = int(math.log(reach, _RUNG)) if reach > 1 else 0
        rungs += [origin + sign * 1.09 * _RUNG**k for k in range(count)]
    # Next to a cut, a rung would only make a sliver.
    rungs = [x for x in rungs if all(abs(x - edge) > 1e-3 * abs(x) for edge in edges)]
    return rungs if origin in (a, b, *edges) else [origin, *rungs]


def _padded_edges(entries: Sequence[_Entry], limits: Array) -> tuple[Array, Array]:
    count = max((len(entry.edges) for entry in entries), default=0)
    edges, is_fixed = limits[:, 2:].repeat(count, 1), np.zeros((len(entries), count), bool)
    for i, (entry, (a, b, _)) in enumerate(zip(entries, limits, strict=True)):
        if entry.edges:
            ordered = sorted(entry.edges, reverse=bool(a > b))
            edges[i] = ordered[-1][0]
            edges[i, : len(ordered)], is_fixed[i, : len(ordered)] = zip(*ordered, strict=True)
    return edges, is_fixed
