"""Smooth functions that `torch.distributions` writes with kinks.

A binomial's log probability has |logits| and two clamps, and their slopes at 0 do not fit together.
All the kinks of one such function have one argument. So each takes the side where that is positive.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributions import Binomial, Laplace
from torch.overrides import TorchFunctionMode

from nthgrad._catalogue import switch
from nthgrad._core.private import diversion, transforms


class _OnOneSide(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if name not in ("abs", "sign", "clamp") or not result.is_floating_point():
            return result
        x: Tensor = args[0]
        beside = 1 if name == "sign" else 0 if "max" in (kwargs or ()) else x
        return result.where((x != 0) | (result != 0), beside)


def _on_one_side(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _OnOneSide():
        return function(*args, **kwargs)


def install() -> None:
    def applies() -> bool:
        return switch.is_on() and transforms.derivatives_are_possible()

    for function in (Binomial.log_prob, Laplace.cdf, Laplace.icdf, diversion.LAPLACE_DIVERGENCE):
        diversion.divert(function, _on_one_side, applies, is_compilable=True)
