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
from nthgrad._jit.triton.launch import THREADS, Launch
from nthgrad._jit.triton.source import Offset, Program, Tile, Total
from nthgrad._stencils.rounding import as_dtype, stored
from nthgrad.sampling._band import running, tables

_LINES = 8  # For each lane.
_NAMES = "data", "pixels", "weights", "result"


class _Spec(NamedTuple):
    real: torch.dtype
    result: torch.dtype
    copies: bool
    along_inner: bool  # Whether its lines differ in the axes after the resampled one, or before.


def write_band(program: Program, spec: _Spec) -> None:
    """A lane takes one target on several lines, which share its pixels and weights."""
    integer, number = program.integer, program.number() * THREADS + program.lanes([THREADS], 0)
    inner, rest = number % integer("inner lanes"), number // integer("inner lanes")
    target, outer = rest % integer("targets"), rest // integer("targets")
    exists = number < integer("count")
    along = inner if spec.along_inner else outer
    masks = [exists & (along < integer("length") - integer("step") * n) for n in range(_LINES)]

    def offsets(name: str, pixel: Tile) -> list[Offset]:
        strides = [integer(f"{name}.{axis}") for axis in range(3)]
        start = outer * strides[0] + inner * strides[2] + pixel * strides[1]
        step = integer("step") * strides[2 if spec.along_inner else 0]
        return [[start, step * n] for n in range(_LINES)]

    def load_table(name: str, tap: Tile | int) -> Tile:
        return program.load(
            name, target * integer(f"{name}.1") + integer(f"{name}.0") * tap, exists
        )

    def load_data(pixel: Tile, counts: Tile) -> list[Tile]:
        places = zip(offsets("data", pixel.to(program.index)), masks, strict=True)
        return [program.load("data", at, mask & counts) for at, mask in places]

    if spec.copies:
        found = load_data(pixel := load_table("pixels", 0), pixel >= 0)
    else:
        totals = [Total(program, ELEMENTS[spec.real], [THREADS]) for _ in masks]
        with program.loop(integer("taps")) as tap:
            pixel, weight = load_table("pixels", tap), load_table("weights", tap)
            for total, value in zip(
                totals, load_data(pixel, (pixel >= 0) & weight.ne(0)), strict=True
            ):
                total.add(weight * value.to(weight.element))
        is_real = spec.result.is_floating_point
        found = [total.value if is_real else stored(total.value, spec.result) for total in totals]
    for at, value, mask in zip(offsets("result", target), found, masks, strict=True):
        program.store("result", at, value, mask)


@functools.lru_cache(maxsize=512)
def _launch(
    real: torch.dtype, result: torch.dtype, copies: bool, *layouts: Layout
) -> Callable[[list[Tensor]], None]:
    outer, targets, inner = layouts[3].shape
    along_inner = outer < _LINES and inner > outer
    length = inner if along_inner else outer
    step = -(-length // _LINES)
    count = targets * step * (outer if along_inner else inner)
    integers = {"count": count, "targets": targets, "taps": layouts[1].shape[0]}
    integers |= {"length": length, "step": step, "inner lanes": step if along_inner else inner}
    spec = _Spec(real, result, copies, along_inner)
    tensors = dict(zip(_NAMES, layouts, strict=True))
    return Launch(write_band, spec, tensors, integers, -(-count // THREADS)).by_place(_NAMES)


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
        _launch(real, found.dtype, copies, *layouts)(tensors)
        data = found


running.register(TRITON.name, _apply)
