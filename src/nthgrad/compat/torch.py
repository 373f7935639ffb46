"""PyTorch's low-level samplers, which take their options as integer codes."""

from torch import Tensor

from nthgrad.sampling._as_pytorch import decode
from nthgrad.sampling._sample.function import grid_sample

__all__ = ["grid_sampler_2d", "grid_sampler_3d"]


def grid_sampler_2d(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`torch.grid_sampler_2d`, differentiable to any order.

    Args:
        interpolation_mode: 0 for bilinear, 1 for nearest, 2 for bicubic.
        padding_mode: 0 for zeros, 1 for border, 2 for reflection.
    """
    names = decode("grid_sampler_2d", input, "NCHW", interpolation_mode, padding_mode)
    return grid_sample(input, grid, *names, align_corners)


def grid_sampler_3d(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`torch.grid_sampler_3d`, with the codes of `grid_sampler_2d`, bicubic included."""
    names = decode("grid_sampler_3d", input, "NCDHW", interpolation_mode, padding_mode)
    return grid_sample(input, grid, *names, align_corners)
