"""`xitorch.linalg`."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from nthgrad import linalg
from nthgrad._core.arguments import check_choice
from nthgrad._solvers.linear import eigen
from nthgrad.compat.xitorch import _custom, _options
from nthgrad.compat.xitorch._operator import LinearOperator, flagged, unwrapped
from nthgrad.compat.xitorch._options import runtime_errors
from nthgrad.compat.xitorch.debug.modes import is_debug_enabled

__all__ = ["lsymeig", "solve", "svd", "symeig", "usymeig"]

Options = Mapping[str, Any] | None

_EIGEN_METHODS = {"exacteig": "dense", "custom_exacteig": "dense", "davidson": "davidson"}
_ENDS = {"lowest": "smallest", "uppest": "largest", "uppermost": "largest"}


@runtime_errors
def solve(
    A: LinearOperator,
    B: Tensor,
    E: Tensor | None = None,
    M: LinearOperator | None = None,
    bck_options: Options = None,
    method: _options.Method = None,
    **fwd_options: Any,
) -> Tensor:
    """See `nthgrad.linalg.solve`."""
    _check_in_debug_mode(A, M)
    if E is None and M is not None:
        warnings.warn("solve: M is ignored, because there is no E.", stacklevel=3)
        M = None
    later = _options.for_derivatives("solve", bck_options)
    chosen, options = _options.split(method, fwd_options)
    if callable(chosen):
        return _custom.solve(chosen, (A, B, E, M), options, later)
    method, options = _options.read("solve", _options.SOLVE_METHODS, chosen, options)
    given = [options[name] for name in ("precond_r", "precond", "precond_l") if name in options]
    preconditioner = None
    for operator in map(unwrapped, given if method != "dense" else ()):
        preconditioner = operator if preconditioner is None else preconditioner @ operator
    X: Tensor = linalg.solve(
        unwrapped(A),
        B,
        E,
        unwrapped(M),
        preconditioner=preconditioner,
        derivative_options=later,
        **_options.for_linear_solve(method, options),
    )
    return X


@runtime_errors
def symeig(
    A: LinearOperator,
    neig: int | None = None,
    mode: str = "lowest",
    M: LinearOperator | None = None,
    bck_options: Options = None,
    method: _options.Method = None,
    **fwd_options: Any,
) -> tuple[Tensor, Tensor]:
    """See `nthgrad.linalg.symeig`."""
    _check_in_debug_mode(A, M)
    end = _read_end("symeig", mode)
    chosen, options = _options.split(method, fwd_options)
    if callable(chosen):
        later = _eigen_options("symeig", None, None, bck_options)
        return _custom.symeig(chosen, (A, neig, end, M), options, later)
    options = _eigen_options("symeig", chosen, options, bck_options)
    values, vectors = linalg.symeig(flagged(A), neig, end, flagged(M), **options)
    return values, vectors


def lsymeig(
    A: LinearOperator,
    neig: int | None = None,
    M: LinearOperator | None = None,
    bck_options: Options = None,
    method: _options.Method = None,
    **fwd_options: Any,
) -> tuple[Tensor, Tensor]:
    """Return `symeig`'s lowest pairs."""
    return symeig(A, neig, "lowest", M, bck_options, method, **fwd_options)


def usymeig(
    A: LinearOperator,
    neig: int | None = None,
    M: LinearOperator | None = None,
    bck_options: Options = None,
    method: _options.Method = None,
    **fwd_options: Any,
) -> tuple[Tensor, Tensor]:
    """Return `symeig`'s uppermost pairs."""
    return symeig(A, neig, "uppest", M, bck_options, method, **fwd_options)


@runtime_errors
def svd(
    A: LinearOperator,
    k: int | None = None,
    mode: str = "uppest",
    bck_options: Options = None,
    method: _options.Method = None,
    **fwd_options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `nthgrad.linalg.svd`. As in xitorch, the singular values rise."""
    _check_in_debug_mode(A)
    chosen, options = _options.split(method, fwd_options)
    if callable(chosen):
        return _custom.svd(lambda G: symeig(G, k, mode, None, bck_options, chosen, **options), A)
    options = _eigen_options("svd", chosen, options, bck_options)
    U, sigma, Vh = linalg.svd(unwrapped(A), k, _read_end("svd", mode), **options)
    return U.flip(-1), sigma.flip(-1), Vh.flip(-2)


def _read_end(caller: str, mode: str) -> str:
    check_choice(caller, "mode", mode.lower(), _ENDS)
    return _ENDS[mode.lower()]


def _check_in_debug_mode(*operators: LinearOperator | None) -> None:
    for operator in operators:
        if is_debug_enabled() and isinstance(operator, LinearOperator):
            operator.check()


def _eigen_options(
    caller: str, method: str | None, fwd_options: Options, bck_options: Options
) -> dict[str, Any]:
    method, options = _options.read(caller, _EIGEN_METHODS, method, fwd_options)
    if "min_eps" in options:
        options["atol"] = options["min_eps"]
    return {
        "method": method,
        "cluster_tol": (bck_options or {}).get("degen_rtol"),
        "derivative_options": _options.for_derivatives(caller, bck_options),
        **_options.accepted(options, eigen.METHODS[method]),
    }
