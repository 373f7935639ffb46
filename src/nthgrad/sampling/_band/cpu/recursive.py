"""A spline's prefilter as a recursion, which takes two steps for each pole in place of many taps.

With a pole z, it runs c[k] = x[k] + z · c[k − 1] forwards, and then d[k] = z · (d[k + 1] − c[k])
backwards. Lanes run over lines.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.memory import empty_cpu
from nthgrad._jit.llvm import lanes, launch, target
from nthgrad._jit.llvm.backend import kernel_for, threads_for
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.compiler import Kernel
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
    length, inner, lines, spare = map(builder.integer, ("length", "inner", "lines", "spare"))
    whole = length + spare * 2
    data, result = builder.pointer("data", spec.given), builder.pointer("result", real)
    before, block = builder.array(I64, most), _VECTORS * width
    with builder.loop(0, most) as place:
        before[place] = _pixel(spec.boundary, place, whole)
    with builder.tasks() as thread, builder.share(thread, builder.integer("blocks")) as number:
        lengthened = builder.pointer("scratch", real) + thread * whole * block
        held = lengthened + spare * block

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
        with builder.loop(0, spare) as k, builder.loop(0, block, width) as n:
            (lengthened + (k * block + n)).store((held + n).load(width))
            last = held + ((length - 1) * block + n)
            (last + (k + 1) * block).store(last.load(width))
        _filter(spec, lengthened, before, whole, width)
        move(True)


def has_lines(count: int, length: int) -> bool:
    """Whether so many pixels make enough lines of this length to fill the lanes."""
    return count >= length * (_MANY_LINES if length > _SHORT_LINE else 8)


def suits(data: Tensor, result: Tensor, matrices: Matrices, real: torch.dtype) -> bool:
    """Whether these are prefilters alone, each with enough lines."""
    found = False
    for m in matrices:
        if m and not (
            m.weights and m.mode and m.boundary in _BOUNDARIES and m.source == m.target > 1
        ):
            return False
        if m and not has_lines(data.numel(), m.source):
            return False
        found = found or bool(m)
    return found and result.dtype == real


def apply(data: Tensor, result: Tensor, matrices: Matrices) -> None:
    """`result` is dense. The first pass reads `data`, and the others work in place."""
    if data.stride() != result.stride():
        data = result.copy_(data)
    for axis, matrix in enumerate(matrices):
        if matrix:
            _along(axis, data, result, matrix.mode, matrix.boundary, 0)
            data = result


def in_place(field: Tensor, axes: Sequence[int], mode: str, boundary: str, spare: int) -> None:
    """Filter a dense tensor as if its outermost pixels came `spare` more times at each end."""
    for axis in axes:
        _along(axis, field, field, mode, boundary, spare)


@functools.cache
def _kernel(processor: target.Target, given: torch.dtype, *spec: Any) -> Kernel:
    return kernel_for(write_recursion, _Spec(ELEMENTS[given], *spec), processor)


def _along(axis: int, data: Tensor, result: Tensor, mode: str, boundary: str, spare: int) -> None:
    processor, real, count = target.host(), result.dtype, result.numel()
    length, inner = result.shape[axis], result.stride(axis)
    block = _VECTORS * processor.vector_bits // 8 // real.itemsize
    lines, is_wide = count // length, inner >= block // _VECTORS
    blocks = lines // inner * -(-inner // block) if is_wide else -(-lines // block)
    threads = min(blocks, threads_for(count, launch.available_threads()))
    kernel = _kernel(processor, data.dtype, real, mode, boundary, is_wide)
    scratch = empty_cpu((threads * (length + 2 * spare) * block,), (1,), real)
    numbers = {
        "data": data.data_ptr(),
        "result": result.data_ptr(),
        "scratch": scratch.data_ptr(),
        "length": length,
        "spare": spare,
        "inner": inner,
        "lines": lines,
        "blocks": blocks,
        "tasks": threads,
    }
    launch.start(kernel, launch.packed(kernel, numbers), threads)
