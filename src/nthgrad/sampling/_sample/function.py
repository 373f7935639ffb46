"""The public functions that sample and splat: at a grid, or at points computed as they go."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from nthgrad._core import arguments, backends
from nthgrad._core.arguments import check_choice, check_shape
from nthgrad._core.calls import Call, Operands
from nthgrad._core.shards import call_on_shards, is_distributed
from nthgrad._core.shortcuts import Prepared, shortcut
from nthgrad.sampling import _checks
from nthgrad.sampling._affine import spatial_size
from nthgrad.sampling._filled import with_extras
from nthgrad.sampling._sample.form import JET, Sizes, sample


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
    return with_extras(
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
        with_extras("grid_sample_jet", _sample_jet, input, grid, everything, fill, prefilter)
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
    input, grid = _checks.check_tensors(function, "input", input, "grid", grid)
    field, points = input.shape[2:], _checks.read_points(function, input, grid)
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
    values, grid = _checks.check_tensors("grid_splat", "values", values, "grid", grid)
    batch, channels, *points = values.shape
    dims = (
        grid.shape[2] if values.ndim == grid.ndim == 3 and grid.shape[2] in (2, 3) else len(points)
    )
    check_shape("grid_splat", "grid", grid, (_checks.batch_of(values, grid), *points, dims))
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
    return with_extras(
        "warp_affine", _warp_affine, input, theta, everything, fill, prefilter, labels
    )[0]


@shortcut
def _warp_affine(
    theta: Tensor, input: Tensor, size: Sequence[int] | None, *options: Any
) -> Prepared[Sequence[Tensor]]:
    input, theta = _checks.check_tensors("warp_affine", "input", input, "theta", theta)
    field, points = input.shape[2:], _checks.read_points("warp_affine", input, theta, size)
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
    return with_extras("warp_flow", _warp_flow, input, flow, everything, fill, prefilter, labels)[0]


@shortcut
def _warp_flow(flow: Tensor, input: Tensor, *options: Any) -> Prepared[Sequence[Tensor]]:
    input, flow = _checks.check_tensors("warp_flow", "input", input, "flow", flow)
    field = _checks.read_points("warp_flow", input, flow)
    operands = {"position": flow, "field": input}
    return _prepare("warp_flow", "flow", operands, field, field, ("value",), options)


def _given(**extras: Any) -> dict[str, Any]:
    """Leave out the defaults, which a handler written for PyTorch's function may not know."""
    defaults = {"units": "normalized", "fill": None, "prefilter": False, "labels": False}
    return {n: v for n, v in extras.items() if isinstance(v, Tensor) or v != defaults[n]}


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
    form = _checks.read_form(function, source, data, len(field), options)
    batch, channels, *_ = data.shape  # Quicker than a slice.
    if is_shared := batch != position.shape[0]:
        batch = position.shape[0] if batch == 1 else batch
    if wanted == ("field",):
        _checks.require_pixels(function, "size", field, (batch, *points))
    call = Call(form, Sizes(batch, channels, (*field,), (*points,)), wanted, backends.choice.name)
    if is_distributed(*operands.values()):
        public = {"field": "input", "value": "values", "position": _checks.POSITION_NAMES[source]}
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
