"""The names and signatures of `mmcv.ops` in mmcv 1."""

from nthgrad.compat._mmcv import (
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn_pytorch,
)

__all__ = ["MultiScaleDeformableAttnFunction", "multi_scale_deformable_attn_pytorch"]
