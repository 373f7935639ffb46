"""Deformable convolution from its definition: each pixel counts by a tent around each tap."""

import itertools
import math

import torch

import nthgrad


def tent(distance):
    """At a corner, the slope is the one to the right."""
    rising = (distance >= -1) & (distance < 0)
    return (1 + distance) * rising + (1 - distance) * ((distance >= 0) & (distance < 1))


def reference(input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None):
    dims, kernel, points = input.ndim - 2, weight.shape[2:], offset.shape[2:]
    options = [[o] * dims if isinstance(o, int) else o for o in (stride, padding, dilation)]
    offset = offset.flatten(2).unflatten(1, (-1, math.prod(kernel), dims))
    taps, outputs, pixels = (
        torch.tensor([*itertools.product(*map(range, lengths))]).T
        for lengths in (kernel, points, input.shape[2:])
    )
    shares = 1 if mask is None else mask.flatten(2).unflatten(1, offset.shape[1:3])[..., None]
    for axis, (step, margin, gap) in enumerate(zip(*options, strict=True)):
        position = outputs[axis] * step - margin + taps[axis, :, None] * gap + offset[:, :, :, axis]
        shares = shares * tent(position[..., None] - pixels[axis])
    images = input.flatten(2).unflatten(1, (offset.shape[1], -1))
    columns = torch.einsum("ngkps,ngcs->ngckp", shares, images).flatten(1, 2)
    columns = columns.unflatten(1, (-1, weight.shape[1]))
    filters = weight.flatten(2).unflatten(0, (columns.shape[1], -1))
    output = torch.einsum("gock,ngckp->ngop", filters, columns).flatten(1, 2)
    return (output if bias is None else output + bias[:, None]).unflatten(2, points)


def case(size=(3, 4), kernel=(2, 2), batch=2, channels=4, filters=2, groups=1, shifts=1, **options):
    """`shifts` is the number of offset groups."""
    dims, generator = len(size), torch.Generator().manual_seed(len(size))

    def normal(*shape):
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    input, weight = normal(batch, channels, *size), normal(filters, channels // groups, *kernel) / 4
    plain = torch.conv2d if dims == 2 else torch.conv3d
    points, taps = plain(input, weight, groups=groups, **options).shape[2:], math.prod(kernel)
    # Eighths, and never whole, so that no dtype rounds one into another cell.
    offset = ((normal(batch, shifts * taps * dims, *points) * 4).floor() + 0.5) / 4
    tensors = [input, offset, weight, normal(filters), normal(batch, shifts * taps, *points)]

    def bind(function):
        return lambda x, o, w, b, m: function(x, o, w, b, mask=m, **options)

    return bind(getattr(nthgrad, f"deform_conv{dims}d")), bind(reference), tensors
