"""How a call's kernels walk its field. Nothing here depends on the number of threads."""

import math
from typing import NamedTuple

from nthgrad._core.calls import Call
from nthgrad._core.operands import Layout
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.llvm.values import LINE_BYTES
from nthgrad._jit.numbers import Element
from nthgrad.sampling._sample.cpu import addresses
from nthgrad.sampling._sample.cpu.addresses import Address
from nthgrad.sampling._sample.cpu.spec import Fetch
from nthgrad.sampling._sample.form import JET, Form, Sizes

_FIRST_CACHE_BYTES = 32 << 10
_SECOND_CACHE_BYTES = 1 << 20
_SHEET_BYTES = _SECOND_CACHE_BYTES // 4  # Leaves room for the next sheet, and for the points.
_MOST_PLANES = 16  # In a sheet. Each is a stream of results.
_FEW_POINTS = 256
_WIDEST_SPACING = 37  # Still leaves several points of a block at each step.


class Schedule(NamedTuple):
    """`Spec` explains the last four."""

    group: int  # The channels of a sheet.
    staged: bool = False  # Whether each sheet is copied to interleaved channels.
    spacing: int = 1  # Splatting takes points this far apart.
    boxed: bool = False
    merged: bool = False
    read_fetch: Fetch = "nothing"
    splat_fetch: Fetch = "nothing"


class _Costs(NamedTuple):
    """Nanoseconds for each point, as measured on a Xeon. Only their ratios matter."""

    channel: float  # In planes: for each channel, and for each of its taps.
    tap: float
    staged_channel: float
    staged_tap: float  # For all of a sheet's channels at once.


_GATHERING = _Costs(0.25, 0.12, 0.5, 0.75)
_LOADING = _Costs(0.3, 0.15, 0.5, 0.75)  # Reading, on a processor whose gathers are slow.
_SPLATTING = _Costs(0.75, 0.25, 0.55, 1.1)
_STAGING = 0.2  # For each element of the field.


def for_reading(
    call: Call[Form, Sizes], field: Layout, real: Element, processor: Target
) -> Schedule:
    if not field.dtype.is_floating_point:
        return Schedule(call.sizes.channels)  # Integers are read tap by tap.
    if call.form.taps == 1 and not set(call.wanted) & set(JET):
        return Schedule(call.sizes.channels)  # Its slopes are zero, so no pixel is read.
    walk = _choose(call, field, real, _GATHERING if processor.gathers else _LOADING)
    return walk._replace(read_fetch=_fetch(call, field, walk, 1.5 * _SHEET_BYTES))


def for_splatting(call: Call[Form, Sizes], field: Layout, real: Element) -> Schedule:
    walk = _choose(call, field, real, _SPLATTING)
    # A turned warp clears most of a sheet at once, so fetching all of it pays for longer.
    return walk._replace(splat_fetch=_fetch(call, field, walk, 3 * _SHEET_BYTES))


class _Density(NamedTuple):
    plane_bytes: int
    visits: float  # To each of a plane's cache lines, on average.
    is_sparse: bool

    @staticmethod
    def of(call: Call[Form, Sizes], field: Layout) -> "_Density":
        sizes, rows = call.sizes, call.form.interpolation.taps ** (call.form.dims - 1)
        pixels, count = math.prod(sizes.field), math.prod(sizes.points)
        plane_bytes = pixels * field.dtype.itemsize
        return _Density(plane_bytes, count * rows * LINE_BYTES / plane_bytes, pixels >= 4 * count)


def _choose(call: Call[Form, Sizes], field: Layout, real: Element, costs: _Costs) -> Schedule:
    form, sizes, side = call.form, call.sizes, call.form.interpolation.taps
    if form.channels_last:
        return Schedule(sizes.channels)
    if group := _staged_channels(call, field, real, costs):
        return Schedule(group, staged=True)

    # Each sheet locates the points again, so it takes four planes or more. But sparse points come
    # back to a line only after many others, and find it cached only if large planes go singly.
    plane_bytes, visits, is_sparse = _Density.of(call, field)
    singly = is_sparse and visits >= 1 and plane_bytes > _SECOND_CACHE_BYTES
    most = 1 if singly else min(_MOST_PLANES, max(4, _SHEET_BYTES // plane_bytes))
    group = -(-sizes.channels // -(-sizes.channels // most))
    boxed = field.strides[-1] == 1 and min(sizes.field) >= side and form.padding != "circular"
    return Schedule(group, spacing=_spacing(sizes, side), boxed=boxed)


def _fetch(
    call: Call[Form, Sizes], field: Layout, walk: Schedule, largest_next_bytes: float
) -> Fetch:
    sizes, (plane_bytes, visits, is_sparse) = call.sizes, _Density.of(call, field)
    count = math.prod(sizes.points)
    total_bytes = sizes.batch * sizes.channels * (plane_bytes + count * field.dtype.itemsize)
    # A single tap leaves little time in which to prefetch, so that pays only for larger calls.
    caches = 8 if call.form.taps == 1 else 2
    if walk.staged or total_bytes <= caches * _SECOND_CACHE_BYTES:
        return "nothing"
    in_planes = not call.form.channels_last and addresses.pixel_step(field) == 1
    if in_planes and visits >= 3 and plane_bytes * walk.group <= largest_next_bytes:
        return "next"
    return "nothing" if is_sparse or count <= _FEW_POINTS else "below"


def _spacing(sizes: Sizes, side: int) -> int:
    """Return how many points apart two must be, for their boxes to be well clear of each other."""
    if sizes.points[-1] < 16:  # Nearer points may lie one below another.
        return 16
    enlargement = max(1, round(sizes.points[-1] / sizes.field[-1]))
    return min(_WIDEST_SPACING, 2 * side * enlargement)


def _staged_channels(call: Call[Form, Sizes], field: Layout, real: Element, costs: _Costs) -> int:
    """Return the channels of a staged sheet, or 0 where using the planes is quicker."""
    if addresses.pixel_step(field) is None:
        return 0
    sizes, taps = call.sizes, call.form.taps
    pixels = math.prod(sizes.field)
    in_planes = sizes.channels * (costs.channel + costs.tap * taps)
    if pixels * real.bits // 8 > _FIRST_CACHE_BYTES:
        in_planes *= 1.5  # Scattered points then miss that cache with every row.

    def cost(group: int) -> float:
        if not group:
            return in_planes
        each = costs.staged_channel + _STAGING * pixels / math.prod(sizes.points)
        return -(-sizes.channels // group) * (group * each + costs.staged_tap * taps)

    line = LINE_BYTES * 8 // real.bits
    return min((0, line // 2, line), key=cost)


def merged(walk: Schedule, call: Call[Form, Sizes], tensors: dict[str, Address]) -> Schedule | None:
    """Read the whole batch as one sheet, if each of many single planes has only a few points."""
    sizes, field = call.sizes, tensors["field"]
    count, others = math.prod(sizes.points), [a for a in tensors.values() if a is not field]
    span = sizes.batch * field.strides["batch"] + field.reach
    if not (
        call.form.source == "grid"
        and sizes.channels == 1
        and not call.form.channels_last
        and count <= _FEW_POINTS < count * sizes.batch < 1 << 30
        and span < 1 << 30
        and all(each.strides["batch"] == count * each.strides["point"] for each in others)
    ):
        return None
    is_far = (
        math.prod(sizes.field) >= 4 * count and span * field.dtype.itemsize > _SECOND_CACHE_BYTES
    )
    return walk._replace(merged=True, read_fetch="taps" if is_far else "nothing")
