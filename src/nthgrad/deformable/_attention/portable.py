"""Deformable attention in plain PyTorch, a few queries at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nthgrad._core.backends import PORTABLE
from nthgrad._core.calls import Call, Operands, flattened
from nthgrad._core.operands import working_dtype
from nthgrad._stencils import tensors
from nthgrad._stencils.axis import position_dtype
from nthgrad._stencils.taps import flat_index
from nthgrad.deformable._attention import form as attention
from nthgrad.deformable._attention.form import Form, Sizes, attend


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    call, operands = attention.with_known_levels(call, operands)
    form, (batch, queries, heads, channels, pixels, levels), wanted, _ = call
    real = position_dtype(working_dtype(operands), flattened(levels))
    outputs = dict(zip(wanted, attend.allocate(call, operands), strict=True))
    shapes = torch.tensor(levels, device=operands["position"].device)
    tables = {"field": operands.pop("field").flatten(0, 2)} if "field" in operands else {}
    if "field" in wanted:
        tables["sums"] = shapes.new_zeros(batch * pixels * heads, channels, dtype=real)
    for part in tensors.pieces(queries, batch * heads * sum(form.counts) * 2**form.dims, channels):
        given = {name: tensor[:, part].to(real) for name, tensor in operands.items()}
        for name, axis, result in gradients(call, given, tables, shapes):
            (outputs[name].select(4, *axis) if axis else outputs[name])[:, part] = result
    if "field" in wanted:
        outputs["field"].flatten(0, 2).copy_(tables["sums"])
    return [*outputs.values()]


def gradients(
    call: Call[Form, Sizes], given: Operands, tables: Operands, shapes: Tensor
) -> list[tuple[str, tuple[int, ...], Tensor]]:
    """`tables` has the "field" and the "sums" to splat into, with a row for each pixel and head.

    No tensor's shape depends on the entries of `shapes`, so they may be an input of an ONNX graph.
    """
    form, sizes, weight = call.form, call.sizes, given["weight"].unsqueeze(-1)
    areas = shapes[:, 0]
    for axis in range(1, form.dims):
        areas = areas * shapes[:, axis]
    described = torch.cat([(areas.cumsum(0) - areas)[:, None], shapes], 1)
    per_point = [described[level].expand(count, -1) for level, count in enumerate(form.counts)]
    starts, *lengths = torch.cat(per_point).unsqueeze(-1).unbind(1)
    entry = torch.arange(given["position"].shape[0], device=weight.device).view(-1, 1, 1, 1, 1)
    head = torch.arange(sizes.heads, device=weight.device).view(-1, 1, 1)

    def rows(indices: Sequence[Tensor]) -> Tensor:
        pixel = flat_index(indices, lengths[::-1]) + (entry * areas.sum() + starts)
        return pixel * sizes.heads + head

    stencils = attention.locate(
        tensors.Tensors(),
        form,
        [length.to(weight.dtype) for length in reversed(lengths)],
        given,
        lambda name: given[name].unsqueeze(-1).unbind(4),
    )
    found = attention.gradients(
        stencils,
        call.wanted,
        weight,
        lambda: given["value"].unsqueeze(3),
        lambda indices, mask: tensors.load(tables["field"], rows(indices), mask).to(weight.dtype),
    )
    if "field" in call.wanted:
        attention.splat(
            stencils,
            weight,
            given["value"].unsqueeze(3),
            lambda indices, share, mask: tensors.add(tables["sums"], rows(indices), share, mask),
        )
    return [(name, axis, t.sum(3) if name == "value" else t[..., 0]) for name, axis, t in found]


attend.register(PORTABLE, run)
