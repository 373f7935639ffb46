"""Choosing kernels for a call's layouts, dividing the work, and launching."""

import functools
import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._core.family import Call, Layout, Operands
from nthgrad._core.memory import empty_cpu, flat_stride
from nthgrad._jit import target
from nthgrad._jit.builder import Builder
from nthgrad._jit.compiler import compiled
from nthgrad._jit.launch import Launch, available_threads, reporting_failure
from nthgrad._jit.values import ELEMENTS, I32, I64
from nthgrad.sampling._cpu.read import write_read
from nthgrad.sampling._cpu.spec import CHUNK_VECTORS, RESULT, RUN, Slot, Spec
from nthgrad.sampling._cpu.splat import write_extents, write_splat
from nthgrad.sampling._form import Form, Sizes, is_positional, layout, output_layouts, working_dtype
from nthgrad.sampling._stencil import MODES

# Waking another thread costs about as much as reading this many taps.
_TAPS_PER_THREAD = 1 << 15


def run(call: Call[Form], operands: Operands) -> list[Tensor]:
    layouts = tuple([(name, t.shape, t.stride(), t.dtype) for name, t in operands.items()])
    return _plan(call, layouts, available_threads(), target.host()).run(operands)


@functools.lru_cache(maxsize=512)
def _plan(
    call: Call[Form],
    layouts: tuple[tuple[str, torch.Size, tuple[int, ...], torch.dtype], ...],
    threads: int,
    processor: target.Target,
) -> "_Plan":
    inputs = {name: Layout(tuple(shape), *rest) for name, shape, *rest in layouts}
    for name, (shape, _, dtype) in inputs.items():
        if shape != (expected := layout(call, name, dtype).shape):
            raise ValueError(f"nthgrad: {name} must have shape {expected}, got {shape}.")
    with reporting_failure():
        return _Plan(call, inputs, threads, processor)


class _Plan:
    def __init__(
        self, call: Call[Form], inputs: dict[str, Layout], threads: int, processor: target.Target
    ) -> None:
        self._call, self._sizes, self._processor = call, Sizes.of(call), processor
        self._real = working_dtype(call, [given.dtype for given in inputs.values()])
        self._count = math.prod(self._sizes.points)
        self._runs = -(-self._count // RUN)
        self._results = output_layouts(call, inputs)
        self._copies = {
            name: layout(call, name, given.dtype)
            for name, given in inputs.items()
            if self._address(name, given) is None
        }
        self._buffers = {RESULT + name: self._buffer(name) for name in call.wanted}
        self._launches: list[Launch] = []
        if self._sizes.batch * self._count:
            self._prepare(inputs | self._copies, threads)

    def run(self, operands: Operands) -> list[Tensor]:
        tensors = {name: empty_cpu(*buffer) for name, buffer in self._buffers.items()} | operands
        for name, packed in self._copies.items():
            tensors[name] = empty_cpu(*packed).copy_(operands[name])
        for launch in self._launches:
            launch(tensors)
        outputs = []
        for name, result in zip(self._call.wanted, self._results, strict=True):
            output = tensors[RESULT + name]
            if not self._launches:
                output.zero_()
            if output.ndim != len(result.shape):
                output = output.sum(1)
            outputs.append(output if output.dtype == result.dtype else output.to(result.dtype))
        return outputs

    def _buffer(self, name: str) -> Layout:
        """Describe what a kernel writes for an output. Running sums keep the working dtype."""
        result = self._results[self._call.wanted.index(name)]
        if is_positional(name) and self._call.form.source == "affine":
            batch, rows, columns = result.shape
            strides = (self._runs * rows * columns, rows * columns, columns, 1)
            return Layout((batch, self._runs, rows, columns), strides, self._real)
        return result._replace(dtype=self._real) if name == "field" else result

    def _address(self, name: str, given: Layout) -> tuple[str, dict[str, int]] | None:
        """Return an operand's packing and strides, or None if it has to be copied first."""
        form, rank = self._call.form, len(self._sizes.points)
        shape, strides = given.shape, given.strides
        named = {"batch": strides[0], "row": strides[1]}
        if name == "field":
            named |= {f"axis{axis}": stride for axis, stride in enumerate(strides[:1:-1])}
            step: int | None = strides[-1]
        elif is_positional(name) and form.source == "affine":
            return "strided", named | {"point": strides[2]}
        elif is_positional(name) and form.source == "grid":
            named["row"], step = strides[-1], flat_stride(shape[1:-1], strides[1:-1])
        else:
            named |= {f"place{axis}": stride for axis, stride in enumerate(strides[2 + rank :])}
            step = flat_stride(shape[2 : 2 + rank], strides[2 : 2 + rank])
        if step is None:
            return None
        named["point"] = step
        if is_positional(name):
            if named["row"] == 1 and step == form.dims > 1:
                return "interleaved", named
        elif form.channels_last:
            return ("interleaved", named) if named["row"] == 1 else None
        return "unit" if step == 1 else "strided", named

    def _prepare(self, inputs: dict[str, Layout], threads: int) -> None:
        form, sizes = self._call.form, self._sizes
        work = sizes.batch * self._count * (sizes.channels + 1) * len(MODES[form.mode]) ** form.dims
        threads = max(1, min(threads, work // _TAPS_PER_THREAD))
        runs = sizes.batch * self._runs
        results = {name: b for name, b in self._buffers.items() if name != RESULT + "field"}
        if results:
            self._add(write_read, inputs | results, runs, threads)
        if "field" in self._call.wanted:
            groups, slabs = self._divide_field(threads)
            if slabs > 1:
                self._buffers["extents"] = Layout((2 * runs,), (1,), torch.int64)
                self._add(write_extents, {"position": inputs["position"]}, runs, threads)
            tensors = {name: given for name, given in inputs.items() if name != "field"}
            tensors[RESULT + "field"] = self._buffers[RESULT + "field"]
            tasks = sizes.batch * groups * slabs
            extra = {"groups": groups, "slabs": slabs} | ({} if slabs > 1 else {"extents": 0})
            self._add(write_splat, tensors, tasks, threads, **extra)

    def _divide_field(self, threads: int) -> tuple[int, int]:
        """Return how many channel groups and slabs to cut each batch entry into."""
        batch, channels, field, _ = self._sizes

        def is_even(items: int, parts: int) -> bool:
            return items >= 0.85 * parts * -(-items // parts)

        parts = next(parts for parts in range(1, threads + 1) if is_even(batch * parts, threads))
        if not self._call.form.channels_last and is_even(channels, parts):
            return parts, 1
        return 1, min(parts, field[0])

    def _add(
        self, write: Callable[[Builder, Spec], None], tensors: dict[str, Layout], tasks: int, threads: int, **integers: int
    ) -> None:
        form, sizes = self._call.form, self._sizes
        integers |= {"points": self._count, "runs": self._runs, "channels": sizes.channels}
        integers["aligned"] = form.aligned
        integers |= {f"size{axis}": size for axis, size in enumerate(reversed(sizes.field))}
        integers |= {f"points{axis}": size for axis, size in enumerate(reversed(sizes.points))}
        slots, reach = [], max(*sizes.field, *sizes.points)
        for name, given in tensors.items():
            operand = name.removeprefix(RESULT)
            address = self._address(operand, given)
            assert address is not None
            slots.append(Slot(name, ELEMENTS[given.dtype], address[0]))
            integers |= {f"{name}.{axis}": stride for axis, stride in address[1].items()}
            if operand == "field":
                reach = max(reach, sum(map(operator.mul, given.shape[2:], given.strides[2:])))
        real = ELEMENTS[self._real]
        chunk = CHUNK_VECTORS * self._processor.lanes(real)
        whole, rest = divmod(sizes.channels, chunk) if form.channels_last else (0, 0)
        offset = I32 if reach < 1 << 30 else I64
        spec = Spec(form._replace(aligned=False), tuple(slots), real, offset, rest, whole > 0)
        self._launches.append(Launch(compiled(write, spec, self._processor), integers, tasks, threads))
