"""`solve_ivp`: its arguments, and the choice of method."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import check_dense
from nthgrad._core.private import transforms
from nthgrad._solvers.control import Status
from nthgrad.integrate._ode.compiled import calls
from nthgrad.integrate._ode.equation import Equation, Theta
from nthgrad.integrate._ode.flow import Flow
from nthgrad.integrate._ode.grid import Grid
from nthgrad.integrate._ode.options import METHODS, STIFF
from nthgrad.integrate._ode.problem import Problem
from nthgrad.integrate._ode.solution import OdePlan
from nthgrad.integrate._ode.stepping.tableaus import FIXED
from nthgrad.integrate._ode.steps import Steps, TooCoarse, Watched


@transforms.isolated
def solve_ivp(
    fcn: Callable[..., Any],
    ts: Tensor | Sequence[float],
    y0: Any,
    params: Sequence[Any] = (),
    *,
    method: str | None = None,
    rtol: float | None = None,
    atol: Any = None,
    norm: str | None = None,
    min_step: float | None = None,
    max_step: float | None = None,
    maxiter: int | None = None,
    linear_solver: str | None = None,
    preconditioner: Callable[..., Any] | None = None,
    adjoint: bool = False,
    derivatives: str | None = None,
    on_failure: str | Callable[[Status], object] | None = None,
    derivative_options: Mapping[str, Any] | None = None,
    return_status: bool = False,
) -> Any:
    """Solve dy/dt = `fcn(t, y, *params)` from y(`ts[0]`) = `y0`.

    Differentiable to any order, in `ts`, `y0`, every tensor in `params` and every tensor that
    `fcn` uses otherwise. With an adaptive method, each derivative is an ODE that meets the
    tolerance too, and includes the movement of jumps and kinks in `fcn`. With a fixed one, it is
    the exact derivative of the steps.

    Args:
        fcn: A pure callable. It gets t as a tensor with no axes, and y in the form of `y0`, and
            returns the same shapes and dtypes as `y0`.
        ts: The times at which y is wanted, increasing or decreasing, of shape `(times,)`.
        y0: A tensor or a tuple of tensors, real or complex.
        params: More arguments for `fcn`, tensors or not.
        method: The adaptive "rk45" (the default), "tsit5", "rk23" or "stiff", which interpolate
            at `ts`; or the fixed "rk4", "rk38", "heun3", "heun2", "midpoint" or "euler", which
            step from each of `ts` to the next.
        rtol: A step's error in each element stays below `atol` + `rtol` · |y|. By default 1e-7
            in double precision, and 1e-5 in single.
        atol: A number, or tensors in the form of `y0`. By default each element has its own: a
            hundredth of `rtol` times the largest size that it has had.
        norm: "max" (the default), or "rms" if only the root mean square of the errors in each
            tensor of y need meet the tolerance.
        min_step: An adaptive step this short is accepted, whatever its error.
        max_step: The longest step. Without it, an adaptive method first looks along t for
            pulses. A fixed method divides each interval into equal steps that are no longer.
        maxiter: The most steps of an adaptive method (100,000), or that `max_step` may give a
            fixed one (1,000,000).
        linear_solver: For "stiff": "dense" forms the Jacobian J of `fcn`, "sparse" finds and
            factors only its nonzero entries, and "krylov" only multiplies by it. The default
            chooses by J's size and pattern.
        preconditioner: For "stiff": `preconditioner(t, y, h, r)` returns roughly the x with
            x − h J x = r. It affects only the speed.
        adjoint: Keep only checkpoints, and solve again between them for a gradient. Memory then
            grows as the square root of the steps.
        derivatives: For an adaptive method: "equations" (the default), or "steps" to
            differentiate the accepted steps of an explicit one. That is quicker, but has no
            error control of its own, and leaves out the movement of switches in y. A state at
            rest, and an input with switches or pulses, still get "equations". "auto" also
            gives those to a function with any jump, to inner times that have derivatives, and to
            a small state whose function is no polynomial.
        on_failure: If the solution blows up or is too stiff: "raise" (the default) for a
            `ConvergenceError`, "warn", or a callable that gets the `Status`. The last two leave
            NaN at the times that were not reached.
        derivative_options: An adaptive `method` and options that differ for the derivatives.
        return_status: Return `(states, status)`, and do not raise when the solve fails.

    Returns:
        The form of `y0`, with a first axis for `ts` in each tensor.

    >>> k = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    >>> y = nthgrad.integrate.solve_ivp(lambda t, y: -k * y, [0, 2], torch.ones_like(k))
    >>> round(y[-1].item(), 5), round(torch.autograd.grad(y[-1], k)[0].item(), 5)
    (0.36788, -0.73576)
    """
    options = {
        "method": method,
        "adjoint": adjoint,
        "derivatives": derivatives,
        "preconditioner": preconditioner,
        "return_status": return_status,
        "rtol": rtol,
        "atol": atol,
        "norm": norm,
        "min_step": min_step,
        "max_step": max_step,
        "maxiter": maxiter,
        "linear_solver": linear_solver,
        "on_failure": on_failure,
        "derivative_options": derivative_options,
    }
    return calls.solve_ivp(_on_tensors, fcn, ts, y0, params, options)


def _on_tensors(
    fcn: Callable[..., Any], ts: object, y0: Any, params: Sequence[Any], options: dict[str, Any]
) -> Any:
    problem = Problem("solve_ivp", METHODS, y0, **options)
    times = problem.observe(fcn, params, _read_times(ts, problem.start))
    states = _solve(problem, times) if len(problem.start) else problem.start.expand(len(times), 0)
    return problem.with_status(problem.state.unpack(states), states)


def _solve(problem: Problem, ts: Tensor) -> Tensor:
    settings, y0, uses_checkpoints = problem.settings, problem.start, problem.uses_checkpoints
    if settings.method in FIXED or problem.differentiates_steps:
        given = settings, problem.source, ts, y0
        watched = Watched(problem.watched, problem.tensors) if problem.is_automatic else None
        steps = Grid(*given) if settings.method in FIXED else Steps(*given, watched)
        with contextlib.suppress(TooCoarse):
            if uses_checkpoints:
                return problem.explore(steps.solve_with_checkpoints, follows_steps=True)
            return steps.solve(problem.directly)

    def solve(equation: Equation, theta: Theta) -> Tensor:
        plan = OdePlan(equation, settings, uses_checkpoints)
        return Flow(plan, warps=settings.method == STIFF)(ts, y0, *theta)

    return problem.explore(solve)


def _read_times(ts: object, like: Tensor) -> Tensor:
    if isinstance(ts, (list, tuple)) and all(isinstance(t, Real) for t in ts):
        ts = torch.tensor(ts, dtype=torch.float64, device="cpu")
        ts = ts.to(like) if like.is_mps else ts
    ts = check_dense("solve_ivp", "ts", ts)
    if ts.ndim != 1 or not len(ts):
        raise ValueError(
            f"solve_ivp: ts must have shape (times,), with at least one, got {tuple(ts.shape)}."
        )
    if ts.is_complex():
        raise TypeError(f"solve_ivp: ts must be real, got {ts.dtype}.")
    return ts.to(like.device, torch.promote_types(ts.dtype, like.dtype))
