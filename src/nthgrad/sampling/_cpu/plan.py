"""Choosing kernels for a call's layouts, dividing the work, and launching."""

import math
from collections.abc import Callable

import torch

from nthgrad._core.family import Call, Layout
from nthgrad._jit import target
from nthgrad._jit.builder import Builder
from nthgrad._jit.chunks import Chunks
from nthgrad._jit.compiler import compiled
from nthgrad._jit.launch import Launch
from nthgrad._jit.numbers import ELEMENTS, I32, I64
from nthgrad._jit.plan import (
    FIELD_RESULT,
    RESULT,
    Plan,
    fewest_parts,
    is_even,
    planned,
    threads_for,
    with_parts,
)
from nthgrad._jit.values import LINE_BYTES
from nthgrad.sampling._cpu import addresses
from nthgrad.sampling._cpu.addresses import Address
from nthgrad.sampling._cpu.read import write_read
from nthgrad.sampling._cpu.spec import RUN, Slot, Spec
from nthgrad.sampling._cpu.splat import write_extents, write_splat
from nthgrad.sampling._cpu.staging import PLANES, write_transpose
from nthgrad.sampling._form import Form, Sizes, is_positional, layout, output_layouts, working_dtype
from nthgrad.sampling._stencil import MODES

# Small sheets are staged several at a time, up to this size for each thread.
_STAGED_BYTES = 1 << 19
# Staging needs at least this many channels, and this many taps for each pixel.
_STAGED_CHANNELS, _STAGED_TAPS = 8, 1


class _Plan(Plan):
    def __init__(
        self, call: Call[Form], inputs: dict[str, Layout], threads: int, processor: target.Target
    ) -> None:
        self._call, self._sizes, self._processor = call, Sizes.of(call), processor
        batch, channels, field, points = self._sizes
        self._real = working_dtype(call, [given.dtype for given in inputs.values()])
        self._lanes = processor.lanes(ELEMENTS[self._real])
        self._count, self._pixels = math.prod(points), math.prod(field)
        self._runs = -(-self._count // RUN)
        taps = self._count * len(MODES[call.form.mode]) ** call.form.dims
        self._threads = threads_for(batch * taps * (channels + 1), threads)
        self._staged = self._staged_channels(inputs, taps)
        self._groups = -(-channels // self._staged) if self._staged else 1

        super().__init__(dict(zip(call.wanted, output_layouts(call, inputs), strict=True)))
        self.buffers = {RESULT + name: self._buffer(name) for name in call.wanted}
        self.copies = {
            name: layout(call, name, given.dtype)
            for name, given in inputs.items()
            if addresses.find(call, name, given) is None
        }
        if batch * channels * self._count:
            self._prepare(inputs | self.copies)

    def _staged_channels(self, inputs: dict[str, Layout], taps: int) -> int:
        """Return the channels of a staged sheet, or 0 to use the field where it is."""
        if (
            self._call.form.channels_last
            or self._sizes.channels < _STAGED_CHANNELS
            or taps < _STAGED_TAPS * self._pixels
            or ("field" in inputs and addresses.pixel_step(inputs["field"]) is None)
        ):
            return 0
        line = LINE_BYTES // self._real.itemsize
        return line if self._sizes.channels > line // 2 else line // 2

    def _buffer(self, name: str) -> Layout:
        """Describe what a kernel writes for an output. Partial sums keep the working dtype."""
        result = self.results[name]
        if name == "field" and not self._staged:
            return result._replace(dtype=self._real)
        affine = self._call.form.source == "affine"
        if is_positional(name) and (affine or self._groups > 1):
            parts = self._groups * self._runs if affine else self._groups
            return with_parts(result, parts, self._real)
        return result

    def _prepare(self, inputs: dict[str, Layout]) -> None:
        call = self._call
        given = {name: addresses.of(call, name, inputs[name]) for name in inputs if name != "field"}
        results = {
            RESULT + name: addresses.of_buffer(
                call, name, self.buffers[RESULT + name], self._groups
            )
            for name in call.wanted
            if name != "field"
        }
        if self._staged:
            self._prepare_staged(inputs.get("field"), given, results)
            return

        batch, channels = self._sizes.batch, self._sizes.channels
        if results:
            field = addresses.of(call, "field", inputs["field"])
            self._add(write_read, given | results | {"field": field}, batch * self._runs)
        if "field" in call.wanted:
            parts = fewest_parts(batch, self._threads)
            by_channels = not call.form.channels_last and is_even(channels, parts)
            length = -(-channels // parts) if by_channels else channels
            field = addresses.of(call, "field", self.buffers[FIELD_RESULT])
            sheets = range(batch * -(-channels // length))
            self._add_splat(given | {FIELD_RESULT: field}, sheets, length)

    def _prepare_staged(
        self, field: Layout | None, given: dict[str, Address], results: dict[str, Address]
    ) -> None:
        """Take the sheets in waves, through one buffer that stays in the cache."""
        size = -(-self._pixels // self._lanes) * self._lanes * self._staged  # Whole vectors.
        count = self._sizes.batch * self._groups
        wave = min(count, self._threads * max(1, _STAGED_BYTES // (size * self._real.itemsize)))
        self.buffers["staged"] = Layout((wave * size,), (1,), self._real)
        for start in range(0, count, wave):
            sheets = range(start, min(start + wave, count))
            pixel_runs = len(sheets) * -(-self._pixels // RUN)
            staged = addresses.staged(
                self._sizes.field, self._staged, self._groups, size, start, self._real
            )
            if field and results:
                tensors = {PLANES: addresses.planes(field, "field"), "field": staged}
                self._add(write_transpose, tensors, pixel_runs, start)
                tensors = given | results | {"field": staged}
                self._add(write_read, tensors, len(sheets) * self._runs, start)
            if "field" in self.results:
                self._add_splat(given | {FIELD_RESULT: staged}, sheets, self._staged)
                planes = addresses.planes(self.results["field"], FIELD_RESULT)
                tensors = {RESULT + PLANES: planes, FIELD_RESULT: staged}
                self._add(write_transpose, tensors, pixel_runs, start)

    def _add_splat(self, tensors: dict[str, Address], sheets: range, group_length: int) -> None:
        slabs = min(fewest_parts(len(sheets), self._threads), self._sizes.field[0])
        if slabs > 1 and "extents" not in self.buffers:
            runs = self._sizes.batch * self._runs
            self.buffers["extents"] = Layout((2 * runs,), (1,), torch.int64)
            self._add(write_extents, {"position": tensors["position"]}, runs)
        extra = {"slabs": slabs} if slabs > 1 else {"slabs": 1, "extents": 0}
        self._add(write_splat, tensors, len(sheets) * slabs, sheets.start, group_length, extra)

    def _add(
        self,
        write: Callable[[Builder, Spec], None],
        tensors: dict[str, Address],
        tasks: int,
        first_sheet: int = 0,
        group_length: int = 0,
        extra: dict[str, int] | None = None,
    ) -> None:
        form, sizes = self._call.form, self._sizes
        length = group_length or self._staged or sizes.channels
        integers = {
            "aligned": form.aligned,
            "channels": sizes.channels,
            "first sheet": first_sheet,
            "group length": length,
            "groups": -(-sizes.channels // length),
            "pixels": self._pixels,
            "pixel runs": -(-self._pixels // RUN),
            "points": self._count,
            "runs": self._runs,
            **{f"size{axis}": size for axis, size in enumerate(reversed(sizes.field))},
            **{f"points{axis}": size for axis, size in enumerate(reversed(sizes.points))},
            **(extra or {}),
        }
        for name, address in tensors.items():
            strides = {"skipped": 0, "group": length * address.strides["row"]} | address.strides
            integers |= {f"{name}.{axis}": stride for axis, stride in strides.items()}
        reach = max(*sizes.field, *sizes.points, *(a.reach for a in tensors.values()))
        spec = Spec(
            form._replace(aligned=False),
            tuple(Slot(name, ELEMENTS[a.dtype], a.packing) for name, a in tensors.items()),
            ELEMENTS[self._real],
            I32 if reach < 1 << 30 else I64,
            Chunks.of(sizes.channels, self._lanes)
            if form.channels_last
            else Chunks(False, self._staged),
        )
        kernel = compiled(write, spec, self._processor)
        sources = {name: address.source for name, address in tensors.items() if address.source}
        self.launches.append(Launch(kernel, integers, tasks, self._threads, sources))


run = planned(_Plan, layout)
