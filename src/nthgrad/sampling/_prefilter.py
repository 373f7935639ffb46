"""The coefficients of the B-spline that passes through an image's pixels."""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from nthgrad._core import arguments
from nthgrad._core.private import internals
from nthgrad._stencils.modes import ALL_MODES
from nthgrad.sampling._band.cpu.recursive import poles, reach_of
from nthgrad.sampling._band.form import Band
from nthgrad.sampling._band.function import along_axes


def needs_prefilter(mode: str) -> bool:
    """The other modes pass through their pixels as they are."""
    return mode.startswith("bspline") and ALL_MODES[mode].degree > 1


@functools.cache
def _inverse_filter(mode: str, real: torch.dtype) -> tuple[float, ...]:
    """Invert the spline's values at the pixels as a filter. Rounding hides all but its middle."""
    spline = ALL_MODES[mode]
    reach = reach_of(poles(mode)[0], real)
    size, values = 4 * reach + 1, spline.at_pixels()
    matrix = sum(w * np.eye(size, k=tap - spline.centre) for tap, w in enumerate(values))
    half = np.linalg.solve(matrix, np.eye(size)[2 * reach])[2 * reach : 3 * reach + 1].tolist()
    return *half[:0:-1], *half


@internals.constant_when_compiled
def inverse_filter(mode: str, real: torch.dtype) -> tuple[float, ...]:
    return _inverse_filter(mode, real)


def prefiltered(
    data: Tensor,
    modes: Iterable[tuple[int, str]],
    boundary: str,
    real: torch.dtype,
    dtype: torch.dtype | None = None,
    margin: int = 0,
) -> Tensor:
    """Take the pixels as continued by the boundary, along some axes, each with its mode.

    The result has a `margin` of further coefficients at both ends, and by default the dtype `real`.
    """
    passes = {
        axis: (
            Band("correlate", mode, boundary, -margin, weights=inverse_filter(mode, real)),
            data.shape[axis] + 2 * margin,
        )
        for axis, mode in modes
        if needs_prefilter(mode)
    }
    return along_axes(data, passes, dtype or real, real=real) if passes or dtype else data


def for_padded_coefficients(data: Tensor, axis: int, mode: str, boundary: str) -> Tensor:
    """Take the coefficients as continued by the boundary, as the samplers do.

    That differs from continuing the pixels only near the ends, where a short axis serves.
    """
    length, reach = arguments.concrete(data.shape[axis]), len(inverse_filter(mode, data.dtype)) // 2
    band = Band("inverse", mode, boundary)
    if length <= 4 * reach:
        return along_axes(data, {axis: (band, length)})
    result = prefiltered(data, [(axis, mode)], boundary, data.dtype)
    for start, part in (0, 0), (length - 2 * reach, reach):
        end = along_axes(data.narrow(axis, start, 2 * reach), {axis: (band, 2 * reach)})
        result.narrow(axis, start + part, reach).copy_(end.narrow(axis, part, reach))
    return result
