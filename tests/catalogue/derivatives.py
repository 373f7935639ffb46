"""One entry of OpInfo to order 3: at its own samples, in place, and at awkward points."""

import re

import torch

import nthgrad
from tests.catalogue import explained, samples
from tests.catalogue.lines import ROUTES, Line, faults
from tests.catalogue.points import COMPLEX_POINTS, POINTS

_NUMBER = re.compile(r"gives -?\d")
_TIED = "divides by the gap"  # The refusal at repeated eigenvalues.
# Between them, these differentiate each of an operator's two rules in both modes.
_FEW_ROUTES = [
    (way, chain)
    for way, chain in ROUTES
    if chain in (("f", "ff", "rf", "fr", "fff") if way == "func" else ("r", "rr", "rrr", "rrf"))
]


def _lines(name, dtype, count):
    """Yield a label, a function, its tensors, the elements that are held, and the precision."""
    for number, (function, point) in enumerate(samples.calls(name, dtype, count)):
        yield f"sample {number}", function, point, None, torch.float64
        if function.in_place:
            yield f"sample {number}, in place", function.in_place, point, None, torch.float64
    for function, point in samples.calls(name, dtype, max(1, count // 3)):
        points = {} if Line(function, point).is_straight() else POINTS
        for place in range(min(len(point), 3)):
            if len(point) > 1:
                alone = _of_one(function, point, place)
                yield f"argument {place} alone", alone, [point[place]], None, torch.float64
            for kind, (change, is_held, precision) in points.items():
                if not dtype.is_complex or kind in COMPLEX_POINTS:
                    torch.manual_seed(place)
                    moved, held = [*point], [None] * len(point)
                    moved[place], mask = change(point[place])
                    held[place] = mask if is_held else None
                    yield f"{kind} in argument {place}", function, moved, held, precision


def _of_one(function, point, place):
    return lambda x: function(*(x if n == place else t.clone() for n, t in enumerate(point)))


def findings(name, count, is_thorough=True, block=nthgrad.any_order):
    """Return the number of lines that were judged, and {line: faults} for those that failed."""
    judged, found = 0, {}
    for dtype in samples.dtypes(name, (torch.float64, torch.complex128)):
        for label, function, point, held, precision in _lines(name, dtype, count):
            if explained.draws_its_own_mask(name):
                function = block()(function)
            try:
                line = Line(function, point, held)
            except (RuntimeError, ValueError):  # The operator refuses this point.
                continue
            if any(t.isnan().any() or t.isposinf().any() for t in line.centres):
                continue
            if not any(mask is not None for mask in held or ()) and not line.is_finite():
                continue
            if precision == torch.float32 and not _has_value_in_float32(line):
                continue
            routes = ROUTES if is_thorough or label.startswith("sample") else _FEW_ROUTES
            wrong = faults(line, routes, precision, block)
            if wrong and "1e15" in label:  # Differences cannot resolve a step from so far out.
                wrong = {route: text for route, text in wrong.items() if not _NUMBER.match(text)}
            if wrong and not label.startswith("sample"):
                wrong = {route: text for route, text in wrong.items() if _TIED not in text}
            judged += wrong is not None
            if wrong:
                found[f"{'complex ' * dtype.is_complex}{label}"] = wrong
    return judged, found


def _has_value_in_float32(line):
    try:
        return abs(line(torch.zeros(())).item()) < 1e-4
    except RuntimeError:  # Its other arguments are float64.
        return False
