"""Stencils held in tensors, for the portable back ends."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nthgrad.sampling import _stencil

# Points are taken in pieces, so that no temporary holds many more elements than this.
_PIECE_ELEMENTS = 1 << 23


def pieces(count: int, taps: int, channels: int) -> Iterator[slice]:
    """Cut up `count` items, each of which reads `taps` taps."""
    step = max(1, _PIECE_ELEMENTS // (taps * (channels + 4)))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _outer(per_axis: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Return each axis's entry for every tap, along a last axis that runs over x fastest."""
    shaped = [torch.stack(list(taps), -1) for taps in per_axis]
    taps = len(per_axis[0])
    picks = itertools.product(range(taps), repeat=len(per_axis))
    order = torch.tensor([*picks], device=shaped[0].device).flip(1)
    return [along[..., order[:, axis]] for axis, along in enumerate(shaped)]


class Stencils:
    """Points of any shape `...`. Data at their taps has the shape `(..., tap, channel)`."""

    def __init__(
        self,
        mode: str,
        axes: Sequence[_stencil.Axis[Tensor]],
        cells: Sequence[_stencil.Cell[Tensor]],
        directions: dict[str, Sequence[Tensor]],
    ) -> None:
        self._mode, self._cells, self._directions = mode, cells, directions
        along = [axis.pixels(cell.first) for axis, cell in zip(axes, cells, strict=True)]
        # Each tap's index along the field's axes, outermost first.
        self.pixels = _outer([[index.long() for index, _ in taps] for taps in along])[::-1]
        defined = functools.reduce(torch.logical_and, [cell.defined for cell in cells])[..., None]
        counts = _outer([[counts for _, counts in taps] for taps in along])
        self._counted = functools.reduce(torch.logical_and, counts, defined)
        self._reaches = self._counted.any(-1, keepdim=True)
        self._zero = torch.zeros_like(cells[0].fraction)
        self._blank = self._zero[..., None].where(defined, math.nan)

    def masked(self, taps: Tensor) -> Tensor:
        return taps.where(self._counted[..., None], 0)

    def _weights(self, axes: Sequence[int], without: str = "") -> Tensor | None:
        """Return each tap's weight in the derivative along the directions and `axes`, if any."""
        directions = [vector for name, vector in self._directions.items() if name != without]
        gains = [cell.gain for cell in self._cells]
        terms = []
        for orders, coefficient in _stencil.expand(self._mode, gains, directions, axes).items():
            per_axis = [
                [self._zero + w for w in _stencil.weights(self._mode, cell.fraction, order)]
                for cell, order in zip(self._cells, orders, strict=True)
            ]
            start = (self._zero + coefficient)[..., None]
            terms.append(functools.reduce(torch.mul, _outer(per_axis), start))
        return functools.reduce(torch.add, terms)[..., None] if terms else None

    def derivative(self, taps: Tensor, axes: Sequence[int], without: str = "") -> Tensor:
        """Differentiate the interpolant along `axes` and the directions, less one."""
        if (weights := self._weights(axes, without)) is None:
            return self._blank.expand_as(taps[..., 0, :])
        return (weights * taps).sum(-2).where(self._reaches, self._blank)

    def gradient(self, dots: Tensor, axes: Sequence[int], name: str) -> Tensor:
        """Return the gradient of that derivative of one channel, in the position or a direction."""
        slopes = [self.derivative(dots, (*axes, axis), name) for axis in range(len(self._cells))]
        return torch.cat(slopes, -1)

    def splat(self, field: Tensor, rows: Tensor, values: Tensor, axes: Sequence[int]) -> None:
        """Add the adjoint of `derivative` to `field`, whose `rows` are the taps."""
        if (weights := self._weights(axes)) is not None:
            field.index_add_(0, rows.flatten(), self.masked(weights * values).flatten(0, -2))
