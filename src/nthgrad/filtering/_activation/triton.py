"""The activation form's Triton kernel, on tiles of rows."""

from typing import NamedTuple

from nthgrad._jit import elementary
from nthgrad._jit.numbers import ELEMENTS, I32, Element
from nthgrad._jit.plan import RESULT, Plan, inputs_and_wanted, register_plan
from nthgrad._jit.triton.backend import TRITON
from nthgrad._jit.triton.launch import Launch, common_multiple
from nthgrad._jit.triton.source import Program, Tile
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

_TILE = 1024  # Elements for each program.


class _Spec(NamedTuple):
    act: str
    numbers: tuple[str, ...]  # The names of its arguments.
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
    exists, (inputs, wanted) = in_rows & in_columns, inputs_and_wanted(program.tensors)
    if has_bits(inputs + wanted):  # Each row is one word of them.
        exists &= row * WORD + column < program.integer("inner", spec.multiple)

    def start(name: str, multiple: int = 1) -> Tile:
        return group * program.integer(f"{name}.0", multiple)

    def element(name: str) -> Tile:
        return start(name, spec.multiple) + row * length + column

    def load(name: str) -> Tile:
        if name in BITS:
            return (program.load(name, start(name) + row, in_rows) >> column.to(I32) & 1).ne(0)
        if is_bias(name):
            return program.load(name, start(name) + channel, in_channels).to(spec.real)
        return program.load(name, element(name), exists).to(spec.real)

    numbers = [program.real(name, spec.real) for name in spec.numbers]
    activation = Activation(spec.act, elementary, *numbers)
    for name, result in gradients(activation, {n: load(n) for n in inputs}, wanted).items():
        output = RESULT + name
        if name in BITS:
            word = (result.to(I32) << column.to(I32)).sum(1)
            program.store(output, start(output) + row, word, in_rows)
        elif is_bias(name):
            part = band if spec.over_channels else row // channels * pieces + piece
            summed = result.where(exists, 0).sum(0 if spec.over_channels else 1)
            program.store(output, start(output) + part * channels + channel, summed, in_channels)
        else:
            program.store(output, element(output), result, exists)


def _fill(plan: Plan[Form, Sizes], deterministic: bool) -> None:
    form, (groups, outer, channels, inner), wanted, _ = plan.call
    plan.require(has_dense_groups)
    rows, length = (outer, channels) if inner == 1 else (outer * channels, inner)
    widest = 64 if inner == 1 else 256 if "bias" in plan.inputs else _TILE
    width = next((width for width in (4, 16, 64) if length <= width), widest)
    shape = (_TILE // width, width)
    if has_bits([*plan.inputs, *wanted]):
        rows, length, shape = plan.call.sizes.words, WORD, (32, WORD)
    bands, pieces = -(-rows // shape[0]), -(-length // shape[1])
    for name in filter(is_bias, wanted):
        plan.sum_in_parts(name, bands if inner == 1 else outer * pieces, plan.real)
    tensors = plan.inputs | plan.buffers
    steps = [given.strides[0] for given in tensors.values() if len(given.shape) == 4]
    multiple = common_multiple([length, *steps, inner if inner > 1 else channels])
    numbers = dict(zip(("alpha", "gain", "clamp"), form.floats(), strict=False))
    spec = _Spec(form.act, (*numbers,), ELEMENTS[plan.real], shape, multiple, inner == 1)
    integers = {"channels": channels, "inner": inner, "rows": rows, "length": length}
    integers |= {"bands": bands, "row pieces": pieces}
    programs = groups * bands * pieces
    plan.launches.append(Launch(write_activate, spec, tensors, integers, programs, numbers))


register_plan(activate, TRITON, _fill)
