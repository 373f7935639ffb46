"""Cutting an axis into strips or lines, as tables for the strip kernels."""

from typing import NamedTuple

from nthgrad.filtering._fir.cpu.strip_kernels import Shape
from nthgrad.filtering._fir.form import Axis

Table = list[tuple[int, int, int, int]]  # The kernels' `_Entry` names the columns.


class _Phase(NamedTuple):
    """The taps of one phase. They meet consecutive source pixels."""

    shift: int  # Of the first tap.
    place: int  # Of the first tap, in the filter.
    taps: int


class Walk(NamedTuple):
    """An axis, with its strides in the three tensors."""

    axis: Axis
    correlate: bool
    source: int
    target: int
    filter: int

    def phases(self) -> list[_Phase]:
        phases = [_Phase(0, 0, 0)] * self.axis.phases
        for tap in reversed(self.axis.live_taps(self.correlate)):
            phases[tap.phase] = _Phase(tap.shift, tap.place, phases[tap.phase].taps + 1)
        return phases

    @property
    def tap_step(self) -> int:
        """From one tap of a phase to the next, in the filter's memory."""
        return self.filter * self.axis.up * (1 if self.correlate else -1)

    def strips(self) -> tuple[tuple[Shape, ...], Table]:
        """Return the shapes, and the table of strips in the target's order."""
        axis, table = self.axis, []
        shapes: dict[Shape, int] = {}
        most = _strip_length(-(-axis.target // axis.phases))
        for number, phase in enumerate(self.phases()[: axis.target]):
            count = len(range(number, axis.target, axis.phases))
            results = min(most, count)
            reach = (results - 1) * axis.stride + phase.taps
            # The last strip overlaps the one before it, so that most lengths share a kernel.
            for first in (*range(0, count - results, results), count - results):
                source, target = first * axis.stride + phase.shift, first * axis.phases + number
                pixels = range(max(0, -source), min(reach, axis.source - source))
                shape = Shape(results, axis.stride, phase.taps, pixels)
                kind = shapes.setdefault(shape, len(shapes))
                filter = phase.place * self.filter
                table.append((source * self.source, target * self.target, filter, kind))
        return tuple(shapes), sorted(table, key=lambda entry: entry[1])

    def lines(self) -> Table:
        """Return an entry for each result, without the taps that meet padding."""
        axis, phases, table = self.axis, self.phases(), []
        for target in range(axis.target):
            phase = phases[target % axis.phases]
            start = target // axis.phases * axis.stride + phase.shift
            first, end = max(0, start), min(axis.source, start + phase.taps)
            filter = phase.place * self.filter + (first - start) * self.tap_step
            table.append((first * self.source, target * self.target, filter, max(0, end - first)))
        return table

    def vectors(self, lanes: int) -> Table:
        """Return an entry for each vector of a dense row that has one phase and no stride."""
        (phase,), last = self.phases(), self.axis.target * self.target - lanes
        # Any shift beyond these meets only padding, and might overflow a mask's 32-bit columns.
        shift = min(max(phase.shift, -self.axis.target - phase.taps), self.axis.source)
        return [
            (start + shift * self.source, start, phase.place * self.filter, phase.taps)
            for start in (*range(0, last, lanes), last)
        ]


def _strip_length(count: int) -> int:
    """Eight sums hide the multiply-add's latency. A short line may waste less with others."""
    if count <= 9:
        return count
    if count >= 64:
        return 8
    # Starting a strip costs about as much as two results.
    return min((8, 9, 6), key=lambda length: -(-count // length) * (length + 2))
