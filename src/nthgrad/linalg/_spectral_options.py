"""The options that `symeig` and `svd` share, and their choice of method."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nthgrad._core.arguments import as_flag, check_choice, check_integer
from nthgrad._solvers.control import Control
from nthgrad._solvers.linear import eigen, krylov
from nthgrad._solvers.options import check_option
from nthgrad.linalg._operator import LinearOperator

TOO_MANY_COPIES = (
    "a wanted value is repeated more often than the iterative method follows, and a derivative "
    "needs every copy. Use a larger block_size, or method='dense'."
)
_ADVICE = "Try a preconditioner, a larger maxiter or block_size, a looser rtol, or method='dense'."


class Request(NamedTuple):
    """A call's checked arguments."""

    wanted: int
    is_lowest: bool
    cluster_tol: float | None
    return_blocks: bool
    return_status: bool
    control: Control


def read_request(
    caller: str,
    A: LinearOperator,
    k: int | None,
    mode: str,
    method: str | None,
    cluster_tol: float | None,
    flags: tuple[bool, bool],
    derivative_options: object,
    options: Mapping[str, Any],
) -> Request:
    """`flags` are `return_blocks` and `return_status`."""
    if not (available := min(A.shape[-2:])):
        raise ValueError(f"{caller}: A must have rows and columns, got shape {tuple(A.shape)}.")
    check_choice(caller, "mode", mode, ("smallest", "largest"))
    control = Control.for_solver(
        caller, eigen.METHODS, method, options, _ADVICE, krylov.METHODS, derivative_options
    )
    later = replace(control.derived, double_tolerance=1e-13)  # As accurate as the pairs.
    return Request(
        check_integer(caller, "k", available if k is None else k, 1, available),
        mode == "smallest",
        check_option(caller, "cluster_tol", cluster_tol),
        as_flag(caller, "return_blocks", flags[0]),
        as_flag(caller, "return_status", flags[1]),
        replace(control, derivative=later),
    )


def goes_dense(method: str | None, is_cheap: bool, size: int, count: int) -> bool:
    """A caller who wants a third of the vectors asks for as much memory as the matrix takes."""
    return method == "dense" or (method is None and is_cheap) or not eigen.fits(size, count)
