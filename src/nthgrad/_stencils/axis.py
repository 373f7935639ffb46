"""Which pixels a point reads along one axis, under each padding.

Each formula takes tensors or kernel values, so that all back ends round by the same steps
and agree on a point's cell. Pixel indices are whole numbers held as floats.
"""

import math
from collections.abc import Iterable
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private.internals import is_known
from nthgrad._jit.formulas import T
from nthgrad._stencils.modes import Mode

PADDINGS = ("zeros", "border", "reflection", "circular")
# Past this length, float32 cannot hold every half pixel of a reflection's period.
_LONGEST_FLOAT32_AXIS = 1 << 22


def position_dtype(working: torch.dtype, lengths: Iterable[int]) -> torch.dtype:
    """Return the dtype in which to locate points along axes of these lengths."""
    return working if is_known(max([0, *lengths]) <= _LONGEST_FLOAT32_AXIS) else torch.float64


class Cell(NamedTuple, Generic[T]):
    """Where a point falls along one axis."""

    first: T  # The first tap's index, before padding.
    fraction: T
    gain: T  # The derivative of `fraction` in the coordinate.
    defined: T  # False where the point has no position, as at NaN.


class Axis(Generic[T]):
    """One axis of the input. `size` and `aligned` (0 or 1) are scalars."""

    def __init__(self, size: T, aligned: T, mode: Mode, padding: str) -> None:
        self.size: T = size
        self.mode, self.taps = mode, mode.taps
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
        return self.at_pixel(self.in_pixels(coordinate), self._span * 0.5)

    def in_pixels(self, coordinate: T) -> T:
        return (coordinate + 1) * (self._span * 0.5) - self._margin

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
            pixel = pixel.clamp_min(-self.mode.reach).clamp_max(self.size + (self.mode.reach - 1))
        return Cell(*self.split(pixel), gain, defined)

    def split(self, pixel: T) -> tuple[T, T]:
        """Return the first tap and the fraction, with no regard to the padding."""
        to_even = self.taps == 1 and not self.mode.rounds_up
        if self.taps % 2 and not to_even:
            pixel = pixel + 0.5
        cell = pixel.round() if to_even else pixel.floor()
        first = cell - self.mode.centre if self.mode.centre else cell
        return first, pixel - cell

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
