"""SciPy's spline prefilter and Gaussian filter."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.arguments import as_real, check_integer, plain_number
from nthgrad.ndimage._arrays import (
    ArgumentError,
    ArrayJob,
    for_each_axis,
    read_axis,
    read_mode,
    read_order,
)
from nthgrad.sampling._band.form import Band
from nthgrad.sampling._band.function import along_axes
from nthgrad.sampling._gaussian import gaussian
from nthgrad.sampling._prefilter import prefiltered

_MOST_RADIUS = 1 << 16
_BOUNDARIES = {"nearest": "reflect", "reflect": "reflect", "grid-wrap": "grid-wrap"}


def boundary_of(mode: str) -> str:
    """Return the boundary that SciPy's prefilter takes for a mode."""
    return _BOUNDARIES.get(mode, "mirror")


def coefficients(
    data: Tensor,
    axes: Iterable[int],
    spline: str,
    mode: str,
    real: torch.dtype,
    dtype: torch.dtype | None = None,
) -> Tensor:
    modes = [(axis, spline) for axis in axes if data.shape[axis] > 1]
    return prefiltered(data, modes, boundary_of(mode), real, dtype)


def _spline_filter(job: ArrayJob, axes: Iterable[int], order: int, mode: str) -> Any:
    given = axes, read_order(job.function, order), read_mode(job.function, mode), job.real
    return job.run(job.input.shape, lambda data, _, dtype: coefficients(data, *given, dtype), 0.0)


def spline_filter1d(
    input: Any, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror"
) -> Any:
    """Return the coefficients of the spline that passes through the pixels along one axis.

    Args:
        output: The result's dtype, or an array to fill. As in SciPy, it is float64 by default.

    >>> nthgrad.ndimage.spline_filter1d(torch.tensor([0.0, 1.0, 0.0]))
    tensor([-1.0000,  2.0000, -1.0000], dtype=torch.float64)
    """
    job = ArrayJob("spline_filter1d", input, output)
    return _spline_filter(job, [read_axis(job.function, "axis", axis, job.input.ndim)], order, mode)


def spline_filter(
    input: Any, order: int = 3, output: Any = np.float64, mode: str = "mirror"
) -> Any:
    """Do as `spline_filter1d` does, along every axis. `order` is from 2 to 5.

    >>> nthgrad.ndimage.spline_filter(torch.tensor([[0.0, 1.0]]), output=torch.float32).round()
    tensor([[-1.,  2.]])
    """
    job = ArrayJob("spline_filter", input, output)
    return _spline_filter(job, range(job.input.ndim), order, mode)


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Any:
    """Do as `gaussian_filter` does, along one axis.

    >>> nthgrad.ndimage.gaussian_filter1d(torch.arange(9.0), 1.0, order=1)[4].round()
    tensor(1.)
    """
    job = ArrayJob("gaussian_filter1d", input, output)
    return _gaussian_filter(job, [axis], sigma, order, mode, radius, cval, truncate)


def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    """Blur with a Gaussian, or with one of its derivatives.

    `sigma`, `order`, `mode` and `radius` are each one value, or one for each of the `axes`.

    Args:
        sigma: The standard deviation, in pixels. It is a number, and has no derivative.
        order: Of the derivative.
        truncate: The filter ends at so many standard deviations, unless a `radius` is given.

    >>> nthgrad.ndimage.gaussian_filter(torch.tensor([0.0, 1.0, 0.0]), 1.0, mode="constant")
    tensor([0.2420, 0.3989, 0.2420])
    """
    job = ArrayJob("gaussian_filter", input, output)
    axes = range(job.input.ndim) if axes is None else axes
    axes = [axes] if isinstance(plain_number(axes), int) else axes
    return _gaussian_filter(job, axes, sigma, order, mode, radius, cval, truncate)


def _gaussian_filter(
    job: ArrayJob,
    axes: Any,
    sigma: Any,
    order: Any,
    mode: Any,
    radius: Any,
    cval: Any,
    truncate: float,
) -> Any:
    name, shape, truncate = (
        job.function,
        job.input.shape,
        as_real(job.function, "truncate", truncate),
    )
    axes = [read_axis(name, "each of axes", axis, len(shape)) for axis in axes]
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{name}: axes must be distinct, got {axes}.")
    given = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    columns = [for_each_axis(name, label, value, len(axes)) for label, value in given.items()]
    passes = {}
    for axis, width, degree, edge, reach in zip(axes, *columns, strict=True):
        edge = read_mode(name, edge)
        if (width := job.numbers("sigma", as_real(name, "sigma", width))) > 1e-15:
            reach = int(min(2.0**62, truncate * width + 0.5)) if reach is None else reach
            reach = check_integer(name, "the radius", reach, 0, _MOST_RADIUS)
            weights = gaussian(width, check_integer(name, "order", degree, 0), reach)
            edge = f"grid-{edge}" if edge in ("constant", "wrap") else edge
            passes[axis] = Band("correlate", "", edge, weights=weights), shape[axis]

    def compute(data: Tensor, outside: Any, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point or not passes:
            return along_axes(data, passes, dtype, real=job.real, fill=outside, truncates=True)
        for axis, own in passes.items():  # SciPy stores each pass in the result's dtype.
            data = along_axes(data, {axis: own}, dtype, real=job.real, fill=outside, truncates=True)
            outside = outside * sum(own[0].weights)
        return data

    return job.run(shape, compute, cval)
