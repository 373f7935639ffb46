"""Bounds on each unknown of a minimisation."""

from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.vectors import epsilon


class Box(NamedTuple):
    low: Tensor
    high: Tensor

    def project(self, y: Tensor) -> Tensor:
        """Return the nearest point inside. What is within rounding of a bound lands on it."""
        slack = 4 * epsilon(y) * y.abs()
        y = torch.where(y - slack <= self.low, self.low, y)
        return torch.where(y + slack >= self.high, self.high, y)

    def blocks(self, y: Tensor, direction: Tensor) -> Tensor:
        """Mark the unknowns that lie on a bound, and that `direction` would take across it."""
        return ((y <= self.low) & (direction < 0)) | ((y >= self.high) & (direction > 0))

    def stops(self, y: Tensor, step: Tensor, gradient: Tensor) -> Tensor:
        """Mark the unknowns that `step` takes across a bound, downhill or from right on it."""
        crosses = (y + step < self.low) | (y + step > self.high)
        return crosses & ((gradient * step < 0) | self.blocks(y, step))


def inside(box: Box | None, y: Tensor) -> Tensor:
    return y if box is None else box.project(y)


def touches(box: Box | None, y: Tensor) -> Tensor:
    if box is None:
        return torch.zeros_like(y, dtype=torch.bool)
    return (y <= box.low) | (y >= box.high)
