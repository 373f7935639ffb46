"""xitorch's method names, options and exception types, in nthgrad's terms."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, ParamSpec, TypeVar

from nthgrad._solvers.linear import krylov

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

Method = str | Callable[..., Any] | None

SOLVE_METHODS = {
    "exactsolve": "dense",
    "custom_exactsolve": "dense",
    "bicgstab": "bicgstab",
    "gmres": "gmres",
    "scipy_gmres": "gmres",
    # xitorch's "cg" takes any system. The default method is CG wherever that applies.
    "cg": None,
    "broyden1": None,
    "lbfgs": None,
}
_RENAMED = {
    "max_niter": "maxiter",
    "verbose": "progress",
    "max_rank": "history",
    "msize": "history",
    "gamma": "momentum",
    "nguess": "block_size",
}
_KNOWN = {
    *_RENAMED,
    *("maxiter", "f_tol", "f_rtol", "x_tol", "x_rtol", "min_eps", "rtol", "atol"),
    *("alpha", "line_search", "beta", "step", "beta1", "beta2", "eps"),
    *("precond", "precond_l", "precond_r", "degen_rtol"),
    # These tune xitorch's own iterations, and mean nothing to ours.
    *("uv0", "feat_ndims", "lmbda", "custom_terminator", "posdef", "resid_calc_every"),
    *("v_init", "max_addition", "degen_atol"),
}
_OUR_MESSAGES = (
    *("rootfinder:", "equilibrium:", "minimize:", "solve:", "symeig:", "svd:", "jac:", "hess:"),
    *("LinearOperator", "get_bcasted_dims:", "SQuad:", "Interp1D:"),
    *("quad:", "solve_ivp:", "mcquad:"),
)


def runtime_errors(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Refuse bad values with `RuntimeError`, as xitorch does. A user's own errors pass."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except ValueError as error:
            if str(error).startswith(_OUR_MESSAGES):
                raise RuntimeError(str(error)) from error
            raise

    return call


def split(method: Any, given: Mapping[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """Merge both generations of options, and take the method out of them."""
    options = dict(given or {})
    options = {**(options.pop("fwd_options", None) or {}), **options}
    inner_method = options.pop("method", None)
    return inner_method if method is None else method, options


def read(
    caller: str, methods: Mapping[str, str | None], method: Any, given: Mapping[str, Any] | None
) -> tuple[str | None, dict[str, Any]]:
    """Return nthgrad's method, and the options under nthgrad's names."""
    method, options = split(method, given)
    if method is not None and not (isinstance(method, str) and method.lower() in methods):
        listed = ", ".join(map(repr, methods))
        raise RuntimeError(f"{caller}: method must be one of {listed}, got {method!r}.")
    for name in options.keys() - _KNOWN:
        raise TypeError(
            f"{caller}: xitorch has no option {name!r}. It has {', '.join(sorted(_KNOWN))}."
        )
    renamed = {_RENAMED.get(name, name): v for name, v in options.items() if v is not None}
    for switch in renamed.keys() & {"progress", "line_search"}:
        renamed[switch] = bool(renamed[switch])
    return None if method is None else methods[method.lower()], renamed


def accepted(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Keep what a method takes. Like xitorch, it warns when it does not converge."""
    kept = {
        name: value
        for name, value in options.items()
        if name in (*names, "progress") and value != float("inf")
    }
    return {**kept, "on_failure": "warn"}


def for_linear_solve(method: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    tolerance = {"rtol": options["min_eps"]} if "min_eps" in options else {}
    return {"method": method, **accepted({**tolerance, **options}, krylov.METHODS[method])}


def for_derivatives(caller: str, bck_options: Mapping[str, Any] | None) -> dict[str, Any]:
    if callable(split(None, bck_options)[0]):  # Its options are its own.
        bck_options = None
    return for_linear_solve(*read(caller, SOLVE_METHODS, None, bck_options))
