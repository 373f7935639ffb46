"""Sampling with the integer codes and the strides of PyTorch's low-level operators."""

import torch
from torch import Tensor

from nthgrad._core.arguments import FLOAT_DTYPES, check_choice, check_shape
from nthgrad._core.memory import is_channels_last
from nthgrad.sampling._sample.function import grid_sample

_MODES = {0: "bilinear", 1: "nearest", 2: "bicubic"}
_PADDINGS = {0: "zeros", 1: "border", 2: "reflection"}


def decode(function: str, input: Tensor, axes: str, mode: int, padding: int) -> tuple[str, str]:
    if isinstance(input, Tensor):  # `grid_sample` deals with anything else.
        check_shape(function, "input", input, axes)
    check_choice(function, "interpolation_mode", mode, _MODES)
    check_choice(function, "padding_mode", padding, _PADDINGS)
    return _MODES[mode], _PADDINGS[padding]


def in_planes(input: Tensor, grid: Tensor) -> Tensor:
    """Return the input in the layout from which PyTorch's strides follow."""
    if not (isinstance(input, Tensor) and isinstance(grid, Tensor) and input.ndim == grid.ndim > 2):
        raise TypeError("PyTorch words this error.")
    if input.dtype not in FLOAT_DTYPES or input.shape[0] != grid.shape[0]:
        raise TypeError("PyTorch takes this, or words the error.")
    return (
        input.contiguous() if input.layout == torch.strided and is_channels_last(input) else input
    )


def sample_by_code(
    input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    planes, axes = in_planes(input, grid), "NCDHW" if input.ndim == 5 else "NCHW"
    names = decode(f"grid_sampler_{len(axes) - 2}d", planes, axes, mode, padding)
    return grid_sample(planes, grid, *names, align_corners)
