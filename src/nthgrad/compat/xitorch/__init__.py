"""xitorch's packages: `import nthgrad.compat.xitorch as xitorch` ports a program."""

from nthgrad._solvers.control import ConvergenceWarning
from nthgrad.compat.xitorch import debug, grad, integrate, interpolate, linalg, optimize
from nthgrad.compat.xitorch._modules import (
    EditableModule,
    GetSetParamsError,
    get_pure_function,
    make_sibling,
)
from nthgrad.compat.xitorch._operator import LinearOperator, get_bcasted_dims
from nthgrad.compat.xitorch._packer import Packer
from nthgrad.compat.xitorch.debug.modes import (
    disable_debug,
    enable_debug,
    is_debug_enabled,
    set_debug_mode,
)
from nthgrad.linalg import BasisWarning as MathWarning

__version__ = "0.5.1"  # Of the xitorch whose interface this is.

__all__ = [
    "ConvergenceWarning",
    "EditableModule",
    "GetSetParamsError",
    "LinearOperator",
    "MathWarning",
    "Packer",
    "debug",
    "disable_debug",
    "enable_debug",
    "get_bcasted_dims",
    "get_pure_function",
    "grad",
    "integrate",
    "interpolate",
    "is_debug_enabled",
    "linalg",
    "make_sibling",
    "optimize",
    "set_debug_mode",
]
