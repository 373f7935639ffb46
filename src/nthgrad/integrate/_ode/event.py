"""`solve_event`: the first zero of a function along an ODE's solution.

A search on plain tensors finds the time τ. It is then a root of event(τ, y(τ)) = 0, where y is a
differentiable solution, so the root primitive gives it derivatives of every order.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from nthgrad._core.arguments import check_callable
from nthgrad._core.private import transforms
from nthgrad._implicit.linearization import Linearization, divide_by_slope
from nthgrad._implicit.roaming import RoamingClosure
from nthgrad._implicit.root import root, wants_derivatives
from nthgrad._implicit.values import compute
from nthgrad._solvers.control import SingularError, Status
from nthgrad.integrate._ode.compiled import calls
from nthgrad.integrate._ode.equation import Equation, Theta
from nthgrad.integrate._ode.event_search import EventSearch
from nthgrad.integrate._ode.flow import Flow
from nthgrad.integrate._ode.options import ADAPTIVE_METHODS
from nthgrad.integrate._ode.problem import Problem, read_time
from nthgrad.integrate._ode.solution import OdePlan
from nthgrad.integrate._ode.steps import Steps, TooCoarse, Watched


class Event(NamedTuple):
    """Where `solve_event` stopped.

    Attributes:
        t: The time, as a tensor with no axes and the dtype that `fcn` gets it in.
        y: The state then, in the form of `y0`.
    """

    t: Tensor
    y: Any


@transforms.isolated
def solve_event(
    fcn: Callable[..., Any],
    t0: Tensor | float,
    y0: Any,
    event: Callable[[Tensor, Any], Tensor],
    params: Sequence[Any] = (),
    *,
    t_max: Tensor | float,
    direction: int = 0,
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
    """Solve dy/dt = `fcn(t, y, *params)` from y(`t0`) = `y0`, until `event(t, y)` is zero.

    The time and the state are differentiable to any order, in `t0`, `y0` and every tensor that
    either function uses. A zero at the start does not count, so a solve can go on from an event.
    If the solution only grazes the zero, a derivative raises `SingularError`.

    Args:
        fcn: As for `solve_ivp`.
        t0: The first time.
        y0: A tensor or a tuple of tensors, real or complex.
        event: A pure callable that returns a real tensor. The first zero of any element counts,
            but not a change of sign at a pole or a wrap.
        params: More arguments for `fcn`, but not for `event`.
        t_max: Where to give up. It may be infinite, or before `t0` to go backwards.
        direction: 1 to count only a zero that `event` reaches from below, −1 from above.
        method: An adaptive method of `solve_ivp`, which also explains the next options.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        norm: "max" or "rms".
        min_step: The shortest step.
        max_step: The longest step.
        maxiter: The most steps: 100,000, or 5,000 if `t_max` is infinite.
        linear_solver: For `method="stiff"`.
        preconditioner: For `method="stiff"`.
        adjoint: Keep only checkpoints for a gradient.
        derivatives: "equations", "steps" or "auto".
        on_failure: Also applies if there is no event before `t_max`. Without an error, the time
            and the state are then NaN.
        derivative_options: An adaptive `method` and options that differ for the derivatives.
        return_status: Return `(event, status)`, and do not raise when the solve fails.

    Returns:
        The named tuple `(t, y)`.

    >>> height = torch.tensor(4.905, dtype=torch.float64, requires_grad=True)
    >>> t, (x, v) = nthgrad.integrate.solve_event(
    ...     lambda t, y: (y[1], torch.full_like(t, -9.81)),
    ...     0,
    ...     (height, torch.zeros_like(height)),
    ...     lambda t, y: y[0],
    ...     t_max=10,
    ... )
    >>> round(t.item(), 6), round(v.item(), 6), round(torch.autograd.grad(v, height)[0].item(), 6)
    (1.0, -9.81, -1.0)
    """
    check_callable("solve_event", "event", event)
    if (
        isinstance(direction, bool)
        or not isinstance(direction, Real)
        or direction not in (-1, 0, 1)
    ):
        raise ValueError(f"solve_event: direction must be -1, 0 or 1, got {direction!r}.")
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
    given = fcn, (t0, t_max), y0, event, params, int(direction), options
    return calls.solve_event(_on_tensors, Event, *given)


def _on_tensors(
    fcn: Callable[..., Any],
    span: Sequence[object],
    y0: Any,
    event: Callable[[Tensor, Any], Tensor],
    params: Sequence[Any],
    direction: int,
    options: dict[str, Any],
) -> Any:
    (t0, t_max), problem = span, Problem("solve_event", ADAPTIVE_METHODS, y0, **options)
    start = problem.start
    if not len(start):
        raise ValueError("solve_event: y0 must have at least one element, got none.")
    first = read_time("solve_event", "t0", t0, start)
    last = read_time("solve_event", "t_max", t_max, start).detach()
    last = last.clamp(-(far := torch.finfo(start.dtype).max / 16), far)
    first, last = problem.observe(fcn, params, torch.stack([first, last])).unbind()
    last = last.detach()
    guard = problem.closure(event)
    _check_event(guard.observe(*problem.observed))

    def solve(equation: Equation, theta: Theta) -> Tensor:
        task = _Task(problem, equation, guard, len(theta), direction)
        return guard.explore(lambda own: task(first, last, start, *theta, *own), *problem.observed)

    found = problem.explore(solve)
    if guard.exports:
        t, y = found[0].detach().to(start.dtype), found[1:].detach().to(start.dtype)
        found = found + guard.leak_guard(*problem.arguments(t, y))
    t = found[0] + problem.origin if problem.origin else found[0].to(start.dtype)
    y = problem.state.unpack(found[1:].to(start.dtype))
    return problem.with_status(Event(t, y), found)


class _Task:
    """Maps t₀, t_max, y₀, θ and the event's tensors to τ and y(τ), end to end."""

    def __init__(
        self,
        problem: Problem,
        equation: Equation,
        guard: RoamingClosure,
        count: int,
        direction: int,
    ) -> None:
        self._problem, self._guard, self._count, self._direction = problem, guard, count, direction
        self._plan = OdePlan(equation, problem.settings, problem.uses_checkpoints)

    def __call__(self, first: Tensor, last: Tensor, y0: Tensor, *tensors: Tensor) -> Tensor:
        search = EventSearch(self._plan, self._gap, self._direction, self._guard.may_have_pulses)
        t, y, is_found, is_clean, index = compute(
            search.run, torch.stack([first, last]), y0, *tensors
        )
        inputs = first, y0, *tensors
        if wants_derivatives(y0) and (
            has_torch_function(inputs) or any(map(transforms.carries_derivative, inputs))
        ):
            self._plan = replace(self._plan, tail=search.tail, depth=search.depth)
            t = root(
                self._residual,
                t,
                [is_clean, is_found, index, *inputs],
                converged=is_found,
                linear=divide_by_slope,
                control=self._problem.settings.derived,
                require_unchanged=self._require_unchanged,
                check=_require_clean,
            )
            # The search's state is the one that is exactly at the zero.
            moving = self._state(t, *inputs)
            y = y + (moving - moving.detach())
        return torch.cat([t[None], y.to(t.dtype)]) + torch.where(is_found, 0, math.nan)

    def _gap(self, t: Tensor, y: Tensor, tensors: Theta, mode: Any = None) -> Tensor:
        at = self._problem.arguments(t.to(y.dtype), y)
        result: Tensor = self._guard.anywhere(at, tensors[self._count :], mode)
        return result.reshape(-1)

    def _state(self, t: Tensor, first: Tensor, y0: Tensor, *tensors: Tensor) -> Tensor:
        plan, ts, theta = self._plan, torch.stack([first, t]), tensors[: self._count]
        if self._problem.differentiates_steps and not plan.equation.source.leak:
            watched = Watched(plan.equation.primal, theta)
            is_automatic, source = self._problem.is_automatic, plan.equation.source
            steps = Steps(plan.settings, source, ts, y0, watched if is_automatic else None)
            with contextlib.suppress(TooCoarse):
                if plan.uses_checkpoints:
                    return steps.solve_with_checkpoints(plan.equation, theta)[1]
                return steps.solve(plan.equation.field(theta))[1]
        # Warping does not evaluate fcn at the event, which may be on a switch of its own.
        return Flow(plan, warps=True).warped(ts, y0, *theta)[1]

    def _residual(
        self, t: Tensor, _is_clean: Tensor, is_found: Tensor, index: Tensor, *inputs: Tensor
    ) -> Tensor:
        gap = self._gap(t, self._state(t, *inputs), inputs[2:]).gather(0, index[None])[0]
        return torch.where(is_found, gap.to(t.dtype), t)  # A failure must not spoil its batch.

    def _require_unchanged(self) -> None:
        self._plan.equation.source.require_unchanged()
        self._guard.require_unchanged()


def _require_clean(jacobian: Linearization, problems: Tensor, _transposed: bool) -> None:
    is_clean = jacobian.lift(lambda _t, is_clean, *_: is_clean)(jacobian.y)
    if (problems & ~is_clean).any():
        raise SingularError(
            "solve_event: the solution grazes the event: to within the tolerance, event(t, y) has "
            "no slope in time there, so its time has no derivative. If it should cross, lower rtol "
            "and atol, and compute it from t and y with PyTorch's operations alone."
        )


def _check_event(result: object) -> None:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        kind = result.dtype if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"solve_event: event must return a floating-point tensor, got {kind}.")
    if not result.numel():
        raise ValueError("solve_event: event must return at least one element, got none.")
