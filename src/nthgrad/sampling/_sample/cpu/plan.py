"""Preparing kernels for a call's layouts, and dividing the work among threads."""

import math
from collections.abc import Callable

import torch

from nthgrad._core.operands import Layout
from nthgrad._jit.llvm import target
from nthgrad._jit.llvm.backend import CPU, fewest_parts, is_even, threads_for
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.chunks import Chunks
from nthgrad._jit.llvm.compiler import compiled
from nthgrad._jit.llvm.launch import Launch
from nthgrad._jit.llvm.values import LINE_BYTES
from nthgrad._jit.numbers import ELEMENTS, I32, I64
from nthgrad._jit.plan import FIELD_RESULT, RESULT, Plan, register_plan
from nthgrad.sampling._sample.cpu import addresses, schedule
from nthgrad.sampling._sample.cpu.addresses import Address
from nthgrad.sampling._sample.cpu.read import write_read
from nthgrad.sampling._sample.cpu.schedule import Schedule
from nthgrad.sampling._sample.cpu.spec import RUN, Slot, Spec, is_light
from nthgrad.sampling._sample.cpu.splat import write_extents, write_splat
from nthgrad.sampling._sample.cpu.staging import PLANES, write_transpose
from nthgrad.sampling._sample.form import Form, Sizes, is_positional, real_dtype, sample

# Small sheets are staged several at a time, up to this size for each thread.
_STAGED_BYTES = 1 << 19
_MOST_SHARED_TERMS = 32  # A larger kernel that reads and splats takes too long to compile.


class _Planner:
    def __init__(self, plan: Plan[Form, Sizes], threads: int, processor: target.Target) -> None:
        call, inputs, self._plan = plan.call, plan.inputs, plan
        self._call, self._sizes, self._processor = call, call.sizes, processor
        batch, channels, field, points = self._sizes
        self._count, self._pixels = math.prod(points), math.prod(field)
        self._real = real_dtype(call, plan.real)
        self._lanes = processor.lanes(ELEMENTS[self._real])
        self._runs, self._side = -(-self._count // RUN), call.form.interpolation.taps
        work = self._count * (call.form.taps + 1) * (channels + 1)
        work += self._pixels * channels // 4 * ("field" in call.wanted)  # To clear it.
        self._threads = threads_for(batch * work, threads)
        plan.require(lambda name, given: addresses.find(call, name, given))
        given = {name: addresses.of(call, name, inputs[name]) for name in inputs if name != "field"}

        real, read, splat = ELEMENTS[self._real], None, None
        if call.wanted != ("field",):
            read = schedule.for_reading(call, inputs["field"], real, processor)
        if "field" in call.wanted:
            splat = schedule.for_splatting(call, self._plan.results["field"], real)
        if read and splat and self._can_share(read, splat, inputs):
            given |= self._read_results(read)
            given["field"] = addresses.of(call, "field", inputs["field"])
            splat = splat._replace(read_fetch=read.read_fetch)
            read = None
        if read:
            self._prepare_read(read, inputs["field"], given | self._read_results(read))
        if splat:
            self._prepare_splat(splat, given)

    def _groups(self, walk: Schedule) -> int:
        return -(-self._sizes.channels // walk.group)

    def _sheets(self, walk: Schedule) -> range:
        return range(self._sizes.batch * self._groups(walk))

    def _can_share(self, read: Schedule, splat: Schedule, inputs: dict[str, Layout]) -> bool:
        """Whether the splatting kernel can read too, so that each point is located only once."""
        return (
            not (read.staged or splat.staged or self._call.form.channels_last)
            and read.group == splat.group
            and is_light(self._call.form, [*inputs, *self._call.wanted], _MOST_SHARED_TERMS)
            and inputs["field"].strides[2:] == self._plan.results["field"].strides[2:]
            and fewest_parts(len(self._sheets(splat)), self._threads) == 1
        )

    def _read_results(self, walk: Schedule) -> dict[str, Address]:
        """Address every output but the field's gradient."""
        call, groups, tensors = self._call, self._groups(walk), {}
        for name in (name for name in call.wanted if name != "field"):
            buffer, affine = self._plan.results[name], call.form.source == "affine"
            if is_positional(name) and (affine or groups > 1):  # Partial sums, at full precision.
                buffer = self._plan.sum_in_parts(
                    name, groups * self._runs if affine else groups, self._real
                )
            tensors[RESULT + name] = addresses.of_buffer(call, name, buffer, groups)
        return tensors

    def _prepare_read(self, walk: Schedule, field: Layout, tensors: dict[str, Address]) -> None:
        if walk.staged:
            for sheets, staged in self._waves(walk):
                copy = {PLANES: addresses.planes(field, "field"), "field": staged}
                self._add(write_transpose, walk, copy, sheets, -(-self._pixels // RUN))
                self._add(write_read, walk, tensors | {"field": staged}, sheets, self._runs)
            return
        tensors = tensors | {"field": addresses.of(self._call, "field", field)}
        if merged := schedule.merged(walk, self._call, tensors):
            count = self._sizes.batch * self._count
            runs = -(-count // RUN)
            self._add(write_read, merged, tensors, range(1), runs, points=count, runs=runs)
        else:
            self._add(write_read, walk, tensors, self._sheets(walk), self._runs)

    def _prepare_splat(self, walk: Schedule, tensors: dict[str, Address]) -> None:
        result = self._plan.results["field"]
        if walk.staged:
            planes = addresses.planes(result, FIELD_RESULT)
            for sheets, staged in self._waves(walk):
                self._add_splat(walk, tensors | {FIELD_RESULT: staged}, sheets)
                copy = {RESULT + PLANES: planes, FIELD_RESULT: staged}
                self._add(write_transpose, walk, copy, sheets, -(-self._pixels // RUN))
            return

        # Threads that the sheets would leave idle take channels of their own, if that is even.
        parts = fewest_parts(len(self._sheets(walk)), self._threads)
        if not self._call.form.channels_last and is_even(walk.group, parts):
            walk = walk._replace(group=-(-walk.group // parts))
        buffer = self._plan.buffers[FIELD_RESULT] = result._replace(dtype=self._real)
        field = addresses.of(self._call, "field", buffer)
        self._add_splat(walk, tensors | {FIELD_RESULT: field}, self._sheets(walk))

    def _waves(self, walk: Schedule) -> list[tuple[range, Address]]:
        """Take the sheets a few at a time, through one buffer that stays in the cache."""
        size = -(-self._pixels // self._lanes) * self._lanes * walk.group  # Whole vectors.
        sheets, groups = self._sheets(walk), self._groups(walk)
        each = max(1, _STAGED_BYTES // (size * self._real.itemsize))
        wave = min(len(sheets), self._threads * each)
        (length,) = self._plan.buffers["staged"].shape if "staged" in self._plan.buffers else (0,)
        self._plan.buffers["staged"] = Layout((max(length, wave * size),), (1,), self._real)
        return [
            (
                sheets[start : start + wave],
                addresses.staged(self._sizes.field, walk.group, groups, size, start, self._real),
            )
            for start in sheets[::wave]
        ]

    def _add_splat(self, walk: Schedule, tensors: dict[str, Address], sheets: range) -> None:
        most = self._sizes.field[0] // (self._side if walk.boxed else 1)  # Each must hold a box.
        slabs = min(fewest_parts(len(sheets), self._threads), most)
        if slabs > 1 and "extents" not in self._plan.buffers:
            entries, whole = range(self._sizes.batch), Schedule(self._sizes.channels)
            self._plan.buffers["extents"] = Layout(
                (2 * len(entries) * self._runs,), (1,), torch.int64
            )
            self._add(write_extents, whole, {"position": tensors["position"]}, entries, self._runs)
        unused = {} if slabs > 1 else {"extents": 0}
        self._add(write_splat, walk, tensors, sheets, slabs, slabs=slabs, **unused)

    def _add(
        self,
        write: Callable[[Builder, Spec], None],
        walk: Schedule,
        tensors: dict[str, Address],
        sheets: range,
        tasks_per_sheet: int,
        **more: int,
    ) -> None:
        form, sizes = self._call.form, self._sizes
        reach = max(*sizes.field, *sizes.points, *(a.reach for a in tensors.values()))
        spec = Spec(
            form._replace(aligned=False),
            tuple(Slot(name, ELEMENTS[a.dtype], a.packing) for name, a in tensors.items()),
            ELEMENTS[self._real],
            I32 if reach < 1 << 30 else I64,
            Chunks.of(sizes.channels, self._lanes)
            if form.channels_last
            else Chunks(False, walk.group if walk.staged else 0),
            walk.boxed,
            walk.merged,
            walk.read_fetch,
            walk.splat_fetch,
        )
        kernel = compiled(write, spec, self._processor)
        integers = self._integers(walk, tensors) | {"first sheet": sheets.start} | more
        sources = {name: address.source for name, address in tensors.items() if address.source}
        tasks = len(sheets) * tasks_per_sheet
        self._plan.launches.append(Launch(kernel, integers, tasks, self._threads, sources))

    def _integers(self, walk: Schedule, tensors: dict[str, Address]) -> dict[str, int]:
        sizes = self._sizes
        integers = {
            "aligned": int(self._call.form.aligned),
            "batch": sizes.batch,
            "channels": sizes.channels,
            "entry points": self._count,
            "group length": walk.group,
            "groups": self._groups(walk),
            "pixels": self._pixels,
            "pixels a point": (self._pixels << 16) // self._count,
            "pixel runs": -(-self._pixels // RUN),
            "points": self._count,
            "runs": self._runs,
            "spacing": walk.spacing,
            **{f"size{axis}": size for axis, size in enumerate(reversed(sizes.field))},
            **{f"points{axis}": size for axis, size in enumerate(reversed(sizes.points))},
        }
        for name, address in tensors.items():
            strides = {"skipped": 0, "group": walk.group * address.strides["row"]} | address.strides
            integers |= {f"{name}.{axis}": stride for axis, stride in strides.items()}
        if field := tensors.get("field", tensors.get(FIELD_RESULT)):
            share = self._pixels * field.dtype.itemsize * self._lanes
            integers["lines a vector"] = -(-share // (self._count * LINE_BYTES))
            integers["last box"] = sum(
                (length - self._side) * field.strides[f"axis{axis}"]
                for axis, length in enumerate(reversed(sizes.field))
            )
        return integers


register_plan(sample, CPU, _Planner)
