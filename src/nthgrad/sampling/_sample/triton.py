"""The sampling form as one Triton kernel.

A program takes a block of points and loops over the channels: one at a time if they are planes,
and a tile of them if they are adjacent.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nthgrad._core.memory import flat_stride
from nthgrad._core.operands import Layout
from nthgrad._jit.numbers import ELEMENTS, Element, total
from nthgrad._jit.plan import FIELD_RESULT, RESULT, Plan, inputs_and_wanted, register_plan
from nthgrad._jit.triton import scatter
from nthgrad._jit.triton.backend import TRITON
from nthgrad._jit.triton.launch import Launch, common_multiple
from nthgrad._jit.triton.source import Program, Tile
from nthgrad._stencils.taps import Stencils
from nthgrad._stencils.tiles import Tiles
from nthgrad.sampling._sample.form import (
    JET,
    Component,
    Form,
    Gradients,
    Sizes,
    is_positional,
    locate,
    real_dtype,
    sample,
    unravel,
)


class _Spec(NamedTuple):
    form: Form
    real: Element
    shape: tuple[int, int]  # Points and channels of a tile.
    multiple: int  # Of the channels, and of all strides beside them.
    phase: str


def write_sample(program: Program, spec: _Spec) -> None:
    _Sampler(program, spec).run()


class _Sampler:
    """Tensors have their points flattened into one axis."""

    def __init__(self, program: Program, spec: _Spec) -> None:
        self._program, self._spec, self._dims = program, spec, spec.form.dims
        blocks = program.integer("blocks")
        self._entry, self._block = program.number() // blocks, program.number() % blocks
        self._point = self._block * spec.shape[0] + program.lanes(spec.shape, 0)
        self._present = self._point < program.integer("points")

    def _offset(self, name: str, *indices: Tile | int) -> Tile:
        """Return the offset of `tensor[entry, *indices]`."""
        program, spec = self._program, self._spec
        data = not is_positional(name.removeprefix(RESULT))
        steps = [
            index
            if isinstance(index, Tile) and data and axis == 1 and spec.form.channels_last
            else program.integer(f"{name}.{axis}", spec.multiple if data else 1) * index
            for axis, index in enumerate((self._entry, *indices))
        ]
        return total([steps[0], *steps[2:], steps[1]])  # Only the channel changes in the loop.

    def _coordinate_offset(self, name: str, axis: int) -> Tile:
        grid = self._spec.form.source == "grid"
        return self._offset(name, *((self._point, axis) if grid else (axis, self._point)))

    def _coordinates(self, name: str) -> Sequence[Tile]:
        program, real, axes = self._program, self._spec.real, range(self._dims)
        if self._spec.form.source == "affine":
            at = [self._offset(name, row, column) for row in axes for column in (*axes, self._dims)]
            return [program.load(name, offset).to(real) for offset in at]
        at = [self._coordinate_offset(name, axis) for axis in axes]
        return [program.load(name, offset, self._present).to(real) for offset in at]

    def run(self) -> None:
        program, (form, real, shape, multiple, phase) = self._program, self._spec
        inputs, wanted = inputs_and_wanted(program.tensors)
        aligned, machine = program.integer("aligned").to(real), Tiles(program, real, shape)
        axes = [form.axis(program.integer(f"size{d}").to(real), aligned) for d in range(form.dims)]
        lengths = [
            program.integer(f"points{d}") for d in range(form.dims * (form.source != "grid"))
        ]
        places = [(i.to(real), length.to(real)) for i, length in unravel(self._point, lengths)]
        cells, directions, lattice = locate(form, axes, aligned, places, inputs, self._coordinates)
        stencils = Stencils(machine, [*zip(axes, cells, strict=True)], directions, self._present)
        gradients = Gradients(stencils, inputs, wanted)
        sums = {key: machine.sum() for key in gradients.slopes}

        channels = program.integer("channels", multiple)
        with program.loop(channels, shape[1]) as first:
            channel = first + program.lanes(shape, 1)
            exists = channel < channels

            def load(indices: Sequence[Tile], mask: Tile) -> Tile:
                offset = self._offset("field", channel, *indices[::-1])
                return program.load("field", offset, mask & exists).to(real)

            def add(indices: Sequence[Tile], share: Tile, mask: Tile) -> None:
                offset = self._offset(FIELD_RESULT, channel, *indices[::-1])
                scatter.scatter(program, phase, offset, share, mask & exists)

            jet = {c: self._load_jet(c, channel, exists) for c in gradients.given}
            samples, slopes = gradients.of_channels(jet, load, add)
            for c, entry in samples.items():
                for place in c.places:
                    offset = self._offset(RESULT + c.name, channel, self._point, *place)
                    program.store(RESULT + c.name, offset, entry, self._present & exists)
            for key, slope in slopes.items():
                sums[key].add(slope)

        for (name, axis), running in sums.items():
            self._store_slope(RESULT + name, axis, stencils.blanked(running.value.sum(1)), lattice)

    def _load_jet(self, component: Component, channel: Tile, exists: Tile) -> Tile:
        name, mask = component.name, self._present & exists
        offsets = [self._offset(name, channel, self._point, *place) for place in component.places]
        return total([self._program.load(name, at, mask).to(self._spec.real) for at in offsets])

    def _store_slope(self, name: str, axis: int, slope: Tile, lattice: Sequence[Tile]) -> None:
        program = self._program
        if not lattice:
            program.store(name, self._coordinate_offset(name, axis), slope, self._present)
            return
        slope, corner = slope.where(self._present, 0), program.lanes((1, 1), 0)
        for column, coordinate in enumerate([*lattice, slope.like(1)]):
            offset = self._offset(name, self._block, axis, column) + corner
            program.store(name, offset, (slope * coordinate).sum(0))


def _fill(plan: Plan[Form, Sizes], deterministic: bool) -> None:
    (form, sizes, wanted, _), real = plan.call, real_dtype(plan.call, plan.real)
    count = math.prod(sizes.points)

    def flattened(name: str, given: Layout) -> Layout | None:
        """Merge a tensor's axes of points, or return None if it has to be copied first."""
        (shape, strides, dtype), positional = given, is_positional(name)
        if form.channels_last and not positional and strides[1] != 1:
            return None
        if name not in JET and (not positional or form.source == "affine"):
            return given
        start = 1 if positional and form.source == "grid" else 2
        end = start + len(sizes.points)
        if (step := flat_stride(shape[start:end], strides[start:end])) is None:
            return None
        merged = (*shape[:start], count, *shape[end:])
        return Layout(merged, (*strides[:start], step, *strides[end:]), dtype)

    plan.require(flattened)
    across = (4 if sizes.channels <= 4 else 32) if form.channels_last else 1
    simple = form.taps <= 8 and {*plan.inputs, *wanted}.isdisjoint(JET[1:])
    # Each of a program's 128 threads takes a few elements, as far as its registers allow.
    elements = (256 if across == 1 else 512) if simple else 128
    shape, blocks = (elements // across, across), -(-count // (elements // across))
    for name in filter(is_positional, wanted if form.source == "affine" else ()):
        plan.sum_in_parts(name, blocks, real)
    integers = {"channels": sizes.channels, "aligned": form.aligned, "blocks": blocks}
    integers["points"] = count
    integers |= {f"size{axis}": size for axis, size in enumerate(reversed(sizes.field))}
    integers |= {f"points{axis}": size for axis, size in enumerate(reversed(sizes.points))}

    def launch(phase: str, outputs: dict[str, Layout], more: dict[str, int]) -> Launch:
        tensors = {
            name: flattened(name.removeprefix(RESULT), given) or given
            for name, given in (plan.inputs | outputs).items()
        }
        data = [t for name, t in tensors.items() if name.removeprefix(RESULT) in ("field", *JET)]
        strides = [stride for t in data for axis, stride in enumerate(t.strides) if axis != 1]
        multiple = common_multiple([sizes.channels, *strides]) if form.channels_last else 1
        spec = _Spec(form._replace(aligned=False), ELEMENTS[real], shape, multiple, phase)
        return Launch(write_sample, spec, tensors, integers | more, sizes.batch * blocks)

    scatter.add_passes(plan, launch, real, count * form.taps, deterministic)


register_plan(sample, TRITON, _fill)
