"""The sampler of StyleGAN's augmentations."""

from torch import Tensor

from nthgrad.sampling import _grid

__all__ = ["enabled", "grid_sample"]

enabled = True  # Training scripts set it. Every derivative is there either way.


def grid_sample(input: Tensor, grid: Tensor) -> Tensor:
    """`nthgrad.grid_sample` with its defaults: bilinear, zeros, `align_corners=False`."""
    return _grid.grid_sample(input, grid)
