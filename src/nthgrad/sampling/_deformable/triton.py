"""The attention form as one Triton kernel, on tiles of (row, point, channel).

A row is one head of one query. Levels that live on the GPU are read and checked there.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from nthgrad._core.family import Call, Layout, Operands
from nthgrad._jit import triton_scatter
from nthgrad._jit.numbers import ELEMENTS, I64, Element, total
from nthgrad._jit.plan import FIELD_RESULT, RESULT, Plan, planned, with_parts
from nthgrad._jit.triton_launch import Launch, common_multiple
from nthgrad._jit.triton_source import Program, Tile, Total
from nthgrad.sampling._deformable import form as attention
from nthgrad.sampling._deformable.form import SHAPES, STARTS, Form, Sizes
from nthgrad.sampling._form import direction_names, dtype_for
from nthgrad.sampling._tile_stencils import Stencils, combine

_DATA = ("field", "value")  # The tensors that have channels.


class _Spec(NamedTuple):
    form: Form
    real: Element
    shape: tuple[int, int, int]
    multiple: int  # Of the channels, and of all strides beside them.
    phase: str
    grouped: bool  # Whether several programs share a row's channels, and leave partial sums.


def _levels(program: Program, form: Form) -> tuple[list[list[Tile]], Tile]:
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
            else:
                length = program.integer(f"length{level * form.dims + axis}").to(I64)
            lengths.append(length.to(program.index))
            area *= length
        levels.append([start.to(program.index), *lengths])
        start += area
    return levels, valid & start.eq(pixels)


def write_attend(program: Program, spec: _Spec) -> None:
    form, real, shape = spec.form, spec.real, spec.shape
    wanted = [name.removeprefix(RESULT) for name in program.tensors if name.startswith(RESULT)]
    groups, heads, queries = map(program.integer, ("groups", "heads", "queries"))
    row = program.number() // groups * shape[0] + program.lanes(shape, 0)
    group = program.number() % groups
    entry, query, head = row // heads // queries, row // heads % queries, row % heads
    channel = group * shape[2] + program.lanes(shape, 2)
    in_rows, in_channels = (
        row < program.integer("rows"),
        channel < program.integer("channels", spec.multiple),
    )

    def offset(name: str, *indices: Tile | int) -> Tile:
        return total([program.integer(f"{name}.{axis}") * i for axis, i in enumerate(indices)])

    def data_offset(name: str, place: Tile) -> Tile:
        indices = enumerate((entry, place, head))
        return (
            total([program.integer(f"{name}.{a}", spec.multiple) * i for a, i in indices]) + channel
        )

    levels, valid = _levels(program, form)
    if "value" in program.tensors:
        value = program.load("value", data_offset("value", query), in_rows & in_channels).to(real)
    output = Total(program, real, shape)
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
            return program.load(name, offset(name, entry, query, head, point, *axis), present).to(
                real
            )

        def tap(name: str, indices: Sequence[Tile], mask: Tile) -> tuple[Tile, Tile]:
            pixel = indices[-1]
            for index, length in zip(indices[-2::-1], lengths[-2::-1], strict=True):
                pixel = pixel * length + index
            pixel += start
            # An index along a very long axis can round up.
            return data_offset(name, pixel), mask & (
                pixel < program.integer("pixels")
            ) & in_channels

        def add(indices: Sequence[Tile], share: Tile, mask: Tile) -> None:
            at, mask = tap(FIELD_RESULT, indices, mask)
            triton_scatter.scatter(program, spec.phase, at, share, mask)

        axes = range(form.dims)
        located = [
            form.locate(lengths[axis].to(real), load_point("position", axis)) for axis in axes
        ]
        directions: dict[str, Sequence[Tile]] = {
            name: [load_point(name, axis) for axis in axes]
            for name in direction_names(program.tensors)
        }
        stencils = Stencils(program, form.mode, located, directions, present & valid)
        weight, plain = load_point("weight"), stencils.terms(())
        slopes = {
            (name, place): stencils.terms(place, name)
            for name in wanted
            if name not in _DATA
            for place in ([()] if name == "weight" else [(axis,) for axis in axes])
        }
        needed = {*(plain if "value" in wanted else ()), *itertools.chain(*slopes.values())}
        partials = stencils.partials(
            needed, lambda *given: program.load("field", *tap("field", *given)).to(real), shape
        )
        if "value" in wanted:
            output.add((stencils.blanked(combine(plain, partials)) * weight).where(present, 0))
        for (name, place), terms in slopes.items():
            slope = combine(terms, partials)
            dot = stencils.blanked(None if slope is None else (slope * value).sum(2))
            parts = [group] if spec.grouped else []
            at = offset(RESULT + name, entry, *parts, query, head, point, *place)
            program.store(RESULT + name, at, dot * weight if place else dot, present)
        if "field" in wanted:
            stencils.spread([(plain, value * weight)], add)
    if "value" in wanted:
        name = RESULT + "value"
        program.store(name, data_offset(name, query), output.value.sum(1), in_rows & in_channels)


class _Plan(Plan):
    def __init__(self, call: Call[Form], inputs: dict[str, Layout], deterministic: bool) -> None:
        super().__init__(
            dict(zip(call.wanted, attention.output_layouts(call, inputs), strict=True))
        )
        form, sizes = call.form, Sizes.of(call)
        rows, points = sizes.batch * sizes.queries * sizes.heads, sum(form.counts)
        if not rows * sizes.channels * points:
            return

        self.copies = {
            name: attention.layout(call, name, given.dtype)
            for name, given in inputs.items()
            if name in _DATA and given.strides[3] != 1
        }
        real = dtype_for([given.dtype for given in inputs.values()], (1, *call.sizes[5:]))
        across = 32 if sizes.channels <= 32 else 64
        height = 2 if deterministic and "field" in call.wanted else 4  # Those passes would spill.
        shape, groups = (height, 128 // across, across), -(-sizes.channels // across)
        for name in call.wanted if groups > 1 else ():
            if name not in _DATA:
                self.buffers[RESULT + name] = with_parts(self.results[name], groups, real)
        integers = sizes._asdict() | {"rows": rows, "groups": groups}
        integers |= {f"length{place}": length for place, length in enumerate(call.sizes[5:])}

        def launch(phase: str, outputs: dict[str, Layout], more: dict[str, int]) -> Launch:
            tensors = inputs | self.copies | outputs
            data = [given for name, given in tensors.items() if name.removeprefix(RESULT) in _DATA]
            multiple = common_multiple([sizes.channels, *(s for t in data for s in t.strides[:3])])
            spec = _Spec(form, ELEMENTS[real], shape, multiple, phase, groups > 1)
            return Launch(
                write_attend, spec, tensors, integers | more, -(-rows // shape[0]) * groups
            )

        terms = sizes.queries * points * 2**form.dims
        triton_scatter.add_passes(self, launch, real, terms, deterministic)


_run = planned(_Plan, attention.layout, "triton")


def _stays_on_device(integers: Tensor) -> bool:
    return not integers.is_cpu


def run(call: Call[Form], operands: Operands) -> Sequence[Tensor]:
    kept = {n: t for n, t in operands.items() if n in (SHAPES, STARTS) and _stays_on_device(t)}
    others = {name: tensor for name, tensor in operands.items() if name not in kept}
    if SHAPES in kept and STARTS in others:
        kept[STARTS] = others.pop(STARTS).to(kept[SHAPES].device, non_blocking=True)
    call, others = attention.with_known_levels(call, others)
    return _run(call, others | kept)
