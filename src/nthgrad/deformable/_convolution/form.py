"""The scalar whose gradients are deformable convolution and all its derivatives:

    T = Σ output[o, p] · weight[o, c, k] · mask[k, p] · S_c(place[k, p] + offset[k, p])

S_c interpolates channel c of `input`, and tap k of the output's pixel p lies at `place` in a plain
convolution. The masked samples, for all c, k and p, are the *columns*.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.calls import Call
from nthgrad._core.family import Family
from nthgrad._core.operands import Declaration, Operand
from nthgrad.sampling._sample import form as sampling


class Form(NamedTuple):
    """Each has a number for each spatial axis, in their order."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


class Sizes(NamedTuple):
    batch: int
    channels: int
    filters: int
    filter_channels: int  # That one filter reads.
    groups: int  # Of channels that share their offsets.
    field: tuple[int, ...]
    points: tuple[int, ...]

    @staticmethod
    def read(form: Form, lengths: tuple[int, ...]) -> "Sizes":
        batch, channels, filters, filter_channels, groups, *rest = lengths
        field, points = (*rest[: len(form.kernel)],), (*rest[len(form.kernel) :],)
        return Sizes(batch, channels, filters, filter_channels, groups, field, points)


def _declare(form: Form) -> Declaration:
    taps, data = math.prod(form.kernel), ("input", "output")
    operands = {
        "offset": Operand("point", ("batch", "groups", taps, len(form.kernel), "points")),
        "mask": Operand("linear", ("batch", "groups", taps, "points")),
        "input": Operand("linear", ("batch", "channels", "field"), data),
        "weight": Operand("linear", ("filters", "filter_channels", *form.kernel)),
        "output": Operand("linear", ("batch", "filters", "points"), data),
    }
    return Declaration(operands, stacks=("batch",), splits=("batch",))


convolve = Family("deform_conv", Form, Sizes, _declare)


def places(form: Form, points: tuple[int, ...], device: torch.device, real: torch.dtype) -> Tensor:
    """Return the taps' places before they move, as (pixels, taps, D), with x first."""
    dims, along = len(form.kernel), []
    for axis, (count, *options) in enumerate(zip(points, *form, strict=True)):
        taps, stride, padding, dilation = options
        pixels, steps = (torch.arange(n, device=device) for n in (count, taps))
        shape = [1] * (2 * dims)
        shape[axis], shape[dims + axis] = count, taps
        found = (pixels[:, None] * stride - padding + steps * dilation).to(real)
        along.append(found.view(shape).expand(*points, *form.kernel))
    return torch.stack(along[::-1], -1).view(-1, math.prod(form.kernel), dims)


def as_points(offset: Tensor) -> Tensor:
    """From (N, G, taps, D, pixels) to (N · G, pixels, taps, D), with x first."""
    return offset.flatten(0, 1).flip(2).permute(0, 3, 1, 2)


def sampler_call(
    call: Call[Form, Sizes], position: Tensor, wanted: tuple[str, ...]
) -> Call[sampling.Form, sampling.Sizes]:
    """Each group of channels is an image to the sampler, whose results are channels-last."""
    (images, points, dims), sizes = position.shape, call.sizes
    channels = sizes.channels // sizes.groups
    form = sampling.Form("grid", dims, "bilinear", "zeros", False, channels > 1, True)
    lengths = sampling.Sizes(images, channels, sizes.field, (points,))
    return Call(form, lengths, wanted, call.backend)


def as_columns(samples: Tensor, call: Call[Form, Sizes]) -> Tensor:
    """From (N · G, pixels · taps, C / G) to (N, filter groups, pixels, taps · their channels)."""
    sizes, taps = call.sizes, math.prod(call.form.kernel)
    by_pixel = torch.unflatten(samples, 0, (-1, sizes.groups)).movedim(1, 2).flatten(2)
    by_filter = torch.unflatten(by_pixel, 2, (-1, sizes.filter_channels)).movedim(2, 1)
    return torch.unflatten(by_filter, 2, (-1, taps)).flatten(3)


def from_columns(columns: Tensor, call: Call[Form, Sizes]) -> Tensor:
    """The inverse of `as_columns`."""
    by_filter = torch.unflatten(columns, 3, (-1, call.sizes.filter_channels)).flatten(2, 3)
    by_pixel = by_filter.movedim(1, 2).flatten(2)
    return torch.unflatten(by_pixel, 2, (call.sizes.groups, -1)).movedim(2, 1).flatten(0, 1)


def as_matrices(weight: Tensor, sizes: Sizes) -> Tensor:
    """Return (groups of filters, filters, taps · their channels)."""
    groups = sizes.channels // sizes.filter_channels
    return torch.unflatten(weight.movedim(1, -1).flatten(1), 0, (groups, -1))
