"""A banded matrix's rows, for tensors and kernels alike.

Think of the source as continued for ever by its boundary. Each target then reads a few adjacent
*places*, from its `first` on, and the firsts only rise or only fall from target to target.
"""

import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

from torch import Tensor

from nthgrad._jit.formulas import T, like
from nthgrad._stencils.boundaries import mirrored, modulo, pixel_at, wrapped
from nthgrad._stencils.modes import ALL_MODES, Mode
from nthgrad.sampling._band.form import Band

_MODES = dict(ALL_MODES)
FARTHEST = 2.0**47  # Places stay whole numbers that float64 holds.


class Matrix(NamedTuple):
    """A band with its lengths. The kind "listed" has `rows`: the firsts, and (taps, target)."""

    kind: str
    mode: str
    boundary: str
    before: float
    scale: float
    after: float
    weights: tuple[float, ...]
    source: int
    target: int
    taps: int
    rows: tuple[Tensor, Tensor] | None = None

    def places(self, targets: int) -> int:
        """Bound the places that so many neighbouring targets read."""
        span = min(abs(self.scale) * (targets - 1), 2 * FARTHEST)
        if self.boundary == "wrap":
            period = max(self.source - 1, 1)
            span += (span // period + 2) * (2 * self.taps + 1)
        elif self.boundary in ("nearest", "grid-constant") and self.kind != "correlate":
            span = min(span, self.source + 2 * self.taps)
        return math.ceil(span) + self.taps + 1


def correlation(
    weights: tuple[float, ...], boundary: str, source: int, target: int, before: float = 0.0
) -> Matrix:
    return Matrix(
        "correlate", "", boundary, before, 1.0, 0.0, weights, source, target, len(weights)
    )


def matrix_of(band: Band, source: int, target: int) -> Matrix | None:
    """Return None for the identity."""
    kind, mode, boundary, before, scale, after, weights, fit, margin = band
    if kind == "correlate":
        return Matrix(kind, mode, boundary, before, 1.0, 0.0, weights, source, target, len(weights))
    if fit:
        ends = fit == "centres"
        scale = (source - 2 * margin - ends) / (target - ends) if target > ends else 0.0
    after += margin
    taps = _MODES[mode].taps if mode else 0
    is_still = scale == 1 and before + after == 0 and source == target
    if is_still and kind != "inverse" and not mode.startswith("bspline"):
        return None
    if kind == "area":
        taps = math.ceil(scale) + (scale % 1 > 0)
    elif kind == "antialias":
        taps = math.ceil(max(scale, 1) * taps)
    elif fit and taps == 1:  # Positions are multiples of 1 / (2 target). Rounding decides no tie.
        after += 0.125 / target
    return Matrix(kind, mode, boundary, before, scale, after, (), source, target, taps)


class Numbers(NamedTuple, Generic[T]):
    """Those of a `Matrix`, as scalars in float64."""

    before: T
    scale: T
    after: T
    source: T
    target: T
    taps: T


def row(
    kind: str, mode: str, boundary: str, numbers: Numbers[T], target: T
) -> tuple[T, list[T] | Callable[[T], T]]:
    """Return the targets' first places, and each tap's weight.

    Where the number of taps depends on the scale, a function of the tap's number gives weights
    that are still to be divided by their sum.
    """
    if kind == "area":
        first = (target * numbers.source / numbers.target).floor()
        stop = -(-(target + 1) * numbers.source / numbers.target).floor()
        return first, lambda tap: like(first, 1).where(first + tap < stop, 0)
    x = (target + numbers.before) * numbers.scale + numbers.after
    if kind == "correlate":
        return x - (numbers.taps * 0.5).floor(), []
    if kind == "antialias":
        return _stretched(_MODES["catmull-rom" if mode == "bicubic" else mode], numbers, x)
    return _interpolation(_MODES[mode], boundary, numbers.source, x)


def _interpolation(mode: Mode, boundary: str, length: T, x: T) -> tuple[T, list[T]]:
    x = x.clamp_min(-FARTHEST).clamp_max(FARTHEST)
    if boundary in ("nearest", "grid-constant"):  # Nothing changes further out.
        x = x.clamp_min(-mode.taps).clamp_max(length + (mode.taps - 1))
    elif boundary == "wrap":
        x, turns = wrapped(x, length)
    moved = x + 0.5 if mode.taps % 2 else x
    cell = moved.floor()
    weights = [like(x, weight) for weight in mode.weights(moved - cell, 0)]
    if boundary == "wrap":  # Each turn gets places of its own, with mirrored ones around them.
        cell = cell + turns * (length + 2 * mode.taps)
    elif mode.taps == 1 and boundary in ("mirror", "reflect"):  # A tie goes up after folding.
        meant = pixel_at((mirrored(x, length, boundary) + 0.5).floor(), length, boundary)
        cell = cell.where(pixel_at(cell, length, boundary).eq(meant), cell - 1)
    return cell - mode.centre, weights


def _stretched(mode: Mode, numbers: Numbers[T], x: T) -> tuple[T, Callable[[T], T]]:
    """Stretch the mode's curve over the pixels that become one, and leave out those outside."""
    stretch = numbers.scale.clamp_min(1)
    first = (x - stretch * (mode.taps / 2)).floor() + 1

    def weight(tap: T) -> T:
        along = (x - (place := first + tap)) / stretch + mode.taps / 2
        piece, found = along.floor(), like(along, 0)
        curves: Any = mode.weights(along - piece, 0)
        for number, curve in enumerate(reversed(curves)):  # The last tap has the first piece.
            found = like(along, curve).where(piece.eq(number), found)
        return found.where((place >= 0) & (place < numbers.source), 0)

    return first, weight


def source_at(boundary: str, numbers: Numbers[T], place: T) -> T:
    """Return the pixel at a place, or −1 for the constant outside."""
    if boundary == "wrap":
        place = modulo(place + numbers.taps, numbers.source + numbers.taps * 2) - numbers.taps
    return pixel_at(place, numbers.source, boundary)
