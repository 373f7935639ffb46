"""Choosing a strip kernel for a resampling, and working out its arguments."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from nthgrad._core.memory import flat_stride
from nthgrad._core.operands import Layout
from nthgrad._jit.llvm.backend import is_even
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.numbers import ELEMENTS
from nthgrad.filtering._fir.cpu import strip_kernels
from nthgrad.filtering._fir.cpu.strip_kernels import Spec
from nthgrad.filtering._fir.cpu.strip_tables import Table, Walk
from nthgrad.filtering._fir.form import Resampling

_LONGEST_AXIS = 1 << 13  # Longer tables take a while to make.
_MOST_OPERATIONS = 1200  # Multiply-adds and stores in a kernel's code.
_MOST_SHAPES = 10
_SMALL_PLANES = 5500  # Pixels of a source and a target, which stay in the second-level cache.
_PART_ELEMENTS = 16384  # In one row of a part, or in a part that has whole rows.
_BAND_ROWS = 16
_LEAST_AHEAD = 1024  # Elements. A nearer prefetch would arrive late.


class StripJob(NamedTuple):
    """One resampling. Its images have dense rows, with `unit` elements in a pixel."""

    view: Resampling
    source: Layout
    target: Layout
    filter: Layout
    unit: int
    real: torch.dtype
    processor: Target

    @property
    def width(self) -> int:
        return self.processor.lanes(ELEMENTS[self.real])

    @property
    def sides(self) -> dict[str, Layout]:
        return {"source": self.source, "target": self.target}

    @property
    def planes(self) -> int:
        """A channels-last image counts as a single plane."""
        return math.prod(self.source.shape[1:3]) // self.unit

    def plane_stride(self, image: Layout) -> int | None:
        axes = slice(1, 3 if self.unit == 1 else 2)
        return flat_stride(image.shape[axes], image.strides[axes])

    def walks(self, pixel: int, source_row: int, target_row: int) -> tuple[Walk, Walk]:
        """Return the vertical and the horizontal axis, for images with these strides."""
        _, _, rows, columns, correlate = self.view
        return (
            Walk(rows, correlate, source_row, target_row, self.filter.strides[1]),
            Walk(columns, correlate, pixel, pixel, self.filter.strides[2]),
        )


class Strips(NamedTuple):
    write: Callable[[Builder, Spec], None]
    spec: Spec
    integers: dict[str, int]
    tables: dict[str, Table]


def choose(job: StripJob) -> Strips | None:
    """Return the fastest strip kernel, or None to leave the job to the tile kernel."""
    _, _, rows, columns, _ = job.view
    longest = max(max(axis.source, axis.target, axis.taps) for axis in (rows, columns))
    if longest > _LONGEST_AXIS or job.plane_stride(job.source) is None:
        return None
    same_rate = columns.up == columns.down
    by_rows = same_rate and _has_masked_loads(job)
    # A row of 17 pixels takes two vectors of 16, and a row's ends are the slowest part of it.
    long_rows = columns.target % 16 == 0 or columns.target >= 24
    if job.unit > 1 and (not same_rate or is_even(job.unit, job.width)):
        strips = _over_channels(job)
    elif job.unit == 1 and _has_small_planes(job) and not (by_rows and long_rows):
        strips = _over_planes(job)
    elif by_rows:
        strips = _over_rows(job)
    else:
        return None
    return strips if _compiles_quickly(strips) else None


def _compiles_quickly(strips: Strips) -> bool:
    shapes, lanes = strips.spec.shapes, strips.spec.lanes
    operations = sum(shape.results * (shape.taps + 1) for shape in shapes)
    # Rows have code with masks and without, and LLVM moves a vector of odd length in pieces.
    if strips.write is strip_kernels.write_rows or lanes != _power_of_two(lanes):
        operations *= 2
    return operations <= _MOST_OPERATIONS and len(shapes) <= _MOST_SHAPES


def _has_masked_loads(job: StripJob) -> bool:
    """Elsewhere LLVM would branch on each lane."""
    return job.processor.vector_bits >= (256 if job.source.dtype.itemsize >= 4 else 512)


def _has_small_planes(job: StripJob) -> bool:
    """Whether the planes are small, dense, and enough to fill most lanes."""
    return (
        job.planes >= 0.75 * job.width * -(-job.planes // job.width)
        and flat_stride(job.source.shape[3:], job.source.strides[3:]) == 1
        and sum(map(_pixels, job.sides.values())) <= _SMALL_PLANES
    )


def _over_channels(job: StripJob) -> Strips:
    y, x = job.walks(job.unit, job.source.strides[3], job.target.strides[3])
    lanes = min(job.width, job.unit)
    strips = _strips(job, strip_kernels.write_channels, lanes, x, y, y.lines())
    count, shape = len(strips.tables["along"]), strips.spec.shapes[0]
    target_size = shape.results * job.unit
    source_size = -(-target_size * x.axis.stride // x.axis.phases)
    columns = -(-count // max(x.axis.phases, _PART_ELEMENTS // max(source_size, target_size)))
    size = -(-count // columns)
    bands, vectors = -(-y.axis.target // _BAND_ROWS), -(-job.unit // lanes)
    integers = {
        "channels": job.unit,
        "parts": -(-count // size) * bands,
        "bands": bands,
        "along part": size,
        "across part": _BAND_ROWS,
        "new rows": -(-min(y.axis.stride, y.axis.taps) // y.axis.phases),
        "source.prefetch": -(-source_size // vectors),
        "target.prefetch": -(-target_size // vectors),
        "source.ahead": max(0, shape.taps - x.axis.stride) * job.unit,
        "target.ahead": y.target,
    }
    return strips._replace(integers=strips.integers | integers)


def _over_planes(job: StripJob) -> Strips:
    width, columns = job.width, job.view.columns
    y, x = job.walks(width, columns.source * width, columns.target * width)
    strips = _strips(job, strip_kernels.write_planes, width, x, y, y.lines())
    pixels = {side: _pixels(image) for side, image in job.sides.items()}
    read, written = (_power_of_two(min(width, count)) for count in pixels.values())
    steps = math.prod(map(len, strips.tables.values()))
    steps += -(-pixels["source"] // read) + -(-pixels["target"] // written)
    integers = {
        "planes": job.planes,
        "images": -(-job.planes // width),
        "parts": 1,
        "scratch size": sum(pixels.values()) * width,
    }
    for side, count in pixels.items():
        plane = strips.integers[f"{side}.image"]
        integers |= {
            f"{side}.plane": plane,
            f"{side}.image": plane * width,
            f"{side}.pixels": count,
            f"{side}.ahead": plane * width,
            f"{side}.prefetch": -(-count * width // steps),
        }
    spec = strips.spec._replace(transposed=(read, written))
    return strips._replace(spec=spec, integers=strips.integers | integers)


def _over_rows(job: StripJob) -> Strips:
    y, x = job.walks(job.unit, job.source.strides[3], job.target.strides[3])
    source_row, target_row = x.axis.source * job.unit, x.axis.target * job.unit
    lanes = _power_of_two(min(job.width, target_row))
    strips = _strips(job, strip_kernels.write_rows, lanes, y, x, x.vectors(lanes))
    shape, vectors = strips.spec.shapes[0], len(strips.tables["across"])
    source_rows, target_rows = shape.results * y.axis.stride, shape.results * y.axis.phases
    reach = source_rows + max(0, shape.taps - y.axis.stride)
    size = -(-_PART_ELEMENTS // (target_rows * target_row)) * y.axis.phases
    integers = {
        "parts": -(-len(strips.tables["along"]) // size),
        "along part": size,
        "row length": source_row,
        "source.prefetch": -(-source_rows * min(source_row, 2 * target_row) // vectors),
        "target.prefetch": -(-target_rows * target_row // vectors),
        "source.ahead": max(_LEAST_AHEAD, reach * y.source),
        "target.ahead": max(_LEAST_AHEAD, target_rows * y.target),
    }
    return strips._replace(integers=strips.integers | integers)


def _strips(
    job: StripJob,
    write: Callable[[Builder, Spec], None],
    lanes: int,
    along: Walk,
    across: Walk,
    lines: Table,
) -> Strips:
    """Return what the three kernels have in common."""
    shapes, table = along.strips()
    integers = {
        "groups": job.source.shape[0],
        "images": job.planes,
        "along count": len(table),
        "across count": len(lines),
        "source.along": along.source,
        "source.across": across.source,
        "target.along": along.target * along.axis.phases,
        "filter.group": job.filter.strides[0],
        "filter.along": along.tap_step,
        "filter.across": across.tap_step,
    }
    for side, image in job.sides.items():
        integers[f"{side}.group"] = image.strides[0]
        integers[f"{side}.image"] = job.plane_stride(image) or 0
    dtypes = job.source.dtype, job.target.dtype, job.filter.dtype, job.real
    source, target, filter, real = (ELEMENTS[dtype] for dtype in dtypes)
    spec = Spec(source, target, filter, real, lanes, shapes)
    return Strips(write, spec, integers, {"along": table, "across": lines})


def _pixels(image: Layout) -> int:
    return math.prod(image.shape[3:])


def _power_of_two(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)
