"""What counts as an image, and its coefficients for the samplers' splines."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from nthgrad._core import arguments
from nthgrad._stencils.axis import PADDINGS
from nthgrad._stencils.modes import MODES
from nthgrad._stencils.rounding import as_working
from nthgrad.sampling._prefilter import for_padded_coefficients, needs_prefilter, prefiltered

INTEGERS = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.uint16,
    torch.int16,
    torch.uint32,
    torch.int32,
    torch.int64,
)
_DTYPES = *arguments.FLOAT_DTYPES, *INTEGERS
_BOUNDARIES = {"zeros": "grid-constant", "border": "nearest"}


def check_image(function: str, name: str, image: Tensor) -> None:
    """Require one to three spatial axes, of floating-point numbers or of integers."""
    if arguments.check_dense(function, name, image).dtype not in _DTYPES:
        arguments.check_floating(function, name, image)
    if not 3 <= image.ndim <= 5:
        raise ValueError(
            f"{function}: {name} must have shape (N, C, W), (N, C, H, W) or (N, C, D, H, W), "
            f"got {tuple(image.shape)}."
        )


def spline_coefficients(
    input: Tensor,
    mode: str = "bspline3",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Return the coefficients of the B-spline that passes through the pixels of `input`.

    Sampling them with the same options equals sampling `input` with `prefilter=True`. Other modes
    need no coefficients, and keep the values. Differentiable to any order.

    Args:
        input: Shape `(N, C, *size)`, with one to three spatial axes. Integers give float32.

    >>> coefficients = nthgrad.spline_coefficients(torch.tensor([[[1.0, 4.0, 2.0]]]))
    >>> nthgrad.warp_flow(coefficients, torch.zeros(1, 1, 3), "bspline3")
    tensor([[[1.0000, 4.0000, 2.0000]]])
    """
    options = mode, padding_mode, align_corners
    if has_torch_function_unary(input):
        return handle_torch_function(spline_coefficients, (input,), input, *options)
    check_image("spline_coefficients", "input", input)
    data = input if input.is_floating_point() else input.float()
    return coefficients("spline_coefficients", as_working(data), *options).to(data.dtype)


def coefficients(
    function: str, data: Tensor, mode: str, padding: str, aligned: bool | None
) -> Tensor:
    arguments.check_choice(function, "mode", mode, MODES)
    arguments.check_choice(function, "padding_mode", padding, PADDINGS)
    mirror = "mirror" if arguments.as_flag(function, "align_corners", aligned) else "reflect"
    axes = range(2, data.ndim) if needs_prefilter(mode) and data.numel() else ()
    if padding not in _BOUNDARIES:  # These continue the pixels just as they do the coefficients.
        boundary = "grid-wrap" if padding == "circular" else mirror
        return prefiltered(data, [(axis, mode) for axis in axes], boundary, data.dtype)
    for axis in axes:
        data = for_padded_coefficients(data, axis, mode, _BOUNDARIES[padding])
    return data
