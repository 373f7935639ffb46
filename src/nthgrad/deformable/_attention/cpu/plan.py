"""Preparing the attention form's CPU kernels for a call's layouts."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._core.calls import Call, Operands, flattened
from nthgrad._core.memory import flat_stride
from nthgrad._core.operands import Layout
from nthgrad._jit.llvm.backend import CPU, fewest_parts, threads_for
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.chunks import Chunks
from nthgrad._jit.llvm.compiler import compiled
from nthgrad._jit.llvm.launch import Launch
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.numbers import ELEMENTS, I32, I64
from nthgrad._jit.plan import FIELD_RESULT, Plan, planned
from nthgrad._stencils.axis import position_dtype
from nthgrad.deformable._attention import form as attention
from nthgrad.deformable._attention.cpu.kernels import (
    QUERY_RUN,
    Spec,
    write_attend,
    write_attend_splat,
)
from nthgrad.deformable._attention.form import Form, Sizes, attend


class _Planner:
    def __init__(self, plan: Plan[Form, Sizes], threads: int, processor: Target) -> None:
        call, inputs = plan.call, plan.inputs
        self._plan, self._call, self._processor = plan, call, processor
        form, (batch, queries, heads, channels, pixels, levels) = call.form, call.sizes
        work = batch * queries * heads * channels * sum(form.counts) * 2**form.dims
        self._threads = threads_for(work, threads)
        self._real = position_dtype(plan.real, flattened(levels))
        plan.require(lambda _, given: flat_stride(given.shape[3:], given.strides[3:]) == 1)
        if "field" in call.wanted:
            self._plan.buffers[FIELD_RESULT] = self._plan.results["field"]._replace(
                dtype=self._real
            )
        step = max(inputs["field"].strides[1] if "field" in inputs else 0, heads * channels)
        self._narrow = pixels * step < 1 << 31
        self._describe_points()

        if results := {name: b for name, b in self._plan.buffers.items() if name != FIELD_RESULT}:
            runs = -(-queries // QUERY_RUN)
            self._add(write_attend, inputs | results, batch * heads * runs, runs=runs)
        if "field" in call.wanted:
            parts = self._divide_levels(fewest_parts(batch * heads, self._threads))
            tensors = inputs | {FIELD_RESULT: self._plan.buffers[FIELD_RESULT]}
            self._add(write_attend_splat, tensors, batch * heads * parts, parts=parts)

    def _describe_points(self) -> None:
        """Make tables of each point's level: its first pixel, and its lengths."""
        counts, levels = self._call.form.counts, self._call.sizes.levels
        described = zip(attention.level_starts(levels), levels, counts, strict=False)
        points = [(start, *level[::-1]) for start, level, count in described for _ in range(count)]
        points += points[:1] * self._processor.lanes(I32)  # Whole vectors are loaded.
        starts, *sizes = zip(*points, strict=True)
        offset = torch.int32 if self._narrow else torch.int64
        self._plan.constants["starts"] = torch.tensor(starts, dtype=offset, device="cpu")
        for axis, lengths in enumerate(sizes):
            self._plan.constants[f"size{axis}"] = torch.tensor(
                lengths, dtype=self._real, device="cpu"
            )

    def _divide_levels(self, wished: int) -> int:
        """Share the levels among at most `wished` parts, and return how many there are."""
        counts = self._call.form.counts
        pixels = attention.level_starts(self._call.sizes.levels)
        points, parts = [0, *itertools.accumulate(counts)], min(wished, len(counts))
        cuts = [part * len(counts) // parts for part in range(parts + 1)]
        self._plan.constants["bounds"] = torch.tensor(
            [[pixels[c], points[c]] for c in cuts], device="cpu"
        )
        return parts

    def _add(
        self,
        write: Callable[[Builder, Spec], None],
        tensors: dict[str, Layout],
        tasks: int,
        **integers: int,
    ) -> None:
        form, sizes, real = self._call.form, self._call.sizes, ELEMENTS[self._real]
        integers |= {name: size for name, size in sizes._asdict().items() if name != "levels"}
        for name, given in tensors.items():
            integers |= {f"{name}.{axis}": given.strides[axis] for axis in range(3)}
        spec = Spec(
            form._replace(counts=(sum(form.counts),)),  # Kernels find the levels in tables.
            tuple((name, ELEMENTS[given.dtype]) for name, given in tensors.items()),
            real,
            I32 if self._narrow else I64,
            Chunks.of(sizes.channels, self._processor.lanes(real)),
        )
        kernel = compiled(write, spec, self._processor)
        self._plan.launches.append(Launch(kernel, integers, tasks, self._threads))


_run = planned(attend, CPU, _Planner)


def run(call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
    return _run(*attention.with_known_levels(call, operands))


attend.register(CPU.name, run)
