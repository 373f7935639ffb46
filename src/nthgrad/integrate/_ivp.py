"""`solve_ivp`: its arguments, and the choice of method."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from nthgrad._core import transforms
from nthgrad._core.arguments import as_flag, check_callable, check_dense
from nthgrad._implicit.roaming import RoamingClosure
from nthgrad._solvers import arguments
from nthgrad._solvers.control import Status
from nthgrad._solvers.runge_kutta import ADAPTIVE, FIXED
from nthgrad.integrate._flow import Flow
from nthgrad.integrate._grid import Grid
from nthgrad.integrate._results import Results
from nthgrad.integrate._settings import ADAPTIVE_OPTIONS, Settings

_METHODS = {
    **dict.fromkeys(ADAPTIVE, ("max_step", *ADAPTIVE_OPTIONS)),
    **dict.fromkeys(FIXED, ("max_step", "maxiter", "on_failure")),
}


@transforms.isolated
def solve_ivp(
    fcn: Callable[..., Any],
    ts: Tensor | Sequence[float],
    y0: Any,
    params: Sequence[Any] = (),
    *,
    method: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_step: float | None = None,
    maxiter: int | None = None,
    adjoint: bool = False,
    on_failure: str | Callable[[Status], object] | None = None,
    derivative_options: Mapping[str, Any] | None = None,
) -> Any:
    """Solve dy/dt = `fcn(t, y, *params)` from y(`ts[0]`) = `y0`.

    Differentiable to any order, in `ts`, `y0`, every tensor in `params` and every tensor that
    `fcn` uses otherwise. With an adaptive method, each derivative is an ODE that meets the
    tolerance too. With a fixed one, it is the exact derivative of the steps.

    Args:
        fcn: A pure callable. It gets t as a tensor with no axes, and y in the form of `y0`, and
            returns the same shapes and dtypes as `y0`.
        ts: The times at which y is wanted, increasing or decreasing, of shape `(times,)`.
        y0: A tensor or a tuple of tensors, real or complex.
        params: More arguments for `fcn`, tensors or not.
        method: The adaptive "rk45" (the default) or "rk23", which interpolate at `ts`; or the
            fixed "rk4", "rk38" or "euler", which step from each of `ts` to the next.
        rtol: A step's error in each element stays below `atol` + `rtol` · |y|. By default 1e-7
            in double precision, and 1e-5 in single.
        atol: By default a hundredth of `rtol`.
        max_step: The longest step. By default 9% of the span for an adaptive method. A fixed
            method divides each interval into equal steps that are no longer.
        maxiter: The most steps of an adaptive method (100,000), or that `max_step` may give a
            fixed one (1,000,000).
        adjoint: Keep only checkpoints, and solve again between them for a gradient. Memory then
            grows as the square root of the steps.
        on_failure: If the solution blows up or is too stiff: "raise" (the default) for a
            `ConvergenceError`, "warn", or a callable that gets the `Status`. The last two leave
            NaN at the times that were not reached.
        derivative_options: An adaptive `method` and options that differ for the derivatives.

    Returns:
        The form of `y0`, with a first axis for `ts` in each tensor.

    >>> k = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    >>> y = nthgrad.integrate.solve_ivp(lambda t, y: -k * y, [0, 2], torch.ones_like(k))
    >>> round(y[-1].item(), 5), round(torch.autograd.grad(y[-1], k)[0].item(), 5)
    (0.36788, -0.73576)
    """
    check_callable("solve_ivp", "fcn", fcn)
    arguments.check_params("solve_ivp", params)
    adjoint = as_flag("solve_ivp", "adjoint", adjoint)
    options = {"rtol": rtol, "atol": atol, "max_step": max_step, "maxiter": maxiter}
    settings = Settings.of(
        "solve_ivp",
        _METHODS,
        "rk45" if method is None else method,
        **options,
        on_failure=on_failure,
        derivative_options=derivative_options,
    )
    state = Results("solve_ivp", "y0", y0)
    _check_precision(settings, state.packing.epsilon)
    start = state.pack(y0)
    times = _read_times(ts, start)

    # The function sees t, and then y's tensors, which the closure follows one by one.
    call = fcn if isinstance(y0, Tensor) else partial(_call_with_structure, fcn, state)
    closure, parts = RoamingClosure("solve_ivp", call, params), state.packing.unpack
    observed = times[0].to(start.dtype), *parts(start)
    _check_slope(closure.observe(*observed), y0, state.leaves)

    def field(t: Tensor, y: Tensor, *tensors: Tensor) -> Tensor:
        return state.pack(closure.anywhere((t, *parts(y)), tensors))

    if not len(start):
        return state.unpack(start.expand(len(times), 0))
    if settings.method in ADAPTIVE:
        flow = Flow(field, state.packing.epsilon, settings, adjoint, closure.require_unchanged)
        return state.unpack(closure.explore(lambda theta: flow(times, start, *theta), *observed))
    grid = Grid.through(times, start, settings)
    if adjoint:
        solve = partial(grid.solve_with_checkpoints, field, start, closure.require_unchanged)
        states = closure.explore(solve, *observed)
    else:
        states = grid.solve(lambda t, y: state.pack(closure.directly(t, *parts(y))), start)
    grid.require_finite(times, states)
    return state.unpack(states)


def _call_with_structure(fcn: Callable[..., Any], state: Results, t: Tensor, *rest: Any) -> Any:
    count = len(state.leaves)
    return fcn(t, state.assemble(rest[:count]), *rest[count:])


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


def _check_precision(settings: Settings, epsilon: float) -> None:
    for rtol in (settings.get("rtol"), settings.derived.get("rtol")):
        if rtol and rtol < epsilon / 2:
            raise ValueError(
                f"solve_ivp: rtol must be 0, or at least y0's rounding error of {epsilon / 2:.1e}, "
                f"got {rtol}."
            )


def _check_slope(slope: object, y0: object, leaves: Sequence[Tensor]) -> None:
    found = Results("solve_ivp", "fcn's result", slope).leaves
    if isinstance(slope, Tensor) != isinstance(y0, Tensor) or len(found) != len(leaves):
        raise TypeError(
            f"solve_ivp: fcn must return the form of y0, a {type(y0).__name__} with {len(leaves)} "
            f"tensors, got a {type(slope).__name__} with {len(found)}."
        )
    if isinstance(y0, Mapping) and not (isinstance(slope, Mapping) and [*slope] == [*y0]):
        raise TypeError(f"solve_ivp: fcn must return the keys of y0 in their order, {[*y0]}.")
    for got, expected in zip(found, leaves, strict=True):
        if got.shape != expected.shape:
            raise ValueError(
                f"solve_ivp: fcn must return the shape of y0, {tuple(expected.shape)}, "
                f"got {tuple(got.shape)}."
            )
        if got.dtype != expected.dtype:
            raise TypeError(
                f"solve_ivp: fcn must return the dtype of y0, {expected.dtype}, got {got.dtype}."
            )
