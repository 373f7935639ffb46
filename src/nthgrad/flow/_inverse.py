"""The flow that undoes another."""

from typing import Any

import torch
from torch import Tensor

from nthgrad._core import arrays
from nthgrad._core.private import internals, transforms
from nthgrad._jit.formulas import cramer, determinant
from nthgrad._jit.llvm.backend import serves_values_of
from nthgrad._stencils.axis import position_dtype
from nthgrad._stencils.rounding import as_working
from nthgrad.flow import _newton
from nthgrad.flow._arguments import check_flow
from nthgrad.optimize import rootfinder
from nthgrad.sampling._sample.function import grid_sample, grid_sample_jet, grid_splat

_OPTIONS: dict[str, Any] = {"padding_mode": "border", "units": "pixels"}


def invert(flow: Tensor, **options: Any) -> Any:
    """Return the flow that undoes this one: `compose(flow, invert(flow))` is zero.

    Each pixel has its own equation. `options` are those of `optimize.rootfinder`, and so is the
    error where no solution is found, as may be where the flow folds.

    >>> nthgrad.flow.invert(torch.tensor([[[0.0, 1.0, 2.0]]]))
    tensor([[[ 0.0000, -0.5000, -1.0000]]])
    """
    check_flow("invert", "flow", flow)
    if not options:
        return transforms.apply(_Inverse, as_working(flow)).to(flow.dtype)
    inverse, *status = _solved(as_working(flow), options)
    return (inverse.to(flow.dtype), *status) if status else inverse.to(flow.dtype)


def _pixels(flow: Tensor) -> Tensor:
    steps = [torch.arange(n, dtype=flow.dtype, device=flow.device) for n in flow.shape[2:]]
    return torch.stack(torch.meshgrid(*steps, indexing="ij")[::-1], -1)


def _solved(flow: Tensor, options: dict[str, Any]) -> tuple[Any, ...]:
    """Return the inverse, and the status if the options ask for it."""
    fixed, size, start = flow.detach(), flow.shape[2:], None
    if min(size) > 1 and position_dtype(flow.dtype, size) == flow.dtype and serves_values_of(fixed):
        start, is_solved = _newton.inverse(fixed)
        if is_solved and not options:
            return (start,)
    pixels = _pixels(flow)

    def miss(source: Tensor, field: Tensor) -> Tensor:
        return source + grid_sample(field, source, **_OPTIONS).movedim(1, -1) - pixels

    if start is None:
        last = pixels.new_tensor(size[::-1]) - 1  # On an edge itself, the slopes are those outside.
        source = (pixels + (last - 2 * pixels).sign() / 4).expand(len(flow), *pixels.shape)
        for _ in range(8):  # Newton's steps where they gain, and elsewhere damped ones.
            before = miss(source, fixed)
            trial = source - _divided(before.movedim(-1, 1), fixed, source)[0].movedim(1, -1)
            gain = (before.square() - miss(trial, fixed).square()).sum(-1, True)
            source = trial.where(gain > 0, source - before / 2)
    else:
        source = pixels + start.movedim(1, -1)
    options = {"method": "newton", "batch_dims": len(size) + 1, **options}
    found = rootfinder(miss, source, (flow,), **options)
    source, *status = found if options.get("return_status") else [found]
    return (source - pixels).movedim(-1, 1).contiguous(), *status


def _divided(
    vector: Tensor, flow: Tensor, source: Tensor, is_transposed: bool = False
) -> tuple[Tensor, Tensor]:
    """Return J⁻¹ vector by Cramer's rule, and det J. J is the slope of x + flow(x) at `source`."""
    slopes = grid_sample_jet(flow, source, **_OPTIONS)[1]
    slopes = slopes.transpose(1, -1) if is_transposed else slopes
    rows = [
        [slope + 1 if i == j else slope for j, slope in enumerate(row.unbind(-1))]
        for i, row in enumerate(slopes.unbind(1))
    ]
    volume = determinant(rows)
    return torch.stack(cramer(rows, vector.unbind(1)), 1) / volume[:, None], volume


def _regular(found: Tensor, volume: Tensor) -> Tensor:
    problem = "invert: the inverse has no derivative, since the flow flattens a pixel."
    if not arrays.holds(volume.abs() > 16 * torch.finfo(volume.dtype).eps, problem):
        raise RuntimeError(problem)
    return found


class _Inverse(torch.autograd.Function):
    """From v + u(p + v) = 0 follows J dv = −du(p + v). Both rules use only v and the samplers."""

    @staticmethod
    def forward(flow: Tensor) -> Any:
        return _solved(flow.detach(), {})[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        internals.save(ctx, (*inputs, output), (*inputs, output))

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        flow, inverse = ctx.saved_tensors
        source = _pixels(flow) + inverse.movedim(1, -1)
        shares = _regular(*_divided(-cotangent, flow, source, True))
        return grid_splat(shares, source, flow.shape[2:], **_OPTIONS)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        with internals.nested_forward_mode():
            flow, inverse = map(internals.primal, ctx.saved_tensors)
            source = _pixels(flow) + inverse.movedim(1, -1)
            return _regular(*_divided(-grid_sample(tangent, source, **_OPTIONS), flow, source))

    @staticmethod
    def vmap(_: Any, axes: tuple[int], flow: Tensor) -> tuple[Tensor, int]:
        flow = flow.movedim(axes[0], 0)
        return transforms.apply(_Inverse, flow.flatten(0, 1)).view(flow.shape), 0
