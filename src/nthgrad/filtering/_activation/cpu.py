"""The activation form's CPU kernel. A task takes a range of pieces of rows."""

import math
from typing import NamedTuple

import torch

from nthgrad._jit import elementary
from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.backend import CPU, threads_for
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.compiler import compiled
from nthgrad._jit.llvm.launch import Launch
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.llvm.values import Pointer, Value
from nthgrad._jit.numbers import BOOL, ELEMENTS, F64, I32, Element
from nthgrad._jit.plan import RESULT, Plan, register_plan
from nthgrad.filtering._activation.form import (
    BITS,
    WORD,
    Form,
    Sizes,
    activate,
    gradients,
    has_bits,
    has_dense_groups,
    is_bias,
)
from nthgrad.filtering._activation.formulas import Activation

_PIECE_VECTORS = 128  # Few enough for each lane to sum in the working dtype.


class _Spec(NamedTuple):
    act: str
    numbers: int
    inputs: tuple[tuple[str, Element], ...]
    outputs: tuple[tuple[str, Element], ...]
    real: Element
    width: int
    over_channels: bool  # Whether a row runs along the channels, or lies inside one.


def write_activate(builder: Builder, spec: _Spec) -> None:
    width, channels = spec.width, builder.integer("channels")
    numbers = builder.pointer("numbers", F64)
    activation = Activation(
        spec.act, elementary, *(numbers[n].to(spec.real) for n in range(spec.numbers))
    )
    length, pieces, rows = (builder.integer(name) for name in ("length", "row pieces", "rows"))
    wanted, span = [name for name, _ in spec.outputs], _PIECE_VECTORS * width

    def partial_sums(name: str, group: Value, task: Value) -> Pointer:
        return (
            builder.pointer(RESULT + name, F64)
            + (group * builder.integer("tasks") + task) * channels
        )

    with builder.tasks() as task, builder.loop(0, builder.integer("groups")) as group:
        for name in filter(is_bias, wanted):
            partial_sums(name, group, task).clear(channels)

    with builder.tasks() as task, builder.share(task, builder.integer("pieces")) as piece:
        group, row, start = piece // pieces // rows, piece // pieces % rows, piece % pieces * span
        stop, channel = (start + span).clamp_max(length), row % channels
        starts = {
            name: builder.pointer(name, element) + group * builder.integer(f"{name}.0")
            for name, element in (*spec.inputs, *((RESULT + n, e) for n, e in spec.outputs))
        }
        sums = {
            name: Variable(builder.constant(0, spec.real, width))
            for name in filter(is_bias, wanted)
        }
        with builder.loop(start, stop, width) as at:
            count, given = stop - at, {}
            for name, _ in spec.inputs:
                if name in BITS:
                    given[name] = (starts[name] + at // WORD).load(1).view(BOOL)
                    continue
                if is_bias(name) and not spec.over_channels:
                    vector = starts[name][channel].broadcast(width)
                else:
                    source = starts[name] + (at if is_bias(name) else row * length + at)
                    vector = lanes.load_first(source, count, width)
                given[name] = vector.to(spec.real)
            for name, result in gradients(activation, given, wanted).items():
                if name in BITS:
                    (starts[RESULT + name] + at // WORD).store(result.view(I32))
                elif not is_bias(name):
                    lanes.store_first(starts[RESULT + name] + (row * length + at), result, count)
                elif spec.over_channels:
                    total = partial_sums(name, group, task) + at
                    lanes.store_first(
                        total, lanes.load_first(total, count, width) + result.to(F64), count
                    )
                else:
                    sums[name].value += result.where(lanes.first(count, width), 0)
        if not spec.over_channels:
            for name, variable in sums.items():
                summed = lanes.sum_each([variable.value])[0].to(F64)
                (partial_sums(name, group, task) + channel).accumulate(summed)


def _fill(plan: Plan[Form, Sizes], threads: int, processor: Target) -> None:
    form, (groups, outer, channels, inner), wanted, _ = plan.call
    threads, real = threads_for(math.prod(plan.call.sizes), threads), ELEMENTS[plan.real]
    plan.require(has_dense_groups)
    for name in filter(is_bias, wanted):
        plan.sum_in_parts(name, threads, torch.float64)
    plan.constants["numbers"] = torch.tensor(form.floats(), dtype=torch.float64, device="cpu")

    rows, length = (outer, channels) if inner == 1 else (outer * channels, inner)
    width = WORD if has_bits([*plan.inputs, *wanted]) else processor.lanes(real)
    pieces = -(-length // (_PIECE_VECTORS * width))
    integers = {"groups": groups, "channels": channels, "rows": rows, "length": length}
    integers |= {"row pieces": pieces, "pieces": groups * rows * pieces, "tasks": threads}
    integers |= {f"{name}.0": t.strides[0] for name, t in (plan.inputs | plan.buffers).items()}
    inputs, outputs = (
        tuple((name, ELEMENTS[given.dtype]) for name, given in tensors.items())
        for tensors in (plan.inputs, plan.results)
    )
    spec = _Spec(form.act, len(form.numbers), inputs, outputs, real, width, inner == 1)
    plan.launches.append(
        Launch(compiled(write_activate, spec, processor), integers, threads, threads)
    )


register_plan(activate, CPU, _fill)
