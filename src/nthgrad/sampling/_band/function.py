"""Resampling a tensor axis by axis."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from nthgrad._core import arguments, backends
from nthgrad._core.calls import Call
from nthgrad._stencils.modes import ALL_MODES
from nthgrad.sampling._band.form import Form, Sizes, band

Passes = Mapping[int, tuple[Form, int]]  # By axis: the matrix, and the axis's new length.


def as_working(tensor: Tensor) -> Tensor:
    """Integers and half precision are resampled in float32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def along_axes(data: Tensor, passes: Passes) -> Tensor:
    """Axes that shrink go first, so that the others have less to do."""
    lengths = {axis: arguments.concrete(data.shape[axis]) for axis in passes}
    growth = [(passes[axis][1] / max(1, length), -axis) for axis, length in lengths.items()]
    for axis in (-place for _, place in sorted(growth)):
        (form, target), before, after = passes[axis], data.shape[:axis], data.shape[axis + 1 :]
        sizes = Sizes(math.prod(before), lengths[axis], target, math.prod(after))
        rows = data.reshape(sizes.outer, sizes.source, sizes.inner)
        call = Call(form, sizes, ("output",), backends.choice.name)
        data = band(call, {"input": rows})[0].view(*before, target, *after)
    return data


def needs_prefilter(mode: str) -> bool:
    """The other modes pass through their pixels as they are."""
    return mode.startswith("bspline") and ALL_MODES[mode].degree > 1


def prefiltered(data: Tensor, axes: range | list[int], mode: str, boundary: str) -> Tensor:
    if not needs_prefilter(mode):
        return data
    form = Form("prefilter", mode, boundary)
    return along_axes(data, {axis: (form, arguments.concrete(data.shape[axis])) for axis in axes})
