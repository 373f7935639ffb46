"""The names and signatures of `mmcv.ops` in mmcv 1."""

from collections.abc import Sequence

from torch import Tensor

from nthgrad._core.arguments import as_integers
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
from nthgrad.compat.stylegan.conv2d_gradfix import conv2d, conv_transpose2d, no_weight_gradients
from nthgrad.filtering._fir import function as fir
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
    "conv2d",
    "conv_transpose2d",
    "fused_bias_leakyrelu",
    "multi_scale_deformable_attn_pytorch",
    "no_weight_gradients",
    "upfirdn2d",
]


def upfirdn2d(
    input: Tensor, kernel: Tensor, up: PerAxis = 1, down: PerAxis = 1, pad: Sequence[int] = (0, 0)
) -> Tensor:
    """`nthgrad.upfirdn2d`, except that a `pad` of two values means before and after, on both axes.

    This is also stylegan2-pytorch's function.
    """
    sides = as_integers("upfirdn2d", "pad", pad)
    return fir.upfirdn2d(input, kernel, up, down, sides * 2 if len(sides) == 2 else sides)
