"""Making flows from other flows. Beyond its edges, a flow repeats its outermost pixels."""

from collections.abc import Sequence

from torch import Tensor

from nthgrad._core import arguments
from nthgrad._core.memory import require_room
from nthgrad._stencils.modes import MODES
from nthgrad._stencils.rounding import as_working, working_for
from nthgrad.flow._arguments import check_flow
from nthgrad.sampling import _resize
from nthgrad.sampling._band.form import Band
from nthgrad.sampling._band.function import along_axes
from nthgrad.sampling._sample.function import warp_flow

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


def resize(
    flow: Tensor,
    size: int | Sequence[int] | None = None,
    mode: str = "bilinear",
    align_corners: bool | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
) -> Tensor:
    """Return the flow for an image that `nthgrad.resize` has resized with these arguments.

    Its displacements count in the new pixels.

    >>> nthgrad.flow.resize(torch.ones(1, 1, 2), 4)
    tensor([[[2., 2., 2., 2.]]])
    """
    check_flow("resize", "flow", flow)
    found = _resize.resize(flow, size, mode, align_corners, scale_factor=scale_factor)
    ends, factors = (
        int(bool(align_corners)),
        _resize.read_lengths(size, scale_factor, flow, mode)[1],
    )
    ratios = [
        factor if factor and not ends else max(new - ends, 1) / max(old - ends, 1)
        for factor, old, new in zip(factors, flow.shape[2:], found.shape[2:], strict=True)
    ]
    scales = flow.new_tensor(ratios[::-1], dtype=working_for(flow.dtype))
    return (found * scales.view(-1, *[1] * len(ratios))).to(flow.dtype)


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
    require_room(
        name, (*controls.shape[:2], *(lengths := _resize.read_size(name, size, controls))), controls
    )
    for axis, length in enumerate(lengths, 2):
        scale = (arguments.concrete(controls.shape[axis]) - degree) / max(length - 1, 1)
        passes[axis] = Band("interpolate", mode, "nearest", 0.0, scale, (degree - 1) / 2), length
    return along_axes(controls, passes)
