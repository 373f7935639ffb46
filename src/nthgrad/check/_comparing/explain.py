"""Saying why and where a tensor is wrong. A cause is named only if undoing it mends the tensor."""

import math

from torch import Tensor

from nthgrad.check._comparing import patterns
from nthgrad.check._comparing.accuracy import ELEMENT, Accuracy
from nthgrad.check._comparing.difference import Difference, rms
from nthgrad.check._reports import causes, places
from nthgrad.check._reports.records import Comparison, Failure

_SMALL = 0.1  # Of a tensor's size, an error is that of a detail and not of the formula.


def explain(
    difference: Difference, order: int, chain: str, *, is_tiled: bool = False
) -> tuple[Comparison, Failure]:
    """In a kernel, which `is_tiled`, a wrong edge is the end of an axis, and not a border."""
    wrong, allowed, where = difference.wrong, difference.allowed, ""
    if isinstance(difference, Accuracy):  # Its fault may be in no single element.
        allowed = difference.slack + ELEMENT / 2 * difference.deviations
        wrong = (difference.error > allowed) & ~difference.kinks
    found = places.ranges(wrong.view(difference.real_shape))
    inside = places.mask(found, difference.real_shape).flatten()
    if not difference.accepts(difference.expected.where(inside, difference.actual)):
        found = []  # Those were only the worst of many.
    if named := _of_the_whole(difference):
        cause, detail = named
        found = found if cause == causes.NON_FINITE else []
    elif not is_tiled and _is_at_the_border(difference):
        cause, detail = causes.BORDER, "it is right except at the border."
    else:
        is_tail = is_tiled and any(each.is_tail for each in found)
        cause = causes.TAIL if is_tail else causes.VALUE
        detail = _size_of_error(difference, wrong if found else None)
    if not (found or wrong.any()):  # Mark the larger errors, whatever their size.
        allowed = allowed * (difference.error / allowed).max() / ELEMENT
    row, where = difference.comparison(order, chain, allowed), places.describe(found)
    worst, place = row.worst[0], ", ".join(filter(None, [places.short_name(row.name), where]))
    return row, Failure(
        order,
        chain,
        cause,
        f"{place}: {detail}",
        output=f"{row.name}.{worst.part}".removesuffix("."),
        output_index=worst.index,
        actual=worst.actual,
        expected=worst.expected,
        where=where,
    )


def _of_the_whole(difference: Difference) -> tuple[str, str] | None:
    actual = difference.actual
    if not difference.error.isfinite().all():
        if math.isfinite(difference.element(int(difference.error.argmax())).expected):
            return causes.NON_FINITE, "it is not finite where the reference is."
        return causes.VALUE, "it lacks an infinity or a NaN that the reference has."
    if not actual.any():
        return causes.MISSING, "it is zero everywhere."
    if difference.accepts(0 * actual):  # Any guess would fit.
        return None
    factor, limit = difference.fit()
    if abs(factor + 1) <= limit < 1 and difference.accepts(-actual):
        return causes.SIGN, "it has the opposite sign everywhere."
    is_scaled = (
        int((difference.expected != 0).sum()) > 1 and min(abs(factor - 1), abs(factor)) > limit
    )
    if is_scaled and difference.accepts(actual / factor):
        digits = 1 - math.floor(math.log10(max(limit, min(abs(factor - 1) / 10, 1e-5))))
        return causes.FACTOR, f"it is {factor:.{digits}g} times the reference everywhere."
    if difference.slot.paired and difference.accepts(patterns.conjugated(actual)):
        return causes.CONJUGATE, "it is the conjugate of the reference."
    for words, swap in patterns.swaps(difference.shape):
        if difference.accepts(swap(actual)):
            return causes.SWAPPED, f"it is right with {words} swapped."
    return None


def _is_at_the_border(difference: Difference) -> bool:
    interiors = patterns.interiors(difference.shape, difference.slot.paired)
    mended = (difference.actual.where(each > 0, difference.expected) for each in interiors)
    return any(map(difference.accepts, mended))


def _size_of_error(difference: Difference, part: Tensor | None) -> str:
    if not isinstance(difference, Accuracy):
        return f"{int(difference.wrong.sum())} of {len(difference.error)} elements differ."
    among = ~difference.kinks if part is None else part
    error, size = rms(difference.error[among]), rms(difference.expected[among])
    share = f", {100 * error / size:.2g}% of its size" if error < size else ""
    times = float(f"{error / difference.noise:.2g}")
    words = f"the error is {times:g} times what rounding explains{share}."
    if part is None and error < _SMALL * size:
        words += " Look for a sum kept in low precision, or a small term that is missing."
    return words
