"""Deformable attention in operators that ONNX has."""

import torch
from torch import Tensor

from nthgrad._core.calls import Call, Operands, flattened, require_plain_call
from nthgrad._core.family import STANDARD
from nthgrad._core.operands import working_dtype
from nthgrad.deformable._attention.form import SHAPES, STARTS, Form, Sizes, attend, level_starts
from nthgrad.deformable._attention.portable import gradients
from nthgrad.sampling._sample.standard import grid_sampler


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    names = ("field", "position", "weight")
    require_plain_call(call, operands, (*names, SHAPES, STARTS), ("value",))
    field, position, weight = (operands[name].to(working_dtype(operands)) for name in names)
    if SHAPES in operands:
        shapes = operands[SHAPES].to(field.device).long()
    elif call.form.discrete:  # A graph cannot gain a constant tensor once it is exported.
        lengths = [field.new_full((), n, dtype=torch.int64) for n in flattened(call.sizes.levels)]
        shapes = torch.stack(lengths).reshape(-1, call.form.dims)
    else:
        return [_sample_each_level(call, field, position, weight).to(operands["field"].dtype)]
    given, tables = {"position": position, "weight": weight}, {"field": field.flatten(0, 2)}
    return [gradients(call, given, tables, shapes)[0][2].to(operands["field"].dtype)]


def _sample_each_level(
    call: Call[Form, Sizes], field: Tensor, position: Tensor, weight: Tensor
) -> Tensor:
    form, (batch, queries, heads, channels, _, levels) = call.form, call.sizes
    maps, starts = field.permute(0, 2, 3, 1).flatten(0, 1), level_starts(levels)
    grids = (position * 2 - 1).transpose(1, 2).flatten(0, 1).split(list(form.counts), 2)
    samples = []
    for start, end, level, grid in zip(starts, starts[1:], levels, grids, strict=False):
        image = maps[:, :, start:end].reshape(batch * heads, channels, *level)
        points = grid if form.dims == 2 else grid[:, None]
        sampled = grid_sampler(image, points, "bilinear", "zeros", False)
        samples.append(sampled if form.dims == 2 else sampled.squeeze(2))
    output = (torch.cat(samples, 3) * weight.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return output.reshape(batch, heads, channels, queries).permute(0, 3, 1, 2)


attend.register(STANDARD, run)
