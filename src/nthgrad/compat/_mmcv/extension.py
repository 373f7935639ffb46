"""The functions of mmcv's compiled module. Most write their results into tensors they are given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad.compat import _modules
from nthgrad.deformable._attention.function import ms_deform_attn, ms_deform_attn_gradients
from nthgrad.deformable._convolution.function import deform_conv2d, deform_conv_gradients
from nthgrad.filtering._fir import function as fir


def install() -> None:
    """Stand in for `mmcv._ext`, so that `mmcv.ops` imports with only mmcv-lite installed.

    It has deformable attention, both deformable convolutions, `upfirdn2d` and
    `fused_bias_leakyrelu`. Any other operator raises when it is called.
    """
    advice = " See nthgrad.compat.mmcv2 for what it has."
    _modules.provide_extension("mmcv._ext", {f.__name__: f for f in _FUNCTIONS}, advice)


def _add(buffers: Sequence[Tensor], gradients: Sequence[Tensor], scale: float = 1) -> None:
    for buffer, gradient in zip(buffers, gradients, strict=True):
        buffer.add_(gradient, alpha=scale)


def ms_deform_attn_forward(*tensors: Any, im2col_step: int = 0) -> Tensor:
    value, shapes, starts, locations, weights = tensors[:5]
    return ms_deform_attn(value, shapes, locations, weights, level_start_index=starts)


def ms_deform_attn_backward(*tensors: Any, im2col_step: int = 0) -> None:
    _add(tensors[6:9], ms_deform_attn_gradients(*tensors[:6]))


def _steps(options: dict[str, Any]) -> list[tuple[int, int]]:
    """Return the stride, padding and dilation, under either convolution's names."""
    names, ends = ("d", "pad", "dilation"), "HW"
    if "stride_h" in options:
        names, ends = ("stride_", "pad_", "dilation_"), "hw"
    return [(options[name + ends[0]], options[name + ends[1]]) for name in names]


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *_: Tensor, **options: Any
) -> None:
    stride, padding, dilation = _steps(options)
    output.copy_(deform_conv2d(input, offset, weight, None, stride, padding, dilation))


def deform_conv_backward_input(*tensors: Tensor, **options: Any) -> None:
    input, offset, cotangent, *buffers, weight, _ = tensors
    given = {"input": input, "offset": offset, "weight": weight}
    _add(buffers, deform_conv_gradients(given, _steps(options), cotangent, ("input", "offset")))


def deform_conv_backward_parameters(*tensors: Tensor, scale: float, **options: Any) -> None:
    input, offset, cotangent, buffer, *_ = tensors
    given = {"input": input, "offset": offset, "weight": buffer}  # Only its shape is read.
    _add([buffer], deform_conv_gradients(given, _steps(options), cotangent, ("weight",)), scale)


def modulated_deform_conv_forward(*tensors: Tensor, with_bias: bool, **options: Any) -> None:
    (input, weight, bias, _, offset, mask, output, _), (stride, padding, dilation) = (
        tensors,
        _steps(options),
    )
    added = bias if with_bias else None
    output.copy_(deform_conv2d(input, offset, weight, added, stride, padding, dilation, mask))


def modulated_deform_conv_backward(*tensors: Tensor, with_bias: bool, **options: Any) -> None:
    input, weight, _, _, offset, mask, _, *buffers, cotangent = tensors
    given = {"input": input, "weight": weight, "offset": offset, "mask": mask}
    for_bias = buffers.pop(2)
    _add(buffers, deform_conv_gradients(given, _steps(options), cotangent, (*given,)))
    if with_bias:
        for_bias += cotangent.sum((0, 2, 3))


def upfirdn2d(input: Tensor, filter: Tensor, *options: Any) -> Tensor:
    taps = filter.to(torch.promote_types(input.dtype, torch.float32))
    return fir.upfirdn2d(input, taps, options[0:2], options[2:4], options[4:8], *options[8:])


def fused_bias_leakyrelu(
    input: Tensor, bias: Tensor, refer: Tensor, act: int, grad: int, alpha: float, scale: float
) -> Tensor:
    """With `grad`, the signs are those of `refer`."""
    x = input + bias.view(-1, *[1] * (input.ndim - 2)) if bias.numel() else input
    return x.where((refer if grad else x) > 0, x * alpha) * scale


_FUNCTIONS = (
    ms_deform_attn_forward,
    ms_deform_attn_backward,
    deform_conv_forward,
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    modulated_deform_conv_forward,
    modulated_deform_conv_backward,
    upfirdn2d,
    fused_bias_leakyrelu,
)
