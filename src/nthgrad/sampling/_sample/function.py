"""The public functions that sample and splat: at a grid, or at points computed as they go."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from nthgrad._core import arguments, backends
from nthgrad._core.arguments import check_choice, check_shape
from nthgrad._core.calls import Call, Operands
from nthgrad._core.memory import is_channels_last
from nthgrad._core.shards import call_on_shards, is_distributed
from nthgrad._core.shortcuts import Prepared, shortcut
from nthgrad._stencils.axis import PADDINGS
from nthgrad._stencils.modes import MODES
from nthgrad.sampling._affine import spatial_size
from nthgrad.sampling._sample.form import JET, Form, Sizes, sample

_POINT_AXES = ("D_out", "H_out", "W_out")
_POSITION_NAMES = {"grid": "grid", "affine": "theta", "flow": "flow"}


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Interpolate `input` at the points of `grid`, as `torch.nn.functional.grid_sample` does.

    Differentiable to any order in both tensors. On the boundary between two cells,
    derivatives come from the cell with the higher index.

    Args:
        input: Shape `(N, C, *size)`, with one to three spatial axes.
        grid: Shape `(N, *out, len(size))`, with as many axes in `out` as in `size`.
            Coordinates come x first, and run from −1 to 1 across the input.
        mode: "nearest", "bilinear", "bicubic", or "bspline2" or "bspline3", which read
            the input as the coefficients of a quadratic or cubic B-spline.
        padding_mode: "zeros", "border", "reflection" or "circular".
        align_corners: Whether ±1 are the centres of the outermost pixels, not their outer
            edges. None means False.

    Returns:
        Shape `(N, C, *out)`; channels-last if `input` is.

    >>> image = torch.tensor([[[[0.0, 1.0], [2.0, 3.0]]]])
    >>> nthgrad.grid_sample(image, torch.tensor([[[[0.0, 0.0], [0.5, -0.5]]]]))
    tensor([[[[1.5000, 1.0000]]]])
    """
    options = mode, padding_mode, align_corners
    if has_torch_function_variadic(input, grid):
        return handle_torch_function(grid_sample, (input, grid), input, grid, *options)
    return _sample((grid, input), options)[0]


def grid_sample_jet(
    input: Tensor,
    grid: Tensor,
    order: int = 1,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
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
    if has_torch_function_variadic(input, grid):
        return handle_torch_function(grid_sample_jet, (input, grid), input, grid, order, *options)
    return tuple(_sample_jet((grid, input), (order, *options)))


def grid_gradient(
    cotangent: Tensor, input: Tensor, grid: Tensor, options: tuple[str, str, bool | None]
) -> Tensor:
    """Return `grid_sample`'s gradient in the grid, for a cotangent whose shape has been checked."""
    run, tensors = _read("grid_sample", input, grid, ("position",), options, value=cotangent)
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
    options: tuple[str, str, bool | None],
    **jet: Tensor,
) -> Prepared[Sequence[Tensor]]:
    input, grid = _check_tensors(function, "input", input, "grid", grid)
    batch, _, *field = input.shape
    check_shape(function, "grid", grid, (batch, *_POINT_AXES[-len(field) :], len(field)))
    _, *points, _ = grid.shape
    operands = {"position": grid, "field": input, **jet}
    return _prepare(function, "grid", operands, field, points, wanted, options)


def grid_splat(
    values: Tensor,
    grid: Tensor,
    size: Sequence[int],
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Spread each value over the pixels around its point, and sum: the adjoint of `grid_sample`.

    Differentiable to any order in both tensors. The sum is not normalised; splat ones to get
    each pixel's total weight. Other arguments are as in `grid_sample`.

    Args:
        values: Shape `(N, C, *points)`.
        grid: Shape `(N, *points, len(points))`: where each value lands.
        size: The result's spatial lengths, or its whole shape.

    Returns:
        Shape `(N, C, *size)`; channels-last if `values` is.

    >>> nthgrad.grid_splat(torch.tensor([[[8.0]]]), torch.tensor([[[0.125]]]), (4,))
    tensor([[[0., 2., 6., 0.]]])
    """
    options = mode, padding_mode, align_corners
    if has_torch_function_variadic(values, grid):
        return handle_torch_function(grid_splat, (values, grid), values, grid, size, *options)
    return _splat((grid, values), (size, *options))[0]


@shortcut
def _splat(
    grid: Tensor, values: Tensor, size: Sequence[int], *options: Any
) -> Prepared[Sequence[Tensor]]:
    values, grid = _check_tensors("grid_splat", "values", values, "grid", grid)
    batch, channels, *points = values.shape
    check_shape("grid_splat", "grid", grid, (batch, *points, len(points)))
    field = spatial_size("grid_splat", size, len(points), batch, channels)
    operands = {"position": grid, "value": values}
    return _prepare("grid_splat", "grid", operands, field, points, ("field",), options)


def warp_affine(
    input: Tensor,
    theta: Tensor,
    size: Sequence[int] | None = None,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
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
    if has_torch_function_variadic(input, theta):
        return handle_torch_function(warp_affine, (input, theta), input, theta, size, *options)
    return _warp_affine((theta, input), (size, *options))[0]


@shortcut
def _warp_affine(
    theta: Tensor, input: Tensor, size: Sequence[int] | None, *options: Any
) -> Prepared[Sequence[Tensor]]:
    input, theta = _check_tensors("warp_affine", "input", input, "theta", theta)
    batch, _, *field = input.shape
    check_shape("warp_affine", "theta", theta, (batch, len(field), len(field) + 1))
    points = field if size is None else spatial_size("warp_affine", size, len(field), batch)
    operands = {"position": theta, "field": input}
    return _prepare("warp_affine", "affine", operands, field, points, ("value",), options)


def warp_flow(
    input: Tensor,
    flow: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read `input` at each pixel's own position plus its `flow`.

    Differentiable to any order in both tensors. A zero flow returns a finite input exactly,
    except in the B-spline modes, which smooth it. Other arguments are as in `grid_sample`;
    here `align_corners` only decides where reflection's mirrors stand.

    Args:
        input: Shape `(N, C, *size)`, with D = 1, 2 or 3 spatial axes.
        flow: Shape `(N, D, *size)`, in pixels, x first.

    >>> nthgrad.warp_flow(torch.tensor([[[1.0, 2.0, 3.0]]]), torch.ones(1, 1, 3))
    tensor([[[2., 3., 0.]]])
    """
    options = mode, padding_mode, align_corners
    if has_torch_function_variadic(input, flow):
        return handle_torch_function(warp_flow, (input, flow), input, flow, *options)
    return _warp_flow((flow, input), options)[0]


@shortcut
def _warp_flow(flow: Tensor, input: Tensor, *options: Any) -> Prepared[Sequence[Tensor]]:
    input, flow = _check_tensors("warp_flow", "input", input, "flow", flow)
    batch, _, *field = input.shape
    check_shape("warp_flow", "flow", flow, (batch, len(field), *field))
    operands = {"position": flow, "field": input}
    return _prepare("warp_flow", "flow", operands, field, field, ("value",), options)


def _check_tensors(
    function: str, name: str, data: Tensor, position_name: str, position: Tensor
) -> tuple[Tensor, Tensor]:
    """Check the data and its coordinates, and return them as autocast wants them."""
    arguments.check_floating(function, name, data)
    arguments.check_floating(function, position_name, position)
    arguments.check_device(function, position_name, position, name, data)
    if not 3 <= data.ndim <= 5:
        raise ValueError(
            f"{function}: {name} must have shape (N, C, W), (N, C, H, W) or (N, C, D, H, W), "
            f"got {tuple(data.shape)}."
        )
    data, position = arguments.autocast_to_widest(data, position)
    arguments.check_dtype_beside(function, position_name, position, name, data)
    return data, position


def _prepare(
    function: str,
    source: str,
    operands: Operands,
    field: Sequence[int],
    points: Sequence[int],
    wanted: tuple[str, ...],
    options: tuple[str, str, bool | None],
) -> Prepared[Sequence[Tensor]]:
    """Check the options, and return what runs the call. Its outputs are laid out like its data."""
    _, data, *_ = operands.values()
    mode, padding, align_corners = options
    check_choice(function, "mode", mode, MODES)
    check_choice(function, "padding_mode", padding, PADDINGS)
    aligned = arguments.as_flag(function, "align_corners", align_corners)
    batch, channels, *_ = data.shape  # Quicker than a slice.
    if 0 in field and batch * math.prod(points) != 0:
        name = "size" if wanted == ("field",) else "input"
        raise ValueError(
            f"{function}: {name} must have at least one pixel along each spatial axis, "
            f"got {tuple(field)}."
        )
    form = Form(source, len(field), mode, padding, aligned, is_channels_last(data))
    call = Call(form, Sizes(batch, channels, (*field,), (*points,)), wanted, backends.choice.name)
    if is_distributed(*operands.values()):
        public = {"field": "input", "value": "values", "position": _POSITION_NAMES[source]}
        return call_on_shards, (function, sample.declare(form), sample, call, operands, public)
    return sample.bound(call, operands), (*operands.values(),)
