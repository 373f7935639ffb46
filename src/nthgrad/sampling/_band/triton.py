"""The band form's Triton kernel, which takes one axis."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.operands import Layout
from nthgrad._jit.numbers import ELEMENTS
from nthgrad._jit.triton.backend import TRITON
from nthgrad._jit.triton.launch import Launch
from nthgrad._jit.triton.source import Program, Total
from nthgrad._stencils.rounding import as_dtype, stored
from nthgrad.sampling._band import running, tables

_TILE = 512  # Results for each program.
_NAMES = "data", "pixels", "weights", "result"


class _Spec(NamedTuple):
    real: torch.dtype
    result: torch.dtype
    copies: bool


def write_band(program: Program, spec: _Spec) -> None:
    inner, targets = program.integer("inner"), program.integer("targets")
    number = program.number() * _TILE + program.lanes([_TILE], 0)
    exists, target = number < program.integer("count"), number // inner % targets
    start = number // inner // targets * program.integer("data.0")
    start += number % inner * program.integer("data.2")
    pixel_at, weight_at = (target * program.integer(f"{name}.1") for name in _NAMES[1:3])
    if spec.copies:
        pixel = program.load("pixels", pixel_at, exists).to(program.index)
        value = program.load(
            "data", start + pixel * program.integer("data.1"), exists & (pixel >= 0)
        )
        program.store("result", number, value, exists)
        return
    total = Total(program, ELEMENTS[spec.real], [_TILE])
    with program.loop(program.integer("taps")) as tap:
        pixel = program.load("pixels", pixel_at + tap * program.integer("pixels.0"), exists)
        weight = program.load("weights", weight_at + tap * program.integer("weights.0"), exists)
        place = start + pixel.to(program.index) * program.integer("data.1")
        value = program.load("data", place, exists & (pixel >= 0) & weight.ne(0))
        total.add(weight * value.to(weight.element))
    found = total.value if spec.result.is_floating_point else stored(total.value, spec.result)
    program.store("result", number, found, exists)


@functools.lru_cache(maxsize=512)
def _launch(spec: _Spec, *layouts: Layout) -> Callable[[list[Tensor]], None]:
    count, (_, targets, inner) = math.prod(layouts[3].shape), layouts[3].shape
    integers = {"count": count, "inner": inner, "targets": targets, "taps": layouts[1].shape[0]}
    tensors = dict(zip(_NAMES, layouts, strict=True))
    return Launch(write_band, spec, tensors, integers, -(-count // _TILE)).by_place(_NAMES)


def _apply(data: Tensor, result: Tensor, matrices: running.Matrices, real: torch.dtype) -> None:
    if not (passes := [*running.shrinking_first(matrices)]):
        result.copy_(as_dtype(data, result.dtype))
    copies = running.only_picks(matrices) and data.dtype == result.dtype
    for count, (axis, matrix) in enumerate(passes, 1):
        before, after = data.shape[:axis], data.shape[axis + 1 :]
        shape, dtype = (*before, matrix.target, *after), data.dtype if copies else real
        found = result if count == len(passes) else data.new_empty(shape, dtype=dtype)
        given, written = (t.reshape(math.prod(before), -1, math.prod(after)) for t in (data, found))
        tensors = [given, *tables.taps(matrix, data.device, real), written]
        tensors = [t.view(torch.int8) if t.dtype == torch.bool else t for t in tensors]
        layouts = (Layout((*t.shape,), t.stride(), t.dtype) for t in tensors)
        _launch(_Spec(real, found.dtype, copies), *layouts)(tensors)
        data = found


running.register(TRITON.name, _apply)
