"""The band form's CPU kernels.

Neighbouring targets are taken as a block, with one list of the sources that any of them reads.
Lanes run along the inner axis, or if there is none, over a block's targets.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from nthgrad._core.memory import flat_stride
from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.backend import CPU, threads_for
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.compiler import compiled
from nthgrad._jit.llvm.launch import Launch
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.llvm.values import Pointer
from nthgrad._jit.numbers import ELEMENTS, I64, Element
from nthgrad._jit.plan import RESULT, Plan, register_plan
from nthgrad.sampling._band import formulas
from nthgrad.sampling._band.form import Form, Sizes, band

_PIECE = 512  # Of the inner axis. The pieces of all a block's sources stay in the cache.
_LINES = 8  # That share a block's weights, where there is no inner axis.


class _Spec(NamedTuple):
    real: Element
    block: int
    is_local: bool  # Whether an infinite pixel must reach only the targets that read it.


def _pointers(builder: Builder, spec: _Spec) -> list[Pointer]:
    reals = [builder.pointer(name, spec.real) for name in ("data", "result", "weights")]
    return [*reals, builder.pointer("bounds", I64), builder.pointer("sources", I64)]


def write_along_inner(builder: Builder, spec: _Spec) -> None:
    data, result, weights, bounds, sources = _pointers(builder, spec)
    inner, pieces, targets = map(builder.integer, ("inner", "pieces", "targets"))
    width, vectors = builder.target.lanes(spec.real), 2 if spec.block > 1 else 4
    with builder.tasks() as task, builder.loop(0, targets, spec.block) as first:
        outer, start, block = task // pieces, task % pieces * _PIECE, first // spec.block
        stop = (start + _PIECE).clamp_max(inner)
        with builder.loop(start, stop, vectors * width) as at:
            origin = data + (outer * builder.integer("outer step") + at)
            counts = [(stop - at - n * width).clamp_min(0) for n in range(vectors)]
            for is_whole in builder.either(stop - at >= vectors * width):
                zero = builder.constant(0, spec.real, width)
                sums = [[Variable(zero) for _ in counts] for _ in range(spec.block)]
                with builder.loop(bounds[block], bounds[block + 1]) as entry:
                    places = [origin + (sources[entry] * inner + n * width) for n in range(vectors)]
                    pixels = [
                        place.load(width) if is_whole else lanes.load_first(place, count, width)
                        for place, count in zip(places, counts, strict=True)
                    ]
                    for row, own in enumerate(sums):
                        weight = weights[entry * spec.block + row].broadcast(width)
                        for total, vector in zip(own, pixels, strict=True):
                            total.value = total.value.addcmul(weight, vector)
                for row, own in enumerate(sums):
                    with builder.when(first + row < targets):
                        line = result + ((outer * targets + first + row) * inner + at)
                        for n, (total, count) in enumerate(zip(own, counts, strict=True)):
                            lanes.store_first(line + n * width, total.value, count)


def write_over_targets(builder: Builder, spec: _Spec) -> None:
    data, result, weights, bounds, sources = _pointers(builder, spec)
    targets, width = builder.integer("targets"), spec.block
    with builder.tasks() as task:
        # The last task repeats its last line.
        lines = [(task * _LINES + n).clamp_max(builder.integer("outer") - 1) for n in range(_LINES)]
        origins = [data + line * builder.integer("outer step") for line in lines]
        with builder.loop(0, targets, width) as first:
            sums = [Variable(builder.constant(0, spec.real, width)) for _ in lines]
            with builder.loop(bounds[first // width], bounds[first // width + 1]) as entry:
                weight, source = (weights + entry * width).load(width), sources[entry]
                for total, origin in zip(sums, origins, strict=True):
                    pixel = origin[source].broadcast(width)
                    pixel = pixel.where(weight.ne(0), 0) if spec.is_local else pixel
                    total.value = total.value.addcmul(weight, pixel)
            for total, line in zip(sums, lines, strict=True):
                lanes.store_first(result + (line * targets + first), total.value, targets - first)


def _fill(plan: Plan[Form, Sizes], threads: int, processor: Target) -> None:
    plan.require(lambda _, given: flat_stride(given.shape[1:], given.strides[1:]) == 1)
    ((name, given),), (wanted,) = plan.inputs.items(), plan.call.wanted
    (outer, targets, inner), real = plan.results[wanted].shape, ELEMENTS[given.dtype]
    is_local = plan.call.form.kind != "prefilter"
    block = processor.lanes(real) if inner == 1 else 1 if is_local else 4

    rows, columns, values = formulas.entries(plan.call, given.dtype)
    keys, places = np.unique(rows // block * given.shape[1] + columns, return_inverse=True)
    weights = np.bincount(places * block + rows % block, values, len(keys) * block)
    bounds = np.searchsorted(keys // given.shape[1], np.arange(-(-targets // block) + 1))
    for label, array in (("bounds", bounds), ("sources", keys % given.shape[1])):
        plan.constants[label] = torch.tensor(array, dtype=torch.int64, device="cpu")
    plan.constants["weights"] = torch.tensor(weights, dtype=given.dtype, device="cpu")

    pieces = -(-inner // _PIECE)
    integers = {"outer": outer, "targets": targets, "inner": inner, "pieces": pieces}
    integers["outer step"] = given.strides[0]
    write = write_along_inner if inner > 1 else write_over_targets
    kernel = compiled(write, _Spec(real, block, is_local), processor)
    tasks = outer * pieces if inner > 1 else math.ceil(outer / _LINES)
    threads = threads_for(outer * inner * len(values) // 4, threads)
    plan.launches.append(
        Launch(kernel, integers, tasks, threads, {"data": name, "result": RESULT + wanted})
    )


register_plan(band, CPU, _fill)
