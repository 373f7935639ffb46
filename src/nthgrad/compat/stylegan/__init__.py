"""The operators of StyleGAN2-ADA and StyleGAN3, under their own names and signatures.

`from nthgrad.compat.stylegan import …` replaces `from torch_utils.ops import …`. There
`upfirdn2d`, `bias_act` and `filtered_lrelu` are modules; here they are the functions, and also
carry their modules' members.
"""

from nthgrad.compat.stylegan import conv2d_gradfix, grid_sample_gradfix
from nthgrad.compat.stylegan._operators import (
    activation_funcs,
    bias_act,
    downsample2d,
    filter2d,
    filtered_lrelu,
    setup_filter,
    upfirdn2d,
    upsample2d,
)
from nthgrad.compat.stylegan.conv2d_gradfix import conv2d, conv_transpose2d, no_weight_gradients

__all__ = [
    "activation_funcs",
    "bias_act",
    "conv2d",
    "conv2d_gradfix",
    "conv_transpose2d",
    "downsample2d",
    "filter2d",
    "filtered_lrelu",
    "grid_sample_gradfix",
    "no_weight_gradients",
    "setup_filter",
    "upfirdn2d",
    "upsample2d",
]

for _member in (setup_filter, upfirdn2d, filter2d, upsample2d, downsample2d):
    setattr(upfirdn2d, _member.__name__, _member)
vars(bias_act).update(bias_act=bias_act, activation_funcs=activation_funcs)
vars(filtered_lrelu).update(filtered_lrelu=filtered_lrelu)
