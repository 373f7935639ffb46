"""Calling the fused kernels on stacks of rows."""

from collections.abc import Sequence

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core import backends
from nthgrad._core.calls import Call
from nthgrad._taylor._fused.form import Form, Sizes, fused


def apply(
    function: str, algebra: str, numbers: Sequence[float], length: int, *stacks: Tensor
) -> Tensor:
    """Return a function of jets of one shape. It acts along runs of `length` elements."""
    if has_torch_function(stacks):  # An enclosing solver must see the call.
        return handle_torch_function(apply, stacks, function, algebra, numbers, length, *stacks)
    shape = stacks[0].shape
    form = Form.of(function, algebra, numbers)
    sizes = Sizes(shape[0], shape[1:].numel() // max(length, 1), length)
    operands = {n: t.reshape(sizes) for n, t in zip(("input", "other"), stacks, strict=False)}
    return fused(Call(form, sizes, ("value",), backends.choice.name), operands)[0].view(shape)
