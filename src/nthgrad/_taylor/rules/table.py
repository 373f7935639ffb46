"""Which rule an operator has. The catalogue's form says how far the others must be nested."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue import entries
from nthgrad._core.private import lowering, observing
from nthgrad._core.private.lowering import Schema
from nthgrad._graphs.series import SERIES
from nthgrad._taylor.carried import found_in
from nthgrad._taylor.jet import Jet, Unfollowable
from nthgrad._taylor.rules import (
    compositions,
    elementwise,
    fallback,
    families,
    linear,
    matrices,
    norms,
    products,
)

Rule = Callable[..., Any]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(linear.ROW_BY_ROW, linear.row_by_row),
    **{name: elementwise.fused(name) for name in SERIES if name not in ("pow", "tanh gelu")},
    **{name: elementwise.with_square(name) for name in ("asinh", "acosh")},
    **{f"log{base}": functools.partial(elementwise.logarithm, base) for base in (2, 10)},
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot"], products.matmul),
    "add": linear.add,
    "sub": linear.subtract,
    "rsub": lambda operator, a, b, alpha=1: linear.subtract(operator, b, a, alpha),
    "clone": lambda _, x, **__: x,
    "sign": elementwise.sign,
    "_to_copy": linear.convert,
    "copy": linear.copy,
    "fill.Tensor": linear.copy,
    "mul": elementwise.multiply,
    "div.Tensor": elementwise.divide,
    "div.Scalar": elementwise.divide,
    "pow.Tensor_Scalar": elementwise.power,
    "relu": elementwise.relu,
    "gelu": elementwise.gelu,
    "softplus": elementwise.softplus,
    "elu": elementwise.elu,
    "celu": elementwise.celu,
    "linear": products.linear,
    "addmm.default": products.addmm,
    "convolution": products.convolution,
    "layer_norm": norms.layer_norm,
    "_softmax": norms.softmax,
    "_safe_softmax": functools.partial(norms.softmax, is_safe=True),
    "linalg_inv": matrices.inverse,
    "linalg_solve": matrices.solve,
    "linalg_slogdet": matrices.slogdet,
    "linalg_det": matrices.det,
}


def _find(rules: dict[str, Any], schema: Schema) -> Any:
    return rules.get(f"{schema.name}.{schema.overload}") or rules.get(schema.name)


def _entry(schema: Schema) -> entries.Entry | None:
    return entries.find(f"{schema.name}.{schema.overload}")


def takes_whole(schema: Schema, args: Any, kwargs: Any) -> bool:
    """Whether a composite operator is not to be taken apart."""
    if schema.written:
        return False
    is_ruled = _find(_RULES, schema) not in (None, linear.row_by_row)
    return is_ruled or composition(schema, args, kwargs) is not None


def composition(schema: Schema, args: Any, kwargs: Any) -> Callable[..., Tensor] | None:
    formula: Callable[..., Tensor] | None = _find(compositions.COMPOSITIONS, schema)
    if formula is None or schema.written:
        return None
    condition = compositions.CONDITIONS.get(schema.name, lambda *_, **__: True)
    with lowering.unseen():
        tensors = found_in((args, kwargs), Tensor)
        is_fit = tensors[0].ndim and all(t.numel() and not t.is_complex() for t in tensors)
        return formula if is_fit and condition(*args, **kwargs) else None


@functools.lru_cache(maxsize=4096)
def _is_constant(name: str, overload: str) -> bool:
    entry = entries.find(f"{name}.{overload}")
    is_maker = name.endswith("_like") or name.startswith("new_")
    is_constant = entry is not None and entry.form == "constant" and name not in _RULES
    return (
        is_maker
        or is_constant
        or name in ("detach", "_local_scalar_dense", "zero")
        or (name, overload) == ("fill", "Scalar")
    )


def has_effects(schema: Schema, args: Any, kwargs: Any) -> bool:
    """Whether an operator's composition draws numbers, or updates statistics."""
    named = dict(zip(schema.arguments, args, strict=False)) | kwargs
    return any(map(named.get, ("dropout_p", "training"))) or "dropout" in schema.name


def has_composition(schema: Schema) -> bool:
    return _find(compositions.COMPOSITIONS, schema) is not None


def is_constant(schema: Schema) -> bool:
    return _is_constant(schema.name, schema.overload)


@functools.cache
def rule_for(operator: Any) -> Rule:
    schema = lowering.schema_of(operator)
    if rule := _find(_RULES, schema):
        return rule  # type: ignore[no-any-return]
    if schema.name.startswith("nthgrad::"):
        return families.any_family
    form = entry.form if (entry := _entry(schema)) else None
    if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in schema.name:
        raise Unfollowable(f"it calls {operator}, which is random")
    if "batch_norm" in schema.name:
        return _unless_training
    if form == "elementwise" and torch.Tag.pointwise in operator.tags:
        is_straight = schema.name in elementwise.PIECEWISE_LINEAR.split()
        return functools.partial(elementwise.by_slopes, 1 if is_straight else None)
    if form in ("linear", "selection"):
        return functools.partial(fallback.up_to, 1)
    return _multilinear if form == "multilinear" else fallback.by_jvps


def _multilinear(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return fallback.up_to(len(found_in((args, kwargs), Jet)), operator, *args, **kwargs)


def _unless_training(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Each of the nested calls would update the running statistics."""
    if observing.written_by(operator, args, kwargs):
        raise Unfollowable(f"it calls {operator} in training")
    return fallback.by_jvps(operator, *args, **kwargs)
