"""The fused activation in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nthgrad._core.backends import PORTABLE
from nthgrad._core.calls import Call, Operands
from nthgrad._core.operands import working_dtype
from nthgrad.filtering._activation.form import BITS, WORD, Form, Sizes, activate, gradients, is_bias
from nthgrad.filtering._activation.formulas import Activation


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    outputs, sizes, real = activate.allocate(call, operands), call.sizes, working_dtype(operands)

    def shifts() -> Tensor:
        return torch.arange(WORD, dtype=torch.int32, device=outputs[0].device)

    def elements(name: str, tensor: Tensor) -> Tensor:
        if name in BITS:
            return (
                (tensor[..., None] >> shifts() & 1).bool().flatten(1)[:, None, None, : sizes.inner]
            )
        return (tensor[:, None, :, None] if is_bias(name) else tensor).to(real)

    def stored(name: str, result: Tensor) -> Tensor:
        if name in BITS:
            bits = pad(result.flatten(1).int(), (0, -sizes.inner % WORD)).unflatten(1, (-1, WORD))
            return torch.sum(bits << shifts(), 2)
        return result.sum((1, 3)) if is_bias(name) else result

    given = {name: elements(name, tensor) for name, tensor in operands.items()}
    results = gradients(Activation(call.form.act, torch, *call.form.floats()), given, call.wanted)
    return [t.copy_(stored(*result)) for t, result in zip(outputs, results.items(), strict=True)]


activate.register(PORTABLE, run)
