"""One place where an equation's switches change, and what that does to derivatives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.lazy import cached_property
from nthgrad._implicit.calculus import for_each, pullback
from nthgrad._switches.crossings import Array
from nthgrad._switches.reading import Site
from nthgrad._switches.regions import Layout
from nthgrad.integrate._ode.approach import Approach, Curve
from nthgrad.integrate._ode.audit import probes, slope_and_derivatives
from nthgrad.integrate._ode.batch import Batch, Hold, Row
from nthgrad.integrate._ode.equation import Flip
from nthgrad.integrate._ode.sensor import Sensor, widened
from nthgrad.integrate._ode.stepping.method import Method

_WINDOWS = 6  # Past an instant, each 4 times longer. Rounding can keep a slow gap at 0 for a while.
_STIFF_RATE = 1000  # A rate that errors in y change by so many times `rtol` has no derivative.


class Transfer:
    """The flips at one point, in order. It keeps no more than a gradient needs."""

    def __init__(
        self, batch: Batch, layout: Layout, t: float, y: Tensor, flips: Sequence[Sequence[Row]]
    ) -> None:
        self._batch, self._layout, self._flips = batch, layout, flips
        self._t, self._states = batch.time(t), [y.view(batch.y0.shape)]
        for flip in flips:
            self._states.append(batch.each(self._transfer, [self._states[-1], *flip]))

    @property
    def change(self) -> Tensor:
        return (self._states[-1] - self._states[0]).flatten()

    def pull(self, places: Sequence[int], rows: Tensor, pack: Callable[..., Tensor]) -> Tensor:
        """Take cotangents of y, `(entries, count, len(y))`, to those of y and θ's `places`."""
        batch = self._batch

        def flipped(y: Tensor, *rest: Any) -> Tensor:
            *flip, theta = rest
            at = y.detach(), [tensor.detach() for tensor in theta]
            return batch.equation.perturbed(self._t, *at, Flip(self._layout, *flip))(y, theta)

        def through_all(y: Tensor, *tensors: Tensor) -> Tensor:
            changed = dict(zip(places, tensors, strict=True))
            for flip in self._flips:
                y = batch.each(flipped, [y, *flip], changed)
            return y

        _, pull = pullback(through_all, self._states[0], *map(batch.parameter, places))
        stack = rows.transpose(0, 1).reshape(-1, *batch.y0.shape)
        found = for_each(lambda row: pack(pull(row), batch.leading), stack)
        return found.reshape(len(found), len(rows), -1).transpose(0, 1)

    def _transfer(self, y: Tensor, *rest: Any) -> Tensor:
        *flip, theta = rest
        return self._batch.equation.transfer(self._t, y, theta, Flip(self._layout, *flip))


class Crossing:
    """The switches that change between the progress `left`, just before, and `past`, just after."""

    def __init__(
        self,
        batch: Batch,
        sensor: Sensor,
        curve: Curve,
        codes: Array,
        bracket: tuple[float, float],
        end: float,
    ) -> None:
        """`codes` are those that have been held, and `end` is that of the whole solution."""
        self._batch, self._sensor, self._curve = batch, sensor, curve
        self.left, right = bracket
        self._sign = sign = curve.stepping.sign
        later = right + curve.lead * 4.0 ** np.arange(
            _WINDOWS + math.log(curve.instant / curve.lead, 4)
        )
        later = later[: max(1, np.searchsorted(later, curve.step.stop + curve.length))]
        points = np.array([self.left, *later.clip(max=end)])
        found, _ = sensor.read(sign * points, curve.at(points), sensor.hold(codes), with_fixed=True)
        codes = widened(codes, found.shape[-1])
        self._before = np.where(np.isnan(codes), found[0], codes)
        changes = np.abs(found[1:] - self._before) > 0
        # An odd code is exactly on a level, which most gaps leave again at once.
        chosen = (~(changes[0] & (found[1:] % 2 == 1)).any((1, 2))).argmax()
        self.past, self._after = float(points[1 + chosen]), found[1 + chosen]
        self.changed = changes[chosen]  # (entries, columns)
        self._pivot = self.past if (self._before[self.changed] % 2 == 1).any() else self.left

    @cached_property
    def moving(self) -> Array:
        """Mark the switches that change, and whose time depends on something differentiated."""
        return self.changed & (self._delays != 0)

    @cached_property
    def sites(self) -> dict[Site, Array]:
        """Mark the switches that change, for each site that has any."""
        spans = self._sensor.layout.columns.spans.items()
        return {site: own for site, span in spans if (own := self.changed[:, span]).any()}

    def moves(self, site: Site) -> bool:
        t = self._batch.time(self._sign * self.past)
        return self._sensor.moves(site, t, self._curve.at(self.past))

    def is_clean(self, is_stiff: bool) -> bool:
        """Whether their times have derivatives. `is_stiff` asks for second ones too."""
        approach, curve = self._approach, self._curve
        chosen = torch.from_numpy(self.moving).to(approach.rates.device)
        if not approach.is_clean(chosen, 1 if self._pivot == self.past else -1):
            return False
        if not is_stiff:
            return True
        field, t = self._batch.system(self._hold).field, self._sign * self._pivot
        y = curve.at(self._pivot)
        wobble = approach.along(field(t, y + approach.errors[0]) - field(t, y)).abs()
        limit = _STIFF_RATE * curve.stepping.tolerance.rtol * approach.rates.abs()
        return bool((wobble <= limit)[chosen].all())

    def jumps(self, order: int, switches: Array) -> bool:
        """Whether fcn, or a derivative below `order`, jumps in an entry with one of `switches`."""
        batch, width, (state, *seeds) = self._batch, self.past - self.left, self._probes
        function = slope_and_derivatives(batch, order, [batch.own(state), *seeds], None)

        def values(s: float) -> Tensor:
            t, y = batch.time(self._sign * s), batch.own(self._curve.at(s))
            return function(t, y, *batch.moving().values()).reshape(batch.count, -1)

        left, right = values(self.left), values(self.past)
        # What the function's slope and rounding would make of a somewhat longer time.
        drift = sum(
            (values(self.left - d) - left).abs() + (values(self.past + d) - right).abs()
            for d in (4 * width, 16 * width, 64 * width)
        )
        rounding = torch.finfo(left.dtype).eps * (left.abs() + right.abs())
        is_smooth = ((right - left).abs() <= 2 * drift + 8 * rounding).all(-1)
        return bool((switches.any(-1) & ~is_smooth.cpu().numpy()).any())

    def transfer(self, method: Method) -> Transfer:
        """Flip the switches in groups whose times move together, such as `x < a` and `x >= a`."""
        batch, curve = self._batch, self._curve
        t, y = self._sign * self.past, curve.at(self.past)

        def offset(s: float) -> Row:
            change = batch.own(curve.at(s) - y).reshape(batch.count, -1)
            time = batch.time(self._sign * s) - batch.time(t)
            return batch.row(torch.cat([time.expand(batch.count, 1), change], -1))

        offsets = offset(self.left), offset(self._pivot)
        closeness = torch.finfo(y.dtype).eps ** 0.5
        pending, rows, flips = self.moving, np.arange(batch.count), []
        # A switch whose time is fixed adds no term, and stays as it is just past the others.
        codes = np.where(self.changed, np.where(pending, self._before, self._after), np.nan)
        delays = self._delays_apart() if pending.sum(-1).max() > 1 else self._delays[None]
        while pending.any():
            column = np.where(pending.any(-1), pending.argmax(-1), -1)
            own = delays[:, rows, column, None]
            group = pending & (np.abs(delays - own) <= closeness * np.abs(own)).all(0)
            group[rows, column] |= column >= 0
            before, codes = codes, np.where(group, self._after, codes)
            tables = *map(y.new_tensor, (before, codes)), torch.tensor(column, device=y.device)
            flips.append([*map(batch.row, tables), *offsets])
            pending = pending & ~group
        # The method's own system is still the one from before the crossing.
        early = curve.at(self.left)
        settling = method.settled(self._sign * self.left, early, curve.velocity(self.left)) - early
        return Transfer(batch, self._sensor.layout, t, y + settling, flips)

    @cached_property
    def _hold(self) -> Hold:
        return self._sensor.hold(np.where(self.changed, self._before, np.nan))

    @cached_property
    def _approach(self) -> Approach:
        moving, count = self._batch.moving(), self.changed.shape[-1]

        def gaps(t: Tensor, y: Tensor, *tensors: Tensor) -> Tensor:
            changed = dict(zip(moving, tensors, strict=True))
            return self._sensor.table(t, y, self._hold, changed)[:, 1, :count]

        return Approach(gaps, self._curve, self._pivot, [*moving.values()])

    @cached_property
    def _probes(self) -> list[Tensor]:
        return probes(self._batch, self._curve.step.before)

    @cached_property
    def _delays(self) -> Array:
        return self._approach.delays(self._probes).cpu().numpy()

    def _delays_apart(self) -> Array:
        """Return them for a change in each tensor alone, since one's units can drown the others."""
        probes = self._probes
        changes = ([each if each is own else 0 * each for each in probes] for own in probes)
        return torch.stack([*map(self._approach.delays, changes)]).cpu().numpy()
