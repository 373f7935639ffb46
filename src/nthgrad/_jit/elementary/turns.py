"""Taking whole quarter turns off an angle.

Each function returns what remains, and a float whose lowest two bits count the quarters.
"""

import math

from nthgrad._jit.elementary.fits import PI
from nthgrad._jit.elementary.floats import FORMATS, bits, pieces
from nthgrad._jit.formulas import V
from nthgrad._jit.llvm.builder import Variable
from nthgrad._jit.llvm.values import Value
from nthgrad._jit.numbers import F32, F64, I32, I64, Element

# Up to these angles, four pieces of π / 2 give all the digits of the smallest remainder.
NEAR = {F32: 2.0**12, F64: 2.0**22}
_WINDOW, _LIMB, _TABLE = 192, 48, 1280


def near(x: V) -> tuple[V, V]:
    form = FORMATS[x.element]
    rounded, rest = x * (2 / math.pi) + form.rounder, x
    for piece in pieces(PI / 2, *[form.half] * 3):
        rest = rest - (rounded - form.rounder) * piece
    return rest, rounded


def reduced(x: Value) -> tuple[Value, Value]:
    results, is_far = [*map(Variable, near(x))], x.abs() > NEAR[x.element]
    with x.builder.when(is_far.any() if x.lanes else is_far):
        far = x.builder.function(_in_float64 if x.element == F32 else _by_lane, x, is_rare=True)
        for result, value in zip(results, far, strict=True):
            result.value = value.where(is_far, result.value)
    return results[0].value, results[1].value


def _in_float64(x: Value) -> tuple[Value, Value]:
    rest, quarters = reduced(x.to(F64))
    return rest.to(F32), bits(quarters).to(I32).view(F32)


def _by_lane(x: Value) -> tuple[Value, Value]:
    rests, quarters = (x.builder.array(F64, x.width) for _ in range(2))
    rests.store(x)
    with x.builder.loop(0, x.width) as lane:
        rests[lane], quarters[lane] = _exactly(rests[lane])
    return rests.load(x.lanes), quarters.load(x.lanes)


def _integer(size: int) -> Element:
    return Element(f"i{size}", f"i{size}", size, False)


def _exactly(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's way: only some bits of 1 / 2π matter to the fraction of a turn."""
    form, window, table = FORMATS[F64], _integer(_WINDOW), _integer(_TABLE)
    unit, size = 1 << form.fraction, bits(x.abs().clamp_min(1))
    exponent = (size >> form.fraction) - (form.bias + form.fraction)
    inverse = x.builder.constant(2**_TABLE // (2 * PI), table)
    digits = ((size & unit - 1) | unit).to(window)
    turn = digits * (inverse >> (_TABLE - _WINDOW - exponent).to(table)).to(window)
    turn = (-turn).where(x < 0, turn)
    quarters, within = ((turn >> _WINDOW - 3).to(I64) + 1) >> 1, turn << 2
    rest = x - x  # An infinite angle gives NaN.
    for n in range(1, _WINDOW // _LIMB + 1):  # Only the first limb has a sign.
        limb = (within >> _WINDOW - n * _LIMB).to(_integer(_LIMB))
        rest += (limb.to(I64) & (-1 if n == 1 else 2**_LIMB - 1)).to(F64) * 2.0 ** (-n * _LIMB)
    return rest * (math.pi / 2), quarters.view(F64)
