"""The options that `symeig` and `svd` share, and their choice of method."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from nthgrad._core.arguments import check_choice, check_integer
from nthgrad._solvers.control import Control, Outcome, Status
from nthgrad._solvers.linear import eigen, krylov
from nthgrad.linalg._operator import LinearOperator

TOO_MANY_COPIES = (
    "a wanted value is repeated more often than the iterative method follows, and a derivative "
    "needs every copy. Use a larger block_size, or method='dense'."
)
_ADVICE = "Try a preconditioner, a larger maxiter or block_size, a looser rtol, or method='dense'."


def read_options(
    caller: str, method: str | None, options: Mapping[str, Any], derivative_options: object
) -> tuple[Control, Control]:
    control = Control.for_solver(
        caller, eigen.METHODS, method, options, _ADVICE, krylov.METHODS, derivative_options
    )
    return control, replace(control.derived, double_tolerance=1e-13)  # As accurate as the pairs.


def wants_smallest(caller: str, mode: str) -> bool:
    check_choice(caller, "mode", mode, ("smallest", "largest"))
    return mode == "smallest"


def read_count(caller: str, name: str, value: int | None, A: LinearOperator) -> int:
    """Return how many values are wanted. None means all."""
    if not (available := min(A.shape[-2:])):
        raise ValueError(f"{caller}: A must have rows and columns, got shape {tuple(A.shape)}.")
    return check_integer(caller, name, available if value is None else value, 1, available)


def goes_dense(method: str | None, is_cheap: bool, size: int, count: int) -> bool:
    """A caller who wants a third of the vectors asks for as much memory as the matrix takes."""
    return method == "dense" or (method is None and is_cheap) or not eigen.fits(size, count)


def exact_status(values: Tensor) -> Status:
    zero = values.new_zeros(values.shape[:-1])
    return Outcome(values, zero == 0, 1, zero).status
