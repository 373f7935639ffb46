"""`xitorch.optimize`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from nthgrad import optimize
from nthgrad.compat.xitorch import _options
from nthgrad.compat.xitorch._options import runtime_errors
from nthgrad.optimize import _methods

__all__ = ["equilibrium", "minimize", "rootfinder"]

_TOLERANCES = {"f_tol", "f_rtol", "x_tol", "x_rtol"}


@runtime_errors
def rootfinder(
    fcn: Callable[..., Tensor],
    y0: Tensor,
    params: Sequence[Any] = (),
    bck_options: Mapping[str, Any] | None = None,
    method: str | None = None,
    **fwd_options: Any,
) -> Tensor:
    """See `nthgrad.optimize.rootfinder`."""
    options = _translate("rootfinder", _methods.ROOT, method, fwd_options, bck_options)
    y: Tensor = optimize.rootfinder(fcn, y0, params, **options)
    return y


@runtime_errors
def equilibrium(
    fcn: Callable[..., Tensor],
    y0: Tensor,
    params: Sequence[Any] = (),
    bck_options: Mapping[str, Any] | None = None,
    method: str | None = None,
    **fwd_options: Any,
) -> Tensor:
    """See `nthgrad.optimize.equilibrium`."""
    options = _translate("equilibrium", _methods.EQUILIBRIUM, method, fwd_options, bck_options)
    y: Tensor = optimize.equilibrium(fcn, y0, params, **options)
    return y


@runtime_errors
def minimize(
    fcn: Callable[..., Tensor],
    y0: Tensor,
    params: Sequence[Any] = (),
    bck_options: Mapping[str, Any] | None = None,
    method: str | None = None,
    **fwd_options: Any,
) -> Tensor:
    """See `nthgrad.optimize.minimize`."""
    options = _translate("minimize", _methods.MINIMUM, method, fwd_options, bck_options)
    y: Tensor = optimize.minimize(fcn, y0, params, **options)
    return y


def _translate(
    caller: str,
    offered: Mapping[str | None, _methods.Method],
    method: str | None,
    fwd_options: Mapping[str, Any],
    bck_options: Mapping[str, Any] | None,
) -> dict[str, Any]:
    names = {"lbfgs": "broyden1", "anderson_acc": "anderson", **{n: n for n in offered if n}}
    method, options = _options.read(caller, names, method, fwd_options)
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
    return {
        "method": method,
        "derivative_options": _options.for_derivatives(caller, bck_options),
        **_options.accepted(options, offered[method].options),
    }
