"""Sampling and splatting in operators that ONNX has, with no loop over a length."""

import torch
from torch import Tensor

from nthgrad._core.calls import Call, Operands, require_plain_call
from nthgrad._core.family import STANDARD
from nthgrad._core.operands import working_dtype
from nthgrad.sampling._affine import affine_points
from nthgrad.sampling._sample.form import JET, Form, Sizes, sample
from nthgrad.sampling._sample.portable import Sampler

# PyTorch's codes for what ONNX's GridSample has.
_MODES = {"bilinear": 0, "nearest": 1, "bicubic": 2}
_PADDINGS = {"zeros": 0, "border": 1, "reflection": 2}


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    splats = call.wanted == ("field",)
    source = "value" if splats else "field"
    require_plain_call(call, operands, ("position", source), ("field",) if splats else JET)
    data, real = operands[source], working_dtype(operands)
    data = data if data.is_floating_point() else data.to(real)
    if call.wanted == ("value",) and _is_native(call):
        return [_sample_natively(call, data.to(real), operands["position"].to(real)).to(data.dtype)]
    sampler = Sampler(call, operands, real)
    jet = zip(sampler.gradients(slice(None)).values(), sample.layouts(call, operands), strict=False)
    outputs = [entries.transpose(1, 2).reshape(layout.shape) for entries, layout in jet]
    return [output.to(data.dtype) for output in ([sampler.splatted()] if splats else outputs)]


def grid_sampler(image: Tensor, grid: Tensor, mode: str, padding: str, aligned: bool) -> Tensor:
    """Call PyTorch's own sampler, by a name that `nthgrad.patch` leaves alone."""
    samples: Tensor = torch.ops.aten.grid_sampler(
        image, grid, _MODES[mode], _PADDINGS[padding], aligned
    )
    return samples


def _is_native(call: Call[Form, Sizes]) -> bool:
    form, sizes = call.form, call.sizes
    # A flow counts in pixels, which a trip through GridSample's coordinates would round.
    if form.source == "flow" or form.in_pixels or len(sizes.points) != form.dims:
        return False
    if form.mode == "bicubic" and form.dims == 3:
        return False
    if form.padding == "reflection":
        # Older ONNX Runtimes give NaN where mirrors coincide.
        if form.aligned and 1 in sizes.field:
            return False
        if not form.aligned and form.mode == "nearest":  # It breaks ties before it reflects.
            return False
    return form.mode in _MODES and form.padding in _PADDINGS


def _sample_natively(call: Call[Form, Sizes], field: Tensor, position: Tensor) -> Tensor:
    form, grid = call.form, position
    if form.source == "affine":
        grid = affine_points(position, call.sizes.points, form.aligned)
    options = form.mode, form.padding, form.aligned
    if form.dims > 1:
        return grid_sampler(field, grid, *options)
    on_one_row = torch.cat([grid, torch.zeros_like(grid)], -1)[:, None]
    return grid_sampler(field[:, :, None], on_one_row, *options).squeeze(2)


sample.register(STANDARD, run)
