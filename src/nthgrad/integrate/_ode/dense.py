"""`solve_dense`: the solution as a function of time.

Its values come from the steps' polynomials. Its derivatives are those of `solve_ivp` at the same
times, so they have error control of their own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import check_dense
from nthgrad._core.private import transforms
from nthgrad._implicit.attachment import Point, Seeds
from nthgrad._implicit.calculus import pull_through, push_through
from nthgrad._implicit.rule import attach
from nthgrad._implicit.values import Values, compute, examine
from nthgrad._solvers.control import Status
from nthgrad.integrate._ode.batch import START, TIMES
from nthgrad.integrate._ode.equation import Equation, Theta
from nthgrad.integrate._ode.flow import Flow
from nthgrad.integrate._ode.options import ADAPTIVE_METHODS, STIFF, report, require_valid
from nthgrad.integrate._ode.problem import Problem, read_time
from nthgrad.integrate._ode.solution import OdePlan, Solution
from nthgrad.integrate._ode.stepping import trajectory

_NAME = "solve_dense"


@transforms.isolated
def solve_dense(
    fcn: Callable[..., Any],
    t0: Tensor | float,
    t1: Tensor | float,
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
    on_failure: str | Callable[[Status], object] | None = None,
    derivative_options: dict[str, Any] | None = None,
) -> Callable[[Any], Any]:
    """Solve dy/dt = `fcn(t, y, *params)` from y(`t0`) = `y0` to `t1`, and return y as a function.

    That function takes a time, or a tensor of times in any order, and raises for one outside the
    span. It does not call `fcn`, unless a derivative is taken. It is differentiable to any order,
    in its times, `t0`, `y0` and every tensor that `fcn` uses. The other arguments are those of
    `solve_ivp`'s adaptive methods.

    Args:
        fcn: As for `solve_ivp`.
        t0: The first time.
        t1: The last, which may be before `t0`.
        y0: A tensor or a tuple of tensors, real or complex.
        params: More arguments for `fcn`.
        method: "rk45", "tsit5", "rk23" or "stiff".
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        norm: "max" or "rms".
        min_step: The shortest step.
        max_step: The longest step.
        maxiter: The most steps.
        linear_solver: For `method="stiff"`.
        preconditioner: For `method="stiff"`.
        on_failure: Without an error, the times that were not reached have NaN.
        derivative_options: An adaptive `method` and options that differ for the derivatives.

    Returns:
        A function from times to the form of `y0`, with the times' axes first in each tensor.

    >>> y = nthgrad.integrate.solve_dense(lambda t, y: -y, 0, 2, torch.tensor(1.0))
    >>> y(torch.tensor([2.0, 0.5]))
    tensor([0.1353, 0.6065])
    """
    problem = Problem(
        _NAME,
        ADAPTIVE_METHODS,
        y0,
        method=method,
        adjoint=False,
        derivatives=None,
        preconditioner=preconditioner,
        return_status=False,
        rtol=rtol,
        atol=atol,
        norm=norm,
        min_step=min_step,
        max_step=max_step,
        maxiter=maxiter,
        linear_solver=linear_solver,
        on_failure=on_failure,
        derivative_options=derivative_options,
    )
    if not len(start := problem.start):
        raise ValueError(f"{_NAME}: y0 must have at least one element, got none.")
    span = torch.stack([read_time(_NAME, "t0", t0, start), read_time(_NAME, "t1", t1, start)])
    span = problem.observe(fcn, params, span)

    def solve(equation: Equation, theta: Theta) -> tuple["_Curve", list[Tensor]]:
        plan = OdePlan(equation, problem.settings, False)
        steps = compute(lambda values: _steps(plan, values), span, start, *theta)
        # A copy, since the caller may go on to use y0 for something else.
        tensors = [*steps, span, start.clone(), *theta]
        return _Curve(Flow(plan, plan.settings.method == STIFF)), tensors

    curve, tensors = problem.explore(solve)
    knots, polynomials, span, *rest = tensors

    @transforms.isolated
    def solution(t: Any) -> Any:
        times = _read_times(t, span) - problem.origin
        if not times.numel():
            return problem.state.unpack(start.expand(*times.shape, -1))
        inside = _within(times.flatten(), span, problem.origin, t)
        states = curve(inside, knots, polynomials, span, *rest)
        return problem.state.unpack(states.reshape(*times.shape, len(start)))

    return solution


def _read_times(t: Any, like: Tensor) -> Tensor:
    try:
        times = t if isinstance(t, Tensor) else torch.tensor(t, dtype=like.dtype)
    except (TypeError, ValueError, RuntimeError):
        times = None
    if times is None or times.is_complex():
        raise TypeError(f"{_NAME}: the solution takes real times, got {t!r}.")
    return check_dense(_NAME, "t", times).to(like.device, like.dtype)


def _within(t: Tensor, span: Tensor, origin: float, given: Any) -> Tensor:
    """Raise for a time outside, beyond its own rounding: in float32, 0.1 is above 0.1."""
    is_coarse = isinstance(given, Tensor) and given.is_floating_point()
    epsilon = torch.finfo(given.dtype if is_coarse else span.dtype).eps
    inside = t.detach().clamp(span.detach().min(), span.detach().max())

    def check(values: Values) -> None:
        times, nearest = values.expanded(0), values.expanded(1)
        if (is_out := ~((times - nearest).abs() <= epsilon * (nearest + origin).abs())).any():
            got, end = (x[is_out][0].item() + origin for x in (times, nearest))
            raise ValueError(
                f"{_NAME}: t must lie between t0 and t1, got {got:.9g}, beyond {end:.9g}."
            )

    examine(check, t, inside)
    return inside + (t - t.detach())


def _steps(plan: OdePlan, values: Values) -> list[Tensor]:
    """Return the progress at the steps' ends, and their polynomials, for each entry."""
    try:
        if not values.is_batched(TIMES):
            return _solve(plan, values)
    except RuntimeError:  # If batching was not the cause, an entry raises again.
        if not values.levels:
            raise
    entries = [_steps(plan, entry) for entry in values.entries()]
    return [_stacked([*parts], len(values.levels) - 1) for parts in zip(*entries, strict=True)]


def _stacked(parts: list[Tensor], axis: int) -> Tensor:
    """Entries with fewer steps repeat their last."""
    places = torch.arange(max(part.shape[axis] for part in parts), device=parts[0].device)
    return torch.stack([p.index_select(axis, places.clamp(max=p.shape[axis] - 1)) for p in parts])


def _solve(plan: OdePlan, values: Values) -> list[Tensor]:
    span, y0 = values.tensors[TIMES], values.expanded(START)
    require_valid(plan.settings, span, y0)
    if span[0] == span[1]:
        raise ValueError(f"{_NAME}: t1 must differ from t0, got {span[0].item():g} for both.")
    solution = Solution(plan, values)
    solution.solve(0, True, solution.progress)
    knots, polynomials = [solution.progress[0]], []
    if solution.stall:
        values.require_single()
        report(plan.settings, plan.equation.source, solution.stall)
    if not (solution.stall and math.isnan(solution.stall.time)) and hasattr(solution, "path"):
        for record in (segment.record for segment in solution.path.segments if segment.record):
            knots += record[0][1:].tolist()
            polynomials.append(record[1])
    if solution.stall:  # The rest of the span is one step of NaN.
        terms = polynomials[0].shape[1] if polynomials else 1
        knots.append(solution.progress[1])
        polynomials.append(y0.new_full((1, terms, y0.numel()), math.nan))
    table = torch.cat(polynomials).unflatten(-1, y0.shape).movedim((0, 1), (-3, -2))
    return [span.new_tensor(knots).expand(*values.sizes, -1), table]


@dataclass(frozen=True)
class _Curve:
    """Maps (t, knots, polynomials, span, y₀, *θ) to the states at t, and is their rule."""

    flow: Flow

    def __call__(self, *inputs: Tensor) -> Tensor:
        t, knots, polynomials, span = (tensor.detach() for tensor in inputs[:4])
        at = t * (span[1] - span[0]).sign()
        return attach(self, trajectory.interpolate(knots, polynomials, at), inputs)

    def push(self, inputs: Sequence[Tensor], tangents: Seeds) -> Tensor:
        if [*tangents] == [0] and not self.flow.warps:
            return self._slopes(inputs) * tangents[0].to(inputs[4].dtype)[:, None]
        return push_through(self._solved, inputs, tangents)

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds:
        inputs = point.inputs
        if [*free] == [0] and not self.flow.warps:
            return {0: (self._slopes(inputs) * cotangent).sum(-1).to(inputs[0].dtype)}
        return pull_through(self._solved, inputs, cotangent, free)

    def _slopes(self, inputs: Sequence[Tensor]) -> Tensor:
        self.flow.plan.equation.source.require_unchanged()
        return self.flow.slopes(inputs[0], self(*inputs), inputs[5:])

    def _solved(self, t: Tensor, _k: Tensor, _p: Tensor, span: Tensor, *rest: Tensor) -> Tensor:
        plan, order = self.flow.plan, (t * (span[1] - span[0]).sign()).detach().argsort()
        plan.equation.source.require_unchanged()
        flow = replace(self.flow, plan=replace(plan, settings=plan.settings.derived))
        return flow(torch.cat([span[:1], t[order]]), *rest)[1:][order.argsort()]
