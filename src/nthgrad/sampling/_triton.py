"""The sampling form as one Triton kernel.

A program takes a block of points and loops over the channels: one at a time if they are planes,
and a tile of them if they are adjacent.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nthgrad._core.family import Call, Layout
from nthgrad._core.memory import flat_stride
from nthgrad._jit import triton_scatter
from nthgrad._jit.numbers import ELEMENTS, Element, total
from nthgrad._jit.plan import FIELD_RESULT, RESULT, Plan, planned, with_parts
from nthgrad._jit.triton_launch import Launch, common_multiple
from nthgrad._jit.triton_source import Program, Tile, Total
from nthgrad.sampling import _stencil
from nthgrad.sampling._form import (
    JET,
    Component,
    Form,
    Sizes,
    components,
    direction_names,
    is_positional,
    layout,
    output_layouts,
    working_dtype,
)
from nthgrad.sampling._tile_stencils import Stencils, combine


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
        self._lattice: list[Tile] = []
        self._stencils = self._locate()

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

    def _vector(self, name: str) -> Sequence[Tile]:
        program, real, axes = self._program, self._spec.real, range(self._dims)
        if not self._lattice:
            offsets = [self._coordinate_offset(name, axis) for axis in axes]
            return [program.load(name, offset, self._present).to(real) for offset in offsets]
        rows = [
            [self._offset(name, row, column) for column in range(self._dims + 1)] for row in axes
        ]
        matrix = [[program.load(name, offset).to(real) for offset in row] for row in rows]
        return [_stencil.apply_affine(row, self._lattice) for row in matrix]

    def _locate(self) -> Stencils:
        program, (form, real, *_) = self._program, self._spec
        aligned = program.integer("aligned").to(real)
        indices, flat = [], self._point
        for number in range(0 if form.source == "grid" else form.dims):
            length = program.integer(f"points{number}")
            indices.append((flat % length).to(real))
            flat = flat // length
            if form.source == "affine":
                self._lattice.append(
                    _stencil.lattice_coordinate(indices[-1], length.to(real), aligned)
                )
        located = []
        for number, x in enumerate(self._vector("position")):
            size = program.integer(f"size{number}").to(real)
            axis = _stencil.Axis(size, aligned, form.mode, form.padding)
            flow = form.source == "flow"
            cell = axis.at_pixel(indices[number] + x, x.like(1)) if flow else axis.at_coordinate(x)
            located.append((axis, cell))
        directions = {name: self._vector(name) for name in direction_names(program.tensors)}
        return Stencils(program, form.mode, located, directions, self._present)

    def run(self) -> None:
        program, spec, stencils = self._program, self._spec, self._stencils
        wanted = [name.removeprefix(RESULT) for name in program.tensors if name.startswith(RESULT)]
        given = components(program.tensors, self._dims)
        samples = {c: stencils.terms(c.axes) for c in components(wanted, self._dims)}
        shares = {c: stencils.terms(c.axes) for c in given if "field" in wanted}
        slopes = {
            (name, axis): {c: stencils.terms((*c.axes, axis), name) for c in given}
            for name in filter(is_positional, wanted)
            for axis in range(self._dims)
        }
        gradients = {key: Total(program, spec.real, spec.shape) for key in slopes}
        needed = {orders for terms in samples.values() for orders in terms}
        needed |= {
            orders for each in slopes.values() for terms in each.values() for orders in terms
        }

        channels = program.integer("channels", spec.multiple)
        with program.loop(channels, spec.shape[1]) as first:
            channel = first + program.lanes(spec.shape, 1)
            exists = channel < channels
            values = {c: self._load_jet(c, channel, exists) for c in given}

            def load(indices: Sequence[Tile], mask: Tile) -> Tile:
                offset = self._offset("field", channel, *indices[::-1])
                return program.load("field", offset, mask & exists).to(spec.real)

            def add(indices: Sequence[Tile], share: Tile, mask: Tile) -> None:
                offset = self._offset(FIELD_RESULT, channel, *indices[::-1])
                triton_scatter.scatter(program, spec.phase, offset, share, mask & exists)

            partials = stencils.partials(needed, load, spec.shape)
            for c, terms in samples.items():
                sample = stencils.blanked(combine(terms, partials))
                for place in c.places:
                    offset = self._offset(RESULT + c.name, channel, self._point, *place)
                    program.store(RESULT + c.name, offset, sample, self._present & exists)
            for key, each in slopes.items():
                for c, terms in each.items():
                    if (slope := combine(terms, partials)) is not None:
                        gradients[key].add(slope * values[c])
            stencils.spread([(terms, values[c]) for c, terms in shares.items()], add)

        for (name, axis), gradient in gradients.items():
            self._store_gradient(RESULT + name, axis, stencils.blanked(gradient.value.sum(1)))

    def _load_jet(self, component: Component, channel: Tile, exists: Tile) -> Tile:
        name, mask = component.name, self._present & exists
        offsets = [self._offset(name, channel, self._point, *place) for place in component.places]
        return total([self._program.load(name, at, mask).to(self._spec.real) for at in offsets])

    def _store_gradient(self, name: str, axis: int, slope: Tile) -> None:
        program = self._program
        if not self._lattice:
            program.store(name, self._coordinate_offset(name, axis), slope, self._present)
            return
        slope, corner = slope.where(self._present, 0), program.lanes((1, 1), 0)
        for column, coordinate in enumerate([*self._lattice, slope.like(1)]):
            offset = self._offset(name, self._block, axis, column) + corner
            program.store(name, offset, (slope * coordinate).sum(0))


class _Plan(Plan):
    def __init__(self, call: Call[Form], inputs: dict[str, Layout], deterministic: bool) -> None:
        super().__init__(dict(zip(call.wanted, output_layouts(call, inputs), strict=True)))
        self._call, form, sizes = call, call.form, Sizes.of(call)
        count, taps = math.prod(sizes.points), len(_stencil.MODES[form.mode]) ** form.dims
        if not sizes.batch * sizes.channels * count:
            return

        self.copies = {
            name: layout(call, name, given.dtype)
            for name, given in inputs.items()
            if self._flattened(name, given) is None
        }
        real = working_dtype(call, [given.dtype for given in inputs.values()])
        across = (4 if sizes.channels <= 4 else 32) if form.channels_last else 1
        simple = taps <= 8 and {*inputs, *call.wanted}.isdisjoint(JET[1:])
        # Each of a program's 128 threads takes a few elements, as far as its registers allow.
        elements = (256 if across == 1 else 512) if simple else 128
        shape, blocks = (elements // across, across), -(-count // (elements // across))
        for name in filter(is_positional, call.wanted if form.source == "affine" else ()):
            self.buffers[RESULT + name] = with_parts(self.results[name], blocks, real)
        integers = {
            "aligned": form.aligned,
            "channels": sizes.channels,
            "blocks": blocks,
            "points": count,
        }
        integers |= {f"size{axis}": size for axis, size in enumerate(reversed(sizes.field))}
        integers |= {f"points{axis}": size for axis, size in enumerate(reversed(sizes.points))}

        def launch(phase: str, outputs: dict[str, Layout], more: dict[str, int]) -> Launch:
            tensors = {
                name: self._flattened(name.removeprefix(RESULT), given) or given
                for name, given in (inputs | self.copies | outputs).items()
            }
            data = [
                t for name, t in tensors.items() if name.removeprefix(RESULT) in ("field", *JET)
            ]
            strides = [stride for t in data for axis, stride in enumerate(t.strides) if axis != 1]
            multiple = common_multiple([sizes.channels, *strides]) if form.channels_last else 1
            spec = _Spec(form._replace(aligned=False), ELEMENTS[real], shape, multiple, phase)
            return Launch(write_sample, spec, tensors, integers | more, sizes.batch * blocks)

        triton_scatter.add_passes(self, launch, real, count * taps, deterministic)

    def _flattened(self, name: str, given: Layout) -> Layout | None:
        """Merge a tensor's axes of points, or return None if it has to be copied first."""
        form, (shape, strides, dtype) = self._call.form, given
        positional = name == "position" or name.startswith("direction")
        if form.channels_last and not positional and strides[1] != 1:
            return None
        if name not in JET and (not positional or form.source == "affine"):
            return given
        start = 1 if positional and form.source == "grid" else 2
        end = start + len(Sizes.of(self._call).points)
        if (step := flat_stride(shape[start:end], strides[start:end])) is None:
            return None
        merged = (*shape[:start], math.prod(shape[start:end]), *shape[end:])
        return Layout(merged, (*strides[:start], step, *strides[end:]), dtype)


run = planned(_Plan, layout, "triton")
