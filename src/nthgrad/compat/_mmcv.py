"""What both major versions of mmcv have in common."""

import torch
from torch import Tensor

from nthgrad._core.arguments import HALF_DTYPES
from nthgrad.compat.deformable_detr import ms_deform_attn_core_pytorch
from nthgrad.sampling._deformable.function import Shapes, Starts, ms_deform_attn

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
        dtype = torch.float32 if value.dtype in HALF_DTYPES else value.dtype
        return ms_deform_attn(
            value,
            value_spatial_shapes,
            sampling_locations.to(dtype),
            attention_weights.to(dtype),
            level_start_index=value_level_start_index,
        )
