"""The public solvers. Each gives the one root primitive another residual."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from nthgrad._core.arguments import as_real, check_callable, check_choice
from nthgrad._core.private import transforms
from nthgrad._core.private.transforms import isolated
from nthgrad._implicit.trees import joined
from nthgrad._solvers.arguments import check_params
from nthgrad.optimize import _methods
from nthgrad.optimize._compiled import calls
from nthgrad.optimize._fit import LOSSES
from nthgrad.optimize._solve import Kind, solve, value_and_gradient

_ROOT = Kind("rootfinder", _methods.ROOT, lambda f, y: f(y))
_EQUILIBRIUM = Kind("equilibrium", _methods.EQUILIBRIUM, lambda f, y: y - f(y), is_fixed_point=True)
_MINIMUM = Kind(
    "minimize", _methods.MINIMUM, lambda f, y: value_and_gradient(f, y)[1], is_minimum=True
)


@isolated
def rootfinder(
    fcn: Callable[..., Any],
    y0: Any,
    params: Sequence[Any] = (),
    *,
    bounds: Any = None,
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
        y0: The starting point, real or complex: a tensor, or a dict, tuple or list of them. The
            result has its form, and no derivative in it.
        params: More arguments for `fcn`, tensors or not.
        bounds: `(low, high)`, outside which `fcn` is never called. With one unknown in each
            problem, finite ones are a bracket: `fcn` must change its sign between them.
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
    kind = _ROOT if bounds is None else replace(_ROOT, methods=_methods.BOUNDED_ROOT)

    def on_tensors(fcn: Any, y0: Any, params: Any, bounds: Any, axes: int, status: bool) -> Any:
        return solve(
            kind, fcn, y0, params, method, axes, status, derivative_options, options, bounds
        )

    given = fcn, y0, params, bounds, batch_dims, return_status
    is_plain = bounds is derivative_options is None and method in (None, "newton")
    return calls.solve(None, options if is_plain else None, fcn, *given, on_tensors)


@isolated
def equilibrium(
    fcn: Callable[..., Any],
    y0: Any,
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
    fcn: Callable[..., Any],
    y0: Any,
    params: Sequence[Any] = (),
    *,
    bounds: Any = None,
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

    Args:
        bounds: `(low, high)`, each a number, None or a tensor that broadcasts to `y0`, or
            such things in the form of `y0`. `fcn` is never called
            outside them, and the result is differentiable in them.

    >>> nthgrad.optimize.minimize(lambda y: (y.exp() - 2 * y).sum(), torch.zeros(1))
    tensor([0.6931])
    """
    kind = _MINIMUM if bounds is None else replace(_MINIMUM, methods=_methods.BOUNDED_MINIMUM)
    return solve(
        kind,
        fcn,
        y0,
        params,
        method,
        batch_dims,
        return_status,
        derivative_options,
        options,
        bounds,
    )


@isolated
def least_squares(
    fcn: Callable[..., Any],
    y0: Any,
    params: Sequence[Any] = (),
    *,
    bounds: Any = None,
    loss: str = "linear",
    f_scale: float | Tensor = 1.0,
    batch_dims: int = 0,
    return_status: bool = False,
    derivative_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Find the y at which the squares of the residuals `fcn(y, *params)` have the least sum.

    The method is Levenberg and Marquardt's. Derivatives are those of the true minimum, with the
    residuals' curvature, and raise where the data do not determine y. The other arguments are
    those of `minimize`.

    Args:
        fcn: Returns any number of residuals, real or complex, after the `batch_dims` axes of
            `y0`. They may come in a dict, tuple or list.
        loss: "linear", or one that gives outliers less weight: "soft_l1", "huber", "cauchy" or
            "arctan", as in SciPy.
        f_scale: The size from which a residual counts as an outlier. It may be a 0-d tensor.
        **options: Also `linear_solver`: "dense", or "krylov", which never forms the Jacobian.

    >>> t, seen = torch.tensor([0.0, 1.0, 2.0]), torch.tensor([4.0, 2.0, 1.0])
    >>> nthgrad.optimize.least_squares(lambda y: y[0] * y[1] ** t - seen, torch.ones(2))
    tensor([4.0000, 0.5000])
    """
    name = "least_squares"
    check_callable(name, "fcn", fcn)
    check_params(name, params)
    check_choice(name, "loss", loss, LOSSES)
    if isinstance(f_scale, Tensor):
        is_valid = not (f_scale.ndim or transforms.in_any_batch(~(f_scale > 0) | f_scale.isinf()))
    else:
        is_valid = 0 < as_real(name, "f_scale", f_scale) < math.inf
    if not is_valid:
        raise ValueError(f"{name}: f_scale must be one positive number, got {f_scale}.")

    def plain(y: Any, *params: Any) -> Any:
        return joined(name, "the result of fcn", fcn(y, *params), batch_dims)

    def scaled(y: Any, scale: float | Tensor, *params: Any) -> Any:
        residuals = plain(y, *params)
        return residuals / scale if isinstance(residuals, Tensor) else residuals

    function: Callable[..., Any] = plain
    kind = replace(_MINIMUM, name=name, methods=_methods.FIT, loss=LOSSES[loss])
    if loss != "linear" or isinstance(f_scale, Tensor):
        function, params = scaled, (f_scale, *params)

    def on_tensors(fcn: Any, y0: Any, params: Any, bounds: Any, axes: int, status: bool) -> Any:
        return solve(kind, fcn, y0, params, None, axes, status, derivative_options, options, bounds)

    given = function, y0, params, bounds, batch_dims, return_status
    is_plain = derivative_options is None
    return calls.solve(LOSSES[loss], options if is_plain else None, fcn, *given, on_tensors)
