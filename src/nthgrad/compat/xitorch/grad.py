"""`xitorch.grad`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nthgrad import linalg
from nthgrad.compat.xitorch._operator import Wrapped
from nthgrad.compat.xitorch._options import runtime_errors

__all__ = ["hess", "jac"]

Indices = int | Sequence[int] | None


def jac(fcn: Callable[..., Tensor], params: Sequence[Any], idxs: Indices = None) -> Any:
    """See `nthgrad.linalg.jac`. `idxs=None` picks the tensors that require gradients."""
    return _operators(linalg.jac, fcn, params, idxs)


def hess(fcn: Callable[..., Tensor], params: Sequence[Any], idxs: Indices = None) -> Any:
    """See `nthgrad.linalg.hess`. `idxs=None` picks the tensors that require gradients."""
    return _operators(linalg.hess, fcn, params, idxs)


@runtime_errors
def _operators(
    make: Callable[..., Any], fcn: Callable[..., Tensor], params: Sequence[Any], idxs: Indices
) -> Any:
    if idxs is None:
        idxs = [
            i for i, item in enumerate(params) if isinstance(item, Tensor) and item.requires_grad
        ]
    made = make(fcn, params, idxs)
    if isinstance(made, list):
        return [Wrapped(operator, operator.is_hermitian) for operator in made]
    return Wrapped(made, made.is_hermitian)
