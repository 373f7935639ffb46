"""A spline's prefilter as a recursion, which takes two steps for each pole in place of many taps.

With a pole z, it runs c[k] = x[k] + z · c[k − 1] forwards, and then d[k] = z · (d[k + 1] − c[k])
backwards. Lanes run over lines.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.memory import empty_cpu
from nthgrad._jit.llvm import lanes, launch, target
from nthgrad._jit.llvm.backend import kernel_for, threads_for
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import ELEMENTS, I64, Element
from nthgrad._stencils.modes import ALL_MODES
from nthgrad.sampling._band.running import Matrices

_VECTORS = 4  # At a time, since each step waits for the one before.
_MANY_LINES, _SHORT_LINE = 128, 512  # Else a block of lines would take more memory than all.
_BOUNDARIES = "mirror", "reflect", "grid-wrap"


@functools.cache
def poles(mode: str) -> tuple[float, ...]:
    """A pixel's effect on the coefficients fades by these factors with each step, slowest first."""
    roots = np.roots(ALL_MODES[mode].at_pixels()).real
    return (*sorted(z for z in roots.tolist() if -1 < z < -1e-6),)


def reach_of(pole: float, real: torch.dtype) -> int:
    """After so many steps, rounding hides what is left."""
    return math.ceil(math.log(torch.finfo(real).eps / 4, -pole)) - 1


class _Spec(NamedTuple):
    given: Element
    real: torch.dtype
    mode: str
    boundary: str
    is_wide: bool  # Whether neighbouring lines are adjacent in memory, for a whole vector.


def _pixel(boundary: str, place: Value, length: Value) -> Value:
    """Return the pixel that lies so many places before the first."""
    if boundary == "grid-wrap":
        return (length - place % length) % length
    period = length * 2 - 2 * (boundary == "mirror")
    turned = (period - place % period) % period
    return turned.where(turned < length, period - turned - int(boundary == "reflect"))


def _filter(spec: _Spec, held: Pointer, before: Pointer, length: Value, width: int) -> None:
    """`before` lists the pixels at the places 0, −1, −2 and so on."""
    builder, parts = held.builder, range(0, _VECTORS * width, width)

    def at(pixel: Index) -> list[Value]:
        return [(held + (builder.index(pixel) * (_VECTORS * width) + n)).load(width) for n in parts]

    def put(pixel: Index, vectors: list[Value]) -> None:
        for n, running, vector in zip(parts, state, vectors, strict=True):
            (held + (builder.index(pixel) * (_VECTORS * width) + n)).store(vector)
            running.value = vector

    def series(z: float, pixel: Callable[[Value], Value]) -> list[Value]:
        """Return Σ zᵏ · held[pixel(k)]."""
        sums = [Variable(builder.constant(0, held.element, width)) for _ in parts]
        with builder.loop(0, (reach := reach_of(z, spec.real)) + 1) as k:
            for running, x in zip(sums, at(pixel(reach - k)), strict=True):
                running.value = running.value * z + x
        return [running.value for running in sums]

    state = [Variable(builder.constant(0, held.element, width)) for _ in parts]
    for z in poles(spec.mode):
        put(0, series(z, lambda k: before[k]))
        with builder.loop(1, length) as k:
            put(k, [c.value * z + x for c, x in zip(state, at(k), strict=True)])
        last = length - 1
        if spec.boundary == "mirror":
            pairs = zip(at(last - 1), at(last), strict=True)
            put(last, [(a * z + b) * (z / (z * z - 1)) for a, b in pairs])
        elif spec.boundary == "reflect":
            put(last, [c * (z / (z - 1)) for c in at(last)])
        else:
            put(last, [c * -z for c in series(z, lambda k: length - 1 - before[k])])
        with builder.loop(1, length) as k:
            put(last - k, [(d.value - c) * z for d, c in zip(state, at(last - k), strict=True)])


def write_recursion(builder: Builder, spec: _Spec) -> None:
    real, most = ELEMENTS[spec.real], reach_of(poles(spec.mode)[0], spec.real) + 1
    width, gain = (
        builder.target.lanes(real),
        math.prod((1 - z) * (1 - 1 / z) for z in poles(spec.mode)),
    )
    length, inner, lines = map(builder.integer, ("length", "inner", "lines"))
    data, result = builder.pointer("data", spec.given), builder.pointer("result", real)
    before, block = builder.array(I64, most), _VECTORS * width
    with builder.loop(0, most) as place:
        before[place] = _pixel(spec.boundary, place, length)
    with builder.tasks() as thread, builder.share(thread, builder.integer("blocks")) as number:
        held = builder.pointer("scratch", real) + thread * length * block

        def move(is_back: bool) -> None:
            if spec.is_wide:
                each = (inner + (block - 1)) // block
                first = number % each * block
                start = number // each * length * inner + first
                masks = {n: lanes.first(inner - first - n, width) for n in range(0, block, width)}
                with builder.loop(0, length) as k:
                    for n, mask in masks.items():
                        own, offset = held + (k * block + n), start + k * inner + n
                        if is_back:
                            (result + offset).store_masked(own.load(width) * gain, mask)
                        else:
                            own.store((data + offset).load_masked(mask))
                return
            # The last block repeats its last line, and stores it once.
            count = (lines - number * block).clamp_max(block)
            with builder.loop(0, count if is_back else block) as lane:
                line = number * block + lane.clamp_max(count - 1)
                start = line // inner * length * inner + line % inner
                with builder.loop(0, length) as k:
                    if is_back:
                        result[start + k * inner] = held[k * block + lane] * gain
                    else:
                        held[k * block + lane] = data[start + k * inner]

        move(False)
        _filter(spec, held, before, length, width)
        move(True)


def suits(data: Tensor, result: Tensor, matrices: Matrices, real: torch.dtype) -> bool:
    """Whether these are prefilters alone, each with enough lines to fill the lanes."""
    found = False
    for m in matrices:
        if m and not (
            m.weights and m.mode and m.boundary in _BOUNDARIES and m.source == m.target > 1
        ):
            return False
        if m and data.numel() < m.source * (_MANY_LINES if m.source > _SHORT_LINE else 8):
            return False
        found = found or bool(m)
    return found and result.dtype == real


def apply(data: Tensor, result: Tensor, matrices: Matrices) -> None:
    """`result` is dense. The first pass reads `data`, and the others work in place."""
    if data.stride() != result.stride():
        data = result.copy_(data)
    processor, real, steps = target.host(), result.dtype, result.stride()
    block, count = _VECTORS * processor.lanes(ELEMENTS[real]), result.numel()
    for matrix, inner in zip(matrices, steps, strict=True):
        if not matrix:
            continue
        lines, is_wide = count // matrix.source, inner >= block // _VECTORS
        blocks = lines // inner * -(-inner // block) if is_wide else -(-lines // block)
        threads = min(blocks, threads_for(count, launch.available_threads()))
        spec = _Spec(ELEMENTS[data.dtype], real, matrix.mode, matrix.boundary, is_wide)
        kernel = kernel_for(write_recursion, spec, processor)
        scratch = empty_cpu((threads * matrix.source * block,), (1,), real)
        numbers = {
            "data": data.data_ptr(),
            "result": result.data_ptr(),
            "scratch": scratch.data_ptr(),
        }
        numbers |= {"length": matrix.source, "inner": inner, "lines": lines, "blocks": blocks}
        launch.start(kernel, launch.packed(kernel, numbers | {"tasks": threads}), threads)
        data = result
