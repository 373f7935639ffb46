"""How a flow stretches and bends. At a face, differences are one-sided and no less accurate."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from nthgrad._core import arrays
from nthgrad._jit.formulas import determinant
from nthgrad._stencils.rounding import as_working
from nthgrad.flow._arguments import check_flow


def _slope(field: Tensor, axis: int) -> Tensor:
    """Exact for a quadratic, or along two pixels for a line."""
    steps = field.diff(dim=axis)
    if (count := steps.shape[axis]) == 1:
        return torch.cat([steps, steps], axis)
    inner = (steps.narrow(axis, 0, count - 1) + steps.narrow(axis, 1, count - 1)) / 2
    first, last = (2 * steps.narrow(axis, end, 1) - inner.narrow(axis, end, 1) for end in (0, -1))
    return torch.cat([first, inner, last], axis)


def _curvature(field: Tensor, axis: int) -> Tensor:
    """Exact for a cubic, or along three pixels for a quadratic."""
    inner = field.diff(2, axis)
    step = int(inner.shape[axis] > 1)
    first = 2 * inner.narrow(axis, 0, 1) - inner.narrow(axis, step, 1)
    last = 2 * inner.narrow(axis, -1, 1) - inner.narrow(axis, -1 - step, 1)
    return torch.cat([first, inner, last], axis)


def jacobian_determinant(flow: Tensor) -> Tensor:
    """Return the factor by which the flow changes a small volume at each pixel, as `(N, *size)`.

    Where it is not positive, the flow folds. It is the same for any voxel spacing.

    >>> nthgrad.flow.jacobian_determinant(torch.tensor([[[0.0, 0.5, 1.0]]]))
    tensor([[1.5000, 1.5000, 1.5000]])
    """
    check_flow("jacobian_determinant", "flow", flow, 2)
    field, dims = as_working(flow), flow.shape[1]
    slopes = [_slope(field, -1 - axis).unbind(1) for axis in range(dims)]
    rows = [[s + 1 if i == j else s for j, s in enumerate(row)] for i, row in enumerate(slopes)]
    found: Tensor = determinant(rows)
    return found.to(flow.dtype)


def bending_energy(flow: Tensor, spacing: float | Sequence[float] | Tensor = 1.0) -> Tensor:
    """Return each flow's squared second derivatives, summed, and averaged over its pixels: `(N,)`.

    It is zero for an affine flow.

    Args:
        spacing: The voxel size along each spatial axis, in their order, as `resample` takes it.
            Displacements and distances are both measured in its units.

    >>> nthgrad.flow.bending_energy(torch.tensor([[[0.0, 1.0, 4.0, 9.0]]]))
    tensor([4.])
    """
    check_flow("bending_energy", "flow", flow, 3)
    field, dims = as_working(flow), flow.shape[1]
    steps = arrays.as_spacing("bending_energy", spacing, dims, field)
    steps = steps.to(field.dtype).expand(dims).flip(0)
    terms = []
    for a, b in itertools.combinations_with_replacement(range(dims), 2):
        second = _curvature(field, -1 - a) if a == b else _slope(_slope(field, -1 - a), -1 - b)
        units = steps / (steps[a] * steps[b])
        terms.append((1 + (a != b)) * second.square().flatten(2).mean(2) * units.square())
    return torch.stack(terms).sum((0, 2)).to(flow.dtype)
