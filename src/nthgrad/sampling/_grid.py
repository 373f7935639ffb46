"""Sampling and splatting at the points of a grid."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from nthgrad._core.arguments import check_choice, check_shape
from nthgrad._core.shortcuts import Prepared, shortcut
from nthgrad.sampling._arguments import check_tensors, make_call, spatial_size
from nthgrad.sampling._family import prepared
from nthgrad.sampling._form import JET

_POINT_AXES = ("D_out", "H_out", "W_out")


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
    input, grid = check_tensors(function, "input", input, "grid", grid)
    batch, _, *field = input.shape
    check_shape(function, "grid", grid, (batch, *_POINT_AXES[-len(field) :], len(field)))
    _, *points, _ = grid.shape
    call = make_call(function, "grid", input, field, points, wanted, options)
    return prepared(function, call, {"position": grid, "field": input, **jet})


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
    values, grid = check_tensors("grid_splat", "values", values, "grid", grid)
    batch, channels, *points = values.shape
    check_shape("grid_splat", "grid", grid, (batch, *points, len(points)))
    field = spatial_size("grid_splat", size, len(points), batch, channels)
    call = make_call("grid_splat", "grid", values, field, points, ("field",), options)
    return prepared("grid_splat", call, {"position": grid, "value": values})
