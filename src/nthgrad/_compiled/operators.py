"""ATen's operators on arrays of scalars. One with no formula here is not compiled.

Smooth functions come from `series.py`, and linear operators from the catalogue. The rest are
spelled with comparisons, so that a solver sees every jump and kink.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from nthgrad._catalogue import entries
from nthgrad._core.private import proxies
from nthgrad._graphs import series
from nthgrad._graphs.scalars import CONSTANT, PICK, SEARCH, TABLE, Refusal, Scalar
from nthgrad._implicit.operations import exports_values

_MOST_POWER = 16  # That is written as products.
_DTYPES = {torch.float32, torch.float64, torch.bool, torch.int64, torch.int32}
# They look linear or harmless, but stop derivatives or depend on how memory is laid out.
_NOT_LINEAR = {"detach", "as_strided", "as_strided_scatter", "native_dropout", "_fused_dropout"}


def _power(x: Scalar, exponent: Scalar) -> Scalar:
    p = exponent.detail if exponent.kind == CONSTANT else math.inf
    if not (abs(p) <= _MOST_POWER and p % 0.5 == 0):
        return x.call("pow", exponent)
    if p == 0.5:
        return x.smooth("sqrt")
    if p % 1:  # Its slope at 0 is finite from 1.5 on, unlike that of x √x.
        return x.call("pow", exponent)
    whole = functools.reduce(operator.mul, [x] * abs(int(p)), x.graph.one)
    return whole if p >= 0 else 1 / whole


def _floor(x: Scalar) -> Scalar:
    return x.call("floor")


def _trunc(x: Scalar) -> Scalar:
    return (-_floor(-x)).where(x < 0, _floor(x))


def _round(x: Scalar) -> Scalar:
    """Halves go to the even neighbour."""
    up = _floor(x + 0.5)
    return (2 * _floor(up * 0.5)).where(up - x >= 0.5, up)


def _abs(x: Scalar) -> Scalar:
    return (-x).where(x < 0, x)


def _maximum(a: Scalar, b: Scalar) -> Scalar:
    """The mean serves for a tie, and passes on a NaN."""
    return a.where(a > b, b.where(a < b, (a + b) * 0.5))


def _minimum(a: Scalar, b: Scalar) -> Scalar:
    return b.where(a > b, a.where(a < b, (a + b) * 0.5))


def _clamp(x: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Scalar:
    """A bound that is NaN must not pass unnoticed."""
    if min is not None:
        x = x.where(x >= min, min.where(x < min, math.nan))
    return x if max is None else x.where(x <= max, max.where(x > max, math.nan))


def _divide(a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is None:
        return a / b
    return (_floor if rounding_mode == "floor" else _trunc)(a / b)


def _elu(x: Scalar, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Scalar:
    return x.where(x > 0, (x * input_scale).smooth("expm1") * alpha) * x.like(scale)


def _atan2(y: Scalar, x: Scalar) -> Scalar:
    """Each half of the plane has a formula that stays smooth a little beyond it."""
    behind = (-y).call("atan2", -x) + y.like(-math.pi).where(y < 0, math.pi)
    return behind.where(x < 0, y.call("atan2", x))


def _log_sum(a: Scalar, b: Scalar) -> Scalar:
    top = a.call("shift", b)
    return top + ((a - top).smooth("exp") + (b - top).smooth("exp")).smooth("log")


def _hardsigmoid(x: Scalar) -> Scalar:
    return _clamp(x + 3, x.like(0), x.like(6)) * (1 / 6)


def truth(x: Scalar) -> Scalar:
    return x if is_flag(x) else x.ne(0)


def is_flag(x: Scalar) -> bool:
    """Whether it is known to be 0 or 1."""
    if x.kind == "*" or (x.kind == "-" and x.arguments[0] is x.graph.one):
        return all(map(is_flag, x.arguments))
    return x.kind in ("<", "<=", "isnan") or x in (x.graph.zero, x.graph.one)


def _either(a: Scalar, b: Scalar) -> Scalar:
    return 1 - (1 - truth(a)) * (1 - truth(b))


def converted(x: Scalar, source: torch.dtype, target: torch.dtype) -> Scalar:
    if target == torch.bool:
        return truth(x)
    return _trunc(x) if source.is_floating_point and not target.is_floating_point else x


def _smooth(name: str) -> Callable[..., Scalar]:
    return lambda x: x.smooth(name)


_WITH_NUMBERS = {"pow", "softplus", "elu", "gelu", "tanh gelu", "log_sigmoid", "reciprocal"}
EACH: dict[str, Callable[..., Scalar]] = {
    **{name: _smooth(name) for name in series.SERIES.keys() - _WITH_NUMBERS},
    **{name: getattr(operator, name) for name in ("mul", "neg", "lt", "le", "gt", "ge")},
    "eq": Scalar.eq,
    "ne": Scalar.ne,
    "isnan": lambda x: x.call("isnan"),
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "addcmul": lambda a, b, c, value=1: a + b * c * value,
    "addcdiv": lambda a, b, c, value=1: a + b / c * value,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "exp2": lambda x: (x * math.log(2)).smooth("exp"),
    "log2": lambda x: x.smooth("log") * (1 / math.log(2)),
    "log10": lambda x: x.smooth("log") * (1 / math.log(10)),
    "softplus": lambda x, beta=1, threshold=20: x.smooth("softplus", beta, threshold),
    "gelu": lambda x, approximate="none": x.smooth(
        "gelu" if approximate == "none" else "tanh gelu"
    ),
    "atan2": _atan2,
    "abs": _abs,
    "sign": lambda x: (x > 0) - (x < 0),
    "sgn": lambda x: (x > 0) - (x < 0),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": _trunc,
    "round": _round,
    "frac": lambda x: x - _trunc(x),
    "floor_divide": lambda a, b: _floor(a / b),
    "remainder": lambda a, b: a - b * _floor(a / b),
    "fmod": lambda a, b: a - b * _trunc(a / b),
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, x.like(min_val), x.like(max_val)),
    "relu": lambda x: x.like(0).where(x <= 0, x),
    "leaky_relu": lambda x, negative_slope=0.01: x.where(x > 0, x * negative_slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / x.like(alpha)),
    "threshold": lambda x, threshold, value: value.where(x <= threshold, x),
    "hardshrink": lambda x, lambd=0.5: x.like(0).where(_abs(x) <= lambd, x),
    "softshrink": lambda x, lambd=0.5: x - _clamp(x, -x.like(lambd), x.like(lambd)),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hypot": lambda a, b: (a * a + b * b).smooth("sqrt"),
    "logaddexp": _log_sum,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "where": lambda condition, a, b: a.where(condition, b),
    "masked_fill": lambda x, mask, value: value.where(mask, x),
    "logical_not": lambda x: 1 - truth(x),
    "logical_and": lambda a, b: truth(a) * truth(b),
    "logical_or": _either,
}
# Only for masks.
BITWISE = {f"bitwise_{name}": f"logical_{name}" for name in ("not", "and", "or")}


def _folded(function: Callable[[Scalar, Scalar], Scalar]) -> Callable[..., Any]:
    def reduce(x: Any, dim: Any = None, keepdim: bool = False, dtype: object = None) -> Any:
        x = np.atleast_1d(x)
        for axis in [dim] if isinstance(dim, int) else dim or range(x.ndim):
            x = np.frompyfunc(function, 2, 1).reduce(x, axis, keepdims=True)
        return x

    return reduce


def _norm(x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if ord not in (1, 2):
        raise Refusal(f"it takes a norm of order {ord}")
    if ord == 1 or x.size == 1:
        return _folded(operator.add)(np.frompyfunc(_abs, 1, 1)(x), dim)
    return np.frompyfunc(_smooth("sqrt"), 1, 1)(_folded(operator.add)(x * x, dim))


def _log_softmax(x: Any, dim: int, half_to_float: bool = False) -> Any:
    return x - _folded(_log_sum)(x, dim)


def _plus_product(bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Any:
    return bias * beta + (a @ b) * alpha


def _cross(a: Any, b: Any, dim: int = -1) -> Any:
    return np.roll(a * np.roll(b, -1, dim) - np.roll(a, -1, dim) * b, -1, dim)


def _tables(x: Any, dim: int) -> Any:
    """Join the scalars along one axis into tables. That axis keeps a length of 1."""
    rows = np.moveaxis(np.atleast_1d(x), dim, -1)
    tables = [row[0].graph.node(TABLE, [*row]) for row in rows.reshape(-1, rows.shape[-1])]
    return np.moveaxis(np.array(tables, object).reshape(*rows.shape[:-1], 1), -1, dim)


_pick = np.frompyfunc(lambda table, index: table.call(PICK, index), 2, 1)


def _gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    return _pick(_tables(x, dim)[(*map(slice, index.shape),)], index)


def _index_select(x: Any, dim: int, index: Any) -> Any:
    tables = _tables(x, dim)
    return _pick(tables.reshape(math.prod(tables.shape[:dim]), 1, -1), index.reshape(-1, 1))


def _index(x: Any, indices: Sequence[Any]) -> Any:
    *before, index = indices
    if any(each is not None for each in before):
        raise Refusal("it uses several indices at once that depend on its arguments")
    length = x.shape[len(before)]
    from_start = np.frompyfunc(lambda n: n + length * (n < 0), 1, 1)
    return _index_select(x, len(before), np.asarray(from_start(index)))


def _search(knots: Any, x: Any, right: bool = False, side: str = "", **others: Any) -> Any:
    if others.get("sorter") is not None or not isinstance(x, np.ndarray):
        raise Refusal("it searches with a sorter, or for a plain number")
    tables, is_right = _tables(knots, -1), right or side == "right"
    return np.frompyfunc(lambda *pair: pair[0].graph.node(SEARCH, pair, is_right), 2, 1)(tables, x)


# With indices that depend on the function's arguments.
LOOKUPS: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "index_select": _index_select,
    "index": _index,
}
# These get whole arrays. Only the order of their results' elements matters, and not its shape.
WHOLE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "mv", "dot", "bmm"), operator.matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _plus_product),
    "linalg_cross": _cross,
    "linalg_vector_norm": _norm,
    "searchsorted": _search,
    "bucketize": lambda x, knots, **options: _search(knots, x, **options),
    "prod": _folded(operator.mul),
    **dict.fromkeys(("amax", "max"), _folded(_maximum)),
    **dict.fromkeys(("amin", "min"), _folded(_minimum)),
    "logsumexp": _folded(_log_sum),
    "_log_softmax": _log_softmax,
    "_softmax": lambda *given: np.frompyfunc(_smooth("exp"), 1, 1)(_log_softmax(*given)),
}
# They ignore the values of their first argument.
MAKERS = {f"{name}_like" for name in ("zeros", "ones", "empty", "full")}
MAKERS |= {f"new_{name}" for name in ("zeros", "ones", "empty", "full")}
_OTHERS = {"copy", "_to_copy", "fill", "zeros", "ones", "empty", "full", "scalar_tensor", "arange"}


def base_name(aten: Any) -> str:
    return proxies.name_of_operator(aten).removesuffix("_")


def is_linear(name: str) -> bool:
    entry = entries.find(name)
    return bool(entry and entry.form == "linear" and name not in _NOT_LINEAR)


def checked(aten: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator, if it can be compiled."""
    name = base_name(aten)
    tables = EACH, BITWISE, WHOLE, MAKERS, _OTHERS
    if not (any(name in table for table in tables) or is_linear(name)) or "out" in kwargs:
        raise Refusal(f"it calls {name}, which has no formula for kernels")
    result = aten(*args, **kwargs)
    if name in WHOLE and not isinstance(result, torch.Tensor):
        raise Refusal(f"it calls {name} for indices")
    for each in result if isinstance(result, (tuple, list)) else [result]:
        if not isinstance(each, torch.Tensor) or each.dtype not in _DTYPES:
            raise Refusal(f"it calls {name} for a result that is neither float32 nor float64")
    return result


def is_pytorchs(function: Any, name: str, args: Sequence[Any]) -> bool:
    """Whether it is one of PyTorch's own functions, and lets derivatives through."""
    module = getattr(function, "__module__", None) or "torch"
    stops = name in ("data", "detach_", "requires_grad_", "register_hook", "retain_grad")
    return module.partition(".")[0] == "torch" and not stops and not exports_values(name, args)
