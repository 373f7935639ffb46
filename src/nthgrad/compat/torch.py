"""PyTorch's low-level samplers, which take their options as integer codes."""

from torch import Tensor

from nthgrad._core.arguments import check_choice, check_shape
from nthgrad.sampling._sample.function import grid_sample

__all__ = ["grid_sampler_2d", "grid_sampler_3d"]

_MODES = {0: "bilinear", 1: "nearest", 2: "bicubic"}
_PADDINGS = {0: "zeros", 1: "border", 2: "reflection"}


def grid_sampler_2d(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`torch.grid_sampler_2d`, differentiable to any order.

    Args:
        interpolation_mode: 0 for bilinear, 1 for nearest, 2 for bicubic.
        padding_mode: 0 for zeros, 1 for border, 2 for reflection.
    """
    names = _decode("grid_sampler_2d", input, "NCHW", interpolation_mode, padding_mode)
    return grid_sample(input, grid, *names, align_corners)


def grid_sampler_3d(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`torch.grid_sampler_3d`, with the codes of `grid_sampler_2d`, bicubic included."""
    names = _decode("grid_sampler_3d", input, "NCDHW", interpolation_mode, padding_mode)
    return grid_sample(input, grid, *names, align_corners)


def _decode(function: str, input: Tensor, axes: str, mode: int, padding: int) -> tuple[str, str]:
    if isinstance(input, Tensor):  # `grid_sample` deals with anything else.
        check_shape(function, "input", input, axes)
    check_choice(function, "interpolation_mode", mode, _MODES)
    check_choice(function, "padding_mode", padding, _PADDINGS)
    return _MODES[mode], _PADDINGS[padding]
