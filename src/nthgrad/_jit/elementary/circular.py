"""Circular functions and their inverses."""

import math

from nthgrad._jit.elementary import turns
from nthgrad._jit.elementary.fits import Approximation, series
from nthgrad._jit.elementary.floats import bits, shared, signed_as
from nthgrad._jit.formulas import V
from nthgrad._jit.triton.source import Tile

# (sin r − r) / r³, (cos r − 1) / r² and (arctan r − r) / r³, in z = r².
_SINE = Approximation(
    lambda z: series(lambda k: -z / (2 * k + 2) / (2 * k + 3)) / -6, 0, 0.618, (3, 6)
)
_COSINE = Approximation(
    lambda z: series(lambda k: -z / (2 * k + 1) / (2 * k + 2)) / -2, 0, 0.618, (4, 7)
)
_ARCTAN = Approximation(
    lambda z: (series(lambda k: z / (1 + z) * 2 * k / (2 * k + 1)) / (1 + z) - 1) / z, 0, 1, (9, 21)
)


def _from_turns(x: V, r: V, quarters: V) -> tuple[V, V]:
    z, count = r * r, bits(quarters)
    sine, cosine, is_odd = r * z * _SINE(z) + r, z * _COSINE(z) + 1, (count & 1).ne(0)
    sine, cosine = cosine.where(is_odd, sine), (-sine).where(is_odd, cosine)
    is_opposite = (count & 2).ne(0)
    return x.where(x.eq(0), (-sine).where(is_opposite, sine)), (-cosine).where(is_opposite, cosine)


@shared
def _sin_and_cos(x: V) -> tuple[V, V]:
    if not isinstance(x, Tile):
        return _from_turns(x, *turns.reduced(x))
    sine, cosine = _from_turns(x, *turns.near(x))
    mend, is_far = x.program.replace_rarely, x.abs() > turns.NEAR[x.element]
    return mend(sine, is_far, x.sin), mend(cosine, is_far, x.cos)  # Triton has no wide integers.


def sin(x: V) -> V:
    return _sin_and_cos(x)[0]


def cos(x: V) -> V:
    return _sin_and_cos(x)[1]


def tan(x: V) -> V:
    sine, cosine = _sin_and_cos(x)
    return sine / cosine


@shared
def atan2(y: V, x: V) -> V:
    up, across = y.abs(), x.abs()
    is_steep = up > across
    r = across.where(is_steep, up) / up.where(is_steep, across)
    r = r.where(up.ne(across), x.like(1).where(up > 0, 0))  # 0 / 0 and ∞ / ∞
    angle = r * (r * r) * _ARCTAN(r * r) + r
    angle = (math.pi / 2 - angle).where(is_steep, angle)
    return signed_as((math.pi - angle).where(bits(x) < 0, angle), y)


def atan(x: V) -> V:
    return atan2(x, x.like(1))


def _other_side(x: V) -> V:
    return ((1 - x) * (x + 1)).sqrt()


def asin(x: V) -> V:
    return atan2(x, _other_side(x))


def acos(x: V) -> V:
    return atan2(_other_side(x), x)
