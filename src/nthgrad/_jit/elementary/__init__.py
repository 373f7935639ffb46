"""Elementary functions of a kernel's float32 and float64 values, with PyTorch's names.

Each is right to a few units in the last place over its whole range, and treats infinities, NaN and
signed zeros as C does. On the CPU none needs a library, a fused multiply-add or an instruction that
rounds.
"""

from nthgrad._jit.elementary.circular import acos, asin, atan, atan2, cos, sin, tan
from nthgrad._jit.elementary.exponential import exp, expm1
from nthgrad._jit.elementary.gaussian import erf, erfc
from nthgrad._jit.elementary.hyperbolic import acosh, asinh, atanh, cosh, sinh, tanh
from nthgrad._jit.elementary.logarithms import log, log1p, pow

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "log",
    "log1p",
    "pow",
    "sin",
    "sinh",
    "tan",
    "tanh",
]
