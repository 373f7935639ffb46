"""Deformable attention in operators that ONNX has."""

import torch
from torch import Tensor

from nthgrad._core.family import Call, Operands, require_plain_call
from nthgrad.sampling._deformable.form import SHAPES, STARTS, Form, Sizes, level_starts, levels_of
from nthgrad.sampling._standard import grid_sampler
from nthgrad.sampling._standard_taps import Taps


def run(call: Call[Form], operands: Operands) -> list[Tensor]:
    names = ("field", "position", "weight")
    require_plain_call(call, operands, (*names, SHAPES, STARTS), ("value",))
    real = torch.promote_types(operands["field"].dtype, torch.float32)
    field, position, weight = (operands[name].to(real) for name in names)
    if SHAPES in operands:
        output = _gather(call, field, position, weight, operands[SHAPES].to(field.device).long())
    else:
        output = _sample_each_level(call, field, position, weight)
    return [output.to(operands["field"].dtype)]


def _sample_each_level(call: Call[Form], field: Tensor, position: Tensor, weight: Tensor) -> Tensor:
    form, levels = call.form, levels_of(call)
    if form.discrete:
        lengths = [field.new_full((), n, dtype=torch.int64) for level in levels for n in level]
        return _gather(call, field, position, weight, torch.stack(lengths).reshape(-1, form.dims))
    batch, queries, heads, channels, _ = Sizes.of(call)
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


def _gather(
    call: Call[Form], field: Tensor, position: Tensor, weight: Tensor, shapes: Tensor
) -> Tensor:
    """Read taps by their index, so that no tensor's shape depends on the entries of `shapes`."""
    form, heads = call.form, Sizes.of(call).heads
    areas = shapes[:, 0]
    for axis in range(1, form.dims):
        areas = areas * shapes[:, axis]
    table = torch.cat([(areas.cumsum(0) - areas)[:, None], shapes], 1)
    per_point = [table[level].expand(count, -1) for level, count in enumerate(form.counts)]
    starts, *lengths = torch.cat(per_point).unbind(1)

    sizes = [length.to(field.dtype) for length in reversed(lengths)]
    axes, cells = zip(*map(form.locate, sizes, position.unbind(-1)), strict=True)
    taps, head = Taps(form.mode, axes, cells), torch.arange(heads, device=field.device)
    rows = (taps.pixels + starts[:, None]) * heads + head[:, None, None]
    samples = taps.derivative(taps.gather(field.flatten(1, 2), rows), ())
    return (samples * weight.unsqueeze(-1)).sum(3)
