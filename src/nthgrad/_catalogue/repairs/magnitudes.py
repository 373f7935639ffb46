"""Functions of large numbers, whose higher derivatives underflow on the way to an ordinary result.

The curvature of log(1e25 · t) is −1 at t = 1. On the way, the chain rule needs 1 / 1e50, which is 0
in single precision. Powers and logarithms are taken of x / unit instead, and other functions in
double precision.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.routing import OperatorCall, Treatment, by_formula, is_dense
from nthgrad._core.private import dispatcher, transforms

_LOGARITHMS = {"log": torch.log, "log2": torch.log2, "log10": torch.log10}
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}
NAMES = *_LOGARITHMS, *_EXPONENTS, "log1p", "pow.Tensor_Scalar"
WIDENED = "xlogy", "special_xlog1py", "pow.Tensor_Tensor", "digamma", "polygamma"
_ORDER = 6  # Up to this one, no derivative of a smaller number underflows.


def in_own_units(name: str, at_edges: Treatment) -> Treatment:
    """`at_edges` treats zeros. One pass over the values rules out both for most calls."""
    rescaled = by_formula(functools.partial(_rescaled, name))

    def treat(call: OperatorCall) -> Any:
        x, *exponent = call.args
        is_real = x.is_floating_point() and complex not in map(type, exponent)
        if not (is_real and is_dense(x) and dispatcher.has_values(x)):
            return at_edges(call)
        *_, plain = transforms.layers(x)
        low, high = map(float, plain.detach().aminmax()) if plain.numel() else (1, 1)
        if -(limit := _limit(x.dtype)) <= low <= high <= limit:
            return call.proceed() if low > 0 else at_edges(call)
        return (rescaled if dispatcher.may_hold(_is_large(x)) else at_edges)(call)

    return treat


def in_double(otherwise: Treatment | None) -> Treatment:
    def treat(call: OperatorCall) -> Any:
        if not needs_double(call.tensors):
            return otherwise(call) if otherwise else call.proceed()
        return by_formula(functools.partial(_widened, call.operator))(call)

    return treat


def needs_double(tensors: Sequence[Tensor]) -> bool:
    """Whether they are real and narrower than that, with a large number among them."""
    if any(t.is_complex() or t.is_mps or (t.dtype == torch.float64 and t.ndim) for t in tensors):
        return False
    narrow = (t for t in tensors if t.is_floating_point() and t.dtype != torch.float64)
    return any(
        is_dense(t) and dispatcher.has_values(t) and dispatcher.may_hold(_is_large(t))
        for t in narrow
    )


def _widened(operator: Any, *args: Any) -> Any:
    return operator(*(each.double() if isinstance(each, Tensor) else each for each in args))


@functools.cache
def _limit(dtype: torch.dtype) -> float:
    limit: float = torch.finfo(torch.promote_types(dtype, torch.float32)).tiny ** (-1 / _ORDER)
    return limit


def _is_large(x: Tensor) -> Tensor:
    return (x.detach().abs() > _limit(x.dtype)) & x.isfinite()


def _rescaled(name: str, x: Tensor, *exponent: Any) -> Tensor:
    if name == "log1p":
        return (x + 1).log()
    unit = x.detach().abs().where(_is_large(x), 1)
    if logarithm := _LOGARITHMS.get(name):
        return logarithm(x / unit) + logarithm(unit)
    power = _EXPONENTS.get(name) or exponent[0]
    result: Tensor = (x / unit) ** power * unit**power
    return result
