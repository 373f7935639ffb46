"""A CPU kernel that finds where each pixel of a flow came from, by Newton's method."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.memory import empty_cpu
from nthgrad._jit.formulas import cramer, determinant
from nthgrad._jit.llvm import lanes, launch, target, transposes
from nthgrad._jit.llvm.backend import kernel_for, threads_for
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.loops import loop_with_exit
from nthgrad._jit.llvm.values import Pointer, Value
from nthgrad._jit.numbers import ELEMENTS, I32, I64, Element, total

_MOST_STEPS = 40


class _Spec(NamedTuple):
    dims: int
    real: Element
    offset: Element


def _flow_at(spec: _Spec, flow: Pointer, point: Sequence[Value]) -> list[list[Value]]:
    """Return each component's value, followed by its slopes. Lists have x first."""
    builder, width, axes = flow.builder, point[0].width, range(spec.dims)
    steps = [builder.integer(f"step{axis}") for axis in axes]
    lasts = [builder.integer(f"size{axis}").to(spec.real) - 1 for axis in axes]
    inside = [x.clamp_min(0).clamp_max(last) for x, last in zip(point, lasts, strict=True)]
    cells = [x.floor().clamp_max(last - 1) for x, last in zip(inside, lasts, strict=True)]
    offsets = builder.array(spec.offset, width)
    offsets.store(
        total([c.to(spec.offset) * s.to(spec.offset) for c, s in zip(cells, steps, strict=True)])
    )
    corners = [*itertools.product((0, 1), repeat=spec.dims - 1)]
    components = []
    for channel in axes:
        plane = flow + builder.integer("pixels") * channel
        lines = [plane + sum(steps[a] * k for a, k in enumerate(c[::-1], 1)) for c in corners]
        boxes = transposes.gather_boxes(lines, offsets, width, 2)
        jets = [[pixel] for box in boxes for pixel in box]
        for x, own, cell in zip(point, inside, cells, strict=True):
            jets = [
                [
                    *(a + (b - a) * (own - cell) for a, b in zip(low, high, strict=True)),
                    (high[0] - low[0]).where(own.eq(x), 0),
                ]
                for low, high in zip(jets[::2], jets[1::2], strict=True)
            ]
        components.append(jets[0])
    return components


def _solve(spec: _Spec, flow: Pointer, pixel: Sequence[Value]) -> tuple[list[Value], Value]:
    """Return the points with point + flow(point) = pixel, and the lanes that have not got there."""
    builder, zero = flow.builder, pixel[0].like(0)
    epsilon = 2.0 ** (-23 if spec.real.bits == 32 else -52)
    best, moves = [*map(Variable, pixel)], [Variable(zero) for _ in pixel]
    least, left = Variable(zero + math.inf), Variable(zero + 1)
    with loop_with_exit(builder, _MOST_STEPS) as (_, go_on):
        point = [start.value + move.value for start, move in zip(best, moves, strict=True)]
        jets = _flow_at(spec, flow, point)
        misses = [(x - p) + jet[0] for x, p, jet in zip(point, pixel, jets, strict=True)]
        rows = [
            [s + 1 if i == j else s for j, s in enumerate(jet[1:])] for i, jet in enumerate(jets)
        ]
        is_open = left.value > 0
        unsettled = []
        for miss, row, jet in zip(misses, rows, jets, strict=True):  # Against the point's rounding.
            size = total([(slope * x).abs() for slope, x in zip(row, point, strict=True)])
            unsettled.append(~(miss.abs() <= (size + jet[0].abs() + 1) * (2 * epsilon)))
        goes_on, square = functools.reduce(operator.or_, unsettled), total([m * m for m in misses])
        # A step that gains nothing is halved. A singular one goes against the miss instead.
        is_taken, volume = is_open & ((square < least.value) | ~goes_on), determinant(rows)
        factor = volume.like(-1) / volume
        parts = cramer(rows, misses)
        for start, move, x, miss, part in zip(best, moves, point, misses, parts, strict=True):
            step = (part * factor).where(volume.abs() > epsilon**0.5, miss * -0.5)
            start.value, move.value = (
                x.where(is_taken, start.value),
                step.where(is_taken, move.value * 0.5),
            )
        least.value, left.value = square.where(is_taken, least.value), left.value.where(goes_on, 0)
        go_on((left.value > 0).any())
    return [start.value for start in best], left.value > 0


def write_inverse(builder: Builder, spec: _Spec) -> None:
    width, pixels = builder.target.lanes(spec.real), builder.integer("pixels")
    sizes = [builder.integer(f"size{axis}") for axis in range(spec.dims)]
    with builder.tasks() as thread, builder.share(thread, builder.integer("rows")) as row:
        rest, indices = row, []
        for size in sizes[1:]:
            indices.append((rest % size).to(spec.real).broadcast(width))
            rest //= size
        start = rest * pixels * spec.dims
        to = builder.pointer("result", spec.real) + (start + row * sizes[0] % pixels)
        with builder.loop(0, sizes[0], width) as at:
            x = builder.vector(range(width), spec.real) + at.to(spec.real)
            pixel = [x.clamp_max(sizes[0].to(spec.real) - 1), *indices]
            found, is_left = _solve(spec, builder.pointer("flow", spec.real) + start, pixel)
            for axis, (source, own) in enumerate(zip(found, pixel, strict=True)):
                lanes.store_first(to + (pixels * axis + at), source - own, sizes[0] - at)
            with builder.when(is_left.any()):
                builder.pointer("failures", I32)[thread] = 1


def inverse(flow: Tensor) -> tuple[Tensor, bool]:
    """Return the best inverse found, and whether it is right to rounding at every pixel.

    The flow is in float32 or float64, and has two pixels or more along each axis.
    """
    flow, (batch, dims, *size) = flow.contiguous(), flow.shape
    result, pixels = empty_cpu((*flow.shape,), flow.stride(), flow.dtype), math.prod(size)
    spec = _Spec(dims, ELEMENTS[flow.dtype], I32 if pixels < 1 << 30 else I64)
    kernel = kernel_for(write_inverse, spec, target.host())
    threads = threads_for(32 * flow.numel(), launch.available_threads())
    failures = torch.zeros(threads, dtype=torch.int32, device="cpu")
    numbers = {
        "flow": flow.data_ptr(),
        "result": result.data_ptr(),
        "failures": failures.data_ptr(),
    }
    numbers |= {"pixels": pixels, "rows": batch * pixels // size[-1], "tasks": threads}
    for axis in range(dims):
        numbers[f"size{axis}"], numbers[f"step{axis}"] = size[-1 - axis], flow.stride(-1 - axis)
    launch.start(kernel, launch.packed(kernel, numbers), threads)
    return result, not any(failures.tolist())
