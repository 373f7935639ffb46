"""Deformable registration in 2D or 3D: by a cubic B-spline, or by a warp that does not fold."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import nthgrad

_BENDING_POINTS = 4096


def identity_grid(image: Tensor) -> Tensor:
    dims = image.ndim - 2
    return nthgrad.affine_grid(torch.eye(dims, dims + 1)[None], image.shape)


def deform(controls: Tensor, points: Tensor) -> Tensor:
    """Move `points` by the spline whose coefficients are `controls`."""
    return points + nthgrad.grid_sample(controls, points, "bspline3", "border").movedim(1, -1)


def bending_energy(controls: Tensor) -> Tensor:
    """Estimate the mean of the warp's squared second derivatives, at random points."""
    dims = controls.shape[1]
    points = torch.rand(1, *[1] * (dims - 1), _BENDING_POINTS, dims) * 2 - 1
    _, _, hessian = nthgrad.grid_sample_jet(controls, points, 2, "bspline3", "border")
    return hessian.square().sum() / _BENDING_POINTS


def register(
    moving: Tensor, fixed: Tensor, controls: Tensor, schedule: Sequence[tuple[int, int]]
) -> Iterator[float]:
    """Fit `controls` so that the warped `moving` matches `fixed`, and yield each step's loss.

    `schedule` holds (shrink factor, steps) pairs, coarsest first.
    """
    shrink = F.avg_pool2d if moving.ndim == 4 else F.avg_pool3d
    for factor, steps in schedule:
        source, target = shrink(moving, factor), shrink(fixed, factor)
        points = identity_grid(target)
        # A step moves a control by about a fifth of a pixel.
        optimiser = torch.optim.Adam([controls], lr=0.4 / max(target.shape[2:]))
        annealing = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            warped = nthgrad.grid_sample(source, deform(controls, points), padding_mode="border")
            loss = F.mse_loss(warped, target) + 1e-4 * bending_energy(controls)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            annealing.step()
            yield loss.item()


def smooth_flow(controls: Tensor, size: Sequence[int], coarse: Sequence[int]) -> Tensor:
    """Follow the velocity that `controls` give, as shares of the image, on a `coarse` grid."""
    pixels = [
        controls.new_tensor(each[::-1]).view(-1, *[1] * len(size)) - 1 for each in (coarse, size)
    ]
    velocity = nthgrad.flow.from_control_points(controls * pixels[0], coarse)
    flow = nthgrad.flow.exponential(velocity, 5) * (pixels[1] / pixels[0])
    return nthgrad.resize(flow, size, align_corners=True)


def register_without_folds(
    moving: Tensor, fixed: Tensor, controls: Tensor, schedule: Sequence[tuple[int, int]]
) -> Iterator[float]:
    """Do as `register` does, for the controls of `smooth_flow`."""
    coarse = [length // 3 for length in fixed.shape[2:]]
    for factor, steps in schedule:
        size = [length // factor for length in fixed.shape[2:]]
        source, target = (nthgrad.resize(x, size, antialias=True) for x in (moving, fixed))
        optimiser = torch.optim.Adam([controls], lr=0.2 / max(size))
        annealing = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            warped = nthgrad.warp_flow(
                source, smooth_flow(controls, size, coarse), padding_mode="border"
            )
            loss = F.mse_loss(warped, target) + 0.05 * nthgrad.flow.bending_energy(controls).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            annealing.step()
            yield loss.item()
