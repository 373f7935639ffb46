"""Launching the lookup kernel. It keeps no plan, since augmentation has new sizes in each call."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nthgrad._core.memory import empty_cpu, flat_stride, is_channels_last
from nthgrad._jit.llvm import launch, target
from nthgrad._jit.llvm.backend import kernel_for, threads_for
from nthgrad._jit.numbers import ELEMENTS, I32, I64
from nthgrad.sampling import _outside
from nthgrad.sampling._lookup.kernel import PIECE, Spec, write_lookup
from nthgrad.sampling._lookup.query import Query

_MOST_GROUPED = 4


def _readable(query: Query, position: Tensor) -> tuple[Tensor, str, int]:
    """Return the positions, their packing, and the step from one coordinate to the next."""
    if query.source != "grid":
        position = position if position[:1].is_contiguous() else position.contiguous()
        return position, "unit", math.prod(position.shape[2:])
    shape, steps = position.shape, position.stride()
    if flat_stride(shape[1:-1], steps[1:-1]) == 1:
        return position, "unit", steps[-1]
    return position if position[:1].is_contiguous() else position.contiguous(), "interleaved", 1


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
    fast = next((a for a in range(dims) if pixel_steps[a] == group and size[a] > 1), None)
    reach = sum([(length - 1) * step for length, step in zip(size, pixel_steps, strict=True)])
    position, packing, coordinate_step = _readable(query, position)
    spec = Spec(
        query._replace(aligned=False, edge=None if query.edge is None else 0.0),
        field.dtype,
        dtype,
        ELEMENTS[real],
        (ELEMENTS[position.dtype], ELEMENTS[place]),
        packing,
        I32 if reach < 1 << 30 else I64,
        group,
        fast,
        "planes" if not is_last else "one group" if group == channels else "groups",
    )
    kernel = kernel_for(write_lookup, spec, target.host())

    kind = real if not query.labels else torch.int32 if spec.vote == I32 else torch.int64
    if not isinstance(fill, Tensor):
        number = _outside.in_dtype(fill, field.dtype if query.labels else real)
        fill = torch.full((), number, dtype=kind, device="cpu")
    fill = fill.to(kind).contiguous()
    lengths = [count, *[1] * (dims - 1)] if query.source == "grid" else points[::-1]
    pieces, rows = -(-lengths[0] // PIECE), count // lengths[0]
    work = batch * count * (math.prod(sides) + 2) * (channels + 1)
    threads = min(threads_for(work, launch.available_threads()), batch * rows * pieces)
    box = sum([(side - 1) * step for side, step in zip(sides, pixel_steps, strict=True)])
    numbers: dict[str, float] = {
        "field": field.data_ptr(),
        "position": position.data_ptr(),
        "result": result.data_ptr(),
        "fill": fill.data_ptr(),
        "fill step": fill.numel() > 1,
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
    for axis in range(dims):
        numbers[f"size{axis}"], numbers[f"step{axis}"] = size[axis], pixel_steps[axis]
        numbers[f"points{axis}"] = lengths[axis]
    launch.start(kernel, launch.packed(kernel, numbers), threads)
    return result
