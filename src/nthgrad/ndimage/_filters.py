"""SciPy's spline prefilter and Gaussian filter."""

import math
from typing import Any

import numpy as np
import torch
from numpy.polynomial.hermite_e import HermiteE
from torch import Tensor

from nthgrad._core.arguments import as_real, check_integer
from nthgrad.ndimage._arrays import (
    ArgumentError,
    Job,
    for_each_axis,
    read_axis,
    read_mode,
    read_order,
)
from nthgrad.sampling import _outside
from nthgrad.sampling._band import formulas
from nthgrad.sampling._band.form import Form
from nthgrad.sampling._band.function import Passes, along_axes, prefiltered

_MOST_RADIUS = 1 << 16


def coefficients(data: Tensor, axes: range | list[int], spline: str, mode: str) -> Tensor:
    boundary = {"nearest": "reflect", "reflect": "reflect", "grid-wrap": "grid-wrap"}.get(
        mode, "mirror"
    )
    return prefiltered(data, [axis for axis in axes if data.shape[axis] > 1], spline, boundary)


def with_outside(data: Tensor, passes: Passes, outside: Tensor) -> Tensor:
    """Run the passes, and give `outside` the weight of the taps that they leave out."""
    result, inside = along_axes(data, passes), None
    for axis, (form, length) in passes.items():
        if "constant" in form.boundary:
            totals = formulas.taps(form, data.shape[axis], length).weights.sum(1)
            if not np.allclose(totals, 1, 0, 1e-14):
                factor = data.new_tensor(totals).view(-1, *[1] * (data.ndim - axis - 1))
                inside = factor if inside is None else inside * factor
    return result if inside is None else _outside.blended(result, inside, outside)


def spline_filter1d(
    input: Any, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror"
) -> Any:
    """Return the coefficients of the spline that passes through the pixels along one axis.

    Args:
        output: The result's dtype, or an array to fill. As in SciPy, it is float64 by default.

    >>> nthgrad.ndimage.spline_filter1d(torch.tensor([0.0, 1.0, 0.0]))
    tensor([-1.0000,  2.0000, -1.0000], dtype=torch.float64)
    """
    job = Job("spline_filter1d", input, output)
    spline, mode = read_order(job.function, order), read_mode(job.function, mode)
    axes = [read_axis(job.function, "axis", axis, job.input.ndim)]
    return job.run(job.input.shape, lambda data, _: coefficients(data, axes, spline, mode), 0.0)


def spline_filter(
    input: Any, order: int = 3, output: Any = np.float64, mode: str = "mirror"
) -> Any:
    """Do as `spline_filter1d` does, along every axis. `order` is from 2 to 5.

    >>> nthgrad.ndimage.spline_filter(torch.ones(1, 2), output=torch.float32)
    tensor([[1., 1.]])
    """
    job = Job("spline_filter", input, output)
    spline, mode = read_order(job.function, order), read_mode(job.function, mode)
    axes = range(job.input.ndim)
    return job.run(job.input.shape, lambda data, _: coefficients(data, axes, spline, mode), 0.0)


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
    job = Job(name := "gaussian_filter", input, output)
    count = job.input.ndim
    axes = range(count) if axes is None else axes if np.iterable(axes) else [axes]
    if len(set(axes := [read_axis(name, "each of axes", axis, count) for axis in axes])) < len(
        axes
    ):
        raise ArgumentError(f"{name}: axes must be distinct, got {axes}.")
    given = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    columns = [for_each_axis(name, label, value, len(axes)) for label, value in given.items()]
    forms = {}
    for axis, width, degree, edge, reach in zip(axes, *columns, strict=True):
        edge = read_mode(name, edge)
        if (width := as_real(name, "sigma", width)) > 1e-15:
            reach = int(min(truncate * width + 0.5, 2.0**62)) if reach is None else reach
            weights = _gaussian(width, check_integer(name, "order", degree, 0), reach)
            edge = f"grid-{edge}" if edge in ("constant", "wrap") else edge
            forms[axis] = Form("correlate", "", edge, weights=weights)

    def compute(data: Tensor, outside: Tensor) -> Tensor:
        for axis, form in forms.items():
            length = data.shape[axis]
            data = along_axes(data, {axis: (form, length)})
            if form.boundary == "grid-constant":
                weights = formulas.taps(form, length, length).weights
                lost = data.new_tensor((form.weights - weights).sum(1))
                lost = lost.view(-1, *[1] * (count - axis - 1))
                data = data + torch.where(lost == 0, 0, outside) * lost
            data = data.trunc() if job.is_whole else data  # As SciPy stores each pass.
        return data

    return job.run(job.input.shape, compute, cval)


def _gaussian(sigma: float, order: int, radius: int) -> tuple[float, ...]:
    """Return a correlation's weights. The nth derivative has the factor Heₙ(x / σ) / σⁿ."""
    radius = check_integer("gaussian_filter", "the radius", radius, 0, _MOST_RADIUS)
    x = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-x * x / 2)
    return (*(bell / bell.sum() * HermiteE.basis(order)(x) / math.pow(sigma, order)).tolist(),)
