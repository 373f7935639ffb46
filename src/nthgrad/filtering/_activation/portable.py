"""The activation form in plain PyTorch."""

import torch
from torch import Tensor

from nthgrad._core.family import Call, Operands, allocate
from nthgrad.filtering._activation.form import Form, gradients, is_bias, output_layouts
from nthgrad.filtering._activation.formulas import Activation


def run(call: Call[Form], operands: Operands) -> list[Tensor]:
    dtype = torch.promote_types(operands["input"].dtype, torch.float32)
    given = {
        name: (tensor[:, None, :, None] if is_bias(name) else tensor).to(dtype)
        for name, tensor in operands.items()
    }
    results = gradients(Activation(call.form.act, torch, *call.form.floats()), given, call.wanted)
    outputs = allocate(output_layouts(call, operands), operands["input"])
    return [
        output.copy_(results[name].sum((1, 3)) if is_bias(name) else results[name])
        for name, output in zip(call.wanted, outputs, strict=True)
    ]
