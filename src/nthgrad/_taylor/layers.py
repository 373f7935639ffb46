"""A short way to the rules of linear layers and activations, which are most of a network's calls.

Lowering such a call takes longer than its kernel does on a small batch.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._taylor.jet import Jet
from nthgrad._taylor.memory import Memory, Place, dense
from nthgrad._taylor.rules import products

_DEFAULTS = {"inplace": False, "approximate": "none"}


def _linear(x: Jet, weight: Any = None, bias: Any = None) -> Jet | None:
    if not (
        isinstance(weight, Tensor)
        and weight.ndim == 2
        and (bias is None or (isinstance(bias, Tensor) and bias.ndim == 1))
    ):
        return None
    y: Jet = products.linear(None, x, weight, bias)
    return y


def _activation(name: str) -> Callable[..., Jet | None]:
    return lambda x, *others: None if others else x.fused(name)


RULES: dict[Any, Callable[..., Jet | None]] = {F.linear: _linear}
RULES |= {getattr(F, name): _activation(name) for name in ("silu", "gelu", "mish")}
RULES |= {
    getattr(owner, name): _activation(name)
    for name in ("tanh", "sigmoid", "sin", "cos", "exp")
    for owner in (torch, Tensor)
}


def run(func: Any, source: Place, args: Any, kwargs: dict[str, Any]) -> Place | None:
    """Return nothing for an unusual call."""
    x, points = source.jet, source.memory.run
    is_usual = (
        x.ndim
        and x.dtype.is_floating_point
        and all(k in _DEFAULTS and _DEFAULTS[k] == v for k, v in kwargs.items())
    )
    if not (is_usual and source.view == source.memory.layout == dense(x.shape)):
        return None
    if not x.shape[-1] or (points or 0) % x.shape[-1] or not (y := RULES[func](x, *args)):
        return None
    layout = dense(y.shape)
    return Place(Memory(y, layout, points and points // x.shape[-1] * y.shape[-1]), layout, y)
