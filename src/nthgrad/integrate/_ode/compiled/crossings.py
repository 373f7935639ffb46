"""Finding where a margin first turns negative along a step, in a kernel.

The step must be so short that a quartic through five of a margin's values foretells a sixth. A
polynomial has no more zeros than its Bernstein coefficients have changes of sign, so those prove
that the step has no crossing, or just one. If they do not, the step is halved.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from nthgrad._compiled.frame import Frame
from nthgrad._jit.llvm.values import Index, Value
from nthgrad.integrate._ode.compiled.methods import mixed

_DEGREE = 4
_SHARES = [*np.linspace(0, 1, _DEGREE + 1).tolist(), (3 - math.sqrt(5)) / 2]
_BASIS = np.array(
    [
        [math.comb(_DEGREE, k) * x**k * (1 - x) ** (_DEGREE - k) for k in range(_DEGREE + 1)]
        for x in _SHARES
    ]
)
# Rounded, so that a kernel's code is the same whatever inverts this matrix.
_TO_BERNSTEIN = (np.linalg.inv(_BASIS[:-1]) * 36).round() / 36
_FORETOLD = 1e-6  # Of the margin's size in the step. By chance, one miss in a million is so small.
_HALVINGS = 53
UNPROVEN = 4.0  # An error ratio that about halves a step.

Margins = Callable[[Value], Sequence[Value]]  # At a share of the step.


def examine(frame: Frame, margins: Margins, may_rest: Sequence[bool]) -> tuple[Value, Value]:
    """Return an error ratio for the step, and the lanes with a crossing.

    A margin that `may_rest` is allowed to be exactly zero all along.
    """
    count = len(may_rest)
    values, shares = frame.array(len(_SHARES) * count), frame.array(len(_SHARES)).fill(_SHARES)
    rests = frame.array(count).fill(map(float, may_rest))
    with frame.builder.loop(0, len(_SHARES)) as point:
        values.part(point * count, count).fill(margins(shares[point]))
    ratio, crosses = frame.cell(0), frame.cell(False)

    def look(index: Index) -> None:
        *own, check = (values[index + point * count] for point in range(len(_SHARES)))
        b = [mixed(row, own.__getitem__) for row in _TO_BERNSTEIN]
        miss, size = (mixed(_BASIS[-1], b.__getitem__) - check).abs(), check.abs()
        # At its start a margin may be just below zero, from the rounding of the last switch.
        is_clear, is_single = frame.mask(True), b[-1] < 0
        for earlier, later in itertools.pairwise([frame.real(1), *b[1:]]):
            is_clear, is_single = (
                is_clear & (later > miss),
                is_single & ((earlier > 0) | (later < 0)),
            )
            size = size.clamp_min(later.abs())
        is_resting = (size + miss).eq(0) & (rests[index] > 0)
        own_ratio = (miss / (size * _FORETOLD)).clamp_max(1e30).where(~is_resting, 0)
        is_proven = is_clear | is_single | is_resting
        ratio.set(own_ratio.where(is_proven, own_ratio.clamp_min(UNPROVEN)).clamp_min(ratio.value))
        crosses.add(is_single)

    for index in rests.indices():
        look(index)
    return ratio.value, crosses.value


def locate(frame: Frame, margins: Margins) -> Value:
    """Return the first share of the step at which a margin is negative."""
    low, high = frame.cell(0), frame.cell(1)
    with frame.builder.loop(0, _HALVINGS):
        middle, is_past = (low.value + high.value) * 0.5, frame.mask(False)
        for margin in margins(middle):
            is_past = is_past | (margin < 0)
        low.set(middle, ~is_past)
        high.set(middle, is_past)
    return high.value
