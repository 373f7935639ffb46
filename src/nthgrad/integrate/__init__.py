"""Integrals, initial value problems and Monte Carlo expectations, differentiable to any order."""

from nthgrad._solvers.control import ConvergenceError, ConvergenceWarning, SingularError, Status
from nthgrad.integrate._markov.mcquad import mcquad
from nthgrad.integrate._ode.dense import solve_dense
from nthgrad.integrate._ode.event import Event, solve_event
from nthgrad.integrate._ode.gradient import SlowGradientWarning
from nthgrad.integrate._ode.ivp import solve_ivp
from nthgrad.integrate._quad import quad
from nthgrad.integrate._squad import SQuad

__all__ = [
    "ConvergenceError",
    "ConvergenceWarning",
    "Event",
    "SQuad",
    "SingularError",
    "SlowGradientWarning",
    "Status",
    "mcquad",
    "quad",
    "solve_dense",
    "solve_event",
    "solve_ivp",
]
