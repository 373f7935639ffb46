"""The fused activation in operators that ONNX has."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from nthgrad._core.calls import Call, Operands, require_plain_call
from nthgrad._core.family import STANDARD
from nthgrad.filtering._activation.form import BITS, Form, Sizes, activate

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": functional.elu,
    "selu": torch.selu,
    "softplus": functional.softplus,
    "swish": lambda x: x * x.sigmoid(),
}


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    require_plain_call(call, operands, ("input", "bias"), ("value", *BITS))
    dtype, act = operands["input"].dtype, call.form.act
    alpha, gain, *clamp = call.form.floats()
    x = operands["input"].to(torch.promote_types(dtype, torch.float32))
    if "bias" in operands:
        x = x + operands["bias"][:, None, :, None].to(x.dtype)
    y = (functional.leaky_relu(x, alpha) if act == "lrelu" else _FUNCTIONS[act](x)) * gain
    # Only derivatives read the bits, and those have no standard form.
    bits = [y.new_zeros(shape, dtype=own) for shape, _, own in activate.layouts(call, operands)[1:]]
    return [(y.clamp(-clamp[0], clamp[0]) if clamp else y).to(dtype), *bits]


activate.register(STANDARD, run)
