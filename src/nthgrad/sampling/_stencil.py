"""Which pixels a point reads, and with what weights.

Each formula takes tensors or kernel values, so that all back ends round by the same steps
and agree on a point's cell. Pixel indices are whole numbers held as floats.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from torch import Tensor

from nthgrad._jit.formulas import T

Orders = tuple[int, ...]  # How often each axis is differentiated, x first.

_A = -0.75  # Keys' cubic convolution, with PyTorch's parameter.

# For each tap, its weight's coefficients of 1, t, t², t³, with t the point's place in its cell.
MODES: dict[str, tuple[tuple[float, ...], ...]] = {
    "nearest": ((1,),),
    "bilinear": ((1, -1), (0, 1)),
    "bicubic": (
        (0, _A, -2 * _A, _A),
        (1, 0, -_A - 3, _A + 2),
        (0, -_A, 2 * _A + 3, -_A - 2),
        (0, 0, _A, -_A),
    ),
    "bspline2": ((1 / 2, -1, 1 / 2), (1 / 2, 1, -1), (0, 0, 1 / 2)),
    "bspline3": (
        (1 / 6, -1 / 2, 1 / 2, -1 / 6),
        (2 / 3, 0, -1, 1 / 2),
        (1 / 6, 1 / 2, 1 / 2, -1 / 2),
        (0, 0, 0, 1 / 6),
    ),
}
PADDINGS = ("zeros", "border", "reflection", "circular")


class Cell(NamedTuple, Generic[T]):
    """Where a point falls along one axis."""

    first: T  # The first tap's index, before padding.
    fraction: T
    gain: T  # The derivative of `fraction` in the coordinate.
    defined: T  # False where the point has no position, as at NaN.


class Axis(Generic[T]):
    """One axis of the input. `size` and `aligned` (0 or 1) are scalars."""

    def __init__(self, size: T, aligned: T, mode: str, padding: str) -> None:
        self.size: T = size
        self.taps = len(MODES[mode])
        self._padding = padding
        self._span: T = size - aligned
        self._margin: T = (1 - aligned) * 0.5  # From the outermost pixel's centre to the edge.
        self._period: T = size if padding == "circular" else (self._span * 2).clamp_min(1)
        # PyTorch pads the short stencils by moving the point, and the long ones tap by tap.
        self._moves_point = self.taps <= 2 and padding in ("border", "reflection")
        # Whether a tap outside does not count, rather than reading another pixel.
        self.drops_taps = padding == "zeros" or self._moves_point

    def at_coordinate(self, coordinate: T) -> Cell[T]:
        """Locate a coordinate that runs from −1 to 1 across the axis."""
        scale = self._span * 0.5
        return self.at_pixel((coordinate + 1) * scale - self._margin, scale)

    def at_pixel(self, pixel: T, gain: T) -> Cell[T]:
        repeats = self._padding in ("reflection", "circular")
        defined = pixel.abs() < math.inf if repeats else pixel.eq(pixel)
        if repeats or isinstance(pixel, Tensor):  # A kernel's clamps remove NaN by themselves.
            pixel = pixel.where(defined, 0)
        if self._moves_point:
            if repeats:
                pixel, gain = self._reflect(pixel, gain)
            gain = gain.where((pixel > 0) & (pixel < self.size - 1), 0)
            pixel = pixel.clamp_min(0).clamp_max(self.size - 1)
        elif not repeats:  # Nothing changes further out.
            pixel = pixel.clamp_min(-4).clamp_max(self.size + 3)

        if self.taps == 3:
            pixel = pixel + 0.5
        cell = pixel.round() if self.taps == 1 else pixel.floor()
        return Cell(cell - 1 if self.taps > 2 else cell, pixel - cell, gain, defined)

    def _reflect(self, pixel: T, gain: T) -> tuple[T, T]:
        from_edge = pixel + self._margin
        gain = gain.where(from_edge >= 0, -gain)
        forward = self._wrap(from_edge.abs())
        backward = self._period - forward
        return forward.clamp_max(backward) - self._margin, gain.where(forward <= backward, -gain)

    def _wrap(self, pixel: T) -> T:
        return pixel - (pixel / self._period).floor() * self._period

    def may_drop(self, tap: int) -> bool:
        """Whether this tap can fail to count. A moved point's first tap is always inside."""
        return self.drops_taps and not (self._moves_point and tap == 0)

    def pixels(self, first: T) -> list[tuple[T, T]]:
        """Return each tap's index, which is always in range, and whether the tap counts."""
        last = self.size - 1
        if self._padding in ("zeros", "border") or self._moves_point:
            reached = [first + tap for tap in range(self.taps)]
            clamped = [index.clamp_min(0).clamp_max(last) for index in reached]
            if self._padding == "border" and not self._moves_point:
                reached = clamped
            return [(index, index.eq(old)) for index, old in zip(clamped, reached, strict=True)]

        # Rounding can carry a huge index anywhere, hence the clamp.
        indices = [self._wrap(first).clamp_min(0).clamp_max(self._period - 1)]
        for _ in range(1, self.taps):
            following = indices[-1] + 1
            indices.append(following.where(following < self._period, 0))
        if self._padding == "reflection":
            mirror = self._period - self._margin * 2
            indices = [index.clamp_max(mirror - index) for index in indices]
        return [(index, index >= 0) for index in indices]


def lattice_coordinate(index: T, length: T, aligned: T) -> T:
    """Return the coordinate of pixel `index` of `length`, as an identity grid holds it."""
    return (index * 2 + 1 - length) / (length - aligned).clamp_min(1)


def apply_affine(row: Sequence[T], lattice: Sequence[T]) -> T:
    """Return row · (x, y, z, 1). The sum ends with x, so only its last step spans all points."""
    total = row[-1]
    for axis in reversed(range(len(lattice))):
        total = row[axis] * lattice[axis] + total
    return total


def degree(mode: str) -> int:
    return len(MODES[mode]) - 1


def weights(mode: str, fraction: T, order: int) -> list[T | float]:
    """Return the derivative of each tap's weight in `fraction`; `order` is at most the degree."""
    results: list[T | float] = []
    for polynomial in MODES[mode]:
        derivative = [math.perm(power, order) * term for power, term in enumerate(polynomial)]
        total: T | float = derivative[-1]
        for coefficient in reversed(derivative[order:-1]):
            total = fraction * total + coefficient if coefficient else fraction * total
        results.append(total)
    return results


def vanishes(mode: str, dims: int, directions: int, axes: Sequence[int]) -> bool:
    """Whether the derivative along any `directions` vectors and along `axes` is always zero."""
    limit = degree(mode)
    return directions + len(axes) > dims * limit or any(axes.count(axis) > limit for axis in axes)


def expand(
    mode: str, gains: Sequence[T], directions: Sequence[Sequence[T]], axes: Sequence[int]
) -> dict[Orders, T | float]:
    """Write the derivative along `directions` and `axes` as a sum of derivatives in fractions.

    This multiplies out Π_u (Σ_d u_d g_d ∂_d) · Π_a (g_a ∂_a), less the terms past the degree.
    """
    factors = [{axis: gains[axis]} for axis in axes]
    factors += [{axis: u[axis] * gain for axis, gain in enumerate(gains)} for u in directions]
    terms: dict[Orders, T | float] = {(0,) * len(gains): 1}
    for factor in factors:
        previous, terms = terms, {}
        for orders, coefficient in previous.items():
            for axis, scale in factor.items():
                if orders[axis] < degree(mode):
                    raised = tuple(order + (d == axis) for d, order in enumerate(orders))
                    term = scale * coefficient
                    terms[raised] = term + terms[raised] if raised in terms else term
    return terms
