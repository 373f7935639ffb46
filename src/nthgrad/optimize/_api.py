"""`rootfinder`, `equilibrium` and `minimize`: three residuals for one root primitive."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from nthgrad._core.private.transforms import isolated
from nthgrad.optimize import _methods
from nthgrad.optimize._solve import Kind, solve, value_and_gradient

_ROOT = Kind("rootfinder", _methods.ROOT, lambda f, y: f(y))
_EQUILIBRIUM = Kind("equilibrium", _methods.EQUILIBRIUM, lambda f, y: y - f(y), is_fixed_point=True)
_MINIMUM = Kind(
    "minimize", _methods.MINIMUM, lambda f, y: value_and_gradient(f, y)[1], is_minimum=True
)


@isolated
def rootfinder(
    fcn: Callable[..., Tensor],
    y0: Tensor,
    params: Sequence[Any] = (),
    *,
    method: str | None = None,
    batch_dims: int = 0,
    return_status: bool = False,
    derivative_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Find the y for which `fcn(y, *params)` is zero.

    Differentiable to any order, in every tensor in `params` and every tensor that `fcn` uses
    otherwise, wherever the Jacobian at the root is regular.

    Args:
        fcn: A pure callable that returns the shape and dtype of `y0`.
        y0: The starting point, real or complex. The result has no derivative in it.
        params: More arguments for `fcn`, tensors or not.
        method: "newton" (the default), "broyden1", "broyden2", "linearmixing" or "anderson".
        batch_dims: How many leading axes of `y0` index problems that do not affect each other.
        return_status: Return `(y, status)`, and do not raise when there is no convergence.
        derivative_options: `method` and options for the linear solves behind derivatives.
        **options: `maxiter`; `rtol` and `atol`, for the error in y; `f_tol` and `f_rtol`, for
            the residual; `progress`; `on_failure`; and the method's own.

    >>> a = torch.tensor(4.0, requires_grad=True)
    >>> y = nthgrad.optimize.rootfinder(lambda y: y**2 - a, torch.tensor(1.0))
    >>> y.item(), torch.autograd.grad(y, a)[0].item()
    (2.0, 0.25)
    """
    return solve(
        _ROOT, fcn, y0, params, method, batch_dims, return_status, derivative_options, options
    )


@isolated
def equilibrium(
    fcn: Callable[..., Tensor],
    y0: Tensor,
    params: Sequence[Any] = (),
    *,
    method: str | None = None,
    batch_dims: int = 0,
    return_status: bool = False,
    derivative_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Find the y for which `fcn(y, *params)` equals y.

    The arguments and methods are those of `rootfinder`, applied to y − fcn(y). The default is
    Anderson acceleration, from which plain iteration and Newton's method take over if it stalls.

    >>> nthgrad.optimize.equilibrium(torch.cos, torch.zeros(1))
    tensor([0.7391])
    """
    return solve(
        _EQUILIBRIUM,
        fcn,
        y0,
        params,
        method,
        batch_dims,
        return_status,
        derivative_options,
        options,
    )


@isolated
def minimize(
    fcn: Callable[..., Tensor],
    y0: Tensor,
    params: Sequence[Any] = (),
    *,
    method: str | None = None,
    batch_dims: int = 0,
    return_status: bool = False,
    derivative_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Find a y at which the real number `fcn(y, *params)` has a local minimum.

    The arguments are those of `rootfinder`, applied to the gradient. With `batch_dims`, `fcn`
    returns a value for each problem. "newton", "lbfgs", "gd" and "adam" go downhill,
    also from a maximum or a saddle; `rootfinder`'s other methods find any stationary point. The
    default is Newton's method, after L-BFGS when there are more than 100 unknowns.

    >>> nthgrad.optimize.minimize(lambda y: (y.exp() - 2 * y).sum(), torch.zeros(1))
    tensor([0.6931])
    """
    return solve(
        _MINIMUM, fcn, y0, params, method, batch_dims, return_status, derivative_options, options
    )
