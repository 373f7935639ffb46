"""The public functions that sample and splat: at a grid, or at points computed as they go."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from nthgrad._core import arguments, backends
from nthgrad._core.arguments import check_choice, check_shape
from nthgrad._core.calls import Call, Operands
from nthgrad._core.memory import is_channels_last
from nthgrad._core.shards import call_on_shards, is_distributed
from nthgrad._core.shortcuts import Prepared, shortcut
from nthgrad._jit.llvm.backend import serves_values_of
from nthgrad._stencils.axis import PADDINGS
from nthgrad._stencils.modes import MODES
from nthgrad.sampling import _extras, _outside
from nthgrad.sampling._affine import spatial_size
from nthgrad.sampling._lookup.function import check_labels, look_up
from nthgrad.sampling._lookup.query import Query
from nthgrad.sampling._prefilter import needs_prefilter
from nthgrad.sampling._sample.form import JET, Form, Sizes, sample

_POINT_AXES = ("D_out", "H_out", "W_out")
_POSITION_NAMES = {"grid": "grid", "affine": "theta", "flow": "flow"}
_SOURCES = {
    "grid_sample": "grid",
    "grid_sample_jet": "grid",
    "warp_affine": "affine",
    "warp_flow": "flow",
}


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    units: str = "normalized",
    fill: float | Tensor | None = None,
    prefilter: bool = False,
    labels: bool = False,
) -> Tensor:
    """Interpolate `input` at the points of `grid`, as `torch.nn.functional.grid_sample` does.

    Differentiable to any order in both tensors. On the boundary between two cells,
    derivatives come from the cell with the higher index.

    Args:
        input: Shape `(N, C, *size)`, with one to three spatial axes. Integers and booleans are read
            as they are, and give the grid's dtype. Either tensor's N may be 1, to serve all.
        grid: Shape `(N, *out, len(size))`, where `out` has one axis, or as many as `size`.
            Coordinates come x first, and run from −1 to 1 across the input.
        mode: "nearest", "bilinear", "bicubic", or "bspline2" to "bspline5", which read
            the input as the coefficients of a B-spline of that degree.
        padding_mode: "zeros", "border", "reflection" or "circular".
        align_corners: Whether ±1 are the centres of the outermost pixels, not their outer
            edges. None means False.
        units: "pixels" makes coordinates count pixels from 0, so that whole ones are exact.
        fill: What lies outside, in place of "zeros": a number, or one for each channel.
        prefilter: Whether a B-spline passes through the pixels. See `spline_coefficients`.
        labels: Whether the input holds integer labels. Each point then gets the one whose pixels
            have the most weight there, or at a tie the smallest. There is no derivative.

    Returns:
        Shape `(N, C, *out)`; channels-last if `input` is.

    >>> image = torch.tensor([[[[0.0, 1.0], [2.0, 3.0]]]])
    >>> nthgrad.grid_sample(image, torch.tensor([[[[0.0, 0.0], [0.5, -0.5]]]]))
    tensor([[[[1.5000, 1.0000]]]])
    """
    options = mode, padding_mode, align_corners
    if has_torch_function_variadic(input, grid, fill):
        extras = _given(units=units, fill=fill, prefilter=prefilter, labels=labels)
        return handle_torch_function(
            grid_sample, (input, grid, fill), input, grid, *options, **extras
        )
    if fill is None and prefilter is False and labels is False:
        return _sample((grid, input), (*options, units))[0]
    return _with_extras(
        "grid_sample", _sample, input, grid, (*options, units), fill, prefilter, labels
    )[0]


def grid_sample_jet(
    input: Tensor,
    grid: Tensor,
    order: int = 1,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    units: str = "normalized",
    fill: float | Tensor | None = None,
    prefilter: bool = False,
) -> tuple[Tensor, ...]:
    """Return `grid_sample`'s value with its spatial derivatives, from one pass.

    The derivatives are in the grid's own coordinates, x first, for each channel. They are
    differentiable to any order in both tensors. Other arguments are as in `grid_sample`.

    Args:
        order: 0, 1 or 2.

    Returns:
        The first `order + 1` of: the value `(N, C, *out)`, the gradient `(N, C, *out, D)`
        and the Hessian `(N, C, *out, D, D)`.

    >>> image = torch.tensor([[[[0.0, 0.0], [0.0, 1.0]]]])
    >>> centre = torch.zeros(1, 1, 1, 2)
    >>> value, gradient, hessian = nthgrad.grid_sample_jet(image, centre, 2, align_corners=True)
    >>> hessian.squeeze()
    tensor([[0.0000, 0.2500],
            [0.2500, 0.0000]])
    """
    options = mode, padding_mode, align_corners
    if has_torch_function_variadic(input, grid, fill):
        extras, given = _given(units=units, fill=fill, prefilter=prefilter), (input, grid, order)
        return handle_torch_function(
            grid_sample_jet, (input, grid, fill), *given, *options, **extras
        )
    if fill is None and prefilter is False:
        return tuple(_sample_jet((grid, input), (order, *options, units)))
    everything = order, *options, units
    return tuple(
        _with_extras("grid_sample_jet", _sample_jet, input, grid, everything, fill, prefilter)
    )


def grid_gradient(
    cotangent: Tensor, input: Tensor, grid: Tensor, options: tuple[str, str, bool | None]
) -> Tensor:
    """Return `grid_sample`'s gradient in the grid, for a cotangent whose shape has been checked."""
    run, tensors = _read(
        "grid_sample", input, grid, ("position",), (*options, "normalized"), value=cotangent
    )
    return run(*tensors)[0]


@shortcut
def _sample(grid: Tensor, input: Tensor, *options: Any) -> Prepared[Sequence[Tensor]]:
    return _read("grid_sample", input, grid, JET[:1], options)


@shortcut
def _sample_jet(
    grid: Tensor, input: Tensor, order: int, *options: Any
) -> Prepared[Sequence[Tensor]]:
    check_choice("grid_sample_jet", "order", order, (0, 1, 2))
    return _read("grid_sample_jet", input, grid, JET[: order + 1], options)


def _read(
    function: str,
    input: Tensor,
    grid: Tensor,
    wanted: tuple[str, ...],
    options: Sequence[Any],
    **jet: Tensor,
) -> Prepared[Sequence[Tensor]]:
    input, grid = _check_tensors(function, "input", input, "grid", grid)
    field, points = input.shape[2:], _points(function, input, grid)
    operands = {"position": grid, "field": input, **jet}
    return _prepare(function, "grid", operands, field, points, wanted, options)


def grid_splat(
    values: Tensor,
    grid: Tensor,
    size: Sequence[int],
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    units: str = "normalized",
) -> Tensor:
    """Spread each value over the pixels around its point, and sum: the adjoint of `grid_sample`.

    Differentiable to any order in both tensors. The sum is not normalised; splat ones to get
    each pixel's total weight. Other arguments are as in `grid_sample`.

    Args:
        values: Shape `(N, C, *points)`.
        grid: Shape `(N, *points, D)`: where each value lands. `points` has D axes, or one.
        size: The result's spatial lengths, or its whole shape.

    Returns:
        Shape `(N, C, *size)`; channels-last if `values` is.

    >>> nthgrad.grid_splat(torch.tensor([[[8.0]]]), torch.tensor([[[0.125]]]), (4,))
    tensor([[[0., 2., 6., 0.]]])
    """
    options = mode, padding_mode, align_corners
    if has_torch_function_variadic(values, grid):
        given = values, grid, size, *options
        return handle_torch_function(grid_splat, (values, grid), *given, **_given(units=units))
    return _splat((grid, values), (size, *options, units))[0]


@shortcut
def _splat(
    grid: Tensor, values: Tensor, size: Sequence[int], *options: Any
) -> Prepared[Sequence[Tensor]]:
    arguments.check_floating("grid_splat", "values", values)
    values, grid = _check_tensors("grid_splat", "values", values, "grid", grid)
    batch, channels, *points = values.shape
    dims = (
        grid.shape[2] if values.ndim == grid.ndim == 3 and grid.shape[2] in (2, 3) else len(points)
    )
    check_shape("grid_splat", "grid", grid, (_batch(values, grid), *points, dims))
    field = spatial_size("grid_splat", size, dims, batch, channels)
    operands = {"position": grid, "value": values}
    return _prepare("grid_splat", "grid", operands, field, points, ("field",), options)


def warp_affine(
    input: Tensor,
    theta: Tensor,
    size: Sequence[int] | None = None,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    units: str = "normalized",
    fill: float | Tensor | None = None,
    prefilter: bool = False,
    labels: bool = False,
) -> Tensor:
    """Return `grid_sample(input, affine_grid(theta, size))` without storing the grid.

    Differentiable to any order in both tensors. Other arguments are as in `grid_sample`.

    Args:
        input: Shape `(N, C, *size)`, with D = 1, 2 or 3 spatial axes.
        theta: Shape `(N, D, D + 1)`. Maps the output's coordinates to the input's.
        size: The result's spatial lengths, or its whole shape. None keeps the input's.

    >>> mirror = torch.tensor([[[-1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]])
    >>> nthgrad.warp_affine(torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]]), mirror)
    tensor([[[[2., 1.],
              [4., 3.]]]])
    """
    options = mode, padding_mode, align_corners
    if has_torch_function_variadic(input, theta, fill):
        extras = _given(units=units, fill=fill, prefilter=prefilter, labels=labels)
        given = input, theta, size, *options
        return handle_torch_function(warp_affine, (input, theta, fill), *given, **extras)
    everything = size, *options, units
    if fill is None and prefilter is False and labels is False:
        return _warp_affine((theta, input), everything)[0]
    return _with_extras(
        "warp_affine", _warp_affine, input, theta, everything, fill, prefilter, labels
    )[0]


@shortcut
def _warp_affine(
    theta: Tensor, input: Tensor, size: Sequence[int] | None, *options: Any
) -> Prepared[Sequence[Tensor]]:
    input, theta = _check_tensors("warp_affine", "input", input, "theta", theta)
    field, points = input.shape[2:], _points("warp_affine", input, theta, size)
    operands = {"position": theta, "field": input}
    return _prepare("warp_affine", "affine", operands, field, points, ("value",), options)


def warp_flow(
    input: Tensor,
    flow: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    fill: float | Tensor | None = None,
    prefilter: bool = False,
    labels: bool = False,
) -> Tensor:
    """Read `input` at each pixel's own position plus its `flow`.

    Differentiable to any order in both tensors. A zero flow returns a finite input exactly,
    except in the B-spline modes without `prefilter`. Other arguments are as in `grid_sample`;
    here `align_corners` only decides where reflection's mirrors stand.

    Args:
        input: Shape `(N, C, *size)`, with D = 1, 2 or 3 spatial axes.
        flow: Shape `(N, D, *size)`, in pixels, x first.

    >>> nthgrad.warp_flow(torch.tensor([[[1.0, 2.0, 3.0]]]), torch.ones(1, 1, 3))
    tensor([[[2., 3., 0.]]])
    """
    options = mode, padding_mode, align_corners
    if has_torch_function_variadic(input, flow, fill):
        extras = _given(fill=fill, prefilter=prefilter, labels=labels)
        return handle_torch_function(
            warp_flow, (input, flow, fill), input, flow, *options, **extras
        )
    everything = *options, "normalized"  # A flow counts in pixels by itself.
    if fill is None and prefilter is False and labels is False:
        return _warp_flow((flow, input), everything)[0]
    return _with_extras("warp_flow", _warp_flow, input, flow, everything, fill, prefilter, labels)[
        0
    ]


@shortcut
def _warp_flow(flow: Tensor, input: Tensor, *options: Any) -> Prepared[Sequence[Tensor]]:
    input, flow = _check_tensors("warp_flow", "input", input, "flow", flow)
    field = _points("warp_flow", input, flow)
    operands = {"position": flow, "field": input}
    return _prepare("warp_flow", "flow", operands, field, field, ("value",), options)


def _given(**extras: Any) -> dict[str, Any]:
    """Leave out the defaults, which a handler written for PyTorch's function may not know."""
    defaults = {"units": "normalized", "fill": None, "prefilter": False, "labels": False}
    return {n: v for n, v in extras.items() if isinstance(v, Tensor) or v != defaults[n]}


def _with_extras(
    function: str,
    run: Callable[[Sequence[Any], tuple[Any, ...]], Sequence[Tensor]],
    input: Tensor,
    position: Tensor,
    options: tuple[Any, ...],
    fill: float | Tensor | None,
    prefilter: bool,
    labels: bool = False,
) -> Sequence[Tensor]:
    """`options` end with the mode, the padding, the alignment and the units."""
    source, (mode, padding, aligned, _) = _SOURCES[function], options[-4:]
    prefilter = arguments.as_flag(function, "prefilter", prefilter)
    input, position = _check_tensors(function, "input", input, _POSITION_NAMES[source], position)
    if fill is not None and padding != "zeros":
        raise ValueError(f"{function}: padding_mode must be 'zeros' with a fill, got {padding!r}.")
    form = _read_form(function, source, input, input.ndim - 2, options[-4:])
    labels, fill = arguments.as_flag(function, "labels", labels), arguments.plain_number(fill)
    tensors = input, position, *([fill] if isinstance(fill, Tensor) else [])
    is_value = function != "grid_sample_jet" and not (prefilter and needs_prefilter(mode))
    if not labels and not (is_value and fill is not None and serves_values_of(*tensors)):
        return _extras.sample_with(
            function,
            lambda field, at: run((at, field), options),
            input,
            position,
            (mode, padding, aligned),
            fill,
            prefilter,
        )
    dtype = input.dtype if labels or input.is_floating_point() else position.dtype
    real = torch.promote_types(position.dtype if labels else dtype, torch.float32)
    if labels:
        fill = check_labels(function, input, prefilter, 0 if fill is None else fill)
    elif isinstance(fill, Tensor):
        fill = _outside.read_fill(function, fill, position.new_empty(0, input.shape[1], dtype=real))
    else:
        fill = arguments.as_real(function, "fill", fill)
    points = _points(function, input, position, options[0])
    query = Query(source, (form.mode,) * form.dims, padding, form.aligned, form.in_pixels, labels)
    return [look_up(query, input, position, points, dtype, real, fill)]


def _points(function: str, input: Tensor, position: Tensor, size: Any = None) -> Sequence[int]:
    """Check the shape of the position, and return the result's spatial lengths."""
    source, (entries, _, *field), batch = _SOURCES[function], input.shape, _batch(input, position)
    points: Sequence[int] = field
    if source == "grid":
        axes = ("P",) if position.ndim == 3 and len(field) > 1 else _POINT_AXES[-len(field) :]
        check_shape(function, "grid", position, (batch, *axes, len(field)))
        points = position.shape[1:-1]
    elif source == "flow":
        check_shape(function, "flow", position, (batch, len(field), *field))
    else:
        check_shape(function, "theta", position, (batch, len(field), len(field) + 1))
        points = field if size is None else spatial_size(function, size, len(field), entries)
    _require_pixels(function, "input", field, (batch * entries, *points))
    return points


def _require_pixels(function: str, name: str, field: Sequence[int], points: Sequence[int]) -> None:
    if 0 in field and math.prod(points) != 0:
        raise ValueError(
            f"{function}: {name} must have at least one pixel along each spatial axis, "
            f"got {tuple(field)}."
        )


def _batch(data: Tensor, position: Tensor) -> int:
    """Return the batch that `position` must have. Either tensor's may be 1."""
    is_free = (
        position.ndim > 0
        and data.shape[0] != position.shape[0]
        and 1 in (data.shape[0], position.shape[0])
    )
    return position.shape[0] if is_free else data.shape[0]


def _check_tensors(
    function: str, name: str, data: Tensor, position_name: str, position: Tensor
) -> tuple[Tensor, Tensor]:
    """Check the data and its coordinates, and return them as autocast wants them."""
    _extras.check_image(function, name, data)
    arguments.check_floating(function, position_name, position)
    arguments.check_device(function, position_name, position, name, data)
    data, position = arguments.autocast_to_widest(data, position)
    if data.is_floating_point():
        arguments.check_dtype_beside(function, position_name, position, name, data)
    return data, position


def _read_form(function: str, source: str, data: Tensor, dims: int, options: Sequence[Any]) -> Form:
    mode, padding, align_corners, units = options
    check_choice(function, "mode", mode, MODES)
    check_choice(function, "padding_mode", padding, PADDINGS)
    check_choice(function, "units", units, ("normalized", "pixels"))
    aligned = arguments.as_flag(function, "align_corners", align_corners)
    return Form(
        source, dims, str(mode), padding, aligned, is_channels_last(data), units == "pixels"
    )


def _prepare(
    function: str,
    source: str,
    operands: Operands,
    field: Sequence[int],
    points: Sequence[int],
    wanted: tuple[str, ...],
    options: Sequence[Any],
) -> Prepared[Sequence[Tensor]]:
    """Check the options, and return what runs the call. Its outputs are laid out like its data."""
    position, data, *_ = operands.values()
    form = _read_form(function, source, data, len(field), options)
    batch, channels, *_ = data.shape  # Quicker than a slice.
    if is_shared := batch != position.shape[0]:
        batch = position.shape[0] if batch == 1 else batch
    if wanted == ("field",):
        _require_pixels(function, "size", field, (batch, *points))
    call = Call(form, Sizes(batch, channels, (*field,), (*points,)), wanted, backends.choice.name)
    if is_distributed(*operands.values()):
        public = {"field": "input", "value": "values", "position": _POSITION_NAMES[source]}
        operands = {
            n: t.expand(batch, *t.shape[1:]) if is_shared else t for n, t in operands.items()
        }
        return call_on_shards, (function, sample.declare(form), sample, call, operands, public)
    if not is_shared:
        return sample.bound(call, operands), (*operands.values(),)
    kernels = sample.binding(call, (*operands,))
    return lambda *given: kernels(*(t.expand(batch, *t.shape[1:]) for t in given)), (
        *operands.values(),
    )
