"""`xitorch.optimize`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from nthgrad import optimize
from nthgrad.compat.xitorch import _custom, _options
from nthgrad.compat.xitorch._modules import check_in_debug_mode
from nthgrad.compat.xitorch._options import runtime_errors
from nthgrad.optimize import _methods

__all__ = ["equilibrium", "minimize", "rootfinder"]

_TOLERANCES = {"f_tol", "f_rtol", "x_tol", "x_rtol"}
_OFFERED = {
    "rootfinder": _methods.ROOT,
    "equilibrium": _methods.EQUILIBRIUM,
    "minimize": _methods.MINIMUM,
}


@runtime_errors
def rootfinder(
    fcn: Callable[..., Tensor],
    y0: Tensor,
    params: Sequence[Any] = (),
    bck_options: Mapping[str, Any] | None = None,
    method: _options.Method = None,
    **fwd_options: Any,
) -> Tensor:
    """See `nthgrad.optimize.rootfinder`."""
    return _solve("rootfinder", fcn, y0, params, bck_options, *_options.split(method, fwd_options))


@runtime_errors
def equilibrium(
    fcn: Callable[..., Tensor],
    y0: Tensor,
    params: Sequence[Any] = (),
    bck_options: Mapping[str, Any] | None = None,
    method: _options.Method = None,
    **fwd_options: Any,
) -> Tensor:
    """See `nthgrad.optimize.equilibrium`."""
    return _solve("equilibrium", fcn, y0, params, bck_options, *_options.split(method, fwd_options))


@runtime_errors
def minimize(
    fcn: Callable[..., Tensor],
    y0: Tensor,
    params: Sequence[Any] = (),
    bck_options: Mapping[str, Any] | None = None,
    method: _options.Method = None,
    **fwd_options: Any,
) -> Tensor:
    """See `nthgrad.optimize.minimize`."""
    return _solve("minimize", fcn, y0, params, bck_options, *_options.split(method, fwd_options))


def _solve(
    caller: str,
    fcn: Callable[..., Tensor],
    y0: Tensor,
    params: Sequence[Any],
    bck_options: Mapping[str, Any] | None,
    method: _options.Method,
    given: Mapping[str, Any],
) -> Tensor:
    check_in_debug_mode(fcn, y0, *params)
    if callable(method):
        y0 = _custom.run(method, _custom.objective(caller, fcn), y0, params, **given)
        options: dict[str, Any] = {"on_failure": "warn"}
    else:
        options = _translate(caller, method, given)
    later = _options.for_derivatives(caller, bck_options)
    y: Tensor = getattr(optimize, caller)(fcn, y0, params, derivative_options=later, **options)
    return y


def _translate(caller: str, method: str | None, fwd_options: Mapping[str, Any]) -> dict[str, Any]:
    offered = _OFFERED[caller]
    names = {"lbfgs": "broyden1", "anderson_acc": "anderson", **{n: n for n in offered if n}}
    method, options = _options.read(caller, names, method, fwd_options)
    options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
    if "min_eps" in options:
        options.setdefault("f_tol", options["min_eps"])
    if method in ("gd", "adam"):
        # There, xitorch's f_tol and f_rtol bound the change in the objective, and 0 means unset.
        options = {
            name: value
            for name, value in {"step": 1e-3, "momentum": 0.9, **options}.items()
            if name not in _TOLERANCES or (name.startswith("x") and value)
        }
    elif options.keys() & _TOLERANCES:
        options = {"f_tol": 1e-6, "x_tol": 1e-6, **options}
    method = method or "broyden1"
    return {"method": method, **_options.accepted(options, offered[method].options)}
