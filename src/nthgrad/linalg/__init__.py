"""Linear solves, eigenproblems and matrix functions that can be differentiated to any order."""

from nthgrad._solvers.control import ConvergenceError, ConvergenceWarning, SingularError, Status
from nthgrad.linalg._basis_check import BasisWarning, ClusterWarning
from nthgrad.linalg._jacobians import hess, jac
from nthgrad.linalg._matrix_function import matrix_function
from nthgrad.linalg._operator import LinearOperator
from nthgrad.linalg._solve import solve
from nthgrad.linalg._svd import SingularTriplets, svd
from nthgrad.linalg._symeig import Eigenpairs, lsymeig, symeig, usymeig

__all__ = [
    "BasisWarning",
    "ClusterWarning",
    "ConvergenceError",
    "ConvergenceWarning",
    "Eigenpairs",
    "LinearOperator",
    "SingularError",
    "SingularTriplets",
    "Status",
    "hess",
    "jac",
    "lsymeig",
    "matrix_function",
    "solve",
    "svd",
    "symeig",
    "usymeig",
]
