"""Making flows from other flows. Beyond its edges, a flow repeats its outermost pixels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core import arguments
from nthgrad._stencils.modes import MODES
from nthgrad.flow._arguments import check_flow
from nthgrad.optimize import rootfinder
from nthgrad.sampling._band.form import Form
from nthgrad.sampling._band.function import along_axes, as_working
from nthgrad.sampling._resize import read_size
from nthgrad.sampling._sample.function import grid_sample, warp_flow

_SPLINES = [mode for mode in MODES if mode not in ("nearest", "bicubic")]


def compose(first: Tensor, second: Tensor) -> Tensor:
    """Return the one flow that warps an image as `first` and then `second` do.

    >>> nthgrad.flow.compose(torch.tensor([[[0.0, 1.0, 2.0]]]), torch.ones(1, 1, 3))
    tensor([[[2., 3., 3.]]])
    """
    check_flow("compose", "first", first)
    check_flow("compose", "second", second)
    arguments.check_shape("compose", "second", second, first.shape)
    arguments.check_dtype_beside("compose", "second", second, "first", first)
    return second + warp_flow(first, second, padding_mode="border")


def exponential(velocity: Tensor, steps: int = 7) -> Tensor:
    """Return where each pixel drifts in one unit of time, under a steady velocity.

    The result does not fold if the velocity is smooth, and that of `-velocity` is its inverse.

    Args:
        steps: The velocity is divided by 2 to this power, and composed with itself so many times.

    >>> nthgrad.flow.exponential(torch.ones(1, 1, 3))
    tensor([[[1., 1., 1.]]])
    """
    check_flow("exponential", "velocity", velocity)
    steps = arguments.check_integer("exponential", "steps", steps, 0, 30)
    flow: Tensor = as_working(velocity) / 2**steps
    for _ in range(steps):
        flow = compose(flow, flow)
    return flow.to(velocity.dtype)


def invert(flow: Tensor, **options: Any) -> Tensor:
    """Return the flow that undoes this one: `compose(flow, invert(flow))` is zero.

    Each pixel's equation goes to `optimize.rootfinder`, with these `options`. That raises where it
    finds no solution, as it may where the flow folds.

    >>> nthgrad.flow.invert(torch.tensor([[[0.0, 1.0, 2.0]]]))
    tensor([[[ 0.0000, -0.5000, -1.0000]]])
    """
    check_flow("invert", "flow", flow)
    field, dims = as_working(flow), flow.shape[1]
    steps = [torch.arange(n, dtype=field.dtype, device=flow.device) for n in flow.shape[2:]]
    pixels = torch.stack(torch.meshgrid(*steps, indexing="ij")[::-1], -1)

    def miss(source: Tensor, field: Tensor) -> Tensor:
        moved = grid_sample(field, source, padding_mode="border", units="pixels")
        return source + moved.movedim(1, -1) - pixels

    start = pixels - field.detach().movedim(1, -1)
    for _ in range(8):  # Damped steps bring each pixel near enough for Newton's.
        start = start - miss(start, field.detach()) / 2
    options = {"method": "newton", "batch_dims": dims + 1, **options}
    source: Tensor = rootfinder(miss, start, (field,), **options)
    return (source - pixels).movedim(-1, 1).contiguous().to(flow.dtype)


def from_control_points(controls: Tensor, size: Sequence[int], mode: str = "bspline3") -> Tensor:
    """Return the smooth flow of this size whose B-spline coefficients are `controls`.

    A spline needs coefficients beyond its ends, so the outermost ones lie outside the image: one on
    each side for "bspline3". Along an axis, n of them then cut the image into n − 3 equal cells.

    Args:
        controls: Shape `(N, D, *counts)`, in the result's pixels.
        mode: "bilinear", or "bspline2" to "bspline5".

    >>> nthgrad.flow.from_control_points(torch.tensor([[[0.0, 2.0, 4.0, 6.0]]]), (3,)).round()
    tensor([[[2., 3., 4.]]])
    """
    name = "from_control_points"
    arguments.check_choice(name, "mode", mode, _SPLINES)
    degree, passes = MODES[mode].degree, {}
    check_flow(name, "controls", controls, degree + 1)
    for axis, length in enumerate(read_size(name, size, controls), 2):
        scale = (arguments.concrete(controls.shape[axis]) - degree) / max(length - 1, 1)
        passes[axis] = Form("interpolate", mode, "border", 0.0, scale, (degree - 1) / 2), length
    return along_axes(as_working(controls), passes).to(controls.dtype)
