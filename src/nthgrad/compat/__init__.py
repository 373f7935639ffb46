"""Other tools' names and signatures, on nthgrad's operators."""

from nthgrad.compat import (
    deformable_detr,
    groundingdino,
    mmcv1,
    mmcv2,
    mxnet,
    stylegan,
    torch,
    torchdiffeq,
    xitorch,
)

__all__ = [
    "deformable_detr",
    "groundingdino",
    "mmcv1",
    "mmcv2",
    "mxnet",
    "stylegan",
    "torch",
    "torchdiffeq",
    "xitorch",
]
