"""PyTorch operators that can be differentiated to any order."""

from nthgrad import compat, nn
from nthgrad._core.backends import backend
from nthgrad.integrations._torch import patch
from nthgrad.integrations._transformers import patch_transformers
from nthgrad.sampling._affine import affine_grid
from nthgrad.sampling._deformable.function import ms_deform_attn
from nthgrad.sampling._grid import grid_sample, grid_sample_jet, grid_splat
from nthgrad.sampling._warp import warp_affine, warp_flow

__version__ = "0.1.0"

__all__ = [
    "affine_grid",
    "backend",
    "compat",
    "grid_sample",
    "grid_sample_jet",
    "grid_splat",
    "ms_deform_attn",
    "nn",
    "patch",
    "patch_transformers",
    "warp_affine",
    "warp_flow",
]
