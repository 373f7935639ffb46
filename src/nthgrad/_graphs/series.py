"""The Taylor coefficients of elementwise functions.

Each function takes a point x, the highest order n, and the call's numbers.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from nthgrad._graphs.graph import Term

Parts = list[Term]


class Symbol(Protocol):
    """A `graph.Node`, or anything else with its arithmetic."""

    def call(self, kind: str, /, *others: Any) -> Any: ...
    def where(self, condition: Any, other: Any, /) -> Any: ...
    def abs(self) -> Any: ...
    def sqrt(self) -> Any: ...
    def __neg__(self) -> Any: ...
    def __add__(self, other: Any, /) -> Any: ...
    def __sub__(self, other: Any, /) -> Any: ...
    def __mul__(self, other: Any, /) -> Any: ...
    def __rtruediv__(self, other: Any, /) -> Any: ...
    def __lt__(self, other: Any, /) -> Any: ...
    def __le__(self, other: Any, /) -> Any: ...
    def __gt__(self, other: Any, /) -> Any: ...


def _polynomial(n: int, *coefficients: Term) -> Parts:
    return [*coefficients, *[0] * n][: n + 1]


def _integral(value: Term, slope: Parts) -> Parts:
    return [value, *(c / k for k, c in enumerate(slope[:-1], 1))]


def _times_x(x: Symbol, series: Parts) -> Parts:
    return [x * c + before for c, before in zip(series, [0, *series], strict=False)]


def _after(outer: Callable[[Symbol, int], Parts], inner: Parts) -> Parts:
    total: Parts = []
    for c in reversed(outer(inner[0], len(inner) - 1)):  # Horner's rule, in inner − inner[0].
        orders = range(1, len(total) + 1)
        total = [c, *(sum(inner[j] * total[k - j] for j in range(1, k + 1)) for k in orders)]
    return total


def cycle(n: int, *derivatives: Term) -> Parts:
    return [derivatives[k % len(derivatives)] / math.factorial(k) for k in range(n + 1)]


def _falling(first: Term, inverse: Term, exponent: float, n: int) -> Parts:
    """Return the series of a power of x, from its value and 1 / x."""
    series = [first]
    for k in range(n):
        series.append(series[k] * inverse * ((exponent - k) / (k + 1)))
    return series


def reciprocal(x: Symbol, n: int) -> Parts:
    return _falling(1 / x, 1 / x, -1, n)


def rsqrt(x: Symbol, n: int) -> Parts:
    return _falling(1 / x.sqrt(), 1 / x, -0.5, n)


def _natural_power(exponent: int, x: Symbol, n: int) -> Parts:
    def power(p: int) -> Term:
        return x if p == 1 else power(p // 2) * power(p - p // 2) if p > 1 else 1

    return [power(exponent - k) * math.comb(exponent, k) for k in range(n + 1)]


def _power(x: Symbol, n: int, exponent: Symbol) -> Parts:
    binomials: Parts = [1]
    for k in range(n):
        binomials.append((exponent - k) * binomials[k] / (k + 1))
    return [x.call("pow", exponent - k) * c for k, c in enumerate(binomials)]


class Riccati(NamedTuple):
    """A function y with y′ = slope + linear · (y − value) + square · (y − value)²."""

    value: Term
    slope: Term
    linear: Term
    square: float

    def series(self, n: int) -> Parts:
        y = [self.value, self.slope]
        for k in range(1, n):
            pairs = sum(y[j] * y[k - j] * (1 + (2 * j < k)) for j in range(1, k // 2 + 1))
            y.append((y[k] * self.linear + pairs * self.square) / (k + 1))
        return y[: n + 1]


def _tanh_equation(x: Symbol) -> Riccati:
    tail, below = ((x.abs() * -2).call(name) for name in ("exp", "expm1"))
    inverse = 1 / (tail + 1)
    value = (below * inverse).where(x < 0, -(below * inverse))
    return Riccati(value, tail * inverse * inverse * 4, value * -2, -1)


def _tan_equation(x: Symbol) -> Riccati:
    value = x.call("tan")
    return Riccati(value, value * value + 1, value * 2, 1)


def _sigmoid_equation(x: Symbol) -> Riccati:
    tail = (-x.abs()).call("exp")
    large = 1 / (tail + 1)
    value, rest = large.where(x > 0, tail * large), (tail * large).where(x > 0, large)
    return Riccati(value, value * rest, rest - value, -1)


RICCATI: dict[str, Callable[[Symbol], Riccati]] = {
    "tanh": _tanh_equation,
    "tan": _tan_equation,
    "sigmoid": _sigmoid_equation,
    "exp": lambda x: Riccati(x.call("exp"), x.call("exp"), 1, 0),
}


def _tanh(x: Symbol, n: int) -> Parts:
    return _tanh_equation(x).series(n)


def _sigmoid(x: Symbol, n: int) -> Parts:
    return _sigmoid_equation(x).series(n)


def _soft_ramp(x: Symbol, n: int) -> Parts:
    value = x.where(x > 0, 0) + (-x.abs()).call("exp").call("log1p")
    return _integral(value, _sigmoid(x, n))


def _either(condition: Symbol, one: Parts, other: Parts) -> Parts:
    return [a.where(condition, b) for a, b in zip(one, other, strict=True)]


def _softplus(x: Symbol, n: int, beta: Symbol, threshold: Symbol) -> Parts:
    curved = [c / beta for c in _after(_soft_ramp, _polynomial(n, x * beta, beta))]
    return _either(x * beta <= threshold, curved, _polynomial(n, x, 1))


def _elu(x: Symbol, n: int, alpha: Symbol, scale: Symbol, inner: Symbol) -> Parts:
    left = _after(SERIES["expm1"], _polynomial(n, x.where(x <= 0, 0) * inner, inner))
    curved, straight = [c * alpha for c in left], _polynomial(n, x, 1)
    # At 0, PyTorch takes the slope from the left and the curvature from the right.
    joined = _either(x <= 0, curved[:2], straight[:2]) + _either(x < 0, curved[2:], straight[2:])
    return [c * scale for c in joined]


def _bell(x: Symbol, n: int, height: float, rate: float) -> Parts:
    """Return the series of height · exp(−rate · x² / 2)."""
    series: Parts = [0, (x * x * (-rate / 2)).call("exp") * height]
    for k in range(n):
        series.append((x * series[-1] + series[-2]) * (-rate / (k + 1)))
    return series[1:]


def _gelu(x: Symbol, n: int) -> Parts:
    share = (x * -math.sqrt(0.5)).call("erfc") * 0.5
    return _times_x(x, _integral(share, _bell(x, n, 1 / math.sqrt(2 * math.pi), 1)))


def _tanh_gelu(x: Symbol, n: int) -> Parts:
    scale = 2 * math.sqrt(2 / math.pi)
    pairs = zip(_polynomial(n, x, 1), _natural_power(3, x, n), strict=True)
    return _times_x(x, _after(_sigmoid, [(a + b * 0.044715) * scale for a, b in pairs]))


def _inverse_of(name: str, outer: Callable[..., Parts], sign: int, one: int, square: int) -> Term:
    """The function's slope is sign · outer(one + square · x²)."""

    def series(x: Symbol, n: int) -> Parts:
        base = x * x + 1 if one == square else (x - 1) * (x + 1) * square
        slope = _after(outer, _polynomial(n, base, x * (2 * square), square))
        return _integral(x.call(name), [c * sign for c in slope])

    return series


_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)
SERIES: dict[str, Callable[..., Parts]] = {
    "exp": lambda x, n: cycle(n, x.call("exp")),
    "expm1": lambda x, n: [x.call("expm1"), *cycle(n, x.call("exp"))[1:]],
    "log": lambda x, n: _integral(x.call("log"), reciprocal(x, n)),
    "log1p": lambda x, n: _integral(x.call("log1p"), reciprocal(x + 1, n)),
    "sin": lambda x, n: cycle(n, x.call("sin"), x.call("cos"), -x.call("sin"), -x.call("cos")),
    "cos": lambda x, n: cycle(n, x.call("cos"), -x.call("sin"), -x.call("cos"), x.call("sin")),
    "sinh": lambda x, n: cycle(n, x.call("sinh"), x.call("cosh")),
    "cosh": lambda x, n: cycle(n, x.call("cosh"), x.call("sinh")),
    "tan": lambda x, n: _tan_equation(x).series(n),
    "tanh": _tanh,
    "asin": _inverse_of("asin", rsqrt, 1, 1, -1),
    "acos": _inverse_of("acos", rsqrt, -1, 1, -1),
    "atan": _inverse_of("atan", reciprocal, 1, 1, 1),
    "asinh": _inverse_of("asinh", rsqrt, 1, 1, 1),
    "acosh": _inverse_of("acosh", rsqrt, 1, -1, 1),
    "atanh": _inverse_of("atanh", reciprocal, 1, 1, -1),
    "erf": lambda x, n: _integral(x.call("erf"), _bell(x, n, _TWO_OVER_ROOT_PI, 2)),
    "erfc": lambda x, n: _integral(x.call("erfc"), _bell(x, n, -_TWO_OVER_ROOT_PI, 2)),
    "reciprocal": reciprocal,
    "sqrt": lambda x, n: _falling(x.sqrt(), 1 / x, 0.5, n),
    "rsqrt": rsqrt,
    "pow": _power,
    "sigmoid": _sigmoid,
    "log_sigmoid": lambda x, n: [c * -((-1) ** k) for k, c in enumerate(_soft_ramp(-x, n))],
    "softplus": _softplus,
    "silu": lambda x, n: _times_x(x, _sigmoid(x, n)),
    "mish": lambda x, n: _times_x(x, _after(_tanh, _soft_ramp(x, n))),
    "elu": _elu,
    "gelu": _gelu,
    "tanh gelu": _tanh_gelu,
}
STEEP_AT_ZERO = {"sqrt", "rsqrt", "reciprocal", "log", "pow"}


def coefficients(function: str, x: Symbol, n: int, numbers: Parts) -> Parts:
    """`function` is a key of `SERIES`, or a natural exponent in digits."""
    if function.isdigit():
        return _natural_power(int(function), x, n)
    return SERIES[function](x, n, *numbers)
