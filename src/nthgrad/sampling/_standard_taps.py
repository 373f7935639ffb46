"""Stencils in operators that ONNX has.

Unlike the portable back end's, these use no constant tensor, which a graph cannot gain once it
is exported, and write nothing in place.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad.sampling import _stencil


def _outer(join: Callable[[Tensor, Tensor], Tensor], per_axis: Sequence[Tensor]) -> Tensor:
    """Join each axis's entries into one for every tap, with x running fastest."""
    total = per_axis[0]
    for along in per_axis[1:]:
        total = join(along.unsqueeze(-1), total.unsqueeze(-2)).flatten(along.ndim - 1)
    return total


class Taps:
    """Points of shape `(batch, ...)`. Data at their taps is `(batch, ..., tap, channel)`."""

    def __init__(
        self,
        mode: str,
        axes: Sequence[_stencil.Axis[Tensor]],
        cells: Sequence[_stencil.Cell[Tensor]],
    ) -> None:
        self._mode, self._cells = mode, cells
        offsets, counts, stride = [], [], torch.ones_like(axes[0].size, dtype=torch.int64)
        for axis, cell in zip(axes, cells, strict=True):
            indices, counted = zip(*axis.pixels(cell.first), strict=True)
            offsets.append(torch.stack(indices, -1).long() * stride.unsqueeze(-1))
            counts.append(torch.stack(counted, -1) & cell.defined.unsqueeze(-1))
            stride = stride * axis.size.long()
        self.pixels = _outer(torch.add, offsets)  # Each tap's index in the flattened field.
        self._counted = _outer(torch.logical_and, counts).unsqueeze(-1)
        self._zero = torch.zeros_like(cells[0].fraction)

    def gather(self, table: Tensor, rows: Tensor) -> Tensor:
        """Read each tap's row of a table `(batch, row, channel)`."""
        data = table.gather(1, _for_each_channel(rows, table))
        return data.reshape(*rows.shape, table.shape[2]).where(self._counted, 0)

    def derivative(self, data: Tensor, axes: Sequence[int]) -> Tensor:
        defined = functools.reduce(torch.logical_and, [cell.defined for cell in self._cells])
        return (self._weights(axes) * data).sum(-2).where(defined.unsqueeze(-1), math.nan)

    def scatter(self, table: Tensor, values: Tensor) -> Tensor:
        """Return `table` plus the adjoint of sampling it."""
        terms = (self._weights(()) * values.unsqueeze(-2)).where(self._counted, 0)
        rows = _for_each_channel(self.pixels, table)
        return table.scatter_add(1, rows, terms.flatten(1, terms.ndim - 2))

    def _weights(self, axes: Sequence[int]) -> Tensor:
        per_axis = []
        for axis, cell in enumerate(self._cells):
            order, degree = axes.count(axis), _stencil.degree(self._mode)
            weights = _stencil.weights(self._mode, cell.fraction, min(order, degree))
            along = torch.stack([self._zero + weight for weight in weights], -1)
            if order:
                along = along * (cell.gain.unsqueeze(-1) ** order if order <= degree else 0)
            per_axis.append(along)
        return _outer(torch.mul, per_axis).unsqueeze(-1)


def _for_each_channel(rows: Tensor, table: Tensor) -> Tensor:
    return rows.flatten(1).unsqueeze(-1).expand(-1, -1, table.shape[2])
