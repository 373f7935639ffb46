"""Choosing kernels for a call's layouts, dividing the work, and launching."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._core.family import Call, Layout, Operands
from nthgrad._core.memory import empty_cpu
from nthgrad._jit import target
from nthgrad._jit.builder import Builder
from nthgrad._jit.compiler import compiled
from nthgrad._jit.launch import Launch, available_threads, reporting_failure
from nthgrad._jit.values import ELEMENTS, I32, I64, LINE_BYTES
from nthgrad.sampling._cpu import addresses
from nthgrad.sampling._cpu.addresses import Address
from nthgrad.sampling._cpu.read import write_read
from nthgrad.sampling._cpu.spec import CHUNK_VECTORS, RESULT, RUN, Slot, Spec
from nthgrad.sampling._cpu.splat import write_extents, write_splat
from nthgrad.sampling._cpu.staging import PLANES, write_transpose
from nthgrad.sampling._form import Form, Sizes, is_positional, layout, output_layouts, working_dtype
from nthgrad.sampling._stencil import MODES

# Waking another thread costs about as much as reading this many taps.
_TAPS_PER_THREAD = 1 << 15
# Small sheets are staged several at a time, up to this size for each thread.
_STAGED_BYTES = 1 << 19
# Staging needs at least this many channels, and this many taps for each pixel.
_STAGED_CHANNELS, _STAGED_TAPS = 8, 1

_FIELD_RESULT = RESULT + "field"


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
    inputs = {name: Layout(tuple(shape), strides, dtype) for name, shape, strides, dtype in layouts}
    for name, (shape, _, dtype) in inputs.items():
        if shape != (expected := layout(call, name, dtype).shape):
            raise ValueError(f"nthgrad: {name} must have shape {expected}, got {shape}.")
    with reporting_failure():
        return _Plan(call, inputs, threads, processor)


def _is_even(items: int, parts: int) -> bool:
    """Whether dealing out `items` leaves `parts` nearly as busy as each other."""
    return items >= 0.85 * parts * -(-items // parts)


class _Plan:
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
        self._threads = max(1, min(threads, batch * taps * (channels + 1) // _TAPS_PER_THREAD))
        self._staged = self._staged_channels(inputs, taps)
        self._groups = -(-channels // self._staged) if self._staged else 1

        self._results = dict(zip(call.wanted, output_layouts(call, inputs), strict=True))
        self._buffers = {RESULT + name: self._buffer(name) for name in call.wanted}
        self._copies = {
            name: layout(call, name, given.dtype)
            for name, given in inputs.items()
            if addresses.find(call, name, given) is None
        }
        self._launches: list[Launch] = []
        if batch * channels * self._count:
            self._prepare(inputs | self._copies)

    def run(self, operands: Operands) -> list[Tensor]:
        tensors = {name: empty_cpu(*buffer) for name, buffer in self._buffers.items()} | operands
        for name, packed in self._copies.items():
            tensors[name] = empty_cpu(*packed).copy_(operands[name])
        for launch in self._launches:
            launch(tensors)
        outputs = []
        for name, result in self._results.items():
            output = tensors[RESULT + name]
            if not self._launches:
                output.zero_()
            if output.ndim != len(result.shape):
                output = output.sum(1)
            outputs.append(output if output.dtype == result.dtype else output.to(result.dtype))
        return outputs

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
        result = self._results[name]
        if name == "field" and not self._staged:
            return result._replace(dtype=self._real)
        affine = self._call.form.source == "affine"
        if is_positional(name) and (affine or self._groups > 1):
            parts = self._groups * self._runs if affine else self._groups
            (batch, *shape), (step, *strides) = result.shape, result.strides
            return Layout((batch, parts, *shape), (parts * step, step, *strides), self._real)
        return result

    def _prepare(self, inputs: dict[str, Layout]) -> None:
        call = self._call
        given = {name: addresses.of(call, name, inputs[name]) for name in inputs if name != "field"}
        results = {
            RESULT + name: addresses.of_buffer(
                call, name, self._buffers[RESULT + name], self._groups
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
            parts = self._parts(batch)
            by_channels = not call.form.channels_last and _is_even(channels, parts)
            length = -(-channels // parts) if by_channels else channels
            field = addresses.of(call, "field", self._buffers[_FIELD_RESULT])
            sheets = range(batch * -(-channels // length))
            self._add_splat(given | {_FIELD_RESULT: field}, sheets, length)

    def _prepare_staged(
        self, field: Layout | None, given: dict[str, Address], results: dict[str, Address]
    ) -> None:
        """Take the sheets in waves, through one buffer that stays in the cache."""
        size = -(-self._pixels // self._lanes) * self._lanes * self._staged  # Whole vectors.
        count = self._sizes.batch * self._groups
        wave = min(count, self._threads * max(1, _STAGED_BYTES // (size * self._real.itemsize)))
        self._buffers["staged"] = Layout((wave * size,), (1,), self._real)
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
            if "field" in self._results:
                self._add_splat(given | {_FIELD_RESULT: staged}, sheets, self._staged)
                planes = addresses.planes(self._results["field"], _FIELD_RESULT)
                tensors = {RESULT + PLANES: planes, _FIELD_RESULT: staged}
                self._add(write_transpose, tensors, pixel_runs, start)

    def _parts(self, sheets: int) -> int:
        """Return the fewest parts to cut each sheet into, for all threads to have work."""
        return next(p for p in range(1, self._threads + 1) if _is_even(sheets * p, self._threads))

    def _add_splat(self, tensors: dict[str, Address], sheets: range, group_length: int) -> None:
        slabs = min(self._parts(len(sheets)), self._sizes.field[0])
        if slabs > 1 and "extents" not in self._buffers:
            runs = self._sizes.batch * self._runs
            self._buffers["extents"] = Layout((2 * runs,), (1,), torch.int64)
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
        whole, rest = divmod(sizes.channels, CHUNK_VECTORS * self._lanes)
        reach = max(*sizes.field, *sizes.points, *(a.reach for a in tensors.values()))
        spec = Spec(
            form._replace(aligned=False),
            tuple(Slot(name, ELEMENTS[a.dtype], a.packing) for name, a in tensors.items()),
            ELEMENTS[self._real],
            I32 if reach < 1 << 30 else I64,
            *((whole > 0, rest) if form.channels_last else (False, self._staged)),
        )
        kernel = compiled(write, spec, self._processor)
        sources = {name: address.source for name, address in tensors.items() if address.source}
        self._launches.append(Launch(kernel, integers, tasks, self._threads, sources))
