"""L_k(t) = log((−1)ᵏ φ⁽ᵏ⁾(t)) for any generator φ: every formula of a copula is made of these."""

import functools
import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._catalogue import switch
from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import pullback
from nthgrad.copula._series import Series

Phi = Callable[[Tensor], Tensor]

_MOST_BY_SERIES = 150  # 1 / k! leaves float64 soon after.
_MOST_BY_AUTOGRAD, _QUICK_BY_AUTOGRAD = 12, 5
_REMEDY = "Give phi a method log_derivative(t, order)."


def anywhere(mask: Tensor) -> bool:
    return bool(transforms.in_any_batch(mask.any()))


def working_dtype(caller: str, phi: Phi, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return float64 if φ can run in it: t and φ's derivatives soon leave float32's range."""
    with torch.no_grad():
        try:
            t = torch.ones(2, dtype=torch.float64, device=device)
            value = phi(t)
        except (RuntimeError, TypeError):  # As from a product with float32 weights.
            t = torch.ones(2, dtype=torch.promote_types(dtype, torch.float32), device=device)
            value = phi(t)
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.shape == t.shape):
        got = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else value
        raise ValueError(
            f"{caller}: phi must return a real tensor with the shape of its argument, (2,), "
            f"got {got}."
        )
    return value.dtype


def log_ratio(phi: Phi, t: Tensor, y: Tensor) -> Tensor:
    """Return log(φ(t) / y), as accurately as φ allows."""
    if _knows_its_derivatives(phi):
        return log_derivative(phi, t, 0) - y.log()
    return (phi(t.reshape(-1)).reshape(t.shape) / y).log()


def log_derivative(phi: Phi, t: Tensor, order: int) -> Tensor:
    flat = t.reshape(-1)
    with switch.in_this_thread():
        if _knows_its_derivatives(phi):
            result: Tensor = phi.log_derivative(flat, order)  # type: ignore[attr-defined]
        elif order == 0:
            result = phi(flat).log()
        else:
            result = _from_values(phi, flat, order)
    return result.reshape(t.shape)


def _knows_its_derivatives(phi: Phi) -> bool:
    """An inherited `log_derivative` does not describe a subclass's own `forward`."""
    for kind in type(phi).__mro__:
        if "log_derivative" in vars(kind):
            return True
        if vars(kind).keys() & {"forward", "__call__"}:
            break
    return "log_derivative" in getattr(phi, "__dict__", ())


def _from_values(phi: Phi, t: Tensor, order: int) -> Tensor:
    """Use the terms c_k = (−h)ᵏ φ⁽ᵏ⁾(t) / k! of φ(t − h s). With h = t, they sum to 1."""
    if order > _MOST_BY_SERIES:
        raise ValueError(
            f"Copula: phi can be differentiated at most {_MOST_BY_SERIES} times, once for each "
            f"dimension, got {order}. {_REMEDY}"
        )
    limits = torch.finfo(t.dtype)
    h = torch.where(t == 0, limits.eps, t.detach())
    value, first, last = _terms(phi, t, h, order)
    faint = last < limits.tiny**0.5
    if order > 1 and anywhere(faint):
        # Where φ is still flat, step by φ / |φ′|. Jensen's inequality then gives c_k ≥ φ / k!.
        stretch = (value / first).detach().nan_to_num(1, 1).clamp(min=1)
        h = torch.where(faint, h * stretch, h)
        last = _terms(phi, t, h, order)[2]
    if order > 2:  # Another step rounds differently, which shows cancellation.
        again = _terms(phi, t.detach(), 0.9 * h, order)[2].detach() / 0.9**order
        error = (again - last.detach()).abs() - limits.tiny**0.9
        if anywhere(error > limits.eps**0.25 * last.abs()):
            raise ValueError(
                f"Copula: phi's derivative of order {order} loses nearly all of its digits to "
                f"cancellation at a point. {_REMEDY}"
            )
        if anywhere(error > limits.eps**0.5 * last.abs()):
            warnings.warn(
                f"Copula: phi's derivative of order {order} loses over half of its digits to "
                f"cancellation at a point. {_REMEDY}",
                RuntimeWarning,
                stacklevel=2,
            )
    if anywhere(last < 0):
        raise ValueError(
            f"Copula: phi must be completely monotone, but its derivative of order {order} has the "
            f"wrong sign at a point. If rounding is the cause: {_REMEDY}"
        )
    return last.log() + math.lgamma(order + 1) - order * h.log()


def _terms(phi: Phi, t: Tensor, h: Tensor, order: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return c₀, c₁ and the term of this order."""
    try:
        with torch.enable_grad():  # So that the series notices where gradients are turned off.
            series = phi(Series([t, -h], order))  # type: ignore[arg-type]
        if not isinstance(series, Series):
            raise TypeError("its result did not come from its argument")
        return series.value, series.term(1), series.term(order)
    except Exception as error:  # A fault of phi's own recurs below.
        problem = (
            f"Copula: Taylor mode cannot follow phi ({str(error).splitlines()[:1]}), and the cost "
            f"of {order} nested derivatives is exponential. {_REMEDY}"
        )
    if order > _MOST_BY_AUTOGRAD:
        raise NotImplementedError(problem)
    if order > _QUICK_BY_AUTOGRAD:
        warnings.warn(problem, stacklevel=2)

    def term(k: int, t: Tensor) -> Tensor:
        return phi(t) if k == 0 else pullback(functools.partial(term, k - 1), t)[1](-h / k)[0]

    return term(0, t), term(1, t), term(order, t)
