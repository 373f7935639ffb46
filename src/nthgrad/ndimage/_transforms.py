"""SciPy's geometric transforms."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import as_flag, as_lengths
from nthgrad._core.private import transforms
from nthgrad.ndimage._arrays import (
    ArgumentError,
    Job,
    as_tensor,
    for_each_axis,
    needs_derivative,
    read_axis,
)
from nthgrad.ndimage._splines import Spline, Step

_MOST_AXES = 3


def _require_axes(job: Job, count: int) -> None:
    if not 1 <= count <= _MOST_AXES:
        raise ArgumentError(
            f"{job.function}: input must have 1 to {_MOST_AXES} axes to interpolate, got {count}."
        )


def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """Interpolate `input` at some points. Differentiable in it, in `coordinates` and in `cval`.

    Args:
        input: An array or a tensor with one to three axes.
        coordinates: Shape `(input.ndim, *out)`.
        output: The result's dtype, or an array to fill. None takes the input's dtype.
        order: The spline's degree, from 0 to 5.
        mode: What lies outside: "constant", "grid-constant", "nearest", "mirror", "reflect" or
            its other name "grid-mirror", "wrap" or "grid-wrap".
        cval: The value outside, in the first two modes.
        prefilter: Whether the spline passes through the pixels. If not, they are its coefficients.

    >>> nthgrad.ndimage.map_coordinates(torch.tensor([0.0, 4.0]), torch.tensor([[0.25]]), order=1)
    tensor([1.])
    """
    job = Job("map_coordinates", input, output)
    spline, count = Spline.read(job, order, mode, prefilter), job.input.ndim
    points = as_tensor(job.function, "coordinates", coordinates).to(job.input.device)
    if points.ndim < 2 or len(points) != count:
        raise ArgumentError(
            f"{job.function}: coordinates must have shape ({count}, ...), got {(*points.shape,)}."
        )
    _require_axes(job, count)
    shape, points = (
        points.shape[1:],
        points.flatten(1).to(torch.promote_types(points.dtype, job.real)),
    )
    return job.run(
        shape, lambda x, outside: spline.at_points(x[None], points, outside).view(shape), cval
    )


def affine_transform(
    input: Any,
    matrix: Any,
    offset: Any = 0.0,
    output_shape: Any = None,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """Give the result's pixel `o` the value of `input` at `matrix @ o + offset`.

    Differentiable in `matrix` and `offset` too. Other arguments are as in `map_coordinates`. The
    matrix may mix up to three axes, and must then leave any others as they are.

    Args:
        matrix: With n axes: `(n, n)`, its diagonal `(n,)`, or `(n, n + 1)` or `(n + 1, n + 1)` with
            the offset as its last column. `(n, m)` cuts a slice of m < n axes.

    >>> nthgrad.ndimage.affine_transform(torch.tensor([0.0, 4.0]), [0.5], order=1)
    tensor([0., 2.])
    """
    job = Job("affine_transform", input, output)
    spline, n = Spline.read(job, order, mode, prefilter), job.input.ndim
    shape = job.shape(job.input.shape) if output_shape is None else output_shape
    shape, whole = as_lengths(job.function, "output_shape", shape), job.numbers("matrix", matrix)
    missing = n - len(shape) if n > len(shape) and whole.shape == (n, len(shape)) else 0
    if missing:
        whole = torch.cat([whole, whole.new_zeros(n, missing)], 1)
    if not 1 <= n == len(shape) + missing or whole.shape not in (
        (n,),
        (n, n),
        (n, n + 1),
        (n + 1, n + 1),
    ):
        raise ArgumentError(
            f"{job.function}: matrix and output_shape must fit the input's {n} axes, "
            f"got shape {(*whole.shape,)} and {shape}."
        )
    if len(whole) > n and (last := transforms.first_entry(whole)[n].tolist()) != [0] * n + [1]:
        raise ArgumentError(
            f"{job.function}: matrix must end with the row (0, …, 0, 1), got {last}."
        )
    if whole.shape[-1] == n:
        shifts = job.numbers("offset", for_each_axis(job.function, "offset", offset, n))
        whole = torch.cat([whole.diag() if whole.ndim == 1 else whole, shifts[:, None]], 1)
    if missing:
        _require_axes(job, n)
        given = [*range(n)], whole, (*shape, *[1] * missing)
        return job.run(
            shape, lambda x, c: spline.with_passengers(x, *given, c).reshape(shape), cval
        )
    return _affine(job, spline, whole[:n], shape, cval)


def _affine(job: Job, spline: Spline, matrix: Tensor, shape: Any, cval: Any) -> Any:
    n, rows = len(shape), transforms.first_entry(matrix).tolist()
    is_mixing = any(rows[i][j] for i in range(n) for j in range(n) if i != j)
    if not (is_mixing or needs_derivative(matrix)):
        steps = [(0.0, row[axis], row[n]) for axis, row in enumerate(rows)]
        return job.run(
            shape, lambda x, outside: spline.axis_by_axis(x, steps, shape, outside), cval
        )

    def is_left_alone(axis: int) -> bool:
        is_read = any(row[axis] for place, row in enumerate(rows) if place != axis)
        is_same = rows[axis] == [place == axis for place in range(n + 1)]
        return is_same and not is_read and shape[axis] == job.input.shape[axis]

    # A derivative in the matrix needs even the axes that it leaves alone just now.
    takes_all = needs_derivative(matrix) or (
        not spline.prefilter and spline.name.startswith("bspline")
    )
    axes = [axis for axis in range(n) if takes_all or not is_left_alone(axis)]
    _require_axes(job, len(axes))
    part, lengths = matrix[axes][:, [*axes, n]], [shape[axis] for axis in axes]
    return job.run(
        shape, lambda x, outside: spline.with_passengers(x, axes, part, lengths, outside), cval
    )


def shift(
    input: Any,
    shift: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """Move the image by `shift` pixels, one number or one for each axis. Differentiable in it too.

    >>> nthgrad.ndimage.shift(torch.tensor([2.0, 4.0]), 0.5, order=1, mode="nearest")
    tensor([2., 3.])
    """
    job = Job("shift", input, output)
    spline, n = Spline.read(job, order, mode, prefilter), job.input.ndim
    _require_axes(job, min(n, _MOST_AXES))
    shifts = job.numbers("shift", for_each_axis(job.function, "shift", shift, n))
    matrix = torch.cat(
        [torch.eye(n, dtype=shifts.dtype, device=shifts.device), -shifts[:, None]], 1
    )
    return _affine(job, spline, matrix, job.input.shape, cval)


def zoom(
    input: Any,
    zoom: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
) -> Any:
    """Multiply the length of each axis by `zoom`, one number or one for each, and round it.

    Args:
        grid_mode: Whether the outermost pixels' outer edges stay in place, not their centres.

    >>> nthgrad.ndimage.zoom(torch.tensor([0.0, 4.0]), 1.5, order=1)
    tensor([0., 2., 4.])
    """
    job = Job("zoom", input, output)
    spline, size = Spline.read(job, order, mode, prefilter), job.input.shape
    _require_axes(job, min(len(size), _MOST_AXES))
    factors = job.numbers("zoom", for_each_axis(job.function, "zoom", zoom, len(size))).tolist()
    if min(factors) < 0:
        raise ArgumentError(f"zoom: zoom must not be negative, got {zoom}.")
    shape = [round(length * factor) for length, factor in zip(size, factors, strict=True)]
    ends = 0 if as_flag(job.function, "grid_mode", grid_mode) else 1
    if grid_mode and mode in ("constant", "wrap"):
        problem = f"{mode!r} ends at the outer pixels' centres, and grid_mode reads beyond them"
        warnings.warn(f"zoom: mode {problem}. Use 'grid-{mode}'.", stacklevel=2)
    steps: list[Step] = [
        ((1 - ends) / 2, (old - ends) / (new - ends) if new > ends else 1.0, (ends - 1) / 2)
        for old, new in zip(size, shape, strict=True)
    ]
    return job.run(shape, lambda x, outside: spline.axis_by_axis(x, steps, shape, outside), cval)


def rotate(
    input: Any,
    angle: Any,
    axes: Any = (1, 0),
    reshape: bool = True,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """Turn the image by `angle` degrees, in the plane of two `axes`. Differentiable in it too.

    Args:
        reshape: Whether the result grows to hold all of the turned image.

    >>> nthgrad.ndimage.rotate(torch.tensor([[1, 2]]), 90)
    tensor([[2],
            [1]])
    """
    job = Job("rotate", input, output)
    spline, n = Spline.read(job, order, mode, prefilter), job.input.ndim
    plane = sorted({read_axis("rotate", "each of axes", axis, n) for axis in axes})
    if len(plane) != 2 or len(axes) != 2:
        raise ArgumentError(f"rotate: axes must be two different axes, got {axes}.")
    # Whole quarter turns are exact.
    degrees = job.numbers("angle", angle).reshape(())
    quarters = (degrees.detach() / 90).round()
    rest, units = (degrees - 90 * quarters) * (math.pi / 180), torch.stack([quarters, quarters - 1])
    a, b = (units * (math.pi / 2)).cos().round()
    cos, sin = a * rest.cos() - b * rest.sin(), b * rest.cos() + a * rest.sin()
    turn = torch.stack([cos, sin, -sin, cos]).view(2, 2)
    old = turn.new_tensor([job.input.shape[axis] for axis in plane])
    new = (transforms.first_entry(turn).abs() @ old + 0.5).floor() if reshape else old
    matrix = torch.cat([turn, ((old - 1) / 2 - turn @ ((new - 1) / 2))[:, None]], 1)
    lengths = [int(length) for length in transforms.first_entry(new).tolist()]
    shape = [
        lengths[plane.index(axis)] if axis in plane else job.input.shape[axis] for axis in range(n)
    ]
    return job.run(
        shape, lambda x, outside: spline.with_passengers(x, plane, matrix, lengths, outside), cval
    )
