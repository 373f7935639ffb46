"""SciPy's spline interpolation: at points, under a matrix, or axis by axis."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.arguments import as_flag
from nthgrad.ndimage._arrays import Job, read_mode, read_order
from nthgrad.ndimage._filters import coefficients, with_outside
from nthgrad.sampling import _outside
from nthgrad.sampling._band.form import Form
from nthgrad.sampling._band.formulas import mirrored, wrapped
from nthgrad.sampling._band.function import needs_prefilter
from nthgrad.sampling._sample.function import sample_in_pixels, warp_in_pixels

_MARGIN = 12  # SciPy pads by so much where its prefilter lacks the mode.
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

    @staticmethod
    def read(job: Job, order: int, mode: str, prefilter: bool) -> "Spline":
        name = read_order(job.function, order)
        if not order and not job.input.is_mps:  # Rounding a position must not change the pixel.
            job.real = torch.float64
        prefilter = as_flag(job.function, "prefilter", prefilter) and needs_prefilter(name)
        return Spline(name, read_mode(job.function, mode), prefilter)

    @property
    def _margin(self) -> int:
        return _MARGIN * (self.prefilter and self.mode in ("nearest", "grid-constant"))

    @property
    def _folds_ties(self) -> bool:
        return self.name == "half-up" and self.mode in ("mirror", "reflect")

    def _field(self, data: Tensor, axes: list[int], outside: Tensor) -> Tensor:
        if self._margin:
            form = Form("interpolate", "half-up", self.mode, -_MARGIN)
            passes = {axis: (form, data.shape[axis] + 2 * _MARGIN) for axis in axes}
            data = with_outside(data, passes, outside)
        return coefficients(data, axes, self.name, self.mode) if self.prefilter else data

    def _changes_pixels(self) -> bool:
        """Whether sampling at the pixels themselves gives other values."""
        return needs_prefilter(self.name) and not self.prefilter

    def axis_by_axis(
        self, data: Tensor, steps: Sequence[Step], shape: Sequence[int], outside: Tensor
    ) -> Tensor:
        passes = {
            axis: (
                Form("interpolate", self.name, self.mode, before, scale, after + self._margin),
                length,
            )
            for axis, ((before, scale, after), length) in enumerate(zip(steps, shape, strict=True))
            if (before + after, scale, length) != (0, 1, data.shape[axis]) or self._changes_pixels()
        }
        return with_outside(self._field(data, [*passes], outside), passes, outside)

    def at_points(self, data: Tensor, points: Tensor, outside: Tensor) -> Tensor:
        """`data` is (C, *size), and `points` (D, P). Returns (C, P)."""
        size = data.shape[1:]
        if self.mode == "wrap":
            points = torch.stack([wrapped(*pair) for pair in zip(points, size, strict=True)])
        elif self._folds_ties:
            points = torch.stack(
                [mirrored(*pair, self.mode) for pair in zip(points, size, strict=True)]
            )
            points = (points + 0.5).floor()
        grid = (points + self._margin).to(data.dtype).flip(0).T[None]
        field, padding = self._field(data, [*range(1, data.ndim)], outside)[None], self._padding()
        found = sample_in_pixels(field, grid, self.name, *padding)
        if self.mode == "grid-constant":
            ones = data.new_ones(()).expand(1, 1, *field.shape[2:])
            found = _outside.blended(
                found, sample_in_pixels(ones, grid, self.name, *padding), outside
            )
        elif self.mode == "constant":
            found = found.where(
                ((points >= 0) & (points <= points.new_tensor(size)[:, None] - 1)).all(0), outside
            )
        return found[0]

    def under_matrix(
        self, data: Tensor, matrix: Tensor, shape: Sequence[int], outside: Tensor
    ) -> Tensor:
        """`data` is (C, *size), and `matrix` (D, D + 1). Returns (C, *shape)."""
        if self.mode == "wrap" or self._folds_ties:
            steps = [torch.arange(n, dtype=matrix.dtype, device=matrix.device) for n in shape]
            points = matrix[:, -1:]
            for column, index in zip(matrix.T, torch.meshgrid(*steps, indexing="ij"), strict=False):
                points = points + column[:, None] * index.flatten()
            return self.at_points(data, points, outside).view(len(data), *shape)
        field = self._field(data, [*range(1, data.ndim)], outside)[None]
        moved = torch.cat([matrix[:, :-1], matrix[:, -1:] + self._margin], 1)[None].to(data.dtype)
        options = moved, shape, self.name, *self._padding()
        found = warp_in_pixels(field, *options)
        if self.mode == "grid-constant":
            ones = data.new_ones(()).expand(1, 1, *field.shape[2:])
            found = _outside.blended(found, warp_in_pixels(ones, *options), outside)
        elif self.mode == "constant":
            last = matrix.new_tensor(data.shape[1:]) - 1
            found = found.where(
                _outside.within(matrix[None], shape, 0 * last, lambda x: x > last), outside
            )
        return found[0]

    def with_passengers(
        self,
        data: Tensor,
        axes: Sequence[int],
        matrix: Tensor,
        shape: Sequence[int],
        outside: Tensor,
    ) -> Tensor:
        """Apply a matrix to some axes, for each index along the others."""
        ends = [*range(-len(axes), 0)]
        moved = data.movedim([*axes], ends)
        others = moved.shape[: -len(axes)]
        found = self.under_matrix(
            moved.reshape(-1, *moved.shape[len(others) :]), matrix, shape, outside
        )
        return found.reshape(*others, *shape).movedim(ends, [*axes])

    def _padding(self) -> tuple[str, bool]:
        return _PADDINGS.get(self.mode, ("reflection", True))
