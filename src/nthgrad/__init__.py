"""PyTorch operators that can be differentiated to any order."""

from nthgrad import (
    check,
    compat,
    copula,
    flow,
    integrate,
    interpolate,
    linalg,
    ndimage,
    nn,
    optimize,
    special,
)
from nthgrad._catalogue.foreign.references import with_reference
from nthgrad._core import moved as _moved
from nthgrad._core import pickling as _pickling
from nthgrad._core.backends import backend
from nthgrad._taylor.api import Laplacian, laplacian, partials, taylor
from nthgrad.attention._function import scaled_dot_product_attention
from nthgrad.deformable._attention.function import ms_deform_attn
from nthgrad.deformable._convolution.function import deform_conv2d, deform_conv3d
from nthgrad.filtering._activation.function import bias_act
from nthgrad.filtering._filtered_lrelu import filtered_lrelu
from nthgrad.filtering._fir.function import downsample2d, filter2d, upfirdn2d, upsample2d
from nthgrad.integrations._any_order import AnyOrder, any_order
from nthgrad.integrations._torch import Patch, patch
from nthgrad.integrations._transformers import patch_transformers
from nthgrad.sampling._affine import affine_grid
from nthgrad.sampling._extras import spline_coefficients
from nthgrad.sampling._resample import Resampled, resample
from nthgrad.sampling._resize import resize
from nthgrad.sampling._sample.function import (
    grid_sample,
    grid_sample_jet,
    grid_splat,
    warp_affine,
    warp_flow,
)

__version__ = "0.2.0"

__all__ = [
    "AnyOrder",
    "Laplacian",
    "Patch",
    "Resampled",
    "affine_grid",
    "any_order",
    "backend",
    "bias_act",
    "check",
    "compat",
    "copula",
    "deform_conv2d",
    "deform_conv3d",
    "downsample2d",
    "filter2d",
    "filtered_lrelu",
    "flow",
    "grid_sample",
    "grid_sample_jet",
    "grid_splat",
    "integrate",
    "interpolate",
    "laplacian",
    "linalg",
    "ms_deform_attn",
    "ndimage",
    "nn",
    "optimize",
    "partials",
    "patch",
    "patch_transformers",
    "resample",
    "resize",
    "scaled_dot_product_attention",
    "special",
    "spline_coefficients",
    "taylor",
    "upfirdn2d",
    "upsample2d",
    "warp_affine",
    "warp_flow",
    "with_reference",
]

_pickling.use_public_names(__name__)
_moved.restore_modules()
