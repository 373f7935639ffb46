"""Reading the samplers' arguments."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nthgrad._core import arguments
from nthgrad._core.arguments import check_choice, check_shape
from nthgrad._core.memory import is_channels_last
from nthgrad._stencils.axis import PADDINGS
from nthgrad._stencils.modes import MODES
from nthgrad.sampling._affine import spatial_size
from nthgrad.sampling._extras import check_image
from nthgrad.sampling._sample.form import Form

_POINT_AXES = ("D_out", "H_out", "W_out")
POSITION_NAMES = {"grid": "grid", "affine": "theta", "flow": "flow"}
SOURCES = {
    "grid_sample": "grid",
    "grid_sample_jet": "grid",
    "warp_affine": "affine",
    "warp_flow": "flow",
}


def read_points(function: str, input: Tensor, position: Tensor, size: Any = None) -> Sequence[int]:
    """Check the shape of the position, and return the result's spatial lengths."""
    source, (entries, _, *field), batch = SOURCES[function], input.shape, batch_of(input, position)
    points: Sequence[int] = field
    if source == "grid":
        axes = ("P",) if position.ndim == 3 and len(field) > 1 else _POINT_AXES[-len(field) :]
        check_shape(function, "grid", position, (batch, *axes, len(field)))
        points = position.shape[1:-1]
    elif source == "flow":
        check_shape(function, "flow", position, (batch, len(field), *field))
    else:
        check_shape(function, "theta", position, (batch, len(field), len(field) + 1))
        points = field if size is None else spatial_size(function, size, len(field), entries)
    require_pixels(function, "input", field, (batch * entries, *points))
    return points


def require_pixels(function: str, name: str, field: Sequence[int], points: Sequence[int]) -> None:
    if 0 in field and math.prod(points) != 0:
        raise ValueError(
            f"{function}: {name} must have at least one pixel along each spatial axis, "
            f"got {tuple(field)}."
        )


def batch_of(data: Tensor, position: Tensor) -> int:
    """Return the batch that `position` must have. Either tensor's may be 1."""
    is_free = (
        position.ndim > 0
        and data.shape[0] != position.shape[0]
        and 1 in (data.shape[0], position.shape[0])
    )
    return position.shape[0] if is_free else data.shape[0]


def check_tensors(
    function: str, name: str, data: Tensor, position_name: str, position: Tensor
) -> tuple[Tensor, Tensor]:
    """Check the data and its coordinates, and return them as autocast wants them."""
    check_image(function, name, data)
    arguments.check_floating(function, position_name, position)
    arguments.check_device(function, position_name, position, name, data)
    data, position = arguments.autocast_to_widest(data, position)
    if data.is_floating_point():
        arguments.check_dtype_beside(function, position_name, position, name, data)
    return data, position


def read_form(function: str, source: str, data: Tensor, dims: int, options: Sequence[Any]) -> Form:
    mode, padding, align_corners, units = options
    check_choice(function, "mode", mode, MODES)
    check_choice(function, "padding_mode", padding, PADDINGS)
    check_choice(function, "units", units, ("normalized", "pixels"))
    aligned = arguments.as_flag(function, "align_corners", align_corners)
    return Form(
        source, dims, str(mode), padding, aligned, is_channels_last(data), units == "pixels"
    )
