"""The activations and their derivatives of every order, for tensors and kernel values alike."""

import functools
import math
from collections import Counter
from typing import Any, NamedTuple

from nthgrad._jit.elementary.logarithms import log1p_of_fraction
from nthgrad._jit.formulas import T

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554804934193349852946, 1.6732632423543772848170429916717


class Defaults(NamedTuple):
    def_alpha: float
    def_gain: float


ACTIVATIONS = {
    "linear": Defaults(0, 1),
    "relu": Defaults(0, math.sqrt(2)),
    "lrelu": Defaults(0.2, math.sqrt(2)),
    "tanh": Defaults(0, 1),
    "sigmoid": Defaults(0, 1),
    "elu": Defaults(0, 1),
    "selu": Defaults(0, 1),
    "softplus": Defaults(0, 1),
    "swish": Defaults(0, math.sqrt(2)),
}


class Activation(NamedTuple):
    """clamp(gain · act(x)). The numbers are scalars of the same kind as x.

    `library` is torch, or the kernels' `elementary`.
    """

    act: str
    library: Any
    alpha: Any
    gain: Any
    clamp: Any = None  # None for no limit.

    def derivative(self, x: T, order: int) -> T:
        """At a kink the slope is the one on the left, and a result exactly at the clamp is free."""
        result: T = self._bare(x, order) * self.gain
        if self.clamp is None:
            return result
        if order:
            return result.where(~self.is_clamped(x), 0)
        below_top = result.where(~(result > self.clamp), self.clamp)
        return below_top.where(~(result < -self.clamp), -self.clamp)

    def is_clamped(self, x: T) -> T:
        is_beyond: T = (self._bare(x, 0) * self.gain).abs() > self.clamp
        return is_beyond

    def _bare(self, x: T, order: int) -> T:
        library, act = self.library, self.act
        zero = x.where(x < x, 0)
        identity = x if order == 0 else zero + (order == 1)
        result: T
        if act == "linear":
            result = identity
        elif act == "relu":
            result = identity.where(~(x <= 0), 0)
        elif act == "lrelu":
            result = identity.where(x > 0, identity * self.alpha)
        elif act in ("elu", "selu"):
            left = (library.exp if order else library.expm1)(-x.abs())
            scale, alpha = (_SELU_SCALE, _SELU_ALPHA) if act == "selu" else (1, 1)
            result = identity.where(x > 0, left * alpha) * scale
        elif act == "sigmoid":
            result = self._sigmoid(x, order)
        elif act == "tanh" and order:  # tanh x = 2 σ(2x) − 1
            result = self._sigmoid(x * 2, order) * 2.0 ** (order + 1)
        elif act == "tanh":
            result = library.tanh(x)
        elif act == "softplus" and order:
            result = self._sigmoid(x, order - 1)
        elif act == "softplus":
            result = x.where(x > 0, 0) + log1p_of_fraction(library.exp(-x.abs()))
        else:  # Leibniz's rule for x σ(x).
            result = x * self._sigmoid(x, order)
            if order:
                result = result + self._sigmoid(x, order - 1) * order
        return result

    def _sigmoid(self, x: T, order: int) -> T:
        # In s = σ(x) and c = σ(−x), so that neither tail cancels.
        tail = self.library.exp(-x.abs())
        large = (tail * 0 + 1) / (tail + 1)
        small = tail * large
        s, c = large.where(x > 0, small), small.where(x > 0, large)
        terms = [
            math.prod([s] * (i - 1) + [c] * j, start=s) * float(count)
            for (i, j), count in _sigmoid_terms(order).items()
        ]
        total: T = sum(terms[1:], terms[0])
        return total


@functools.cache
def _sigmoid_terms(order: int) -> Counter[tuple[int, int]]:
    """Return the coefficient of each sⁱ cʲ in σ's derivative, from s′ = s c and c′ = −s c."""
    if order == 0:
        return Counter({(1, 0): 1})
    terms: Counter[tuple[int, int]] = Counter()
    for (i, j), count in _sigmoid_terms(order - 1).items():
        terms[i, j + 1] += i * count
        if j:
            terms[i + 1, j] -= j * count
    return terms
