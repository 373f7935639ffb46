"""Roots, fixed points, minima and fits that can be differentiated to any order."""

from nthgrad._solvers.control import ConvergenceError, ConvergenceWarning, SingularError, Status
from nthgrad.optimize._api import equilibrium, least_squares, minimize, rootfinder
from nthgrad.optimize._covariance import covariance

__all__ = [
    "ConvergenceError",
    "ConvergenceWarning",
    "SingularError",
    "Status",
    "covariance",
    "equilibrium",
    "least_squares",
    "minimize",
    "rootfinder",
]
