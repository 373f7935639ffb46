"""What both major versions of mmcv have in common."""

import math

import torch
from torch import Tensor

from nthgrad._core.arguments import HALF_DTYPES
from nthgrad.compat.deformable_detr import ms_deform_attn_core_pytorch
from nthgrad.deformable._attention.function import Shapes, Starts, ms_deform_attn
from nthgrad.filtering._activation.function import bias_act

multi_scale_deformable_attn_pytorch = ms_deform_attn_core_pytorch


class MultiScaleDeformableAttnFunction:
    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: Shapes,
        value_level_start_index: Starts,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        """`nthgrad.ms_deform_attn`, for any mix of dtypes and any `im2col_step`.

        Where mmcv would round the locations and weights to half precision, they get float32.
        """
        return ms_deform_attn(
            value,
            value_spatial_shapes,
            _beside(value, sampling_locations),
            _beside(value, attention_weights),
            level_start_index=value_level_start_index,
        )


def fused_bias_leakyrelu(
    input: Tensor, bias: Tensor, negative_slope: float = 0.2, scale: float = math.sqrt(2)
) -> Tensor:
    """Add `bias` to each channel, apply a leaky ReLU and scale."""
    return bias_act(input, _beside(input, bias), 1, "lrelu", negative_slope, scale)


def _beside(data: Tensor, other: Tensor) -> Tensor:
    return other.to(torch.float32 if data.dtype in HALF_DTYPES else data.dtype)
