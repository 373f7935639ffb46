"""The attention form in plain PyTorch, a few queries at a time."""

import math

import torch
from torch import Tensor

from nthgrad._core.family import Call, Operands, allocate
from nthgrad.sampling._deformable import form as attention
from nthgrad.sampling._deformable.form import Form, Sizes
from nthgrad.sampling._form import direction_names, dtype_for
from nthgrad.sampling._tensor_stencils import Stencils, pieces


def run(call: Call[Form], operands: Operands) -> list[Tensor]:
    call, operands = attention.with_known_levels(call, operands)
    form, field = call.form, operands["field"]
    outputs = allocate(attention.output_layouts(call, operands), field)
    batch, queries, heads, channels, pixels = Sizes.of(call)
    if not math.prod((batch, queries, heads, channels, sum(form.counts))):
        return [output.zero_() for output in outputs]

    dtype = dtype_for([tensor.dtype for tensor in operands.values()], call.sizes[5:])
    table = torch.tensor(attention.per_point(form, attention.levels_of(call)), device=field.device)
    starts, *lengths = table[..., None].unbind(1)
    entry = torch.arange(batch, device=field.device).view(-1, 1, 1, 1, 1)
    head = torch.arange(heads, device=field.device).view(-1, 1, 1)
    results = dict(zip(call.wanted, outputs, strict=True))
    total = field.new_zeros(field.shape if "field" in results else 0, dtype=dtype)
    for part in pieces(queries, batch * heads * len(table) * 2**form.dims, channels):
        given = {name: t[:, part].to(dtype) for name, t in operands.items() if name != "field"}
        stencils = _locate(form, [length[:, 0].to(dtype) for length in lengths], given)
        pixel = torch.zeros_like(starts)
        for index, length in zip(stencils.pixels, reversed(lengths), strict=True):
            pixel = pixel * length + index
        pixel = pixel + starts
        weight = given["weight"][..., None]
        if "field" in results:
            values = (given["value"][..., None, :] * weight)[..., None, :]
            stencils.splat(total.flatten(0, 2), (entry * pixels + pixel) * heads + head, values, ())
        if call.wanted == ("field",):
            continue

        taps = stencils.masked(field[entry, pixel, head].to(dtype))
        if "value" in results:
            results["value"][:, part] = (stencils.derivative(taps, ()) * weight).sum(-2)
        if names := results.keys() - {"field", "value"}:
            dots = (taps * given["value"][..., None, None, :]).sum(-1, keepdim=True)
            for name in names:
                results[name][:, part] = (
                    stencils.derivative(dots, ())[..., 0]
                    if name == "weight"
                    else stencils.gradient(dots, (), name) * weight
                )
    if "field" in results:
        results["field"].copy_(total)
    return outputs


def _locate(form: Form, lengths: list[Tensor], given: Operands) -> Stencils:
    located = [*map(form.locate, lengths, given["position"].unbind(-1))]
    return Stencils(
        form.mode,
        [axis for axis, _ in located],
        [cell for _, cell in located],
        {name: given[name].unbind(-1) for name in direction_names(given)},
    )
