"""Preparing the attention form's CPU kernels for a call's layouts."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._core.family import Call, Layout, Operands
from nthgrad._core.memory import flat_stride
from nthgrad._jit.builder import Builder
from nthgrad._jit.chunks import Chunks
from nthgrad._jit.compiler import compiled
from nthgrad._jit.launch import Launch
from nthgrad._jit.numbers import ELEMENTS, I32, I64
from nthgrad._jit.plan import FIELD_RESULT, Plan, fewest_parts, planned, threads_for
from nthgrad._jit.target import Target
from nthgrad.sampling._deformable import form as attention
from nthgrad.sampling._deformable.cpu_kernels import (
    QUERY_RUN,
    Spec,
    write_attend,
    write_attend_splat,
)
from nthgrad.sampling._deformable.form import Form, Sizes
from nthgrad.sampling._form import dtype_for


class _Plan(Plan):
    def __init__(
        self, call: Call[Form], inputs: dict[str, Layout], threads: int, processor: Target
    ) -> None:
        super().__init__(
            dict(zip(call.wanted, attention.output_layouts(call, inputs), strict=True))
        )
        self._call, self._processor = call, processor
        form, (batch, queries, heads, channels, _) = call.form, Sizes.of(call)
        if not (work := batch * queries * heads * channels * sum(form.counts) * 2**form.dims):
            return

        self._threads = threads_for(work, threads)
        self._real = dtype_for([given.dtype for given in inputs.values()], call.sizes[5:])
        self.copies = {
            name: attention.layout(call, name, dtype)
            for name, (shape, strides, dtype) in inputs.items()
            if flat_stride(shape[3:], strides[3:]) != 1
        }
        inputs = inputs | self.copies
        if "field" in call.wanted:
            self.buffers[FIELD_RESULT] = self.results["field"]._replace(dtype=self._real)
        step = max(inputs["field"].strides[1], heads * channels)
        self._narrow = Sizes.of(call).pixels * step < 1 << 31
        self._describe_points()

        if results := {name: b for name, b in self.buffers.items() if name != FIELD_RESULT}:
            runs = -(-queries // QUERY_RUN)
            self._add(write_attend, inputs | results, batch * heads * runs, runs=runs)
        if "field" in call.wanted:
            parts = self._divide_levels(fewest_parts(batch * heads, self._threads))
            tensors = inputs | {FIELD_RESULT: self.buffers[FIELD_RESULT]}
            self._add(write_attend_splat, tensors, batch * heads * parts, parts=parts)

    def _describe_points(self) -> None:
        points = attention.per_point(self._call.form, attention.levels_of(self._call))
        points += points[:1] * self._processor.lanes(I32)  # Whole vectors are loaded.
        starts, *sizes = zip(*points, strict=True)
        offset = torch.int32 if self._narrow else torch.int64
        self.constants["starts"] = torch.tensor(starts, dtype=offset, device="cpu")
        for axis, lengths in enumerate(sizes):
            self.constants[f"size{axis}"] = torch.tensor(lengths, dtype=self._real, device="cpu")

    def _divide_levels(self, wished: int) -> int:
        """Share the levels among at most `wished` parts, and return how many there are."""
        counts = self._call.form.counts
        pixels = attention.level_starts(attention.levels_of(self._call))
        points, parts = [0, *itertools.accumulate(counts)], min(wished, len(counts))
        cuts = [part * len(counts) // parts for part in range(parts + 1)]
        self.constants["bounds"] = torch.tensor(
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
        form, sizes, real = self._call.form, Sizes.of(self._call), ELEMENTS[self._real]
        integers |= sizes._asdict()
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
        self.launches.append(Launch(kernel, integers, tasks, self._threads))


_run = planned(_Plan, attention.layout)


def run(call: Call[Form], operands: Operands) -> Sequence[Tensor]:
    return _run(*attention.with_known_levels(call, operands))
