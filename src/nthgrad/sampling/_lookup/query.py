"""What is looked up, and where its taps lie, for tensors and kernels alike. Lists have x first."""

import functools
import operator
from collections.abc import Sequence
from typing import Generic, NamedTuple

from nthgrad._jit.formulas import T, like
from nthgrad._stencils.axis import Axis
from nthgrad._stencils.boundaries import mirrored, wrapped
from nthgrad._stencils.modes import ALL_MODES
from nthgrad.sampling._outside import ROUNDING
from nthgrad.sampling._prefilter import needs_prefilter
from nthgrad.sampling._sample.form import apply_affine, lattice_coordinate

TIE = 2.0**-19  # Two labels whose weights differ by less have the same, but for rounding.


class Query(NamedTuple):
    """As the samplers' `Form`, with a mode for each axis.

    Attributes:
        padding: As there, or "by mode": splines are mirrored and the others are not, as in ITK.
        fold: A boundary of SciPy's that moves each point into the image before the padding acts.
        edge: A point further than this beyond the outermost pixels is the fill alone.
    """

    source: str
    modes: tuple[str, ...]
    padding: str
    aligned: bool
    in_pixels: bool = True
    labels: bool = False
    fold: str = ""
    edge: float | None = None

    @property
    def sides(self) -> list[int]:
        return [ALL_MODES[mode].taps for mode in self.modes]

    @property
    def slack(self) -> float:
        """The share of an axis by which rounding may have carried a point past the edge."""
        return ROUNDING * (self.source == "affine")

    def axes(self, sizes: Sequence[T], aligned: T) -> list[Axis[T]]:
        pairs = zip(sizes, self.modes, strict=True)
        return [Axis(size, aligned, ALL_MODES[m], self.padding_of(m)) for size, m in pairs]

    def padding_of(self, mode: str) -> str:
        if self.padding != "by mode":
            return self.padding
        return "reflection" if needs_prefilter(mode) else "border"

    def positions(
        self, axes: Sequence[Axis[T]], aligned: T, places: Sequence[tuple[T, T]], given: Sequence[T]
    ) -> list[T]:
        """Return the points in pixels. `places` and `given` are as in the samplers' `locate`."""
        if self.source == "flow":
            return [index + step for (index, _), step in zip(places, given, strict=True)]
        if self.source == "affine":
            lattice = [
                i if self.in_pixels else lattice_coordinate(i, n, aligned) for i, n in places
            ]
            width = len(axes) + 1
            given = [
                apply_affine(given[at:][:width], lattice) for at in range(0, len(given), width)
            ]
        return [x if self.in_pixels else a.in_pixels(x) for a, x in zip(axes, given, strict=True)]

    def folded(self, x: T, size: T) -> T:
        if self.fold == "wrap":
            return wrapped(x, size)[0]
        return (mirrored(x, size, self.fold) + 0.5).floor() if self.fold else x

    def is_within(self, positions: Sequence[T], sizes: Sequence[T], edge: T | float) -> T:
        reaches = [size * self.slack + edge for size in sizes]
        triples = zip(positions, sizes, reaches, strict=True)
        return functools.reduce(
            operator.and_, [(x >= -r) & (x <= n - 1 + r) for x, n, r in triples]
        )


class Taps(NamedTuple, Generic[T]):
    """Along one axis. Every index is in range."""

    indices: list[T]
    counts: list[T]
    weights: list[T]
    defined: T


def taps_along(query: Query, axis: Axis[T], x: T) -> Taps[T]:
    cell = axis.at_pixel(query.folded(x, axis.size), like(x, 1))
    pixels = axis.pixels(cell.first)
    indices, counts = [index for index, _ in pixels], [each & cell.defined for _, each in pixels]
    weights = [like(x, weight) for weight in axis.mode.weights(cell.fraction, 0)]
    return Taps(indices, counts, weights, cell.defined)
