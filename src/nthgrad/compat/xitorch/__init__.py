"""xitorch's packages: `import nthgrad.compat.xitorch as xitorch` ports a program."""

from nthgrad._solvers.control import ConvergenceWarning
from nthgrad.compat.xitorch import grad, linalg, optimize
from nthgrad.compat.xitorch._modules import EditableModule, get_pure_function, make_sibling
from nthgrad.compat.xitorch._operator import LinearOperator, get_bcasted_dims
from nthgrad.linalg import BasisWarning as MathWarning

__all__ = [
    "ConvergenceWarning",
    "EditableModule",
    "LinearOperator",
    "MathWarning",
    "get_bcasted_dims",
    "get_pure_function",
    "grad",
    "linalg",
    "make_sibling",
    "optimize",
]
