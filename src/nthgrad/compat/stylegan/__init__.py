"""The operators of StyleGAN2-ADA and StyleGAN3, under their own names and signatures.

`from nthgrad.compat.stylegan import …` replaces `from torch_utils.ops import …`. There
`upfirdn2d`, `bias_act`, `filtered_lrelu`, `conv2d_resample` and `fma` are modules. Here they are
the functions, which also carry their modules' members, and each can be imported by its path.
"""

import sys
from typing import Any

from nthgrad.compat import _modules
from nthgrad.compat.stylegan import conv2d_gradfix, grid_sample_gradfix
from nthgrad.compat.stylegan._convolution import conv2d_resample, fma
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
from nthgrad.filtering._fir import function as _fir

__all__ = [
    "activation_funcs",
    "bias_act",
    "conv2d",
    "conv2d_gradfix",
    "conv2d_resample",
    "conv_transpose2d",
    "downsample2d",
    "filter2d",
    "filtered_lrelu",
    "fma",
    "grid_sample_gradfix",
    "install",
    "no_weight_gradients",
    "setup_filter",
    "upfirdn2d",
    "upsample2d",
]

_RESAMPLERS = setup_filter, upfirdn2d, filter2d, upsample2d, downsample2d
_MODULES: dict[str, dict[str, Any]] = {
    "upfirdn2d": {
        **{function.__name__: function for function in _RESAMPLERS},
        # Other modules of the repositories import these two.
        "_parse_padding": lambda padding: _fir.read_sides("upfirdn2d", padding),
        "_get_filter_size": lambda f: _fir.filter_size("upfirdn2d", "f", f, f)[::-1],
    },
    "bias_act": {"bias_act": bias_act, "activation_funcs": activation_funcs},
    "filtered_lrelu": {"filtered_lrelu": filtered_lrelu},
    "conv2d_resample": {"conv2d_resample": conv2d_resample},
    "fma": {"fma": fma},
}
for _name, _members in _MODULES.items():
    vars(_members[_name]).update(_members)
    sys.modules[f"{__name__}.{_name}"] = _members[_name]  # The path and the attribute agree.


def install() -> None:
    """Make NVIDIA's code and its pickled networks use these operators, with no compiler.

    It stands in for the modules of `torch_utils.ops`. Call it before importing the repository.
    """
    for name, members in _MODULES.items():
        _modules.provide(f"torch_utils.ops.{name}", members)
    for module in (conv2d_gradfix, grid_sample_gradfix):
        members = {name: getattr(module, name) for name in module.__all__}
        _modules.provide("torch_utils.ops" + module.__name__.removeprefix(__name__), members)
