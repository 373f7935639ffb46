"""Adding into a tensor from many programs at once.

Floating-point atomics give sums that depend on their order. To repeat exactly, one pass finds
each element's largest term, and a second adds the terms as integer fractions of it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from nthgrad._core.calls import Operands
from nthgrad._core.operands import Layout
from nthgrad._jit.numbers import F32, F64, I32, I64
from nthgrad._jit.plan import FIELD_RESULT, Plan
from nthgrad._jit.triton.launch import Launch
from nthgrad._jit.triton.source import Offset, Program, Tile

# Passes. Only the first of a call computes its other outputs.
ATOMIC, MEASURE, FIXED = "atomic", "measure", "fixed"


def scatter(program: Program, phase: str, offset: Offset, term: Tile, mask: Tile) -> None:
    if phase == ATOMIC:
        program.atomic("add", FIELD_RESULT, offset, term, mask)
        return
    finite = term.abs() < math.inf
    if phase == MEASURE:
        # Sums of infinities and NaN come out alike in any order.
        program.atomic("add", FIELD_RESULT, offset, term, mask & ~finite)
        bits = term.abs().view(I32 if term.element == F32 else I64)
        program.atomic("max", "largest", offset, bits, mask & finite)
        return
    mask = mask & finite & term.ne(0)
    unit = (program.constant(1, I64) << program.integer("fraction bits").to(I64)).to(term.element)
    largest = program.load("largest", offset, mask).view(term.element)
    scaled = (term / largest).where(mask, 0) * unit
    program.atomic("add", "high", offset, scaled.to(I64), mask)
    if term.element == F64:
        program.atomic(
            "add", "low", offset, ((scaled - scaled.to(I64).to(F64)) * unit).to(I64), mask
        )


def add_passes(
    plan: Plan[Any, Any],
    launch: Callable[[str, dict[str, Layout], dict[str, int]], Launch],
    real: torch.dtype,
    most_terms: int,
    deterministic: bool,
) -> None:
    """Add `launch(phase, outputs, integers)` to the plan, as often as its field needs."""
    if FIELD_RESULT not in plan.buffers:
        plan.launches.append(launch(ATOMIC, plan.buffers, {}))
        return
    field = plan.buffers[FIELD_RESULT] = plan.buffers[FIELD_RESULT]._replace(dtype=real)
    sums = {FIELD_RESULT: field}
    if deterministic:
        narrow = real == torch.float32
        sums["largest"] = field._replace(dtype=torch.int32 if narrow else torch.int64)
        sums |= dict.fromkeys(
            ["high"] if narrow else ["high", "low"], field._replace(dtype=torch.int64)
        )
    plan.buffers |= sums
    plan.launches.append(lambda tensors: [tensors[name].zero_() for name in sums])
    plan.launches.append(launch(MEASURE if deterministic else ATOMIC, plan.buffers, {}))
    if not deterministic:
        return

    bits = 62 - most_terms.bit_length()

    def finish(tensors: Operands) -> None:
        total = tensors["high"].to(real)
        if "low" in sums:
            total.add_(tensors["low"].to(real), alpha=2.0**-bits)
        tensors[FIELD_RESULT].addcmul_(total.mul_(2.0**-bits), tensors["largest"].view(real))

    plan.launches += [launch(FIXED, sums, {"fraction bits": bits}), finish]
