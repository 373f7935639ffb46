"""The names and signatures of `mmcv.ops` in mmcv 2.

`use_custom_op=False` takes the portable back end.
"""

import math

from torch import Tensor

from nthgrad.compat import stylegan
from nthgrad.compat._mmcv import (
    MultiScaleDeformableAttnFunction,
    fused_bias_leakyrelu,
    multi_scale_deformable_attn_pytorch,
)
from nthgrad.compat._mmcv.attention import MultiScaleDeformableAttention
from nthgrad.compat._mmcv.convolution import (
    DeformConv2d,
    DeformConv2dPack,
    ModulatedDeformConv2d,
    ModulatedDeformConv2dPack,
)
from nthgrad.compat._mmcv.extension import install
from nthgrad.compat.stylegan.conv2d_gradfix import conv2d, conv_transpose2d, no_weight_gradients
from nthgrad.filtering._fir.function import PerAxis
from nthgrad.nn import FusedBiasLeakyReLU

__all__ = [
    "DeformConv2d",
    "DeformConv2dPack",
    "FusedBiasLeakyReLU",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dPack",
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttnFunction",
    "bias_act",
    "conv2d",
    "conv_transpose2d",
    "downsample2d",
    "filter2d",
    "filtered_lrelu",
    "fused_bias_leakyrelu",
    "install",
    "multi_scale_deformable_attn_pytorch",
    "no_weight_gradients",
    "upfirdn2d",
    "upsample2d",
]


def _impl(use_custom_op: bool) -> str:
    return "cuda" if use_custom_op else "ref"


def upfirdn2d(
    input: Tensor,
    filter: Tensor | None,
    up: PerAxis = 1,
    down: PerAxis = 1,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """`nthgrad.upfirdn2d`."""
    options = up, down, padding, flip_filter, gain, _impl(use_custom_op)
    return stylegan.upfirdn2d(input, filter, *options)


def filter2d(
    input: Tensor,
    filter: Tensor | None,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """`nthgrad.filter2d`."""
    options = padding, flip_filter, gain, _impl(use_custom_op)
    return stylegan.filter2d(input, filter, *options)


def upsample2d(
    input: Tensor,
    filter: Tensor | None,
    up: PerAxis = 2,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """`nthgrad.upsample2d`."""
    options = up, padding, flip_filter, gain, _impl(use_custom_op)
    return stylegan.upsample2d(input, filter, *options)


def downsample2d(
    input: Tensor,
    filter: Tensor | None,
    down: PerAxis = 2,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """`nthgrad.downsample2d`."""
    options = down, padding, flip_filter, gain, _impl(use_custom_op)
    return stylegan.downsample2d(input, filter, *options)


def bias_act(
    input: Tensor,
    bias: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    use_custom_op: bool = True,
) -> Tensor:
    """`nthgrad.bias_act`."""
    options = dim, act, alpha, gain, clamp, _impl(use_custom_op)
    return stylegan.bias_act(input, bias, *options)


def filtered_lrelu(
    input: Tensor,
    filter_up: Tensor | None = None,
    filter_down: Tensor | None = None,
    bias: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: PerAxis = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    use_custom_op: bool = True,
) -> Tensor:
    """`nthgrad.filtered_lrelu`."""
    options = up, down, padding, gain, slope, clamp, flip_filter, _impl(use_custom_op)
    return stylegan.filtered_lrelu(input, filter_up, filter_down, bias, *options)
