"""torchdiffeq's solvers: `from nthgrad.compat.torchdiffeq import odeint`."""

from nthgrad.compat.torchdiffeq._odeint import odeint, odeint_adjoint, odeint_dense, odeint_event

__all__ = ["odeint", "odeint_adjoint", "odeint_dense", "odeint_event"]
