"""Other tools' names and signatures, on nthgrad's operators."""

from nthgrad.compat import deformable_detr, mmcv1, mmcv2, mxnet, stylegan, torch, xitorch

__all__ = ["deformable_detr", "mmcv1", "mmcv2", "mxnet", "stylegan", "torch", "xitorch"]
