"""Looking along t before stepping, with the state held still: for switches, and for pulses."""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import for_each, pullback
from nthgrad._implicit.function import KEEPS
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, probe, signs, typical
from nthgrad._switches import crossings
from nthgrad._switches.lines import Reader
from nthgrad._switches.reading import Site
from nthgrad.integrate._ode.batch import Batch, Changed
from nthgrad.integrate._ode.stepping.method import Stalled
from nthgrad.integrate._ode.stepping.outlook import NOTHING, Array, Outlook, Sights, pulses

POINTS = 1024  # So that anything which lasts a thousandth of the span has one.
WIDE = 32  # Beyond so many unknowns, a look at all those points costs more than a small solve.
NUMBERS_AT_ONCE = 2**20  # Of the states that one look holds.
_EARLY = np.geomspace(1e-9, 1e-2, 70)  # More shares of the span: a brief pulse starts many a run.
_FIRST_SWITCH_POINTS = 64  # The search for switches follows their gaps from these.
_FEW = 128  # Elements of a tensor, whose gradients are looked at one by one.
_COLUMNS = 4096  # More elements than this are looked at in sums.
_FEW_ROUNDINGS = 100  # A switch's time is known to about two.
NARROW = (
    "fcn has a pulse there that is too narrow for this tolerance and precision. Lower rtol, or "
    "start another solve just before it, with t and y counted from there."
)
_WINDOW_GROWTH = 7  # With no end in sight, each look goes this many times as far as those before.


def ordinary_state(y: Tensor) -> Tensor:
    """Return a state near y with no special numbers, which could hide a term such as y · pulse."""
    noise = 0.01 + 0.005 * probe(y.shape[-1:], y)
    return y + noise * y.where(y != 0, typical(y))


def lifted(tensor: Tensor) -> Tensor:
    """Put a small number for each 0, which may be the height of a pulse."""
    return tensor + (tensor == 0) * ordinary_state(tensor.new_zeros(1))[0]


def in_groups(s: Array, state: Tensor) -> list[Array]:
    """Split points, so that the states at one group of them take little memory."""
    return np.array_split(s, min(len(s), 1 + len(s) * state.numel() // NUMBERS_AT_ONCE))


class Survey:
    """For one solve. Its `fixed` sites depend neither on y nor on what is differentiated."""

    def __init__(self, batch: Batch, sign: float, scans: bool, maxiter: int) -> None:
        self.fixed: set[Site] = set()
        self._batch, self._sign, self._maxiter = batch, sign, maxiter
        self._source = source = batch.equation.source
        self._y = ordinary_state(batch.y0[..., : source.size])
        self.narrows = NOTHING  # What earlier solves have stepped over.
        self.is_scanned = scans  # A caller who bounds the steps knows the pulses.

    def between(self, progress: Sequence[float]) -> Outlook:
        """Look over the whole span of these outputs."""
        is_needed = self._source.habits().may_have_pulses and progress[0] != progress[-1]
        sights = self._look(np.array(progress)) if is_needed else NOTHING
        if self._batch.equation.has_corners:
            corners = self._batch.times(self._sign * np.array(progress[:-1]))
            past = self._sign * corners.nextafter(corners + self._sign * math.inf)
            stops = [*sights.stops, *zip(progress, past.tolist(), strict=False)]
            sights = sights._replace(stops=_merged(stops))
        return Outlook(sights.joined(*self.narrows[1:]))

    def onwards(self, first: float, end: float) -> Outlook:
        """Look only as far as the steps get, since they may stop long before the end."""

        def look(s: float, h: float) -> tuple[Sights, float]:
            until = min(end, s + max(_WINDOW_GROWTH * (s - first), _FIRST_SWITCH_POINTS * h))
            return self._look(np.array([s, until])).joined(*self.narrows[1:]), until

        is_needed = self._source.habits().may_have_pulses
        return Outlook(NOTHING, first, look) if is_needed else Outlook(self.narrows)

    def _look(self, outputs: Array) -> Sights:
        # The point of a derivative's solve is that of the solve before it.
        batch, known = self._batch, self._source.sights
        key = batch.identity(), self._sign, outputs.tobytes()
        s = self._points(outputs)
        if self.is_scanned and key not in known:
            known[key] = self.slopes_at(s)
        stops = self._stops(outputs[0], outputs[-1])
        if not self.is_scanned:
            return NOTHING._replace(stops=stops)
        values = known[key]
        # Point by point, this is worth its cost only where the values are sure to be blind.
        if self.has_zeros or not self._source.may_branch():
            values = np.concatenate([values, *self.responses_at(s)], -1)
        return Sights(stops, *pulses(s, values, self._source.epsilon, stops))

    @property
    def has_zeros(self) -> bool:
        """Whether a derivative is taken in a 0, which may be the height of a pulse."""
        return not all(tensor.all() for tensor in self._moving().values())

    def responses_at(self, s: Array, y: Tensor | None = None) -> list[Array]:
        """Return what shows a pulse that is too low for the values, but not for a derivative.

        That is the slope's gradient in each small tensor, and its value with no 0 in the others.
        """
        batch, primal = self._batch, self._batch.equation.primal
        changed = self.lifted()
        small = {i: t for i, t in changed.items() if t.numel() <= _FEW * batch.count}
        weights = signs(self._y) / typical(self._y)

        def gradients(t: Tensor, y: Tensor) -> Tensor:
            def slope(*tensors: Tensor) -> Tensor:
                return batch.evaluate(primal, t, y, None, dict(zip(small, tensors, strict=True)))

            found = pullback(slope, *small.values())[1](weights)
            return torch.cat([gradient.real.flatten().to(y) for gradient in found])

        found = [self.slopes_at(s, y, changed)] if self.has_zeros else []
        if small and self._y.numel() <= _COLUMNS:
            with contextlib.suppress(*OUTSIDE_DOMAIN, AssertionError):
                found.append(self._along(gradients, s, y))
        return found

    def lifted(self) -> dict[int, Tensor]:
        """Return the differentiated tensors, with a small number for each 0."""
        return {i: lifted(t) for i, t in self._moving().items()}

    def _moving(self) -> dict[int, Tensor]:
        moving, count = self._batch.moving(), self._batch.equation.count
        return {i: t for i, t in moving.items() if i < count and t.layout == torch.strided}

    def _points(self, outputs: Array) -> Array:
        low, high = outputs[0], outputs[-1]
        is_short = np.diff(outputs) < 2 * (high - low) / POINTS
        starts, stops = outputs[:-1][is_short], outputs[1:][is_short]
        early = low + (high - low) * _EARLY
        s = np.concatenate([_spread(low, high, POINTS), early, starts, (starts + stops) / 2, stops])
        return np.unique(self._y.new_tensor(s).cpu().double().numpy())

    def slopes_at(self, s: Array, y: Tensor | None = None, changed: Changed | None = None) -> Array:
        """Return a row of slopes for each progress, with its own state or else the ordinary one."""
        batch, primal = self._batch, self._batch.equation.primal

        def slopes(t: Tensor, y: Tensor) -> Tensor:
            try:
                return batch.evaluate(primal, t, y, None, changed)
            except (ArithmeticError, AssertionError, ValueError):  # No solution comes this way.
                return y * math.nan

        return self._along(slopes, s, y)

    def _along(self, function: Callable[..., Tensor], s: Array, y: Tensor | None) -> Array:
        def row(t: Tensor, y: Tensor = self._y) -> Tensor:
            return self.folded(function(t, y).flatten())

        stacks = self._batch.times(self._sign * s), *([] if y is None else [y])
        if self._y.numel() <= _FIRST_SWITCH_POINTS and not self._source.may_branch():
            values = transforms.map_first_axis(row, *stacks)
        else:
            values = for_each(row, *stacks)
        if len(values) != len(s):  # The batch of an earlier call has taken the place of this one.
            raise RuntimeError(f"nthgrad: a tensor has escaped from a solver, as {KEEPS}")
        found: Array = values.cpu().double().numpy()
        return found

    @staticmethod
    def folded(f: Tensor) -> Tensor:
        if len(f) <= _COLUMNS:
            return f
        return F.pad(f * signs(f), (0, -len(f) % _COLUMNS)).view(-1, _COLUMNS).sum(0)

    def _stops(self, low: float, high: float) -> list[tuple[float, float]]:
        if not self._source.habits().has_timed_switches:
            return []
        batch, moving = self._batch, set[Site]()
        ends = batch.times(np.sort(self._sign * np.array([low, high])))
        values = batch.with_theta(ends[0], ends[1], self._y, tracked=batch.equation.moving)

        def watched(t: Tensor, mode: Any, y: Tensor, *theta: Tensor) -> Tensor:
            with torch.enable_grad():
                slope = batch.equation.primal(t, y, theta, mode)
            for site in mode.moving():
                moving.add(site)
                del mode.found[site]
            return slope

        reader, count = Reader(watched, values), math.prod(values.sizes)
        first, last = ends.cpu().numpy()
        x = (
            _spread(first, last, _FIRST_SWITCH_POINTS, 0.3)
            .astype(first.dtype)[None]
            .repeat(count, 0)
        )
        readings = reader.read(np.arange(count), x)
        try:
            found = crossings.find_crossings(
                reader.read,
                readings,
                np.full(count, last - first),
                lambda: np.ones((*x.shape, 1)),
                self._maxiter,
            )
        except crossings.TooMany:
            reason = "fcn has more jumps and kinks in t than maxiter allows steps. Raise maxiter."
            raise Stalled(self._sign * low, 0, math.inf, reason) from None
        self.fixed.update(reader.columns.spans.keys() - moving)
        # Exactly on its level, a switch may have the value of either side.
        is_level = ((found.ends.gap == 0) & (found.rises != 0)[:, None]).any(-1)
        at_ends = x[0, [0, -1]][(readings.gap[:, [0, -1]] == 0).any((0, 2))]
        sides = np.concatenate([found.ends.x, at_ends[:, None].repeat(2, 1)])
        is_level = np.concatenate([is_level, np.ones((len(at_ends), 2), bool)])
        margins = is_level * crossings.resolution(sides, last - first)
        sides = sides + margins * np.array([-1, 1], np.int8)
        sides = np.sort(self._sign * sides.astype(float))
        self._require_room(np.sort(sides.ravel()))
        return _merged(sides.tolist())

    def _require_room(self, edges: Array) -> None:
        """Raise if a pulse lasts only a few roundings, within a switch's bracket or between two."""
        epsilon, edges = self._source.epsilon, np.concatenate([edges[:1], edges, edges[-1:]])
        gaps, rounding = np.diff(edges)[1:-1], epsilon * np.abs(edges[1:-2])
        (close,) = ((gaps > 4 * rounding) & (gaps < _FEW_ROUNDINGS * rounding)).nonzero()
        if len(close):
            s = np.stack([edges[close], edges[close + 1] + gaps[close] / 2, edges[close + 3]])
            before, inside, after = np.abs(self.slopes_at(s.ravel())).reshape(*s.shape, -1)
            gain = (inside - 4 * np.fmax(before, after)).max(1) * gaps[close]
            if len(places := s[1, gain > math.sqrt(epsilon) * typical(self._y).min().item()]):
                raise Stalled(self._sign * places[0], 0, math.inf, NARROW)


def _spread(low: float, high: float, count: int, jitter: float = 0.01) -> Array:
    shares = crossings.uneven(count, jitter)
    points: Array = (low * (1 - shares) + high * shares).clip(low, high)
    return points


def _merged(brackets: Collection[Sequence[float]]) -> list[tuple[float, float]]:
    """Join those of a batch's entries that overlap."""
    stops: list[tuple[float, float]] = []
    for left, right in sorted(map(tuple, brackets)):
        if stops and left <= stops[-1][1]:
            stops[-1] = stops[-1][0], max(right, stops[-1][1])
        else:
            stops.append((left, right))
    return stops
