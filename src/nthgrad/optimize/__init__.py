"""Roots, fixed points and minima that can be differentiated to any order."""

from nthgrad._solvers.control import ConvergenceError, ConvergenceWarning, SingularError, Status
from nthgrad.optimize._api import equilibrium, minimize, rootfinder

__all__ = [
    "ConvergenceError",
    "ConvergenceWarning",
    "SingularError",
    "Status",
    "equilibrium",
    "minimize",
    "rootfinder",
]
