"""Warps that compute each point as they go, and never store a grid."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from nthgrad._core.arguments import check_shape
from nthgrad._core.shortcuts import Prepared, shortcut
from nthgrad.sampling._arguments import check_tensors, make_call, spatial_size
from nthgrad.sampling._family import prepared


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
    input, theta = check_tensors("warp_affine", "input", input, "theta", theta)
    batch, _, *field = input.shape
    check_shape("warp_affine", "theta", theta, (batch, len(field), len(field) + 1))
    points = field if size is None else spatial_size("warp_affine", size, len(field), batch)
    call = make_call("warp_affine", "affine", input, field, points, ("value",), options)
    return prepared("warp_affine", call, {"position": theta, "field": input})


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
    input, flow = check_tensors("warp_flow", "input", input, "flow", flow)
    batch, _, *field = input.shape
    check_shape("warp_flow", "flow", flow, (batch, len(field), *field))
    call = make_call("warp_flow", "flow", input, field, field, ("value",), options)
    return prepared("warp_flow", call, {"position": flow, "field": input})
