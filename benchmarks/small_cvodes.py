"""A small stiff ODE in SUNDIALS' CVODES, with CasADi's symbolic function and Jacobian."""

from functools import partial
from types import SimpleNamespace

import casadi
import numpy as np

from benchmarks.measure import Job
from benchmarks.small_models import Workload

_TOLERANCES = [10 ** (-half / 2) for half in range(6, 25)]


def job(workload: Workload, ours: np.ndarray) -> Job:
    """Return the solve at the loosest tolerance whose error is at most twice that of `ours`."""
    t, y, p = (casadi.SX.sym("x", n) for n in (1, len(workload.y0), len(workload.p)))
    xp = SimpleNamespace(stack=lambda parts: casadi.vertcat(*parts))
    slope = workload.function(xp, t, casadi.vertsplit(y), casadi.vertsplit(p))
    equation, (first, *later) = {"t": t, "x": y, "p": p, "ode": slope}, workload.ts

    def at(rtol: float) -> Job:
        options = {"reltol": rtol, "abstol": rtol * 1e-4, "max_num_steps": 10**6}
        solver = casadi.integrator("solver", "cvodes", equation, first, later, options)
        return partial(solver, x0=casadi.DM(workload.y0), p=casadi.DM(workload.p))

    truth = at(1e-13)()["xf"].full().T
    allowed = 2 * np.linalg.norm(ours[1:] - truth)
    for solve in map(at, _TOLERANCES):
        if np.linalg.norm(solve()["xf"].full().T - truth) <= allowed:
            break
    return solve
