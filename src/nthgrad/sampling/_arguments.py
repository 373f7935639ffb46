"""The checks and casts that the sampling operators share."""

import math
from collections.abc import Sequence

from torch import Tensor

from nthgrad._core import arguments, backends
from nthgrad._core.family import Call
from nthgrad._core.memory import is_channels_last
from nthgrad.sampling._form import Form
from nthgrad.sampling._stencil import MODES, PADDINGS


def check_tensors(
    function: str, name: str, data: Tensor, position_name: str, position: Tensor
) -> tuple[Tensor, Tensor]:
    """Check the data and its coordinates, and return them as autocast wants them."""
    arguments.check_floating(function, name, data)
    arguments.check_floating(function, position_name, position)
    arguments.check_device(function, position_name, position, name, data)
    if not 3 <= data.ndim <= 5:
        raise ValueError(
            f"{function}: {name} must have shape (N, C, W), (N, C, H, W) or (N, C, D, H, W), "
            f"got {tuple(data.shape)}."
        )
    data, position = arguments.autocast_to_widest(data, position)
    arguments.check_dtype_beside(function, position_name, position, name, data)
    return data, position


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


def make_call(
    function: str,
    source: str,
    data: Tensor,
    field: Sequence[int],
    points: Sequence[int],
    wanted: tuple[str, ...],
    options: tuple[str, str, bool | None],
) -> Call[Form]:
    """Check the options, and describe a call whose outputs are laid out like `data`."""
    mode, padding, align_corners = options
    arguments.check_choice(function, "mode", mode, MODES)
    arguments.check_choice(function, "padding_mode", padding, PADDINGS)
    aligned = arguments.as_flag(function, "align_corners", align_corners)
    batch, channels, *_ = data.shape  # Quicker than a slice.
    if 0 in field and batch * math.prod(points) != 0:
        name = "size" if wanted == ("field",) else "input"
        raise ValueError(
            f"{function}: {name} must have at least one pixel along each spatial axis, "
            f"got {tuple(field)}."
        )
    channels_last = is_channels_last(data)
    form = Form(source, len(field), mode, padding, aligned, channels_last)
    return Call(form, (batch, channels, *field, *points), wanted, backends.choice.name)
