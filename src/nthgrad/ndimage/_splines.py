"""SciPy's spline interpolation: at points, under a matrix, or axis by axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core import arrays
from nthgrad._core.arguments import as_flag
from nthgrad._core.memory import nesting
from nthgrad._jit.llvm.backend import serves_values_of
from nthgrad._stencils.rounding import working_for
from nthgrad.ndimage._arrays import ArrayJob, read_mode, read_order
from nthgrad.ndimage._filters import boundary_of, coefficients
from nthgrad.sampling._band.cpu import recursive
from nthgrad.sampling._band.form import Band
from nthgrad.sampling._band.function import along_axes
from nthgrad.sampling._lookup.function import look_up, warp
from nthgrad.sampling._lookup.query import Query
from nthgrad.sampling._prefilter import needs_prefilter

_MARGIN = 12  # SciPy pads by so much where its prefilter lacks the mode.
_TAPS_BEYOND = 3  # No spline reads further from its position.
# The samplers' padding and alignment for each mode. The others mirror their taps.
_PADDINGS = {
    "reflect": ("reflection", False),
    "nearest": ("border", False),
    "grid-wrap": ("circular", False),
    "grid-constant": ("zeros", False),
}

Step = tuple[float, float, float]  # Target j reads (j + before) · scale + after.


class Spline(NamedTuple):
    name: str  # Of the interpolation mode.
    mode: str
    prefilter: bool
    real: torch.dtype

    @staticmethod
    def read(job: ArrayJob, order: int, mode: str, prefilter: bool) -> "Spline":
        name, real = read_order(job.function, order), job.real
        if not order and job.dtype == job.input.dtype and not job.dtype.is_complex:
            real = arrays.widest(job.input, working_for(job.dtype))  # It only copies.
        prefilter = as_flag(job.function, "prefilter", prefilter) and needs_prefilter(name)
        return Spline(name, read_mode(job.function, mode), prefilter, real)

    @property
    def changes_pixels(self) -> bool:
        """Whether sampling at the pixels themselves gives other values."""
        return needs_prefilter(self.name) and not self.prefilter

    @property
    def _margin(self) -> int:
        return _MARGIN * (self.prefilter and self.mode in ("nearest", "grid-constant"))

    @property
    def _edge(self) -> float | None:
        return 0.0 if self.mode == "constant" else None

    def _field(
        self, data: Tensor, axes: Sequence[int], outside: Any, margin: int | None = None
    ) -> Tensor:
        """Return the spline's coefficients, with the whole margin or as much as is asked for."""
        if not self._margin:
            given = axes, self.name, self.mode, self.real
            return coefficients(data, *given) if self.prefilter else data
        spare = 0 if margin is None else _MARGIN - margin

        def padded(width: int, dtype: torch.dtype) -> Tensor:
            band = Band("interpolate", "half-up", self.mode, -width)
            passes = {axis: (band, data.shape[axis] + 2 * width) for axis in axes}
            return along_axes(data, passes, dtype, real=self.real, fill=outside)

        lengths = [n + 2 * (_MARGIN - spare) * (a in axes) for a, n in enumerate(data.shape)]
        is_plain = not isinstance(outside, Tensor) and serves_values_of(data)
        if is_plain and all(recursive.has_lines(math.prod(lengths), lengths[a]) for a in axes):
            field = padded(_MARGIN - spare, self.real)
            recursive.in_place(field, axes, self.name, boundary_of(self.mode), spare)
            return field
        field = padded(_MARGIN, data.dtype if self.mode == "nearest" else self.real)
        field = coefficients(field, axes, self.name, self.mode, self.real)
        for axis in axes if spare else ():
            field = field.narrow(axis, spare, lengths[axis])
        return field

    def _query(self, source: str, dims: int) -> Query:
        folds_ties = self.name == "half-up" and self.mode in ("mirror", "reflect")
        fold = self.mode if folds_ties or self.mode == "wrap" else ""
        padding, aligned = _PADDINGS.get(self.mode, ("reflection", True))
        return Query(source, (self.name,) * dims, padding, aligned, fold=fold, edge=self._edge)

    def axis_by_axis(
        self,
        steps: Sequence[Step],
        shape: Sequence[int],
        data: Tensor,
        outside: Any,
        dtype: torch.dtype,
    ) -> Tensor:
        boundary, moved, reach = "mirror" if self.mode == "constant" else self.mode, [], 0.0
        for axis, ((before, scale, after), length) in enumerate(zip(steps, shape, strict=True)):
            if (before + after, scale, length) != (0, 1, data.shape[axis]) or self.changes_pixels:
                moved.append(axis)
                for end in (0, length - 1) if self._margin else ():
                    position = (end + before) * scale + after
                    reach = max(reach, -position, position - (data.shape[axis] - 1))
        margin, passes = self._margin and int(min(reach + _TAPS_BEYOND, _MARGIN)), {}
        for axis in moved:
            before, scale, after = steps[axis]
            band = Band("interpolate", self.name, boundary, before, scale, after + margin)
            passes[axis] = band, shape[axis]
        field = self._field(data, moved, outside, margin)
        return along_axes(field, passes, dtype, real=self.real, fill=outside, edge=self._edge)

    def at_points(self, points: Tensor, data: Tensor, outside: Any, dtype: torch.dtype) -> Tensor:
        """`points` is (D, *shape)."""
        wide, axes = arrays.widest(data), range(data.ndim)
        points = points if points.is_floating_point() and not self._margin else points.to(wide)
        grid = (points + self._margin if self._margin else points).flatten(1).T[None]
        # With its axes reversed, the field has the first one for its x.
        field = self._field(data, axes, outside).permute(*axes[::-1])[None, None]
        options = dtype, self.real, outside, wide
        found = look_up(self._query("grid", data.ndim), field, grid, grid.shape[1:2], *options)
        return found.view(points.shape[1:])

    def under_matrix(
        self,
        axes: Sequence[int],
        rows: list[list[Any]],
        lengths: Sequence[int],
        data: Tensor,
        outside: Any,
        dtype: torch.dtype,
    ) -> Tensor:
        """Apply a matrix to some axes, for each index along the others."""
        field, order, margin = self._field(data, axes, outside), nesting(data), self._margin
        # Other axes that lie outermost in memory serve as the batch, and the rest as channels.
        others, outer = [a for a in order if a not in axes], min([order.index(a) for a in axes])
        moved = field.permute(*others, *axes) if others else field
        shape = (*moved.shape,)
        kept, size = shape[: len(others)], shape[len(others) :]
        field = moved.reshape(math.prod(kept[:outer]), -1, *size)
        rows = [[*row[:-1], row[-1] + margin] for row in rows] if margin else rows
        matrix = arrays.stacked(rows, data)[None] if arrays.has_tensors(rows) else rows
        query = self._query("affine", len(axes))
        found = warp(query, field, matrix, lengths, dtype, self.real, outside)
        found, order = found.reshape(*kept, *lengths), [*others, *axes]
        return found.permute([order.index(axis) for axis in range(data.ndim)]) if others else found
