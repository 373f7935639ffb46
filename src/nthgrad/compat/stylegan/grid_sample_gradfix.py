"""The sampler of StyleGAN's augmentations."""

from torch import Tensor

from nthgrad.sampling._sample import function

__all__ = ["enabled", "grid_sample"]

enabled = True  # Training scripts set it. Every derivative is there either way.


def grid_sample(input: Tensor, grid: Tensor) -> Tensor:
    """`nthgrad.grid_sample` with its defaults: bilinear, zeros, `align_corners=False`."""
    return function.grid_sample(input, grid)
