"""Elementwise functions whose slopes PyTorch lacks, or loses at some points."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, special

from nthgrad._catalogue.sloped import Slopes
from nthgrad._core.private import dispatcher

_Function = Callable[[Tensor], Tensor]
_TERMS = 16  # Of a series in x²/4 over factorials. Its tenth derivative is exact for |x| < 2.
_TAIL = 5  # From here on, twice as many terms of a continued fraction are exact.


def _over_x(numerator: _Function, coefficients: Sequence[float]) -> _Function:
    """Return numerator(x) / x. Near zero, that is the series with these coefficients of x²."""

    def quotient(x: Tensor) -> Tensor:
        is_near = x.detach().abs() < 2
        near, far, series = x.where(is_near, 0), x.where(~is_near, 2), torch.zeros_like(x)
        for coefficient in reversed(coefficients):
            series = series * near * near + coefficient
        return series.where(is_near, numerator(far) / far)

    return quotient


_ORDERS = [(k, math.factorial(k)) for k in range(_TERMS)]
_I1_SERIES = [0.5 / (4**k * f * f * (k + 1)) for k, f in _ORDERS]
_i1_over_x = _over_x(special.i1, _I1_SERIES)
_j1_over_x = _over_x(special.bessel_j1, [(-1) ** k * c for k, c in enumerate(_I1_SERIES)])
_sine_slope_over_x = _over_x(  # Of sin x / x.
    lambda x: (x.cos() - x.sin() / x) / x,
    [(-1) ** (k + 1) * (2 * k + 2) / math.factorial(2 * k + 3) for k in range(_TERMS)],
)


def _i1e_slope(x: Tensor) -> Tensor:
    is_near = x.detach().abs() < 2
    near, far = x.where(is_near, 0), x.where(~is_near, 2)
    quotient = (_i1_over_x(near) * (-near.abs()).exp()).where(is_near, special.i1e(far) / far)
    slope: Tensor = special.i0e(x) - x.sign() * special.i1e(x) - quotient
    return slope


def _is_natural(y: Any) -> Any:
    return (y == abs(y)) & (abs(y) % 1 == 0)


def has_natural_exponent(_: Tensor, exponent: Any) -> bool:
    return bool(_is_natural(exponent))


def _base_slope(x: Tensor, y: Tensor) -> Tensor:
    return y * x.where((x != 0) | (y != 0), 1) ** (y - 1)


def _exponent_slope(x: Tensor, y: Tensor) -> Tensor:
    return x**y * x.where((x != 0) | (y.real < 0), 1).log()


def _lacks_logarithm(x: Tensor, *_: Tensor) -> Tensor:
    return x == 0 if x.is_complex() else x <= 0


def _is_vertical(x: Tensor, y: Any) -> Tensor:
    return (x == 0) & ~torch.as_tensor(_is_natural(y))


def _sound(slope: _Function, edge: _Function, inside: float = 0.5) -> Slopes:
    return Slopes((slope,), (edge,), inside, is_sound=True)


def _is_zero(x: Tensor) -> Tensor:
    return x == 0


def _is_end(x: Tensor) -> Tensor:
    return (x == 1) | (x == -1)


def has_no_square(x: Tensor) -> Tensor:
    return (x * x).isinf()


def _asinh_slope(x: Tensor) -> Tensor:
    unit = x.detach().abs().clamp(1, torch.finfo(x.dtype).max)
    return ((x / unit).square() + unit.reciprocal().square()).rsqrt() / unit


def _has_infinity(y: Tensor, x: Tensor) -> Tensor:
    return y.isinf() | x.isinf()


def _angle_slope(y: Tensor, x: Tensor) -> Tensor:
    is_flat = _has_infinity(y, x) | ((x == 0) & (y == 0))
    y, x = y.masked_fill(is_flat, 1), x.masked_fill(is_flat, 0)
    return x / (x * x + y * y)


def _hazard(x: Tensor) -> Tensor:
    """φ(x) / Φ(x). In the lower tail it is z + 1 / (z + 2 / (z + …)), where z = −x."""
    is_far = x.detach() < -_TAIL
    near = x.where(~is_far, 0)
    slope: Tensor = (-near * near / 2 - special.log_ndtr(near)).exp() / math.sqrt(2 * math.pi)
    if not dispatcher.may_hold(is_far):
        return slope
    fraction = z = -x.where(is_far, -_TAIL)
    for k in range(2 * _TERMS, 0, -1):
        fraction = z + k / fraction
    return fraction.where(is_far, slope)


def _log_of_sum(scale: float) -> Slopes:
    def share(a: Tensor, b: Tensor) -> Tensor:
        if not (lead := scale * (a - b)).is_complex():
            return lead.sigmoid()
        smaller = lead.where(is_behind := lead.real < 0, -lead).exp()  # The sigmoid would overflow.
        return smaller.where(is_behind, 1) / (1 + smaller)

    def is_empty(a: Tensor, b: Tensor) -> Tensor:
        return a.isinf() & (a == b)

    return Slopes((share, lambda a, b: share(b, a)), (is_empty, is_empty))


def _times_logarithm(shift: float, logarithm: _Function) -> Slopes:
    """x · log(y + shift) is zero where x is, for any y."""

    def safe(x: Tensor, y: Tensor) -> Tensor:
        return y.where((x != 0) | (y > -shift), 1)

    def is_pole(_: Tensor, y: Tensor) -> Tensor:
        return y == -shift

    slopes = lambda x, y: logarithm(safe(x, y)), lambda x, y: x / (safe(x, y) + shift)
    return Slopes(slopes, (is_pole, is_pole))


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    is_zero = x == 0
    inside = ((a - 1) * x.where(~is_zero, 1).log() - x - a.lgamma()).exp()
    at_zero = x.where(is_zero, 1) ** (a - 1) * (-x.where(is_zero, 1) - a.lgamma()).exp()
    return at_zero.where(is_zero, inside)


def _gamma_edge(a: Tensor, x: Tensor) -> Tensor:
    return _is_vertical(x, a)


SLOPES = {
    "sqrt": _sound(lambda x: x.rsqrt() / 2, _is_zero),
    "rsqrt": _sound(lambda x: x.rsqrt() ** 3 / -2, _is_zero),
    "reciprocal": _sound(lambda x: -x.reciprocal().square(), _is_zero),
    "log": _sound(Tensor.reciprocal, _is_zero),
    "log2": _sound(lambda x: x.reciprocal() / math.log(2), _is_zero),
    "log10": _sound(lambda x: x.reciprocal() / math.log(10), _is_zero),
    "log1p": _sound(lambda x: (1 + x).reciprocal(), lambda x: x == -1),
    "asin": _sound(lambda x: (1 - x * x).rsqrt(), _is_end),
    "acos": _sound(lambda x: -(1 - x * x).rsqrt(), _is_end),
    "asinh": _sound(_asinh_slope, has_no_square),
    "acosh": _sound(
        lambda x: (x - 1).rsqrt() * (x + 1).rsqrt(), lambda x: _is_end(x) | has_no_square(x), 2
    ),
    "atanh": _sound(lambda x: (1 - x * x).reciprocal(), _is_end),
    "atan": _sound(lambda x: (1 + x * x).reciprocal(), Tensor.isinf),
    "erf": _sound(lambda x: (-x * x).exp() * (2 / math.sqrt(math.pi)), Tensor.isinf),
    "erfc": _sound(lambda x: (-x * x).exp() * (-2 / math.sqrt(math.pi)), Tensor.isinf),
    "atan2": Slopes(
        (_angle_slope, lambda y, x: -_angle_slope(x, y)),
        (_has_infinity, _has_infinity),
        is_sound=True,
    ),
    "special_log_ndtr": Slopes((_hazard,), (Tensor.isinf,)),
    "special_entr": _sound(lambda x: -1 - x.log(), _is_zero),
    "pow.Tensor_Scalar": Slopes((_base_slope,), (_is_vertical,), is_sound=True),
    "pow.Tensor_Tensor": Slopes((_base_slope, _exponent_slope), (_is_vertical, _lacks_logarithm)),
    "xlogy": _times_logarithm(0, Tensor.log),
    "special_xlog1py": _times_logarithm(1, Tensor.log1p),
    "logaddexp": _log_of_sum(1),
    "logaddexp2": _log_of_sum(math.log(2)),
    "copysign": Slopes(
        (lambda x, y: x.sign() * (1 - 2 * y.signbit()), lambda x, y: torch.zeros_like(x * y))
    ),
    "sinc": Slopes((lambda x: math.pi**2 * x * _sine_slope_over_x(math.pi * x),)),
    "igamma": Slopes((None, _gamma_density), (None, _gamma_edge)),
    "igammac": Slopes((None, lambda a, x: -_gamma_density(a, x)), (None, _gamma_edge)),
    "special_zeta": Slopes((None, lambda s, q: -s * special.zeta(s + 1, q))),
    "special_i1": Slopes((lambda x: x.i0() - _i1_over_x(x),)),
    "special_i1e": Slopes((_i1e_slope,)),
    "special_spherical_bessel_j0": Slopes((lambda x: x * _sine_slope_over_x(x),)),
    "special_bessel_j0": Slopes((lambda x: -special.bessel_j1(x),)),
    "special_bessel_j1": Slopes((lambda x: special.bessel_j0(x) - _j1_over_x(x),)),
    "special_bessel_y0": Slopes((lambda x: -special.bessel_y1(x),), (_is_zero,)),
    "special_bessel_y1": Slopes(
        (lambda x: special.bessel_y0(x) - special.bessel_y1(x) / x,), (_is_zero,)
    ),
    "special_modified_bessel_i0": Slopes((special.i1,)),
    "special_modified_bessel_i1": Slopes((lambda x: x.i0() - _i1_over_x(x),)),
}


def _decaying_bessels(name: str, growth: int) -> dict[str, Slopes]:
    """K₀ and K₁, each times exp(growth · x)."""
    k0, k1 = getattr(special, name + "0"), getattr(special, name + "1")
    slopes = lambda x: growth * k0(x) - k1(x), lambda x: (growth - 1 / x) * k1(x) - k0(x)
    return {f"special_{name}{n}": Slopes((each,), (_is_zero,)) for n, each in enumerate(slopes)}


SLOPES |= _decaying_bessels("modified_bessel_k", 0)
SLOPES |= _decaying_bessels("scaled_modified_bessel_k", 1)


def has_integer_exponent(_: Tensor, exponent: Tensor) -> bool:
    """PyTorch's slope is then an integer power, which is zero for a negative exponent."""
    return not (exponent.is_floating_point() or exponent.is_complex())


def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return x * exponent.to(x.device, x.real.dtype).exp2()


def log_sigmoid(x: Tensor) -> Tensor:
    """PyTorch's second derivative subtracts the sigmoid from 1, which loses the tail."""
    is_negative = x < 0
    return x.where(is_negative, 0) - x.where(is_negative, -x).exp().log1p()


def mish(x: Tensor) -> Tensor:
    return x * (-F.logsigmoid(-x)).tanh()


def logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return x.log() - (-x).log1p()


def polar(radius: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(radius * angle.cos(), radius * angle.sin())


def complex_sign(z: Tensor) -> Tensor:
    safe = z.masked_fill(z == 0, 1)
    return (safe / safe.abs()).masked_fill(z == 0, 0)


def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def hardsigmoid(x: Tensor) -> Tensor:
    return (x / 6 + 0.5).where(x.abs() < 3, (x.detach() / 6 + 0.5).clamp(0, 1))


def glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.tensor_split(2, dim)
    return value * gate.sigmoid()
