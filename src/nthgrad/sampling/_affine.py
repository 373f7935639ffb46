"""Affine grids."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from nthgrad._core import arguments, internals
from nthgrad.sampling._arguments import spatial_size
from nthgrad.sampling._stencil import apply_affine, lattice_coordinate


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """Return the grid of an affine map, as `torch.nn.functional.affine_grid` does.

    Differentiable to any order. Coordinates are computed in float32 at least, and under
    autocast they are returned so too.

    Args:
        theta: Shape `(N, D, D + 1)`, for D = 1, 2 or 3.
        size: The shape `(N, C, *out)` of the image to be produced, or `out` alone.
        align_corners: As in `grid_sample`.

    Returns:
        Shape `(N, *out, D)`.

    >>> nthgrad.affine_grid(torch.eye(2, 3)[None], (1, 3, 1, 2))
    tensor([[[[-0.5000,  0.0000],
              [ 0.5000,  0.0000]]]])
    """
    if has_torch_function_unary(theta):
        return handle_torch_function(affine_grid, (theta,), theta, size, align_corners)
    arguments.check_floating("affine_grid", "theta", theta)
    if theta.ndim != 3 or not 1 <= theta.shape[1] <= 3 or theta.shape[2] != theta.shape[1] + 1:
        raise ValueError(
            "affine_grid: theta must have shape (N, 1, 2), (N, 2, 3) or (N, 3, 4), "
            f"got {tuple(theta.shape)}."
        )
    batch, dims = theta.shape[0], int(theta.shape[1])
    lengths = spatial_size("affine_grid", size, dims, batch)
    align = arguments.as_flag("affine_grid", "align_corners", align_corners)

    # Broadcast sums instead of a matrix product, which autocast and TF32 would round.
    matrix = theta.to(torch.promote_types(theta.dtype, torch.float32))
    lattice = []
    for axis, length in enumerate(reversed(lengths)):
        index = torch.arange(length, dtype=matrix.dtype, device=matrix.device)
        coordinate = lattice_coordinate(
            index, index.new_full((), length), index.new_full((), align)
        )
        lattice.append(coordinate.view(length, *[1] * (axis + 1)))
    columns = matrix.contiguous().view(batch, *[1] * dims, dims, dims + 1).unbind(-1)
    grid = apply_affine(columns, lattice)
    return grid if internals.autocast_is_on(theta) else grid.to(theta.dtype)
