"""The public function of the fused activation."""

import math
import string
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from nthgrad._core import arguments, backends
from nthgrad._core.calls import Call
from nthgrad._core.memory import is_channels_last
from nthgrad._core.private import internals
from nthgrad._core.shards import is_distributed, on_shards
from nthgrad._core.shortcuts import Prepared, shortcut
from nthgrad.filtering._activation.form import BITS, Form, Sizes, activate
from nthgrad.filtering._activation.formulas import ACTIVATIONS


def bias_act(
    input: Tensor,
    bias: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
) -> Tensor:
    """Add a bias, apply an activation, scale and clamp, in one pass.

    Differentiable to any order in `input` and `bias`; the backward pass sums the bias's
    gradient as it goes. At zero, derivatives are those on the left, as in PyTorch.

    Args:
        input: Any shape.
        bias: Shape `(input.shape[dim],)`, or None.
        dim: The axis of the bias. Not used without one.
        act: "linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus" or "swish".
        alpha: The slope of "lrelu" below zero. None means 0.2.
        gain: None means √2 for "relu", "lrelu" and "swish", and 1 for the others.
        clamp: If given, the result is limited to ±clamp.

    Returns:
        The shape and dtype of `input`; channels-last if it is.

    >>> nthgrad.bias_act(torch.tensor([[-3.0, 1.0]]), torch.ones(2), act="lrelu", gain=2, clamp=3)
    tensor([[-0.8000,  3.0000]])
    """
    options = dim, act, alpha, gain, clamp
    if has_torch_function_variadic(input, bias):
        return handle_torch_function(bias_act, (input, bias), input, bias, *options)
    return _bias_act((input, bias), options)


@shortcut
def _bias_act(input: Tensor, bias: Tensor | None, dim: int, *activation: Any) -> Prepared[Tensor]:
    arguments.check_floating("bias_act", "input", input)
    bias = read_bias("bias_act", input, bias, dim)
    form = read_activation("bias_act", *activation)
    return _activation(input, bias, dim, form, False), (input, bias)


def read_bias(function: str, input: Tensor, bias: Tensor | None, dim: int) -> Tensor | None:
    if bias is None:
        return None
    arguments.check_floating(function, "bias", bias)
    arguments.check_device(function, "bias", bias, "input", input)
    if not isinstance(dim, int) or not -input.ndim <= dim < input.ndim:
        raise ValueError(
            f"{function}: dim must be an axis of input, of shape {tuple(input.shape)}, got {dim!r}."
        )
    arguments.check_shape(function, "bias", bias, (input.shape[dim],))
    if bias.dtype in arguments.HALF_DTYPES and internals.autocast_is_on(input):
        bias = bias.float()
    arguments.check_dtype_beside(function, "bias", bias, "input", input)
    return bias


def read_activation(
    function: str, act: str, alpha: float | None, gain: float | None, clamp: float | None
) -> Form:
    arguments.check_choice(function, "act", act, ACTIVATIONS)
    if alpha is not None and act != "lrelu":
        raise ValueError(f"{function}: alpha must be None unless act is 'lrelu', got {alpha!r}.")
    defaults = ACTIVATIONS[act]
    numbers = [
        arguments.as_real(function, "alpha", defaults.def_alpha if alpha is None else alpha),
        arguments.as_real(function, "gain", defaults.def_gain if gain is None else gain),
    ]
    if clamp is not None:
        numbers.append(arguments.as_real(function, "clamp", clamp))
        if not clamp >= 0:
            raise ValueError(f"{function}: clamp must be None or at least 0, got {clamp}.")
    return Form(act, tuple(number.hex() for number in numbers))


def activate_tensor(
    input: Tensor, bias: Tensor | None, dim: int, form: Form, *, saves_bits: bool = False
) -> Tensor:
    """`saves_bits` is for a leaky ReLU with no bias, whose input need not outlive the call."""
    return _activation(input, bias, dim, form, saves_bits)(input, bias)


def _activation(
    like: Tensor, bias: Tensor | None, dim: int, form: Form, saves_bits: bool
) -> Callable[..., Tensor]:
    """Return a function of an input and a bias that have these layouts."""
    if is_distributed(like, bias):
        return lambda input, bias: _activate_on_shards(input, bias, dim, form)
    # The kernels take elements in the order of memory.
    order, last = list(range(like.ndim)), like.ndim - 1
    if channels_last := like.ndim > 2 and is_channels_last(like):
        order.append(order.pop(1))
    shape, sizes = [like.shape[axis] for axis in order], Sizes(1, 1, 1, like.numel())
    if bias is not None:
        axis = order.index(arguments.concrete(dim) % like.ndim)
        sizes = Sizes(1, math.prod(shape[:axis]), bias.shape[0], math.prod(shape[axis + 1 :]))
    bits = (BITS if len(form.numbers) == 3 else BITS[:1]) if saves_bits else ()
    call = Call(form, sizes, ("value", *bits), backends.choice.name)
    kernels = activate.binding(call, ("input",) if bias is None else ("input", "bias"))

    def run(input: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = (input.permute(order) if channels_last else input).reshape(*sizes)
        output = (kernels(rows) if bias is None else kernels(rows, bias.unsqueeze(0)))[0].view(
            shape
        )
        return output.permute(0, last, *range(1, last)) if channels_last else output

    return run


def _activate_on_shards(input: Tensor, bias: Tensor | None, dim: int, form: Form) -> Tensor:
    def run(part: Tensor, bias_part: Tensor | None = None) -> list[Tensor]:
        return [activate_tensor(part, bias_part, dim, form)]

    labels = string.ascii_letters[: input.ndim]
    inputs = {"input": (input, labels)} | ({} if bias is None else {"bias": (bias, labels[dim])})
    return on_shards("bias_act", run, inputs, [labels])[0]
