"""Reading the switches of an equation along a step."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence, Set

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._switches.crossings import Array, Readings, may_cross
from nthgrad._switches.reading import Columns, Site
from nthgrad._switches.regions import Divided, Layout, Regions
from nthgrad.integrate._ode.approach import TOO_FAST, Curve
from nthgrad.integrate._ode.batch import Alike, Batch, Changed, Hold
from nthgrad.integrate._ode.equation import Theta
from nthgrad.integrate._ode.stepping.method import Stalled


class Sensor:
    """Codes and gaps have the shape `(entries, columns)`."""

    def __init__(
        self, batch: Batch, smoothest: int, ignores: Callable[[Site], bool], fixed: Set[Site]
    ) -> None:
        self.fixed = fixed  # The steps end at these anyway, so only a `Crossing` reads them.
        self.layout, self._batch = Layout(Columns(), smoothest), batch
        self.ignored: set[Site] = set()  # They read as not reached.
        self._ignores = ignores  # From the start.
        self._can_stack = True

    @property
    def has_nothing_to_read(self) -> bool:
        is_complete = not self._batch.equation.source.may_branch()
        return is_complete and self.ignored.union(self.fixed).issuperset(self.layout.columns.spans)

    def hold(self, codes: Array) -> Hold:
        return Hold(self.layout, self._batch.row(self._batch.y0.new_tensor(codes)))

    def table(
        self, t: Tensor, y: Tensor, hold: Hold | None, changed: Changed | None = None
    ) -> Tensor:
        """Return `(entries, 2, columns)`: the codes, and the gaps with their derivatives."""
        batch, y = self._batch, self._batch.own(y)

        def call(y: Tensor, codes: Tensor, theta: Theta) -> Tensor:
            batch.equation.primal(t, y, theta, regions := Regions(self.layout, codes))
            return regions.table(y)

        found = batch.each(call, [y, hold.codes if hold else Alike(torch.empty(0))], changed)
        return found.reshape(batch.count, 2, self.layout.columns.count)

    def read(
        self, times: Array, states: Tensor, hold: Hold | None, with_fixed: bool = False
    ) -> tuple[Array, Array]:
        """Return the codes and the gaps' sizes at several points, along a first axis."""
        ts, table = self._batch.times(times), None
        if self._can_stack and len(ts) > 1:
            try:
                table = transforms.map_first_axis(lambda t, y: self.table(t, y, hold), ts, states)
            except RuntimeError as error:  # Not all of a user's code can be batched.
                self._can_stack = isinstance(error, Divided)
        if table is None:
            parts = [self.table(t, y, hold) for t, y in zip(ts, states, strict=True)]
            count = self.layout.columns.count
            table = torch.stack(
                [F.pad(p, (0, count - p.shape[-1]), value=torch.nan) for p in parts]
            )
        found = table.cpu().numpy().copy()
        for site, span in self.layout.columns.spans.items():
            if self._ignores(site):
                self.ignored.add(site)
            if site in self.ignored or (site in self.fixed and not with_fixed):
                found[..., span] = np.nan
        return found[:, :, 0], np.abs(found[:, :, 1])

    def crossings(
        self, curves: Sequence[Curve], codes: Array
    ) -> Iterator[tuple[float, float] | None]:
        """For each step, yield the progress just before and after a switch leaves its `codes`."""
        marks = [True]
        if len(curves) > 1:
            ends = np.array([(curve.step.start, curve.step.stop) for curve in curves])
            marks = may_cross(functools.partial(self._readings, curves, codes), ends)
        for curve, is_marked in zip(curves, marks, strict=True):
            read = functools.partial(self._readings, [curve], codes)
            found = is_marked and curve.first_crossing(read, curve.step.start)
            yield (float(found.x[0]), float(found.x[1])) if found else None

    def sharpened(
        self, curve: Curve, codes: Array, bracket: tuple[float, float]
    ) -> tuple[float, float]:
        """Narrow a crossing down further, if the slope jumps by much there."""
        after = bracket[1] + curve.instant
        slope = self._batch.system(None).field(curve.stepping.sign * after, curve.at(after))
        if not curve.sharpen(bracket[0], slope):
            return bracket
        found = curve.first_crossing(functools.partial(self._readings, [curve], codes), bracket[0])
        if not found:  # Rounding alone decides on which side the state is.
            raise Stalled(curve.stepping.sign * bracket[0], 0, math.inf, TOO_FAST)
        return float(found.x[0]), float(found.x[1])

    def _readings(self, curves: Sequence[Curve], codes: Array, s: Array) -> Readings:
        """`s` has a row of points for each curve."""
        states = torch.cat([*map(Curve.at, curves, s)])
        found, gaps = self.read(curves[0].stepping.sign * s.ravel(), states, None)
        # A step's start is the end of the one before, which may have been rounded otherwise.
        is_start = (s == np.array([[curve.step.start] for curve in curves])).ravel()
        held = widened(codes, found.shape[-1])
        found[is_start] = np.where(np.isnan(held), found[is_start], held)
        # Columns come first, so that those which turn up later are at the end.
        return Readings(s, *(a.swapaxes(1, 2).reshape(*s.shape, -1) for a in (found, gaps)))

    def moves(self, site: Site, t: Tensor, y: Tensor) -> bool:
        """Whether a site's gaps are computed from y, or from a tensor that is differentiated."""
        batch, found = self._batch, []

        def call(y: Tensor, theta: Theta) -> Tensor:
            batch.equation.primal(t, y, theta, regions := Regions(self.layout, None))
            found.append(site in regions.moving() or site not in regions.found)
            return y

        moving = {i: tensor.detach().requires_grad_() for i, tensor in batch.moving().items()}
        with torch.enable_grad():
            batch.each(call, [batch.own(y).detach().requires_grad_()], moving)
        return any(found)


def widened(codes: Array, count: int) -> Array:
    """Make room for the columns that have turned up since."""
    return np.pad(codes, [(0, 0), (0, count - codes.shape[-1])], constant_values=np.nan)
