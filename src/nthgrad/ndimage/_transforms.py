"""SciPy's geometric transforms."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nthgrad._core import arrays
from nthgrad._core.arguments import as_flag, as_lengths
from nthgrad._core.private import transforms
from nthgrad.ndimage._arrays import ArgumentError, ArrayJob, read_axis
from nthgrad.ndimage._splines import Spline, Step
from nthgrad.sampling._band.formulas import FARTHEST

_MOST_AXES = 3


def _require_axes(job: ArrayJob, count: int) -> None:
    if not 1 <= count <= _MOST_AXES:
        raise ArgumentError(
            f"{job.function}: input must have 1 to {_MOST_AXES} axes to interpolate, got {count}."
        )


def _require_near(
    job: ArrayJob, spline: Spline, name: str, rows: list[list[Any]], shape: Sequence[int]
) -> None:
    """Where the image repeats, a position's last digits decide its pixel however far it is."""
    if spline.mode in ("mirror", "reflect", "wrap", "grid-wrap"):
        demand = f"{job.function}: {name} must stay within 2**47 pixels in mode {spline.mode!r}"
        for row in rows:
            terms = [abs(x) * (length - 1) for x, length in zip(row, shape, strict=False)]
            if not arrays.holds((reach := sum(terms) + abs(row[-1])) <= FARTHEST, demand):
                raise ArgumentError(f"{demand}, got {reach}.")


def _for_a_shape(function: str, name: str, numbers: Tensor) -> list[float]:
    first, *others = transforms.every_entry(numbers, 1).tolist()
    if unlike := [other for other in others if other != first]:
        raise ArgumentError(
            f"{function}: {name} must give one shape for all entries of a vmap, "
            f"got {first} and {unlike[0]}."
        )
    return first  # type: ignore[no-any-return]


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
    job = ArrayJob("map_coordinates", input, output)
    spline, count = Spline.read(job, order, mode, prefilter), job.input.ndim
    points = arrays.as_tensor(job.function, "coordinates", coordinates).to(job.input.device)
    if points.ndim < 2 or len(points) != count:
        raise ArgumentError(
            f"{job.function}: coordinates must have shape ({count}, ...), got {(*points.shape,)}."
        )
    _require_axes(job, count)
    return job.run(points.shape[1:], partial(spline.at_points, points), cval)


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
    job = ArrayJob("affine_transform", input, output)
    spline, n = Spline.read(job, order, mode, prefilter), job.input.ndim
    shape = job.shape(job.input.shape) if output_shape is None else output_shape
    shape, whole = as_lengths(job.function, "output_shape", shape), job.numbers("matrix", matrix)
    given, count = arrays.shape_of(whole), len(shape)
    is_slice = n > count and given == (n, count)
    if not (is_slice or (1 <= n == count and given in ((n,), (n, n), (n, n + 1), (n + 1, n + 1)))):
        raise ArgumentError(
            f"{job.function}: matrix and output_shape must fit the input's {n} axes, "
            f"got shape {given} and {shape}."
        )
    if given == (n,):
        whole = [[whole[i] if i == j else 0 for j in range(n)] for i in range(n)]
    rows = [[*row, *[0] * (n - count)] for row in whole]
    if len(rows) > n:
        last, wanted = rows.pop(), [0] * n + [1]
        demand = f"{job.function}: matrix must end with the row (0, …, 0, 1)"
        if not all([arrays.holds(x == y, demand) for x, y in zip(last, wanted, strict=True)]):  # noqa: C419
            raise ArgumentError(f"{demand}, got {last}.")
    if len(rows[0]) == n:
        rows = [[*row, x] for row, x in zip(rows, job.for_each_axis("offset", offset), strict=True)]
    _require_near(job, spline, "matrix and offset", rows, shape)
    if not is_slice:
        return _affine(job, spline, rows, shape, cval)
    _require_axes(job, n)
    cut = partial(spline.under_matrix, [*range(n)], rows, (*shape, *[1] * (n - count)))
    return job.run(shape, lambda x, outside, dtype: cut(x, outside, dtype).reshape(shape), cval)


def _affine(
    job: ArrayJob, spline: Spline, rows: list[list[Any]], shape: Sequence[int], cval: Any
) -> Any:
    n, is_fixed = len(shape), not arrays.has_tensors(rows)
    if is_fixed and not any([rows[i][j] for i in range(n) for j in range(n) if i != j]):  # noqa: C419
        steps = [(0.0, row[axis], row[n]) for axis, row in enumerate(rows)]
        return job.run(shape, partial(spline.axis_by_axis, steps, shape), cval)

    def is_left_alone(axis: int) -> bool:
        """A tensor may have a derivative, whatever its value is just now."""
        if arrays.has_tensors(rows[axis][axis]) or rows[axis][axis] != 1:
            return False
        own = [*rows[axis], *[row[axis] for row in rows]]
        alone = [int(place == axis) for place in (*range(n + 1), *range(n))]
        return not arrays.has_tensors(own) and own == alone and shape[axis] == job.input.shape[axis]

    axes = [axis for axis in range(n) if spline.changes_pixels or not is_left_alone(axis)]
    _require_axes(job, len(axes))
    part = [[rows[i][j] for j in (*axes, n)] for i in axes]
    return job.run(shape, partial(spline.under_matrix, axes, part, [shape[a] for a in axes]), cval)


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
    job = ArrayJob("shift", input, output)
    spline, n = Spline.read(job, order, mode, prefilter), job.input.ndim
    _require_axes(job, min(n, _MOST_AXES))
    shifts = job.for_each_axis("shift", shift)
    rows = [[*[0] * i, 1, *[0] * (n - 1 - i), -shifts[i]] for i in range(n)]
    _require_near(job, spline, "shift", rows, job.input.shape)
    return _affine(job, spline, rows, job.input.shape, cval)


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
    job = ArrayJob("zoom", input, output)
    spline, size = Spline.read(job, order, mode, prefilter), job.input.shape
    _require_axes(job, min(len(size), _MOST_AXES))
    factors = job.for_each_axis("zoom", zoom)
    if arrays.has_tensors(factors):
        factors = _for_a_shape("zoom", "zoom", arrays.stacked(factors, job.input))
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
    return job.run(shape, partial(spline.axis_by_axis, steps, shape), cval)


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
    job = ArrayJob("rotate", input, output)
    spline, n = Spline.read(job, order, mode, prefilter), job.input.ndim
    plane = sorted({read_axis("rotate", "each of axes", axis, n) for axis in axes})
    if len(plane) != 2 or len(axes) != 2:
        raise ArgumentError(f"rotate: axes must be two different axes, got {axes}.")
    degrees = job.numbers("angle", angle)
    if math.prod(arrays.shape_of(degrees) or [1]) != 1:
        raise ArgumentError(f"rotate: angle must be one number, got {angle}.")
    while isinstance(degrees, list):
        (degrees,) = degrees
    if isinstance(degrees, Tensor):
        degrees = arrays.stacked(degrees, job.input).reshape(())
    cos, sin = _cos_and_sin(degrees)
    turn, shape = [[cos, sin], [-sin, cos]], [*job.input.shape]
    old = new = [shape[axis] for axis in plane]
    if as_flag("rotate", "reshape", reshape):
        sides = [abs(a) * old[0] + abs(b) * old[1] + 0.5 for a, b in turn]
        if arrays.has_tensors(sides):
            sides = _for_a_shape("rotate", "angle", torch.stack(sides).floor())
        shape[plane[0]], shape[plane[1]] = new = [int(side) for side in sides]
    rows = [
        [a, b, (length - 1) / 2 - (a * ((new[0] - 1) / 2) + b * ((new[1] - 1) / 2))]
        for (a, b), length in zip(turn, old, strict=True)
    ]
    return job.run(shape, partial(spline.under_matrix, plane, rows, new), cval)


def _cos_and_sin(degrees: Any) -> tuple[Any, Any]:
    """For a number or a tensor. Whole quarter turns are exact."""
    library: Any = torch if isinstance(degrees, Tensor) else math
    quarters = library.floor(degrees / 90 + 0.5)
    rest = (degrees - 90 * quarters) * (math.pi / 180)
    a, b = (library.floor(library.cos((quarters % 4 - n) * (math.pi / 2)) + 0.5) for n in (0, 1))
    return a * library.cos(rest) - b * library.sin(rest), b * library.cos(rest) + a * library.sin(
        rest
    )
