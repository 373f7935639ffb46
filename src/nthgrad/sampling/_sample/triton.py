"""The sampling form as one Triton kernel.

A program takes a block of points and loops over the channels: a few at a time if they are planes,
and a tile of them if they are adjacent.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from nthgrad._core.memory import flat_stride
from nthgrad._core.operands import Layout
from nthgrad._jit.numbers import BOOL, ELEMENTS, Element, total
from nthgrad._jit.plan import FIELD_RESULT, RESULT, Plan, inputs_and_wanted, register_plan
from nthgrad._jit.triton import scatter
from nthgrad._jit.triton.backend import TRITON
from nthgrad._jit.triton.launch import THREADS, Launch, common_multiple
from nthgrad._jit.triton.source import Offset, Program, Tile, offset_in_parts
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

_FEW_CHANNELS = 4
_PROGRAMS = 1024  # These fill a large GPU.
_LEAST_SHARE = 8  # Channels that repay locating the points again.


class _Spec(NamedTuple):
    form: Form
    real: Element
    shape: tuple[int, int]  # Points and channels of a tile.
    together: int  # Tiles that are all read before any is written.
    has_loop: bool  # Whether there are further channels.
    multiple: int  # Of a wide tile's channels, and of all strides beside them.
    phase: str


def write_sample(program: Program, spec: _Spec) -> None:
    _Sampler(program, spec).run()


class _Sampler:
    """Tensors have their points flattened into one axis."""

    def __init__(self, program: Program, spec: _Spec) -> None:
        self._program, self._spec, self._dims = program, spec, spec.form.dims
        blocks, groups = program.integer("blocks"), program.integer("groups")
        self._group, number = program.number() % groups, program.number() // groups
        self._entry, self._block = number // blocks, number % blocks
        self._point = self._block * spec.shape[0] + program.lanes(spec.shape, 0)
        self._present = self._point < program.integer("points")

    def _offset(self, name: str, *indices: Tile | int) -> Tile:
        """Return the offset of a positional `tensor[entry, *indices]`."""
        at = enumerate((self._entry, *indices))
        return total([self._program.integer(f"{name}.{axis}") * index for axis, index in at])

    def _data_offset(self, name: str, channel: Tile, *indices: Tile) -> Offset:
        """The same for `tensor[entry, channel, *indices]`. All channels share the first part."""
        program, is_wide, multiple = self._program, self._spec.shape[1] > 1, self._spec.multiple
        first, *strides = (
            program.integer(f"{name}.{axis}", multiple) for axis in (0, *range(2, 2 + len(indices)))
        )
        start, *shifts = offset_in_parts(self._entry * first, indices, strides)
        return [start, channel if is_wide else channel * program.integer(f"{name}.1"), *shifts]

    def _jet_offsets(self, name: str, component: Component, channel: Tile) -> list[Offset]:
        zero = self._point.like(0)
        places = [map(zero.shifted, place) for place in component.places]
        return [self._data_offset(name, channel, self._point, *place) for place in places]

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
        program, (form, real, shape, together, *_) = self._program, self._spec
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

        def visit(channels: Sequence[Tile], masks: Sequence[Tile]) -> None:
            writes: list[Callable[[], None]] = []
            for channel, mask in zip(channels, masks, strict=True):
                later = writes.append if together > 1 else operator.call
                for key, slope in self._visit(gradients, channel, mask, later).items():
                    sums[key].add(slope)
            for write in writes:
                write()

        if self._spec.has_loop:
            count, each = (program.integer(n, self._spec.multiple) for n in ("channels", "each"))
            first = self._group * each
            with program.loop((count - first).clamp_max(each), shape[1] * together) as turn:
                start = first + turn + (program.lanes(shape, 1) if shape[1] > 1 else 0)
                channels = [start + shape[1] * n for n in range(together)]
                visit(channels, [channel < count for channel in channels])
        else:
            channels = [program.constant(n, program.index) for n in range(together)]
            visit(channels, [program.constant(1, BOOL)] * together)

        for (name, axis), running in sums.items():
            self._store_slope(RESULT + name, axis, stencils.blanked(running.value.sum(1)), lattice)

    def _visit(
        self,
        gradients: Gradients[Tile],
        channel: Tile,
        exists: Tile,
        write: Callable[[Callable[[], None]], None],
    ) -> dict[tuple[str, int], Tile]:
        """Work on one tile of channels, and return its terms of the slopes."""
        program, spec, present = self._program, self._spec, self._present & exists

        def load(indices: Sequence[Tile], mask: Tile) -> Tile:
            offset = self._data_offset("field", channel, *indices[::-1])
            return program.load("field", offset, mask & exists).to(spec.real)

        def add(indices: Sequence[Tile], share: Tile, mask: Tile) -> None:
            offset = self._data_offset(FIELD_RESULT, channel, *indices[::-1])
            write(partial(scatter.scatter, program, spec.phase, offset, share, mask & exists))

        def load_jet(c: Component) -> Tile:
            offsets = self._jet_offsets(c.name, c, channel)
            return total([program.load(c.name, at, present).to(spec.real) for at in offsets])

        jet = {c: load_jet(c) for c in gradients.given}
        samples, slopes = gradients.of_channels(jet, load, add)
        for c, entry in samples.items():
            for offset in self._jet_offsets(RESULT + c.name, c, channel):
                write(partial(program.store, RESULT + c.name, offset, entry, present))
        return slopes

    def _store_slope(self, name: str, axis: int, slope: Tile, lattice: Sequence[Tile]) -> None:
        program = self._program
        part = self._group * program.integer(f"{name} part")
        if not lattice:
            program.store(name, self._coordinate_offset(name, axis) + part, slope, self._present)
            return
        part += self._block * program.integer("groups") * program.integer(f"{name} part")
        slope, corner = slope.where(self._present, 0), program.lanes((1, 1), 0)
        for column, coordinate in enumerate([*lattice, slope.like(1)]):
            offset = self._offset(name, axis, column) + part + corner
            program.store(name, offset, (slope * coordinate).sum(0))


class _Tiling(NamedTuple):
    shape: tuple[int, int]
    together: int
    blocks: int  # Of points.
    groups: int  # Programs that share a block's channels,
    each: int  # and how many one of them takes.


def _tiling(form: Form, sizes: Sizes, has_only_values: bool) -> _Tiling:
    """Each thread takes a few elements, as far as its registers allow."""
    channels, is_light = sizes.channels, form.taps <= 8 and has_only_values
    if form.channels_last and channels > _FEW_CHANNELS:
        across, together, elements = 8 if channels <= 8 else 32, 1, 4
    else:
        across, together = 1, min(channels, _FEW_CHANNELS) if is_light else 1
        elements = 2 if channels <= _FEW_CHANNELS else 1
    points = THREADS * (elements if is_light else 1) // across
    blocks, step = -(-math.prod(sizes.points) // points), across * together
    # Few points would leave most of the device idle.
    most = max(1, min(channels // max(step, _LEAST_SHARE), _PROGRAMS // (sizes.batch * blocks)))
    each = -(-channels // (most * step)) * step
    return _Tiling((points, across), together, blocks, -(-channels // each), each)


def _fill(plan: Plan[Form, Sizes], deterministic: bool) -> None:
    (form, sizes, wanted, _), real = plan.call, real_dtype(plan.call, plan.real)
    tiling = _tiling(form, sizes, {*plan.inputs, *wanted}.isdisjoint(JET[1:]))
    count, is_wide = math.prod(sizes.points), tiling.shape[1] > 1

    def flattened(name: str, given: Layout) -> Layout | None:
        """Merge a tensor's axes of points, or return None if it has to be copied first."""
        (shape, strides, dtype), positional = given, is_positional(name)
        if is_wide and not positional and strides[1] != 1:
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
    integers = {"channels": sizes.channels, "aligned": form.aligned, "points": count}
    integers |= {"blocks": tiling.blocks, "groups": tiling.groups, "each": tiling.each}
    integers |= {f"size{axis}": size for axis, size in enumerate(reversed(sizes.field))}
    integers |= {f"points{axis}": size for axis, size in enumerate(reversed(sizes.points))}
    parts, first_parts = tiling.groups * (tiling.blocks if form.source == "affine" else 1), {}
    for name in filter(is_positional, wanted):
        step = 0
        if parts > 1:
            outer, step, *inner = plan.sum_in_parts(name, parts, real).strides
            first_parts[RESULT + name] = Layout(plan.results[name].shape, (outer, *inner), real)
        integers[f"{RESULT}{name} part"] = step

    def launch(phase: str, outputs: dict[str, Layout], more: dict[str, int]) -> Launch:
        tensors = {
            name: flattened(name.removeprefix(RESULT), first_parts.get(name, given)) or given
            for name, given in (plan.inputs | outputs).items()
        }
        data = {n: t for n, t in tensors.items() if n.removeprefix(RESULT) in ("field", *JET)}
        strides = [s for t in data.values() for axis, s in enumerate(t.strides) if axis != 1]
        spec = _Spec(
            form._replace(aligned=False),
            ELEMENTS[real],
            tiling.shape,
            tiling.together,
            is_wide or tiling.together < sizes.channels,
            common_multiple([sizes.channels, *strides]) if is_wide else 1,
            phase,
        )
        fields = [name for name in data if name.removeprefix(RESULT) == "field"]
        # A point's first tap may lie this far before the field.
        margins = [form.interpolation.taps * sum(data[name].strides[2:]) for name in fields]
        along_x = [f"{n}.{1 + form.dims if n in fields else 2}" for n in data if not is_wide]
        numbers = integers | more | {"reach": max(margins, default=0)}
        programs = sizes.batch * tiling.blocks * tiling.groups
        return Launch(
            write_sample, spec, tensors, numbers, programs, often_one=["groups", *along_x]
        )

    scatter.add_passes(plan, launch, real, count * form.taps, deterministic)


register_plan(sample, TRITON, _fill)
