"""The flow that undoes another."""

from typing import Any

import torch
from torch import Tensor

from nthgrad._jit.llvm.backend import serves_values_of
from nthgrad._stencils.axis import position_dtype
from nthgrad.flow import _newton
from nthgrad.flow._arguments import check_flow
from nthgrad.optimize import rootfinder
from nthgrad.sampling._band.function import as_working
from nthgrad.sampling._sample.function import grid_sample, grid_sample_jet


def invert(flow: Tensor, **options: Any) -> Any:
    """Return the flow that undoes this one: `compose(flow, invert(flow))` is zero.

    Each pixel has its own equation. `options` are those of `optimize.rootfinder`, and so is the
    error where no solution is found, as may be where the flow folds.

    >>> nthgrad.flow.invert(torch.tensor([[[0.0, 1.0, 2.0]]]))
    tensor([[[ 0.0000, -0.5000, -1.0000]]])
    """
    check_flow("invert", "flow", flow)
    field, dims, size = as_working(flow), flow.shape[1], flow.shape[2:]
    fixed, start = field.detach(), None
    if (
        min(size) > 1
        and position_dtype(field.dtype, size) == field.dtype
        and serves_values_of(fixed)
    ):
        start, is_solved = _newton.inverse(fixed)
        if is_solved and not options and serves_values_of(flow):
            return start.to(flow.dtype)
    steps = [torch.arange(n, dtype=field.dtype, device=flow.device) for n in size]
    pixels = torch.stack(torch.meshgrid(*steps, indexing="ij")[::-1], -1)

    def miss(source: Tensor, field: Tensor) -> Tensor:
        moved = grid_sample(field, source, padding_mode="border", units="pixels")
        return source + moved.movedim(1, -1) - pixels

    if start is None:
        last = pixels.new_tensor(size[::-1]) - 1  # On an edge itself, the slopes are those outside.
        source = (pixels + (last - 2 * pixels).sign() / 4).expand(len(flow), *pixels.shape)
        for _ in range(8):  # Newton's steps where they gain, and elsewhere damped ones.
            _, slopes = grid_sample_jet(fixed, source, padding_mode="border", units="pixels")
            before, jacobian = (
                miss(source, fixed),
                slopes.movedim(1, -2) + torch.eye(dims).to(fixed),
            )
            trial = source - torch.linalg.solve_ex(jacobian, before[..., None]).result[..., 0]
            gain = (before.square() - miss(trial, fixed).square()).sum(-1, True)
            source = trial.where(gain > 0, source - before / 2)
    else:
        source = pixels + start.movedim(1, -1)
    found = rootfinder(
        miss, source, (field,), **{"method": "newton", "batch_dims": dims + 1, **options}
    )
    source, *status = found if options.get("return_status") else [found]
    inverse = (source - pixels).movedim(-1, 1).contiguous().to(flow.dtype)
    return (inverse, *status) if status else inverse
