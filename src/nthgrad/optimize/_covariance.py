"""The uncertainty of a fit's unknowns, from the Jacobian of its residuals."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import as_flag, check_callable
from nthgrad._core.private.transforms import isolated
from nthgrad._implicit import leaks
from nthgrad._implicit.closure import Closure
from nthgrad._implicit.trees import Tree, joined
from nthgrad._implicit.values import examine, examine_first
from nthgrad._solvers import arguments
from nthgrad._solvers.control import SingularError
from nthgrad.linalg import jac
from nthgrad.optimize import _review
from nthgrad.optimize._fit import in_pairs


@isolated
def covariance(
    fcn: Callable[..., Any], y: Any, params: Sequence[Any] = (), *, absolute: bool = False
) -> Tensor:
    """Return the covariance of the unknowns `y` that `least_squares` has fitted.

    It is s² (JᵀJ)⁻¹, as in SciPy's `curve_fit`, where J is the Jacobian of the residuals. The roots
    of its diagonal are the standard errors. It is differentiable to any order, and raises
    `SingularError` where the data do not determine `y`.

    Args:
        fcn: Returns the residuals, as for `least_squares`.
        y: The fitted tensor, or a dict, tuple or list of them.
        params: More arguments for `fcn`.
        absolute: Whether `fcn` has divided each residual by its known standard deviation, so that
            s² is 1. Otherwise s² is their sum of squares, over their number less the unknowns'.

    Returns:
        A real matrix with a row for each number of `y`, in order. A complex one has two.

    >>> seen = torch.tensor([1.0, 2.0, 6.0])
    >>> nthgrad.optimize.covariance(lambda y: y - seen, seen.mean())
    tensor([[2.3333]])
    """
    check_callable("covariance", "fcn", fcn)
    arguments.check_params("covariance", params)
    absolute, tree = as_flag("covariance", "absolute", absolute), Tree("covariance", "y", y)

    def residuals(vector: Tensor, *params: Any) -> Tensor:
        name = "the result of fcn"
        result = joined("covariance", name, fcn(tree.unpack(vector), *params))
        if arguments.check_tensor("covariance", name, result).dtype.to_real() != vector.dtype:
            raise TypeError(
                f"covariance: fcn must return the precision of y, {vector.dtype}, "
                f"got {result.dtype}."
            )
        return in_pairs(result).reshape(-1)

    closure, size = Closure("covariance", residuals, params), len(tree.vector)
    count = len(closure.observe(tree.vector))
    if count < size + (not absolute):
        raise SingularError(
            f"covariance: {size} unknowns need {'as many' if absolute else 'more'} residuals, got "
            f"{count}. Add data, or divide by known errors and pass absolute=True."
        )

    def function(vector: Tensor) -> Tensor:
        result: Tensor = closure.evaluate([vector], closure.tensors)
        return result

    def has_leak(vector: Tensor, *tensors: Tensor) -> bool:
        return leaks.leaks(lambda x: closure.evaluate([x], tensors), vector)

    if closure.exports and examine_first(has_leak, tree.vector, *closure.tensors):
        raise RuntimeError(f"covariance: fcn's slope in y {leaks.REMEDY}")
    matrix = jac(function, [tree.vector], 0).fullmatrix()
    if not examine(lambda values: _review.determines(values.tensors[0]), matrix):
        raise SingularError(
            "covariance: the data do not determine y: the Jacobian of the residuals is singular "
            "to working precision, or not finite. Remove redundant unknowns, or use float64."
        )
    # Through J = QR, since JᵀJ has the square of its condition number.
    units = matrix.detach().abs().amax(0)
    identity = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
    root = torch.linalg.solve_triangular(torch.linalg.qr(matrix / units).R, identity, upper=True)
    root = root / units[:, None]
    variance = 1 if absolute else function(tree.vector).square().sum() / (count - size)
    result: Tensor = root * variance @ root.mT
    return result
