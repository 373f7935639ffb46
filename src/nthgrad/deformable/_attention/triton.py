"""The attention form as one Triton kernel, on tiles of (row, point, channel).

A row is one head of one query. Levels that live on the GPU are read and checked there.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from nthgrad._core.calls import Call, Kernels, Operands, Planned, flattened
from nthgrad._core.operands import Layout
from nthgrad._jit.numbers import ELEMENTS, I64, Element, total
from nthgrad._jit.plan import FIELD_RESULT, RESULT, Plan, inputs_and_wanted, planned
from nthgrad._jit.triton import scatter
from nthgrad._jit.triton.backend import TRITON
from nthgrad._jit.triton.launch import Launch, common_multiple
from nthgrad._jit.triton.source import Offset, Program, Tile, offset_in_parts
from nthgrad._stencils.axis import position_dtype
from nthgrad._stencils.tiles import Tiles
from nthgrad.deformable._attention import form as attention
from nthgrad.deformable._attention.form import SHAPES, STARTS, Form, Sizes, attend

_DATA = ("field", "value")  # The tensors that have channels.
_STRIPS = 4  # As many as the adjacent channels that a thread loads at once.


class _Spec(NamedTuple):
    form: Form
    real: Element
    shape: tuple[int, int, int]
    multiple: int  # Of the channels, and of all strides beside them.
    phase: str
    grouped: bool  # Whether several programs share a row's channels, and leave partial sums.


def _levels(program: Program, form: Form, real: Element) -> tuple[list[list[Tile]], Tile]:
    """Return each level's first pixel and its lengths, x first, and whether they fit the field."""
    pixels = program.integer("pixels").to(I64)
    start = pixels.like(0)
    levels, valid = [], pixels > 0
    for level in range(len(form.counts)):
        if STARTS in program.tensors:
            valid &= program.load(STARTS, program.integer(f"{STARTS}.0") * level).to(I64).eq(start)
        lengths, area = [], pixels.like(1)
        for axis in reversed(range(form.dims)):
            if SHAPES in program.tensors:
                offset = (
                    program.integer(f"{SHAPES}.0") * level + program.integer(f"{SHAPES}.1") * axis
                )
                length = program.load(SHAPES, offset).to(I64)
                valid &= (length >= 1) & (length <= pixels) & (area * length <= pixels)
                valid &= length.to(real).to(I64).eq(length)  # Or a tap could round past the end.
            else:
                length = program.integer(f"length{level * form.dims + axis}").to(I64)
            lengths.append(length.to(program.index))
            area *= length
        levels.append([start.to(program.index), *lengths])
        start += area
    return levels, valid & start.eq(pixels)


def write_attend(program: Program, spec: _Spec) -> None:
    form, real, shape = spec.form, spec.real, spec.shape
    (inputs, wanted), machine = inputs_and_wanted(program.tensors), Tiles(program, real, shape)
    groups, heads, queries = map(program.integer, ("groups", "heads", "queries"))
    row = program.number() // groups * shape[0] + program.lanes(shape, 0)
    group = program.number() % groups
    entry, query, head = row // heads // queries, row // heads % queries, row % heads
    in_rows = row < program.integer("rows")
    narrow = (*shape[:2], shape[2] // _STRIPS)
    # A tile's channels, and the same in strips. Where a thread adds one number at a time, a
    # strip's atomics fill whole sectors of memory, and its threads need no other's positions.
    channel = group * shape[2] + program.lanes(shape, 2)
    strips = [
        group * shape[2] + s + program.lanes(narrow, 2) for s in range(0, shape[2], narrow[2])
    ]

    def exists(channel: Tile) -> Tile:
        return channel < program.integer("channels", spec.multiple)

    def offset(name: str, *indices: Tile | int) -> Tile:
        return total([program.integer(f"{name}.{axis}") * i for axis, i in enumerate(indices)])

    def data_offset(name: str, place: Tile, channel: Tile) -> Tile:
        strides = [program.integer(f"{name}.{axis}", spec.multiple) for axis in range(3)]
        return strides[0] * entry + strides[1] * place + strides[2] * head + channel

    def load_value(channel: Tile) -> Tile:
        """Every point loads its own copy, or threads would have to pass it to each other."""
        at = data_offset("value", query + program.lanes(shape, 1) * 0, channel)
        return program.load("value", at, in_rows & exists(channel)).to(real)

    levels, valid = _levels(program, form, real)
    values = {str(part): load_value(part) for part in (channel, *strips) if "value" in inputs}
    output = machine.sum()
    with program.loop(sum(form.counts), shape[1]) as first:
        point = first + program.lanes(shape, 1)
        present = in_rows & (point < sum(form.counts))
        start, *lengths = levels[0]
        for level, bound in zip(levels[1:], itertools.accumulate(form.counts), strict=False):
            start, *lengths = (
                new.where(point >= bound, old)
                for new, old in zip(level, (start, *lengths), strict=True)
            )

        def load_point(name: str, *axis: int) -> Tile:
            at = offset(name, entry, query, head, point, *axis)
            return program.load(name, at, present).to(real)

        def coordinates(name: str) -> list[Tile]:
            return [load_point(name, axis) for axis in range(form.dims)]

        def tap(name: str, channel: Tile, indices: Sequence[Tile]) -> Offset:
            step = program.integer(f"{name}.1", spec.multiple)
            strides = [*itertools.accumulate(lengths[:-1], operator.mul, initial=step)]
            return offset_in_parts(data_offset(name, start, channel), indices[::-1], strides[::-1])

        def load(indices: Sequence[Tile], mask: Tile) -> Tile:
            at = tap("field", channel, indices)
            return program.load("field", at, mask & exists(channel)).to(real)

        def add(channel: Tile, indices: Sequence[Tile], share: Tile, mask: Tile) -> None:
            at = tap(FIELD_RESULT, channel, indices)
            scatter.scatter(program, spec.phase, at, share, mask & exists(channel))

        sizes, parts = [length.to(real) for length in lengths], [group] * spec.grouped
        stencils = attention.locate(machine, form, sizes, inputs, coordinates, present & valid)
        weight, lane = load_point("weight"), program.lanes(narrow, 2)
        for name, axis, result in attention.gradients(
            stencils, wanted, weight, lambda: values[str(channel)], load
        ):
            if name == "value":
                output.add(result.where(present, 0))
            else:
                at = offset(RESULT + name, entry, *parts, query, head, point, *axis)
                # In a strip's shape, the result is stored by a thread that already holds it.
                program.store(RESULT + name, at + lane, result, present & lane.eq(0))
        for has_vectors in program.by_vector_atomics() if "field" in wanted else ():
            is_whole = has_vectors and spec.multiple > 1 and spec.phase == scatter.ATOMIC
            for part in [channel] if is_whole else strips:
                attention.splat(stencils, weight, values[str(part)], functools.partial(add, part))
    if "value" in wanted:
        name = RESULT + "value"
        program.store(
            name, data_offset(name, query, channel), output.value.sum(1), in_rows & exists(channel)
        )


def _fill(plan: Plan[Form, Sizes], deterministic: bool) -> None:
    form, (batch, queries, heads, channels, pixels, levels), wanted, _ = plan.call
    rows, real = batch * queries * heads, position_dtype(plan.real, flattened(levels))
    plan.require(lambda name, given: name not in _DATA or given.strides[3] == 1)
    across = 32 if channels <= 32 else 64
    shape, groups = (4, 128 // across, across), -(-channels // across)
    for name in wanted if groups > 1 else ():
        if name not in _DATA:
            plan.sum_in_parts(name, groups, real)
    integers = {"queries": queries, "heads": heads, "channels": channels, "pixels": pixels}
    integers |= {"rows": rows, "groups": groups}
    integers |= {f"length{place}": length for place, length in enumerate(flattened(levels))}

    def launch(phase: str, outputs: dict[str, Layout], more: dict[str, int]) -> Launch:
        tensors = plan.inputs | outputs
        data = [given for name, given in tensors.items() if name.removeprefix(RESULT) in _DATA]
        multiple = common_multiple([channels, *(s for t in data for s in t.strides[:3])])
        spec = _Spec(form, ELEMENTS[real], shape, multiple, phase, groups > 1)
        # The first tap may lie a row and a pixel before the field.
        more = more | {"reach": max((t.shape[1] + 1) * t.strides[1] for t in data) // 2 + 1}
        programs = -(-rows // shape[0]) * groups
        return Launch(write_attend, spec, tensors, integers | more, programs, often_one=["groups"])

    scatter.add_passes(plan, launch, real, queries * sum(form.counts) * 2**form.dims, deterministic)


_run = planned(attend, TRITON, _fill)


def _stays_on_device(integers: Tensor) -> bool:
    return not integers.is_cpu


def _with_levels_from_host(call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
    kept = {n: t for n, t in operands.items() if n in (SHAPES, STARTS) and _stays_on_device(t)}
    others = {name: tensor for name, tensor in operands.items() if name not in kept}
    if SHAPES in kept and STARTS in others:
        kept[STARTS] = others.pop(STARTS).to(kept[SHAPES].device, non_blocking=True)
    call, others = attention.with_known_levels(call, others)
    return _run(call, others | kept)


def _find(call: Call[Form, Sizes], operands: Operands) -> Kernels:
    if all(_stays_on_device(operands[name]) for name in (SHAPES, STARTS) if name in operands):
        return _run.plan(call, operands)
    names = (*operands,)
    return lambda *tensors: _with_levels_from_host(call, dict(zip(names, tensors, strict=True)))


attend.register(TRITON.name, Planned(_find))
