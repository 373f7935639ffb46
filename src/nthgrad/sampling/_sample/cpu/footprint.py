"""The pixels that a vector of points touches, at the edges too.

Where it can, a kernel takes a point's taps as one *box* of adjacent pixels: one offset then finds
them all, and one load reads a row. A box that would overhang an edge slides back inside, and the
weights move to their taps' new places. With two taps, on pixels −1 and 0, the box holds pixels 0
and 1: the second weight comes first, and a mask says that pixel 1 does not count.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from nthgrad._jit.llvm.values import Value
from nthgrad._jit.numbers import BOOL, Element
from nthgrad._stencils.axis import Axis

Bounds = tuple[Value, Value]  # The first index that may be touched, and the one after the last.


class Footprint(NamedTuple):
    """Along one axis. All numbers are integers."""

    starts: list[Value]  # Each box's first pixel. A lone tap that does not count may be outside.
    counts: list[Value]  # Whether each pixel of the boxes counts.
    places: Sequence[Value] = ()  # What `moved` needs.


def _indices(axis: Axis[Value], first: Value, integer: Element) -> list[Value]:
    if axis.drops_taps:
        return [first.to(integer) + tap for tap in range(axis.taps)]
    return [index.to(integer) for index, _ in axis.pixels(first)]


def tap_by_tap(axis: Axis[Value], first: Value, integer: Element, slab: Bounds | None) -> Footprint:
    low, high = slab or (0, axis.size.to(integer))
    indices, always = _indices(axis, first, integer), first.builder.constant(1, BOOL, first.lanes)
    inside = [
        (index - low).is_index(high - low) if slab or axis.may_drop(tap) else always
        for tap, index in enumerate(indices)
    ]
    return Footprint(indices, inside)


def as_box(axis: Axis[Value], first: Value, integer: Element, slab: Bounds | None) -> Footprint:
    """There must be room for a box, and the padding must not wrap round."""
    low, high = slab or (0, axis.size.to(integer))
    indices = _indices(axis, first, integer)
    lowest = indices[0] if axis.drops_taps else functools.reduce(Value.clamp_max, indices)
    start, pixels = lowest.clamp_min(low).clamp_max(high - axis.taps), range(axis.taps)
    if axis.drops_taps:
        places = [indices[0] - start]
        # Sliding in from the left empties the last pixels, as many as the first taps outside.
        counts = tap_by_tap(axis, first, integer, slab).counts[::-1]
    else:
        places = [index - start for index in indices]
        counts = [functools.reduce(operator.or_, [p.eq(pixel) for p in places]) for pixel in pixels]
    return Footprint([start], counts, places)


def moved(weights: list[Value], places: Sequence[Value]) -> list[Value]:
    """Return the weight of each pixel of a box. It is arbitrary where none counts.

    `places` holds each tap's place in the box, or the first's alone if the others follow it.
    """
    taps = len(weights)
    if len(places) == taps:  # Padding may send several taps to one pixel.
        sums = [weights[0].where(places[0].eq(pixel), 0) for pixel in range(taps)]
        for weight, place in zip(weights[1:], places[1:], strict=True):
            sums = [(old + weight).where(place.eq(pixel), old) for pixel, old in enumerate(sums)]
        return sums

    # Rotate them: by 2 places where that is needed, and then by 1.
    (shift,) = places
    if taps & (taps - 1):
        shift = shift.where(shift >= 0, shift + taps)
    for step in reversed([1 << bit for bit in range((taps - 1).bit_length())]):
        turns = (shift & step).ne(0)
        weights = [weights[pixel - step].where(turns, weights[pixel]) for pixel in range(taps)]
    return weights
