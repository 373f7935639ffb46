"""Affine grids."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from nthgrad._core import arguments, internals
from nthgrad._core.shards import is_distributed, on_shards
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

    matrix = theta.to(torch.promote_types(theta.dtype, torch.float32))
    dtype = matrix.dtype if internals.autocast_is_on(theta) else theta.dtype

    def run(matrix: Tensor) -> list[Tensor]:
        return [affine_points(matrix, lengths, align).to(dtype)]

    if is_distributed(matrix):
        return on_shards("affine_grid", run, {"theta": (matrix, "n")}, ["n"])[0]
    return run(matrix)[0]


def affine_points(theta: Tensor, lengths: Sequence[int], aligned: bool) -> Tensor:
    # Broadcast sums instead of a matrix product, which autocast and TF32 would round.
    lattice = [
        lattice_coordinate(
            index[..., None], index.new_full((), length), index.new_full((), int(aligned))
        )
        for index, length in zip(pixel_indices(lengths, theta), reversed(lengths), strict=True)
    ]
    batch, *matrix = theta.shape
    columns = theta.contiguous().view(batch, *[1] * len(lengths), *matrix).unbind(-1)
    return apply_affine(columns, lattice)


def pixel_indices(lengths: Sequence[int], like: Tensor) -> list[Tensor]:
    """Return the indices along each axis, x first, shaped to broadcast to `lengths`."""
    return [
        torch.arange(length, dtype=like.dtype, device=like.device).view(length, *[1] * axis)
        for axis, length in enumerate(reversed(lengths))
    ]
