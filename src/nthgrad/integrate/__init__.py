"""Integrals, initial value problems and Monte Carlo expectations, differentiable to any order."""

from nthgrad._solvers.control import ConvergenceError, ConvergenceWarning, Status
from nthgrad.integrate._ivp import solve_ivp
from nthgrad.integrate._monte_carlo import mcquad
from nthgrad.integrate._quad import quad
from nthgrad.integrate._squad import SQuad

__all__ = [
    "ConvergenceError",
    "ConvergenceWarning",
    "SQuad",
    "Status",
    "mcquad",
    "quad",
    "solve_ivp",
]
