"""Moving a volume from one grid in the world to another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core import arguments
from nthgrad._core.private import transforms
from nthgrad._stencils.modes import MODES
from nthgrad.sampling import _labels, _outside
from nthgrad.sampling._band.function import as_working, needs_prefilter, prefiltered
from nthgrad.sampling._extras import check_image
from nthgrad.sampling._resize import read_size
from nthgrad.sampling._sample.function import warp_in_pixels

_NAME = "resample"


class Resampled(NamedTuple):
    """The result of `resample`.

    Attributes:
        volume: Shape `(N, C, *size)`.
        affine: Its matrix from voxels to the world.
    """

    volume: Tensor
    affine: Tensor


def resample(
    input: Tensor,
    affine: Any,
    target: Any = None,
    size: Sequence[int] | None = None,
    *,
    spacing: float | Sequence[float] | Tensor | None = None,
    mode: str = "bilinear",
    fill: float | Tensor = 0.0,
    prefilter: bool = True,
    labels: bool = False,
) -> Resampled:
    """Resample a volume onto the grid of another matrix, or to a new spacing, as ITK does.

    Differentiable to any order in the volume, both matrices, the spacing and the fill.

    Args:
        input: Shape `(N, C, *size)`, with D = 1, 2 or 3 spatial axes.
        affine: A tensor or an array, `(D + 1, D + 1)` or with a batch axis before. It takes an
            index into the spatial axes, in their order, to a place in the world, as in NIfTI.
        target: The result's matrix. Give this or `spacing`.
        size: The result's spatial lengths. None keeps the input's, or with `spacing`, its extent.
        spacing: The result's voxel size along each axis, in the world's units. The volume's
            first corner and its directions stay.
        mode: As in `grid_sample`, except that "nearest" takes the higher index at a tie.
        fill: For voxels whose centres lie outside the input: a number, or one for each channel.
        prefilter: Whether the B-spline modes pass through the voxels. `labels` turns it off.
        labels: As in `grid_sample`.

    >>> line, in_2_mm = torch.tensor([[[0.0, 4.0]]]), torch.tensor([[2.0, 0.0], [0.0, 1.0]])
    >>> volume, affine = nthgrad.resample(line, in_2_mm, spacing=1)
    >>> volume, affine[0]
    (tensor([[[0., 1., 3., 4.]]]), tensor([ 1.0000, -0.5000]))
    """
    check_image(_NAME, "input", input)
    arguments.check_choice(_NAME, "mode", mode, MODES)
    prefilter, labels = (
        arguments.as_flag(_NAME, *f) for f in (("prefilter", prefilter), ("labels", labels))
    )
    if (target is None) == (spacing is None):
        got = "neither" if target is None else "both"
        raise TypeError(f"{_NAME}: expected one of target and spacing, got {got}.")
    dims, affine = input.ndim - 2, _read_matrix("affine", affine, input)
    lengths: Sequence[int]
    if spacing is None:
        target, lengths = _read_matrix("target", target, input), input.shape[2:]
    else:
        target, lengths = _respaced(affine, spacing, input.shape[2:])
    lengths = read_size(_NAME, lengths if size is None else size, input)
    wide = torch.float32 if input.is_mps else torch.float64
    matrix = (torch.linalg.inv(affine.to(wide)) @ target.to(wide)).reshape(-1, dims + 1, dims + 1)[
        :, :dims
    ]
    edges = matrix.new_tensor(input.shape[2:]) - 0.5
    inside = _outside.within(matrix, lengths, edges.new_tensor(-0.5), lambda x: x >= edges)[:, None]

    padding = "reflection" if needs_prefilter(mode) else "border"
    mode = "half-up" if mode == "nearest" else mode
    if labels:
        label = _labels.check(_NAME, input, False, fill)
        found = warp_in_pixels(input, matrix, lengths, mode, padding, True, labels=True)
        return Resampled(found.where(inside, found.new_tensor(label)), target)
    data = input
    if prefilter and needs_prefilter(mode):
        data = prefiltered(as_working(input), range(2, input.ndim), mode, "mirror")
    found = warp_in_pixels(
        data, matrix.to(as_working(input[:0]).dtype), lengths, mode, padding, True
    )
    found = found.where(inside, _outside.read_fill(_NAME, fill, found).view(-1, *[1] * dims))
    return Resampled(found.to(input.dtype) if input.is_floating_point() else found, target)


def _read_matrix(name: str, given: Any, input: Tensor) -> Tensor:
    side = input.ndim - 1
    matrix = given if isinstance(given, Tensor) else torch.tensor(given, dtype=torch.float64)
    arguments.check_floating(_NAME, name, matrix)
    batch = () if matrix.ndim < 3 else (1,) if len(matrix) == 1 else input.shape[:1]
    arguments.check_shape(_NAME, name, matrix, (*batch, side, side))
    fixed = matrix.detach().cpu().double()
    last = torch.eye(side, dtype=fixed.dtype, device="cpu")[-1]
    linear = fixed[..., :-1, :-1]
    volume = torch.linalg.det(linear / linear.norm(dim=-2, keepdim=True)).abs()
    for is_right, words in (
        (fixed.isfinite(), "be finite"),
        ((fixed[..., -1, :] - last).abs() < 1e-5, "end with the row (0, …, 0, 1)"),
        (volume > 1e-6, "not be singular"),
    ):
        if transforms.in_any_batch(~is_right).any():
            got = transforms.first_entry(matrix).tolist()
            raise ValueError(f"{_NAME}: {name} must {words}, got {got}.")
    return matrix.to(input.device, torch.float32 if input.is_mps else matrix.dtype)


def _respaced(affine: Tensor, spacing: Any, size: Sequence[int]) -> tuple[Tensor, Any]:
    """Return the new matrix, and the lengths that cover the same extent."""
    steps = torch.as_tensor(spacing, dtype=affine.dtype, device=affine.device)
    is_valid = (steps > 0) & steps.isfinite()
    if steps.shape not in ((), (len(size),)) or transforms.in_any_batch(~is_valid).any():
        raise ValueError(
            f"{_NAME}: spacing must be 1 or {len(size)} positive numbers, got {spacing}."
        )
    axes, origin = affine[..., :-1], affine[..., -1:]
    ratios = steps / axes.square().sum(-2, True).sqrt()
    target = torch.cat([axes * ratios, origin + axes @ (ratios.mT - 1) / 2], -1)
    finest = transforms.first_entry(ratios).reshape(-1, len(size)).amin(0).tolist()
    return target, [
        max(1, round(min(n / ratio, 2.0**62))) for n, ratio in zip(size, finest, strict=True)
    ]
