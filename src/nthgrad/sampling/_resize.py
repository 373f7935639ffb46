"""Changing an image's size, axis by axis."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from nthgrad._core import arguments
from nthgrad._core.memory import is_channels_last, require_room
from nthgrad._stencils.modes import MODES
from nthgrad.sampling import _labels
from nthgrad.sampling._band import formulas
from nthgrad.sampling._band.form import Form
from nthgrad.sampling._band.function import (
    Passes,
    along_axes,
    as_working,
    needs_prefilter,
    prefiltered,
)
from nthgrad.sampling._extras import check_image
from nthgrad.sampling._sample.form import unravel

_NAME = "resize"
_SYNONYMS = {"linear": "bilinear", "trilinear": "bilinear", "nearest-exact": "nearest"}


def resize(
    input: Tensor,
    size: int | Sequence[int],
    mode: str = "bilinear",
    align_corners: bool | None = None,
    antialias: bool = False,
    *,
    prefilter: bool = False,
    labels: bool = False,
) -> Tensor:
    """Resize an image or a volume, as `torch.nn.functional.interpolate` does, but in any mode.

    Differentiable to any order. Beyond its edges, the input repeats its outermost pixels.

    Args:
        input: Shape `(N, C, *size)`, with one to three spatial axes. Integers give float32, except
            with "nearest" or `labels`.
        size: The result's spatial lengths, or one length for all.
        mode: As in `grid_sample`. "nearest" is PyTorch's "nearest-exact", and takes the higher
            index at a tie. PyTorch's other names for these modes are accepted.
        align_corners: Whether the outermost pixels' centres stay in place, not their outer edges.
        antialias: Whether to average over all the pixels that become one. With it, "bicubic" has
            Pillow's curve, as in PyTorch.
        prefilter: As in `grid_sample`.
        labels: As in `grid_sample`.

    >>> nthgrad.resize(torch.tensor([[[0.0, 4.0]]]), 4)
    tensor([[[0., 1., 3., 4.]]])
    """
    if has_torch_function_unary(input):
        given = input, size, mode, align_corners, antialias
        return handle_torch_function(resize, (input,), *given, prefilter=prefilter, labels=labels)
    check_image(_NAME, "input", input)
    arguments.check_choice(_NAME, "mode", mode, [*MODES, *_SYNONYMS])
    flags = {"align_corners": align_corners, "antialias": antialias, "prefilter": prefilter}
    aligned, antialias, prefilter = (arguments.as_flag(_NAME, *flag) for flag in flags.items())
    lengths = read_size(_NAME, size, input)
    mode, axes = _SYNONYMS.get(mode, mode), range(2, input.ndim)
    if labels := arguments.as_flag(_NAME, "labels", labels):
        _labels.check(_NAME, input, prefilter, 0)
    if mode == "nearest" and not antialias:
        return _nearest(input, lengths, aligned)
    passes = {
        axis: (
            _form(arguments.concrete(input.shape[axis]), length, mode, aligned, antialias),
            length,
        )
        for axis, length in zip(axes, lengths, strict=True)
        if length != input.shape[axis] or needs_prefilter(mode) or labels
    }
    if labels:
        return _elect(input, passes)
    data = prefiltered(as_working(input), axes, mode, "border") if prefilter else as_working(input)
    data = along_axes(data, passes) if passes else data.clone()
    data = data.to(input.dtype) if input.is_floating_point() else data
    return data.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last(input) else data


def read_size(function: str, size: int | Sequence[int], input: Tensor) -> tuple[int, ...]:
    dims = input.ndim - 2
    lengths = arguments.as_lengths(
        function, "size", [size] * dims if isinstance(size, int) else size
    )
    if len(lengths) != dims:
        raise ValueError(f"{function}: size must have {dims} lengths, got {lengths}.")
    if 0 in input.shape[2:]:
        raise ValueError(
            f"{function}: input must have at least one pixel along each spatial axis, "
            f"got {tuple(input.shape[2:])}."
        )
    require_room(function, (*input.shape[:2], *lengths), input)
    return lengths


def _form(source: int, target: int, mode: str, aligned: bool, antialias: bool) -> Form:
    scale = (source - 1) / (target - 1) if aligned and target > 1 else 0.0
    scale = scale if aligned else source / max(target, 1)
    # With `antialias`, PyTorch takes only the scale from `align_corners`.
    half = 0.0 if aligned and not antialias else 0.5
    return Form("antialias" if antialias else "interpolate", mode, "border", half, scale, -half)


def _nearest(input: Tensor, lengths: Sequence[int], aligned: bool) -> Tensor:
    """In integers, so that no rounding decides a tie."""
    indices = []
    for axis, (source, target) in enumerate(zip(input.shape[2:], lengths, strict=True)):
        steps, span = 2 * torch.arange(target, device=input.device), max(target - aligned, 1)
        index = (steps * (source - 1) + span if aligned else (steps + 1) * source) // (2 * span)
        indices.append(index.clamp(max=source - 1).view(-1, *[1] * (len(lengths) - axis - 1)))
    everywhere: Any = (..., *indices)
    return input[everywhere]


def _elect(labels: Tensor, passes: Passes) -> Tensor:
    lengths = [length for _, length in passes.values()]
    found = (formulas.taps(form, labels.shape[axis], n) for axis, (form, n) in passes.items())
    tables = [
        (
            torch.tensor(indices, device=labels.device).T.contiguous(),
            torch.tensor(weights).T.contiguous().float().to(labels.device),
        )
        for indices, weights in found
    ][::-1]

    def taps_at(numbers: Tensor) -> list[_labels.AxisTaps]:
        places = unravel(numbers, [numbers.new_tensor(length) for length in reversed(lengths)])
        rows = [
            [each.gather(1, at.expand(len(each), -1))[:, None] for each in table]
            for table, (at, _) in zip(tables, places, strict=True)
        ]
        return [(indices, indices >= 0, weights) for indices, weights in rows]

    return _labels.elect(labels, lengths, math.prod(len(w) for _, w in tables), taps_at, 0)
