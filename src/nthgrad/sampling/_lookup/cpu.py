"""Launching the lookup kernel. It keeps no plan, since augmentation has new sizes in each call."""

import array
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.memory import empty_cpu, flat_stride, is_channels_last
from nthgrad._jit.llvm import launch, target
from nthgrad._jit.llvm.backend import kernel_for, threads_for
from nthgrad._jit.llvm.compiler import Kernel
from nthgrad._jit.numbers import ELEMENTS, I32, I64
from nthgrad.sampling import _outside
from nthgrad.sampling._lookup.kernel import PIECE, Spec, write_lookup
from nthgrad.sampling._lookup.query import Query

_MOST_GROUPED = 4
_CODES = {torch.float32: "f", torch.float64: "d", torch.int32: "i", torch.int64: "q"}
_AXIS_WORDS = [(f"size{axis}", f"step{axis}", f"points{axis}") for axis in range(3)]


def _readable(query: Query, position: Tensor) -> tuple[Tensor, str, int]:
    """Return the positions, their packing, and the step from one coordinate to the next."""
    shape, steps = (*position.shape,), position.stride()
    if query.source == "grid" and flat_stride(shape[1:-1], steps[1:-1]) == 1:
        return position, "unit", steps[-1]
    if not (position.is_contiguous() or position[:1].is_contiguous()):
        position = position.contiguous()
    if query.source == "grid":
        return position, "interleaved", 1
    return position, "unit", math.prod(shape[2:])


@functools.lru_cache(maxsize=1024)
def _kernel(
    processor: target.Target, query: Query, dtypes: tuple[torch.dtype, ...], *layout: Any
) -> tuple[Kernel, torch.dtype]:
    """Also return the dtype in which it takes the fill."""
    given, dtype, real, coordinate, place = dtypes
    query = query._replace(aligned=False, edge=None if query.edge is None else 0.0)
    elements = ELEMENTS[real], (ELEMENTS[coordinate], ELEMENTS[place])
    spec = Spec(query, given, dtype, *elements, *layout)
    kind = real if not query.labels else torch.int32 if spec.vote == I32 else torch.int64
    return kernel_for(write_lookup, spec, processor), kind


def look_up(
    query: Query,
    field: Tensor,
    position: Tensor,
    points: Sequence[int],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    fill: _outside.Fill,
) -> Tensor:
    """`dtypes` are those of the result, the sums and the positions."""
    (dtype, real, place), (batch, channels, *size), steps = dtypes, field.shape, field.stride()
    count, is_last, dims = math.prod(points), is_channels_last(field), len(size)
    strides = [channels if is_last else 1]
    for length in reversed(points[1:]):
        strides.insert(0, strides[0] * length)
    shape = batch, channels, *points
    result = empty_cpu(shape, (channels * count, 1 if is_last else count, *strides), dtype)
    if not result.numel():
        return result
    group = 1 if not is_last else channels if channels <= _MOST_GROUPED else math.gcd(channels, 4)
    size, pixel_steps, sides = size[::-1], steps[:1:-1], query.sides
    fast, reach, box = None, 0, 0
    for axis in reversed(range(dims)):
        fast = axis if pixel_steps[axis] == group and size[axis] > 1 else fast
        reach += (size[axis] - 1) * pixel_steps[axis]
        box += (sides[axis] - 1) * pixel_steps[axis]
    position, packing, coordinate_step = _readable(query, position)
    kernel, kind = _kernel(
        target.host(),
        query._replace(edge=0.0) if query.edge else query,
        (field.dtype, dtype, real, position.dtype, place),
        packing,
        I32 if reach < 1 << 30 else I64,
        group,
        fast,
        "planes" if not is_last else "one group" if group == channels else "groups",
    )
    if isinstance(fill, Tensor):
        fill = fill.to(kind).contiguous()
        fill_address, fill_step = fill.data_ptr(), fill.numel() > 1
    else:
        number = _outside.in_dtype(fill, field.dtype if query.labels else real)
        held = array.array(_CODES[kind], [number])
        fill_address, fill_step = held.buffer_info()[0], False
    lengths = [count, *[1] * (dims - 1)] if query.source == "grid" else points[::-1]
    pieces, rows = -(-lengths[0] // PIECE), count // lengths[0]
    work = batch * count * (math.prod(sides) + 2) * (channels + 1)
    threads = min(threads_for(work, launch.available_threads()), batch * rows * pieces)
    numbers: dict[str, float] = {
        "field": field.data_ptr(),
        "position": position.data_ptr(),
        "result": result.data_ptr(),
        "fill": fill_address,
        "fill step": fill_step,
        "aligned": query.aligned,
        "edge": query.edge or 0.0,
        "channels": channels,
        "batch step": steps[0],
        "channel step": steps[1],
        "position step": position.stride(0),
        "coordinate step": coordinate_step,
        "result batch step": channels * count,
        "result channel step": count,
        "result point step": strides[-1],
        # Up to here, a box's last word ends inside the tensor.
        "last box": (batch - 1) * steps[0] + reach - box - 3 // field.element_size(),
        "pieces": pieces,
        "rows": rows,
        "items": batch * rows * pieces,
        "tasks": threads,
    }
    for axis, (extent, step, points_) in enumerate(_AXIS_WORDS[:dims]):
        numbers[extent], numbers[step] = size[axis], pixel_steps[axis]
        numbers[points_] = lengths[axis]
    launch.start(kernel, launch.packed(kernel, numbers), threads)
    return result
