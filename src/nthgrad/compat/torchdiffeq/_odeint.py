"""`odeint` and its relatives."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nthgrad import integrate
from nthgrad._core.arguments import check_callable, check_dense
from nthgrad.compat.torchdiffeq import _times
from nthgrad.compat.torchdiffeq._options import FIXED, Failure, adaptive, read_options
from nthgrad.compat.torchdiffeq._times import State

Function = Callable[[Tensor, Any], Any]
Options = Mapping[str, Any] | None


def odeint(
    func: Function,
    y0: Any,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
    event_fn: Function | None = None,
) -> Any:
    """Solve dy/dt = `func(t, y)`. A large state with no jumps gets the steps' derivatives.

    Args:
        func: Returns the slope, in the form of `y0`.
        y0: A tensor or a tuple of tensors.
        t: The times at which y is wanted, starting with that of `y0`.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        method: "dopri5" by default.
        options: Those of the method.
        event_fn: Stop at the first zero of any element of `event_fn(t, y)`. `t` must then have
            two times, of which the second gives only the direction.

    Returns:
        The states at `t`. With `event_fn`, its time, and the states at the start and then.

    >>> from nthgrad.compat.torchdiffeq import odeint
    >>> odeint(lambda t, y: -y, torch.tensor(1.0), torch.tensor([0.0, 1.0]))
    tensor([1.0000, 0.3679])
    """
    method = "dopri5" if method is None else method
    given = read_options(func, method, options)
    settings = adaptive(method, given, rtol, atol, y0)
    settings["derivatives"] = None if settings["method"] == "stiff" else "auto"
    return _Problem(func, y0, t).solve(method, given, settings, event_fn)


def odeint_adjoint(
    func: Function,
    y0: Any,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
    event_fn: Function | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: Options = None,
    adjoint_params: Iterable[Tensor] | None = None,
) -> Any:
    """Do as `odeint` does, but keep only checkpoints, and solve an ODE for a gradient.

    Args:
        func: See `odeint`.
        y0: See `odeint`.
        t: See `odeint`.
        rtol: See `odeint`.
        atol: See `odeint`.
        method: See `odeint`. A fixed one has the derivatives of its steps.
        options: See `odeint`.
        event_fn: See `odeint`.
        adjoint_rtol: For the gradient, in place of `rtol`.
        adjoint_atol: In place of `atol`.
        adjoint_method: In place of `method`.
        adjoint_options: In place of `options`.
        adjoint_params: These get a gradient of zero if they are unused. Every tensor that `func`
            uses gets its own, listed or not.

    Returns:
        What `odeint` does.
    """
    method = "dopri5" if method is None else method
    given, other = read_options(func, method, options), adjoint_method or method
    later = (
        given
        if adjoint_options is None and other == method
        else read_options(func, other, adjoint_options)
    )
    tolerances = (
        rtol if adjoint_rtol is None else adjoint_rtol,
        atol if adjoint_atol is None else adjoint_atol,
    )
    settings = adaptive(method, given, rtol, atol, y0)
    settings |= {"adjoint": True, "derivative_options": adaptive(other, later, *tolerances, y0)}
    if adjoint_params is None:
        adjoint_params = func.parameters() if isinstance(func, nn.Module) else ()
    return _Problem(func, y0, t, adjoint_params).solve(method, given, settings, event_fn)


def odeint_dense(
    func: Function,
    y0: Any,
    t0: Tensor,
    t1: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
) -> Callable[[Any], Any]:
    """Return the solution from `t0` to `t1` as a function of t, which raises outside that span.

    Args:
        func: See `odeint`.
        y0: See `odeint`.
        t0: The first time.
        t1: The last.
        rtol: See `odeint`.
        atol: See `odeint`.
        method: An adaptive one.
        options: See `odeint`. Jumps are found without `step_t` and `jump_t`.
    """
    method = "dopri5" if method is None else method
    if method in FIXED:
        raise ValueError(f"odeint_dense: method must be adaptive, got {method!r}.")
    settings = adaptive(method, read_options(func, method, options), rtol, atol, y0)
    return _Problem(func, y0, torch.zeros(1)).dense(t0, t1, settings)


def odeint_event(
    func: Function,
    y0: Any,
    t0: Tensor,
    *,
    event_fn: Function,
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    **kwargs: Any,
) -> Any:
    """Solve from `t0` until the first zero of any element of `event_fn(t, y)`.

    Args:
        func: See `odeint`.
        y0: See `odeint`.
        t0: The first time.
        event_fn: Returns a tensor.
        reverse_time: Whether to go backwards.
        odeint_interface: This module's `odeint` or `odeint_adjoint`.
        **kwargs: Its other arguments.

    Returns:
        The event's time, and the states at the start and then.
    """
    t0 = check_dense("odeint_event", "t0", t0).reshape(1)
    ahead = (1 + t0.detach().abs()) * (-1 if reverse_time else 1)
    return odeint_interface(
        func, y0, torch.cat([t0, t0.detach() + ahead]), event_fn=event_fn, **kwargs
    )


class _Problem:
    """Inside, a state is always a tuple."""

    def __init__(self, func: Function, y0: Any, t: Tensor, listed: Iterable[Tensor] = ()) -> None:
        check_callable("odeint", "func", func)
        self._func, self._t = func, check_dense("odeint", "t", t)
        if t.ndim != 1 or not len(t):
            raise ValueError(f"odeint: t must have shape (times,), got {tuple(t.shape)}.")
        self._is_tensor = not isinstance(y0, (tuple, list))
        self._y0 = tuple(check_dense("odeint", "y0", y) for y in ([y0] if self._is_tensor else y0))
        if self._y0 and t.device != self._y0[0].device:
            warnings.warn("odeint: t is moved to the device of y0.", stacklevel=3)
            self._t = t.to(self._y0[0].device)
        self._zeros = [p.flatten()[:0].sum().real for p in listed if p.requires_grad]

    def solve(
        self,
        method: str,
        options: Mapping[str, Any],
        settings: dict[str, Any],
        event: Function | None,
    ) -> Any:
        try:
            if event is not None:
                return self._until(event, settings)
            if method in FIXED:
                fixed = {"method": FIXED[method], "adjoint": "adjoint" in settings}
                grid, interp = self._grid(options), options.get("interp", "linear")
                return self._finish(
                    _times.on_grid(self._field, self._t, self._y0, grid, interp, fixed)
                )
            for own in (settings, settings.get("derivative_options", {})):
                if own.get("maxiter"):  # torchdiffeq counts anew for each output.
                    own["maxiter"] *= max(1, len(self._t) - 1)
            cuts = [options[name] for name in ("step_t", "jump_t") if name in options]
            return self._finish(_times.in_pieces(self._field, self._t, self._y0, cuts, settings))
        except integrate.ConvergenceError as error:
            raise Failure(str(error)) from error

    def dense(self, t0: Tensor, t1: Tensor, settings: dict[str, Any]) -> Callable[[Any], Any]:
        try:
            solution = integrate.solve_dense(self._field, t0, t1, self._y0, **settings)
        except integrate.ConvergenceError as error:
            raise Failure(str(error)) from error
        return lambda t: self._outside(solution(t))

    def _outside(self, state: Sequence[Tensor]) -> Any:
        return state[0] if self._is_tensor else tuple(state)

    def _finish(self, states: Iterable[Tensor]) -> Any:
        return self._outside([functools.reduce(_add_zero, self._zeros, y) for y in states])

    def _field(self, t: Tensor, y: State) -> State:
        found = self._func(t, self._outside(y))
        return tuple(map(_shaped_as, [found] if self._is_tensor else found, y))

    def _until(self, event: Function, settings: dict[str, Any]) -> tuple[Tensor, Any]:
        if len(t := self._t) != 2:
            raise ValueError(f"odeint: with event_fn, t must have 2 times, got {len(t)}.")

        def events(t: Tensor, y: State) -> Tensor:
            found: Tensor = event(t, self._outside(y))
            return found

        end = torch.where(t[1] < t[0], -math.inf, math.inf)
        time, y = integrate.solve_event(self._field, t[0], self._y0, events, t_max=end, **settings)
        return time.to(t), self._finish(map(torch.stack, zip(self._y0, y, strict=True)))

    def _grid(self, options: Mapping[str, Any]) -> Tensor:
        t, size, construct = self._t, options.get("step_size"), options.get("grid_constructor")
        if size is not None and construct is not None:
            raise ValueError("odeint: options may have step_size or grid_constructor, got both.")
        if len(t) > 1 and construct is not None:
            grid: Tensor = construct(self._func, self._outside(self._y0), t)
            return grid.to(t)
        return t if len(t) == 1 or size is None else _times.even_grid(t, size)


def _add_zero(tensor: Tensor, zero: Tensor) -> Tensor:
    return tensor + zero.to(tensor)


def _shaped_as(slope: Tensor, y: Tensor) -> Tensor:
    if not isinstance(slope, Tensor):
        raise TypeError(f"odeint: func must return tensors, got a {type(slope).__name__}.")
    if slope.shape != y.shape:
        slope = slope.reshape(y.shape) if slope.numel() == y.numel() else slope.expand_as(y)
    return slope if slope.dtype == y.dtype else slope.to(y.dtype)
