"""The activation form's Triton kernel, on tiles of rows."""

import math
from typing import NamedTuple

import torch

from nthgrad._core.family import Call, Layout
from nthgrad._jit import elementary
from nthgrad._jit.numbers import ELEMENTS, Element
from nthgrad._jit.plan import RESULT, Plan, planned, with_parts
from nthgrad._jit.triton_launch import Launch, common_multiple
from nthgrad._jit.triton_source import Program, Tile
from nthgrad.filtering._activation.form import (
    Form,
    gradients,
    is_bias,
    layout,
    output_layouts,
    scattered,
)
from nthgrad.filtering._activation.formulas import Activation


class _Spec(NamedTuple):
    form: Form
    real: Element
    shape: tuple[int, int]
    multiple: int  # Of a row's length.
    over_channels: bool  # Whether a row runs along the channels, or lies inside one.


def write_activate(program: Program, spec: _Spec) -> None:
    bands, pieces, channels = map(program.integer, ("bands", "row pieces", "channels"))
    number, length = program.number(), program.integer("length", spec.multiple)
    group, band, piece = number // pieces // bands, number // pieces % bands, number % pieces
    row = band * spec.shape[0] + program.lanes(spec.shape, 0)
    column = piece * spec.shape[1] + program.lanes(spec.shape, 1)
    in_rows, in_columns = row < program.integer("rows"), column < length
    channel, in_channels = (column, in_columns) if spec.over_channels else (row % channels, in_rows)
    exists = in_rows & in_columns

    def element(name: str) -> Tile:
        return group * program.integer(f"{name}.0", spec.multiple) + row * length + column

    given = {
        name: (
            program.load(name, group * program.integer(f"{name}.0") + channel, in_channels)
            if is_bias(name)
            else program.load(name, element(name), exists)
        ).to(spec.real)
        for name in program.tensors
        if not name.startswith(RESULT)
    }
    wanted = [name.removeprefix(RESULT) for name in program.tensors if name not in given]
    numbers = [program.constant(number, spec.real) for number in spec.form.floats()]
    for name, result in gradients(
        Activation(spec.form.act, elementary, *numbers), given, wanted
    ).items():
        output = RESULT + name
        if not is_bias(name):
            program.store(output, element(output), result, exists)
            continue
        part = band if spec.over_channels else row // channels * pieces + piece
        offset = group * program.integer(f"{output}.0") + part * channels + channel
        summed = result.where(exists, 0).sum(0 if spec.over_channels else 1)
        program.store(output, offset, summed, in_channels)


class _Plan(Plan):
    def __init__(self, call: Call[Form], inputs: dict[str, Layout], deterministic: bool) -> None:
        super().__init__(dict(zip(call.wanted, output_layouts(call, inputs), strict=True)))
        groups, outer, channels, inner = call.sizes
        if not math.prod(call.sizes):
            return

        self.copies = scattered(call, inputs)
        real = torch.promote_types(inputs["input"].dtype, torch.float32)
        rows, length = (outer, channels) if inner == 1 else (outer * channels, inner)
        shape = (16, 64) if inner == 1 else (4, 256) if "bias" in inputs else (1, 1024)
        bands, pieces = -(-rows // shape[0]), -(-length // shape[1])
        for name in filter(is_bias, call.wanted):
            parts = bands if inner == 1 else outer * pieces
            self.buffers[RESULT + name] = with_parts(self.results[name], parts, real)
        tensors = inputs | self.copies | self.buffers
        steps = [
            t.strides[0] for name, t in tensors.items() if not is_bias(name.removeprefix(RESULT))
        ]
        spec = _Spec(
            call.form, ELEMENTS[real], shape, common_multiple([length, *steps]), inner == 1
        )
        integers = {
            "channels": channels,
            "rows": rows,
            "length": length,
            "bands": bands,
            "row pieces": pieces,
        }
        self.launches.append(
            Launch(write_activate, spec, tensors, integers, groups * bands * pieces)
        )


run = planned(_Plan, layout, "triton")
