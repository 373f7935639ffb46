"""Reports as one page."""

import math
from typing import NamedTuple

import jinja2

from nthgrad.check._reports import tables
from nthgrad.check._reports.records import HeatMap, Results, Sweep


def _colour(excess: float) -> str:
    """Blues up to the tolerance and reds beyond it, each darker by decades."""
    if excess <= 0:
        return "#f4f6f8"
    decades = math.log10(excess)
    if excess <= 1:
        return f"hsl(210 60% {72 - 7 * max(decades, -3):.0f}%)"
    return f"hsl(8 85% {62 - 5 * min(decades, 6):.0f}%)"


class _Ruler(NamedTuple):
    """One side of a heat map."""

    axis: int
    starts: list[int]  # The first index of each tile, and then the axis's length.

    def span(self, tile: int) -> str:
        first, last = self.starts[tile], self.starts[tile + 1] - 1
        return f"{first} to {last}" if first < last else str(first)

    @property
    def ticks(self) -> list[tuple[float, int]]:
        """A few indices, each with its share of the way along the side."""
        length = self.starts[-1]
        indices = sorted({round(quarter * (length - 1) / 4) for quarter in range(5)})
        return [((index + 0.5) / length, index) for index in indices]


def _rulers(map: HeatMap) -> list[_Ruler | None]:
    """Return those down and across. A vector has only the second, and a number neither."""
    rulers: list[_Ruler | None] = [None] * (2 - len(map.axes))
    for axis, tiles in zip(
        map.axes, (len(map.cells), len(map.cells[0]))[len(rulers) :], strict=True
    ):
        size, extra = divmod(map.shape[axis], tiles)  # As `tensor_split` cuts.
        rulers.append(_Ruler(axis, [n * size + min(n, extra) for n in range(tiles + 1)]))
    return rulers


def _maps(report: Results, shows_all: bool) -> list[HeatMap]:
    """Return the failures' maps, and then perhaps the others. One with no error is left out."""
    failing = [f.heat_map for f in report.failures] + [
        c.heat_map for c in report.comparisons if c.mismatches
    ]
    passing = [c.heat_map for c in report.comparisons if not c.mismatches and shows_all]
    return [map for map in failing + passing if map and any(any(row) for row in map.cells)]


def render(report: Results | Sweep) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nthgrad.check", "_reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"tables": tables, "colour": _colour, "rulers": _rulers, "maps": _maps}
    template = environment.get_template("report.html.jinja")
    return template.render(report=report, is_sweep=isinstance(report, Sweep))
