"""Affine grids."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from nthgrad._core import arguments
from nthgrad._core.kept import kept
from nthgrad._core.private import internals
from nthgrad._core.shards import is_distributed, on_shards
from nthgrad.sampling._sample.form import apply_affine, lattice_coordinate

_FEW_POINTS = 1 << 12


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


def small_grid(theta: Any, size: Any, aligned: Any) -> Tensor | None:
    """Return a small grid on the CPU by one product, or None."""
    if torch.compiler.is_dynamo_compiling() or type(theta) is not Tensor or not theta.is_cpu:
        return None
    if internals.anything_intercepts() or theta.dtype not in (torch.float32, torch.float64):
        return None
    if not (isinstance(size, list | tuple) and all(type(n) is int and n > 0 for n in size)):
        return None
    lengths = (*size[2:],)
    is_fit = 1 < len(lengths) < 4 and theta.shape == (size[0], len(lengths), len(lengths) + 1)
    if not is_fit or type(aligned) is not bool or math.prod(lengths) > _FEW_POINTS:
        return None
    grid = theta.mT.flatten(1).contiguous().mm(_unit_grids(lengths, aligned, theta.dtype))
    return grid.view(size[0], *lengths, len(lengths))


@kept
def _unit_grids(lengths: tuple[int, ...], aligned: bool, dtype: torch.dtype) -> Tensor:
    """Return the grid of each matrix that has a single 1, column after column."""
    dims = len(lengths)
    with torch.inference_mode(False):
        units = torch.eye(dims * (dims + 1), dtype=dtype, device="cpu").view(-1, dims + 1, dims)
        return affine_points(units.mT, lengths, aligned).flatten(1)


def affine_points(theta: Tensor, lengths: Sequence[int], aligned: bool) -> Tensor:
    # Broadcast sums instead of a matrix product, which autocast and TF32 would round.
    lattice, flag = [], theta.new_full((), int(aligned))
    for axis, length in enumerate(reversed(lengths), 1):
        index = torch.arange(length, dtype=theta.dtype, device=theta.device).view(
            length, *[1] * axis
        )
        lattice.append(lattice_coordinate(index, theta.new_full((), length), flag))
    batch, *matrix = theta.shape
    columns = theta.contiguous().view(batch, *[1] * len(lengths), *matrix).unbind(-1)
    return apply_affine(columns, lattice)


def spatial_size(
    function: str, size: Sequence[int], dims: int, batch: int, channels: int | None = None
) -> tuple[int, ...]:
    """Read `size`, with or without the batch and channel lengths in front."""
    lengths = arguments.as_lengths(function, "size", size)
    if len(lengths) == dims:
        return lengths
    if len(lengths) != dims + 2 or lengths[0] != batch or channels not in (None, lengths[1]):
        spatial, rows = ", ".join("DHW"[-dims:]), "C" if channels is None else channels
        raise ValueError(
            f"{function}: size must be ({spatial}) or ({batch}, {rows}, {spatial}), got {lengths}."
        )
    return lengths[2:]
