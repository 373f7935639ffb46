"""`xitorch.grad`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nthgrad import linalg
from nthgrad.compat.xitorch._modules import get_pure_function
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
    held = list(params)  # The operators read this list, so `uselinopparams` can change it.
    made = make(fcn, held, idxs)
    if isinstance(made, list):
        return [_Derivative(operator, fcn, held) for operator in made]
    return _Derivative(made, fcn, held)


class _Derivative(Wrapped):
    def __init__(self, inner: linalg.LinearOperator, fcn: Any, params: list[Any]) -> None:
        super().__init__(inner, inner.is_hermitian)
        self.function, self.params = get_pure_function(fcn), params

    def _getparamnames(self, prefix: str = "") -> list[str]:
        names = [f"params[{i}]" for i, item in enumerate(self.params) if isinstance(item, Tensor)]
        names += [f"function.places[{i}][0].{n}" for i, (_, n) in enumerate(self.function.places)]
        return [*super()._getparamnames(prefix), *(prefix + name for name in names)]
