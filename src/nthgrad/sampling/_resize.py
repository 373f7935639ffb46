"""Changing an image's size, axis by axis."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from nthgrad._core import arguments, arrays
from nthgrad._core.memory import laid_out, nesting, require_room
from nthgrad._stencils.modes import MODES
from nthgrad._stencils.rounding import limits, working_for
from nthgrad.sampling._band import formulas, tables
from nthgrad.sampling._band.form import Band
from nthgrad.sampling._band.function import Passes, along_axes
from nthgrad.sampling._extras import INTEGERS, check_image
from nthgrad.sampling._lookup import portable
from nthgrad.sampling._lookup.function import check_labels, warp
from nthgrad.sampling._lookup.query import Query
from nthgrad.sampling._prefilter import needs_prefilter, prefiltered
from nthgrad.sampling._sample.form import unravel

_NAME = "resize"
_SYNONYMS = {"linear": "bilinear", "trilinear": "bilinear", "nearest-exact": "nearest"}
_MODES = *MODES, "area", *_SYNONYMS
_MARGIN = 3  # Of coefficients. No spline reads further beyond an edge.
_SLAB_ELEMENTS = 1 << 19  # Of all classes, for `argmax`.


def resize(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    mode: str = "bilinear",
    align_corners: bool | None = None,
    antialias: bool = False,
    *,
    scale_factor: float | Sequence[float] | None = None,
    dtype: torch.dtype | None = None,
    prefilter: bool = False,
    labels: bool = False,
    argmax: bool = False,
) -> Tensor:
    """Resize an image or a volume, as `torch.nn.functional.interpolate` does, but in any mode.

    Differentiable to any order. Beyond its edges, the input repeats its outermost pixels.

    Args:
        input: Shape `(N, C, *size)`, with one to three spatial axes. An array gives an array.
        size: The result's spatial lengths, or one length for all.
        mode: As in `grid_sample`, or "area". "nearest" is PyTorch's "nearest-exact", and takes the
            higher index at a tie. PyTorch's other names for these modes are accepted.
        align_corners: Whether the outermost pixels' centres stay in place, not their outer edges.
        antialias: Whether to average over all the pixels that become one. With it, "bicubic" has
            Pillow's curve, as in PyTorch.
        scale_factor: In place of `size`: one factor for the lengths, or one for each.
        dtype: Of the result. For integers it is rounded, and kept within their range. By default
            integers give float32, except with "nearest" or `labels`.
        prefilter: As in `grid_sample`.
        labels: As in `grid_sample`.
        argmax: Whether to return only the number of the largest channel, as `(N, 1, *size)`. The
            channels are never held whole at the new size. `dtype` is then int64 by default.

    >>> nthgrad.resize(torch.tensor([[[0.0, 4.0]]]), 4)
    tensor([[[0., 1., 3., 4.]]])
    """
    if has_torch_function_unary(input):
        given = input, size, mode, align_corners, antialias
        options: dict[str, Any] = {"scale_factor": scale_factor, "dtype": dtype, "argmax": argmax}
        options |= {"prefilter": prefilter, "labels": labels}
        return handle_torch_function(resize, (input,), *given, **options)
    data = input if isinstance(input, Tensor) else arrays.as_tensor(_NAME, "input", input)
    check_image(_NAME, "input", data)
    arguments.check_choice(_NAME, "mode", mode, _MODES)
    aligned = arguments.as_flag(_NAME, "align_corners", align_corners)
    antialias = arguments.as_flag(_NAME, "antialias", antialias)
    prefilter = arguments.as_flag(_NAME, "prefilter", prefilter)
    labels = arguments.as_flag(_NAME, "labels", labels)
    argmax = arguments.as_flag(_NAME, "argmax", argmax)
    mode = _SYNONYMS.get(mode, mode)
    if mode == "area" and aligned:
        raise ValueError(f"{_NAME}: align_corners must be False with mode 'area', got True.")
    if labels:
        check_labels(_NAME, data, prefilter, 0)
    picks = mode == "nearest" and not antialias
    dtype = _read_dtype(dtype, data, argmax, labels, picks)
    lengths, factors = read_lengths(size, scale_factor, data, mode, antialias)
    margin = _MARGIN * (prefilter and needs_prefilter(mode) and not antialias)
    passes = {
        axis: (_band(mode, aligned, antialias, factor, margin), length)
        for axis, (length, factor) in enumerate(zip(lengths, factors, strict=True), 2)
    }
    require_room(_NAME, (data.shape[0], 1 if argmax else data.shape[1], *lengths), data)
    if labels and not picks and data.dtype != torch.bool:  # Of two labels, the mean decides.
        return arrays.like(_elect(data, passes), input)  # type: ignore[no-any-return]
    real = working_for(data.dtype, dtype if not argmax else data.dtype)
    real = (
        real
        if picks or torch.float64 in (data.dtype, dtype) or dtype in INTEGERS
        else torch.float32
    )
    if prefilter:
        data = prefiltered(data, [(axis, mode) for axis in passes], "nearest", real, None, margin)
    found = (
        _largest(data, passes, dtype, real)
        if argmax
        else along_axes(data, passes, dtype, real=real)
    )
    return arrays.like(found, input)  # type: ignore[no-any-return]


def _read_dtype(dtype: Any, data: Tensor, argmax: bool, labels: bool, picks: bool) -> torch.dtype:
    if labels and (argmax or dtype not in (None, data.dtype)):
        raise ValueError(f"{_NAME}: labels=True keeps its labels, so it takes no argmax or dtype.")
    if dtype is None:
        is_kept = labels or picks or data.is_floating_point()
        dtype = torch.int64 if argmax else data.dtype if is_kept else torch.float32
    if dtype not in INTEGERS and (argmax or dtype not in arguments.FLOAT_DTYPES):
        kinds = "an integer" if argmax else "an integer or floating-point"
        raise TypeError(f"{_NAME}: dtype must be {kinds} dtype of PyTorch, got {dtype!r}.")
    if argmax and not 0 < data.shape[1] <= (most := limits(dtype)[1] + 1):
        raise ValueError(
            f"{_NAME}: input must have 1 to {most} channels for an argmax in {dtype}, "
            f"got {data.shape[1]}."
        )
    return dtype  # type: ignore[no-any-return]


def read_lengths(
    size: Any, factor: Any, data: Tensor, mode: str, antialias: bool = False
) -> tuple[Sequence[int], list[Any]]:
    """Return each axis's new length, and its factor if that is not the ratio of the lengths."""
    dims = data.ndim - 2
    if (size is None) == (factor is None):
        got = "neither" if size is None else "both"
        raise TypeError(f"{_NAME}: expected one of size and scale_factor, got {got}.")
    if factor is None:
        return read_size(_NAME, size, data), [None] * dims
    factors = arrays.as_numbers(_NAME, "scale_factor", factor)
    factors = factors if isinstance(factors, list) else [factors] * dims
    if len(factors) != dims or not all(
        type(f) in (int, float) and 0 < f < math.inf for f in factors
    ):
        raise ValueError(
            f"{_NAME}: scale_factor must be 1 or {dims} positive numbers, got {factor}."
        )
    lengths = [math.floor(n * f) for n, f in zip(data.shape[2:], factors, strict=True)]
    if _SYNONYMS.get(mode, mode) == "bilinear" and not antialias:  # As in PyTorch.
        triples = zip(factors, lengths, data.shape[2:], strict=True)
        factors = [None if new == old else own for own, new, old in triples]
    return read_size(_NAME, lengths, data), [None] * dims if mode == "area" else factors


def read_size(function: str, size: Any, input: Tensor) -> tuple[int, ...]:
    dims, size = input.ndim - 2, arguments.plain_number(size)
    is_one = isinstance(size, int | torch.SymInt)
    lengths = arguments.as_lengths(function, "size", [size] * dims if is_one else size)
    if len(lengths) != dims:
        raise ValueError(f"{function}: size must have {dims} lengths, got {lengths}.")
    if 0 in input.shape[2:]:
        raise ValueError(
            f"{function}: input must have at least one pixel along each spatial axis, "
            f"got {tuple(input.shape[2:])}."
        )
    return lengths


def _band(mode: str, aligned: bool, antialias: bool, factor: float | None, margin: int) -> Band:
    if mode == "area":
        return Band("area", "", "nearest", fit="edges")
    # With `antialias`, PyTorch takes only the scale from `align_corners`.
    half = 0.0 if aligned and not antialias else 0.5
    fit = "centres" if aligned else "" if factor else "edges"
    kind, mode = (
        "antialias" if antialias else "interpolate",
        "half-up" if mode == "nearest" else mode,
    )
    return Band(kind, mode, "nearest", half, 1 / (factor or 1), -half, (), fit, margin)


def _largest(data: Tensor, passes: Passes, dtype: torch.dtype, real: torch.dtype) -> Tensor:
    """Take a few channels at a time, and keep the best so far."""
    lengths = [length for _, length in passes.values()]
    step = max(1, _SLAB_ELEMENTS // max(1, data.shape[0] * math.prod(lengths)))
    best = numbers = None
    for start in range(0, data.shape[1], step):
        found = along_axes(data.detach()[:, start : start + step], passes, real, real=real)
        for number, channel in enumerate(found.split(1, 1), start):
            if best is None or numbers is None:
                best, numbers = channel.clone(), torch.zeros_like(channel)
            else:  # The numbers only rise. NaN counts as largest, as in `torch.argmax`.
                is_better = ~(channel <= best) & (best == best)
                numbers, best = numbers.maximum(is_better * float(number)), best.maximum(channel)
    assert numbers is not None
    return numbers.to(dtype)


def _elect(labels: Tensor, passes: Passes) -> Tensor:
    lengths = [length for _, length in passes.values()]
    sources = [arguments.concrete(labels.shape[axis]) for axis in passes]
    if 0 in (*labels.shape, *lengths):
        return labels.new_empty(*labels.shape[:2], *lengths)
    found = [
        formulas.matrix_of(b, m, n) for (b, n), m in zip(passes.values(), sources, strict=True)
    ]
    if (band := passes[2][0]).kind == "interpolate":
        rows = [[0.0] * (len(lengths) + 1) for _ in lengths]
        for axis, (row, m) in enumerate(zip(rows, found, strict=True)):
            row[axis], row[-1] = (m.scale, m.before * m.scale + m.after) if m else (1.0, 0.0)
        query = Query("affine", (band.mode,) * len(lengths), "border", True, labels=True)
        return warp(query, labels, rows, lengths, labels.dtype, torch.float32)
    matrices = [
        m or formulas.correlation((1.0,), "nearest", n, n)
        for m, n in zip(found, lengths, strict=True)
    ]
    taps = [tables.taps(matrix, labels.device, torch.float32) for matrix in reversed(matrices)]

    def taps_at(numbers: Tensor) -> "list[portable.AxisTaps]":
        places = unravel(numbers, [numbers.new_tensor(length) for length in reversed(lengths)])
        rows = [
            [each[:, None, at] for each in own] for own, (at, _) in zip(taps, places, strict=True)
        ]
        return [(indices, indices >= 0, weights) for indices, weights in rows]

    result = portable.elect(labels, lengths, math.prod(m.taps for m in matrices), taps_at, 0)
    return laid_out(result, nesting(labels))
