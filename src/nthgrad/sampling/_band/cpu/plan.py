"""Cutting a call into tiles. Augmentation has new sizes in each call, so this is kept short."""

import functools
import math
import struct
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.memory import dense_strides, empty_cpu
from nthgrad._jit.llvm import launch, target
from nthgrad._jit.llvm.backend import CPU, kernel_for, threads_for
from nthgrad._jit.llvm.compiler import Kernel
from nthgrad._jit.numbers import ELEMENTS
from nthgrad.sampling._band import running
from nthgrad.sampling._band.cpu import pieces, recursive, tiles
from nthgrad.sampling._band.formulas import Matrix, correlation

_FIRST_CACHE_BYTES = 32 << 10
_LONG_ROW = 64  # From so many channels on, they serve as the columns.
_FEW_TAPS = 6
_MANY_TAPS = 1024  # A longer sum would lose digits in float32.
_AXIS_WORDS = len(pieces.WORDS)
_AXIS = struct.Struct(f"{_AXIS_WORDS - 3}q3d")
_REST = struct.Struct(f"{tiles.WORD_COUNT - 3 * _AXIS_WORDS - 1}qd")


# An axis's matrix, its length in the result, and its steps in the input and in the result.
_Axis = tuple[Matrix | None, int, int, int]
_NO_AXIS: _Axis = None, 1, 0, 0


def apply(
    data: Tensor,
    result: Tensor,
    matrices: running.Matrices,
    real: torch.dtype,
    fill: float = 0.0,
    truncates: bool = False,
) -> None:
    """`result` may also be a box cut out of a dense tensor."""
    if data.dtype == result.dtype == torch.int64 and not fill and running.only_picks(matrices):
        halves = (each.unsqueeze(-1).view(torch.int32) for each in (data, result))
        apply(*halves, [*matrices, None], real)  # type: ignore[call-arg, arg-type]
        return
    if recursive.suits(data, result, matrices, real):
        recursive.apply(data, result, matrices)
        return
    steps = result.stride()
    order = sorted(range(len(steps)), key=steps.__getitem__, reverse=True)
    if (axes := _arranged(data, result, matrices, order)) is None:
        dense = empty_cpu((*data.shape,), dense_strides(data.shape, order), data.dtype)
        axes = _arranged(data := dense.copy_(data), result, matrices, order)
    if axes:
        _launch(data, result, *axes, real, fill, truncates)
        return
    # There are too many axes for one tile, so the outermost goes first.
    first, matrix = next((axis, m) for axis in order if (m := matrices[axis]))
    shape = (*data.shape[:first], matrix.target, *data.shape[first + 1 :])
    between = empty_cpu(shape, dense_strides(shape, order), real)
    apply(
        data, between, [m if axis == first else None for axis, m in enumerate(matrices)], real, fill
    )
    rest = [None if axis == first else m for axis, m in enumerate(matrices)]
    apply(between, result, rest, real, fill * sum(matrix.weights or [1]), truncates)


def _arranged(
    data: Tensor, result: Tensor, matrices: running.Matrices, order: list[int]
) -> tuple[list[_Axis], list[_Axis], int] | None:
    """Return the outer axes, the tile's three, and the channels, if the kernel can take them."""
    lengths, steps, result_steps = result.shape, data.stride(), result.stride()
    axes: list[_Axis] = []
    count = 0  # Of the matrices.
    for axis in order:
        matrix, length, step, to = matrices[axis], lengths[axis], steps[axis], result_steps[axis]
        if matrix:
            count += 1
        elif length == 1:
            continue
        elif axes and not axes[-1][0] and axes[-1][2:] == (length * step, length * to):
            length *= axes.pop()[1]
        axes.append((matrix, length, step, to))
    column = axes.pop() if axes and axes[-1][3] == 1 else (None, 1, 1, 1)
    (matrix, length, step, _), channels = column, 1
    if step != 1 and (matrix.source if matrix else length) > 1:
        return None
    count -= bool(matrix)
    is_pixel = not matrix and axes and axes[-1][0] and axes[-1][3] == length
    if is_pixel and (length < _LONG_ROW or count > 2):
        channels, column, count = length, axes.pop(), count - 1
        if column[2] != channels:
            return None
    if count > 2:
        return None
    # The innermost axes without a matrix take the tile's free places.
    chosen, outer, free = [column], [], 2 - count
    for own in reversed(axes):
        if own[0] or free:
            free -= not own[0]
            chosen.insert(0, own)
        else:
            outer.append(own)
    if len(outer) > tiles.OUTER_AXES:
        return None
    return outer, [_NO_AXIS] * (3 - len(chosen)) + chosen, channels


def _across(
    columns: Matrix, channels: int, processor: target.Target, size: int
) -> tuple[str, float]:
    """Return the way to apply the columns' matrix to a line, and its loads for each vector."""
    lanes = processor.vector_bits // 8 // size
    if columns.kind == "correlate":
        return "shift", columns.taps
    if channels > 1:
        return "pixels", (columns.taps + 1) * max(1, lanes / channels)
    if processor.picks and columns.places(lanes) - columns.taps < 2 * lanes:
        return "window", 2 * columns.taps
    return "boxes", lanes * (1 + columns.taps / 4)


def _places_outside(matrix: Matrix) -> int:
    """Bound how many of the places that are read lie beyond the ends."""
    if matrix.kind in ("listed", "area"):
        return matrix.taps + 1
    first = matrix.before * matrix.scale + matrix.after
    last = first + (matrix.target - 1) * matrix.scale
    beyond = max(0, -min(first, last)) + max(0, max(first, last) - matrix.source + 1)
    if matrix.boundary == "wrap" and beyond:
        return 1 << 62
    return int(min(beyond, 2.0**62)) + 4 * matrix.taps + 4


def _piece(matrix: Matrix, places: int, multiple: int = 1) -> int:
    """Return how many targets read about so many places, in pieces of like size."""
    count, growth = matrix.target, abs(matrix.scale)
    if count <= (most := int(places / growth) or 1 if growth > 1 else places):
        return count
    even = -(-count // -(-count // most))
    return min(count, -(-even // multiple) * multiple) if most >= multiple else even


@functools.lru_cache(maxsize=256)
def _identity(length: int) -> Matrix:
    return correlation((1.0,), "nearest", length, length)


@functools.cache
def _tile_kernel(processor: target.Target, *spec: Any) -> Kernel:
    return kernel_for(tiles.write_tiles, tiles.Spec(*spec), processor)


@functools.cache
def _lister(processor: target.Target, real: torch.dtype, has_line: bool, *kind: Any) -> int:
    spec = pieces.Spec(*kind, ELEMENTS[real], has_line)  # type: ignore[call-arg]
    return kernel_for(pieces.write_piece, spec, processor).address


def _launch(
    data: Tensor,
    result: Tensor,
    outer: list[_Axis],
    axes: list[_Axis],
    channels: int,
    real: torch.dtype,
    fill: float,
    truncates: bool,
) -> None:
    planes, rows, columns = matrices = [own[0] or _identity(own[1]) for own in axes]
    if planes.taps > _MANY_TAPS or rows.taps > _MANY_TAPS or columns.taps > _MANY_TAPS:
        real = torch.float64
    processor, size, given = target.host(), real.itemsize, data.dtype
    lanes, growth = processor.vector_bits // 8 // size, abs(columns.scale)
    across, cost = _across(columns, channels, processor, size) if axes[2][0] else ("", 0)
    # The loads for each vector of results, with the rows' matrix first and with it last.
    reading = planes.taps * (1 if given == real else 1.5) * min(growth, columns.source)
    rows_read = min(abs(rows.scale), rows.source) + rows.taps / min(rows.target, 4 * rows.taps + 64)
    early, late = rows.taps * reading + growth + cost, rows_read * (reading + cost + 1) + rows.taps
    sparse = planes.taps * rows.taps * columns.taps * max(1, lanes / channels)
    is_listable = columns.boundary != "grid-constant" and columns.source * channels < 1 << 31
    if sparse <= min(early, late) and across not in ("", "shift") and is_listable:
        across, early = "sparse", sparse
    rows_last = late < early
    if (threads := launch.available_threads()) > 1:
        threads = threads_for(int(result.numel() * (min(early, late) + 2)) >> 4, threads)

    # The rows that one target reads stay in the first cache, and a tile's in the second.
    chunk = tiles.VECTORS * lanes
    places = max(_FIRST_CACHE_BYTES // size // max(2, rows.taps), chunk) // channels
    places = max(places, 2 * columns.taps, 1024 if across == "sparse" else 4)
    cuts = [
        _piece(planes, 256),
        _piece(rows, 4 * rows.taps + 64 if rows_last else 1024),
        _piece(columns, places, chunk if channels == 1 else 1),
    ]
    counts = [
        -(-planes.target // cuts[0]),
        -(-rows.target // cuts[1]),
        -(-columns.target // cuts[2]),
    ]
    count, outer_words = 1, [1, 0, 0] * tiles.OUTER_AXES
    for axis, own in enumerate(outer):
        count, outer_words[3 * axis : 3 * axis + 3] = count * own[1], own[1:]
    for axis in range(3) if threads > 1 else ():  # Cut further, until the threads have like shares.
        total = count * math.prod(counts)
        if total % threads and total < 8 * threads:
            cuts[axis] = -(-matrices[axis].target // (counts[axis] * threads))
            counts[axis] = -(-matrices[axis].target // cuts[axis])
    count *= math.prod(counts)
    threads = min(threads, count)

    blocks: list[bytes] = []
    filters, rooms, used, words = [], [], 0, tiles.WORD_COUNT
    for place in 0, 1, 2:
        matrix, cut, (_, _, step, result_step) = matrices[place], cuts[place], axes[place]
        kind, mode, boundary, before, scale, after, weights, source, length, taps, listed = matrix
        has_line = place == 2 and across != "sparse"
        lister = _lister(processor, real, has_line, kind, "" if weights else mode, boundary)
        rooms.append(room := cut + taps if weights else matrix.places(cut))
        firsts, table = (listed[0].data_ptr(), listed[1].data_ptr()) if listed else (0, 0)
        tap_step, target_step = (1, 0) if weights else (cut, 1)
        blocks.append(
            _AXIS.pack(
                cut, room, counts[place], taps, source, length, step, result_step, tap_step,
                target_step, used, lister, words - place * _AXIS_WORDS, firsts, table,
                before, scale, after,
            )
        )  # fmt: skip
        if weights:
            filters.append(struct.pack(f"{taps}d", *weights))
        used, words = used + pieces.table_bytes(matrix, cut, room), words + len(weights)

    # An odd number of cache lines from row to row spreads the rows over the cache's sets.
    pitch = ((cuts[2] * channels + chunk) * size // 64 + 1 | 1) * 64 // size
    terms, starts, used = planes.taps * (1 if rows_last else rows.taps), [], used + 64
    outside = min(rooms[2], _places_outside(columns)) if across else 0
    for length in (
        (rooms[2] * channels + 2 * chunk) * size * (across not in ("", "sparse")),
        pitch * size * (rooms[1] if rows_last else 1),
        terms * size,
        terms * 8,
        0 if across == "sparse" else (outside + 1) * 24,
        (columns.taps * cuts[2] + lanes) * 4 if across == "sparse" else outside * channels * 16,
    ):
        starts.append(used)
        used += (length + 63) & -64
    scratch = empty_cpu((threads * used,), (1,), torch.uint8)

    width = 1 if channels == 1 else min(lanes, max(4, 1 << (channels - 1).bit_length()))
    taps = columns.taps if columns.taps <= _FEW_TAPS and across not in ("", "shift") else 0
    is_local = across != "shift" and (given.is_floating_point or not math.isfinite(fill))
    options = across, taps, width, rows_last, is_local, truncates
    kernel = _tile_kernel(processor, given, result.dtype, real, *options)
    addresses = scratch.data_ptr(), data.data_ptr(), result.data_ptr()
    rest = _REST.pack(
        *starts, used, *addresses, channels, pitch, count, threads, *outer_words, fill
    )
    launch.start(kernel, b"".join([*blocks, rest, *filters]), threads)


running.register(CPU.name, apply)
