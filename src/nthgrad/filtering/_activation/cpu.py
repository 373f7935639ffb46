"""The activation form's CPU kernel. A task takes a range of pieces of rows."""

import math
from typing import NamedTuple

import torch

from nthgrad._core.family import Call, Layout
from nthgrad._jit import elementary, lanes
from nthgrad._jit.builder import Builder, Variable
from nthgrad._jit.compiler import compiled
from nthgrad._jit.launch import Launch
from nthgrad._jit.numbers import ELEMENTS, F64, Element
from nthgrad._jit.plan import RESULT, Plan, planned, threads_for, with_parts
from nthgrad._jit.target import Target
from nthgrad._jit.values import Pointer, Value
from nthgrad.filtering._activation.form import (
    Form,
    gradients,
    is_bias,
    layout,
    output_layouts,
    scattered,
)
from nthgrad.filtering._activation.formulas import Activation

_PIECE_VECTORS = 128  # Few enough for each lane to sum in the working dtype.


class _Spec(NamedTuple):
    act: str
    numbers: int
    inputs: tuple[tuple[str, Element], ...]
    outputs: tuple[tuple[str, Element], ...]
    real: Element
    over_channels: bool  # Whether a row runs along the channels, or lies inside one.


def write_activate(builder: Builder, spec: _Spec) -> None:
    width, channels = builder.target.lanes(spec.real), builder.integer("channels")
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
                if is_bias(name) and not spec.over_channels:
                    vector = starts[name][channel].broadcast(width)
                else:
                    source = starts[name] + (at if is_bias(name) else row * length + at)
                    vector = lanes.load_first(source, count, width)
                given[name] = vector.to(spec.real)
            for name, result in gradients(activation, given, wanted).items():
                if not is_bias(name):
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


class _Plan(Plan):
    def __init__(
        self, call: Call[Form], inputs: dict[str, Layout], threads: int, processor: Target
    ) -> None:
        super().__init__(dict(zip(call.wanted, output_layouts(call, inputs), strict=True)))
        groups, outer, channels, inner = call.sizes
        if not math.prod(call.sizes):
            return

        threads = threads_for(math.prod(call.sizes), threads)
        self.copies = scattered(call, inputs)
        for name in filter(is_bias, call.wanted):
            self.buffers[RESULT + name] = with_parts(self.results[name], threads, torch.float64)
        numbers = call.form.floats()
        self.constants["numbers"] = torch.tensor(numbers, dtype=torch.float64, device="cpu")

        rows, length = (outer, channels) if inner == 1 else (outer * channels, inner)
        real = ELEMENTS[torch.promote_types(inputs["input"].dtype, torch.float32)]
        pieces = -(-length // (_PIECE_VECTORS * processor.lanes(real)))
        integers = {"groups": groups, "channels": channels, "rows": rows, "length": length}
        integers |= {"row pieces": pieces, "pieces": groups * rows * pieces, "tasks": threads}
        for name, given in (inputs | self.copies | self.buffers).items():
            integers[f"{name}.0"] = given.strides[0]
        spec = _Spec(
            call.form.act,
            len(numbers),
            tuple((name, ELEMENTS[given.dtype]) for name, given in inputs.items()),
            tuple((name, ELEMENTS[result.dtype]) for name, result in self.results.items()),
            real,
            inner == 1,
        )
        kernel = compiled(write_activate, spec, processor)
        self.launches.append(Launch(kernel, integers, threads, threads))


run = planned(_Plan, layout)
