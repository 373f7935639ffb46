"""Trying a suspect: narrowing it to one entry of the Jacobian, and measuring that with care."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import torch

from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import largest, shaped, typical, wide
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._comparing.rounding import SINGLE
from nthgrad.check._measuring import ladder
from nthgrad.check._measuring.jumps import jump_height
from nthgrad.check._measuring.lines import Line, dot, jittered
from nthgrad.check._measuring.screen import Measured, Suspect

_NODES = np.array([-1, -0.91, -0.74, -0.53, -0.33, -0.12, 0, 0.14, 0.31, 0.55, 0.76, 0.9, 1])
_SOLVER_LIMIT = 1e-2  # The largest relative disagreement that a solver's tolerance may explain.
_PER_JUMP = 300  # The disagreement that a jump in the values may explain, in its heights.
_FLAGRANT = 1e4  # Error bars.
_PLAIN = 100  # Times what is allowed, an error needs no second look.
_CLOSEST = 1e-10  # A kink that is closer than this, relatively, counts as being at the point.
_NEIGHBOURS, _NEIGHBOURS_OF_A_TIE = 6, 24  # At a tie, one in two may agree by chance.
_WINDOW_RATIO, _COARSE_WINDOW_RATIO = 9, 4  # Of widths, in float64 and in other dtypes.


class Fault(NamedTuple):
    line: Line  # Moves as few elements as still show the fault.
    suspect: Suspect
    actual: float
    expected: float


class Cleared(NamedTuple):
    """Why a suspect is no fault."""

    at_kink: bool = False  # The claimed slope jumps around the point.
    on_stair: bool = False  # The function is a staircase, and the claim is that of a tread.
    rtol: float = 0.0  # The function's values jump by enough to explain this much.
    atol: float = 0.0  # It rounds numbers far larger than its result, which explains this much.


class _Window(NamedTuple):
    """A polynomial fit to the function over [−width, width]."""

    width: float
    slope: float
    error: float
    scatter: float
    rough: bool  # A higher degree fits no better.
    least_change: float  # Of those that are not zero.
    greatest_change: float


def try_suspect(
    line: Line, mode: str, suspect: Suspect, measured: Measured, rtol: float, stream: Stream
) -> Fault | Cleared:
    weights, floor = line.pick(*suspect), measured.floor
    actual = line.claimed(mode, weights)
    expected = float(measured.slope[suspect.element])
    if _is_unsteady(Fault(line, suspect, actual, expected), mode, stream, _NEIGHBOURS):
        return Cleared(at_kink=True)
    blur = float(measured.noise[suspect.element]) + floor
    # Far beyond the error bars, one look at the narrowed line is enough.
    is_flagrant = (
        line.precision.is_double and min(abs(actual - expected), abs(expected)) > _FLAGRANT * blur
    )
    outcome = None if is_flagrant else _judge(line, suspect, actual, rtol, floor)
    if isinstance(outcome, Cleared):
        return outcome
    expected = outcome.expected if outcome else expected
    size, gap = max(abs(expected), typical(measured.slope)), abs(actual - expected)
    least, most = gap / _PER_JUMP, _SOLVER_LIMIT * size
    if gap < most and least < jump_height(line, suspect, least, stream) < most:
        return Cleared(rtol=4 * gap / size)
    narrow, actual = _narrowed(line, mode, suspect, rtol, floor)
    if narrow is not line or outcome is None:
        outcome = _judge(narrow, suspect, actual, rtol, floor, is_flagrant)
    if isinstance(outcome, Fault) and _is_unsteady(outcome, mode, stream, _NEIGHBOURS_OF_A_TIE):
        return Cleared(at_kink=True)
    return outcome


def _is_unsteady(fault: Fault, mode: str, stream: Stream, neighbours: int) -> bool:
    """Whether the claimed slope moves, within the last few bits, by much of its supposed error."""
    line = fault.line
    distance = max(_CLOSEST, line.precision.formula)
    for _ in range(neighbours):
        point = jittered(line.point, stream, distance)
        step = distance * float(stream.uniform([1], -1.0))
        moved = wide(point[line.input]).add_(line.direction, alpha=step)
        point[line.input] = shaped(moved, point[line.input])
        try:
            claim = dataclasses.replace(line, point=point).claimed(mode, line.pick(*fault.suspect))
        except Exception:  # Outside the domain.
            continue
        if abs(claim - fault.actual) > abs(fault.actual - fault.expected) / 4:
            return True
    return False


def _judge(
    line: Line, suspect: Suspect, actual: float, rtol: float, floor: float, is_brief: bool = False
) -> Fault | Cleared:
    def allowed(window: _Window) -> float:
        return ladder.ALARM * window.error + rtol * abs(window.slope) + floor

    ratio = _WINDOW_RATIO if line.precision.is_double else _COARSE_WINDOW_RATIO
    windows = _windows(line, suspect, ratio**2 if is_brief else ratio)
    against = [window for window in windows if abs(actual - window.slope) > allowed(window)]
    if not against or not math.isfinite(actual):
        return Cleared()
    moving = [window for window in against if window.slope or window.scatter]
    sharp = [window for window in moving if 10 * allowed(window) < abs(window.slope)]
    witness = min(sharp or against, key=allowed)
    gap = abs(actual - witness.slope)

    # Rounding to float32, even inside a float64 function, makes anything flat at some width.
    centre = float(wide(line.values[suspect.output])[suspect.element])
    least = min(window.least_change for window in windows)
    rounded = least < 2 * SINGLE * max(abs(centre), abs(witness.slope), 1.0)
    errors, size = line.precision, max(typical(line.direction), 1.0)
    for window in windows:
        # As in 1 + erf(x), far out on the left.
        own = errors.cancelled * (abs(centre) + window.greatest_change)
        is_rounded_term = window.rough and own < window.scatter < errors.hidden * size
        if is_rounded_term and gap < errors.cancelled * size:
            return Cleared(atol=errors.cancelled * size)
        if window in against:
            continue

        flat = not (window.slope or window.scatter)
        # A window wider than the function's features sees no slope, whatever the truth.
        telling = window.width < witness.width or 2 * allowed(window) < abs(window.slope)
        if telling and not (flat and rounded) and 2 * allowed(window) < gap:
            return Cleared(on_stair=flat)
    return Fault(line, suspect, actual, witness.slope)


def _windows(line: Line, suspect: Suspect, ratio: float) -> list[_Window]:
    output, element = suspect
    centre = float(wide(line.values[output])[element])
    windows = []
    for width in ladder.long_ladder(line.precision.formula, typical(line.direction), ratio):
        changes = np.array(
            [float(line.at(width * t)[output][element]) - centre if t else 0.0 for t in _NODES]
        )
        size = np.abs(changes).max()
        if not np.isfinite(size):
            continue
        (_, coarse), (slope, scatter), (check, fine) = (
            _fit(changes / (size or 1.0), degree) for degree in (3, 5, 7)
        )
        rounding = line.precision.eps * (abs(centre) + size * abs(slope) / width)
        error = (size * (2 * scatter + abs(slope - check)) + rounding) / width
        windows.append(
            _Window(
                width,
                float(size * slope / width),
                error,
                size * scatter,
                coarse < 20 * fine,
                np.abs(changes[changes != 0]).min(initial=math.inf),
                size,
            )
        )
    return windows


def _fit(values: np.ndarray, degree: int) -> tuple[float, float]:
    """Return the slope at 0 of a least-squares polynomial, and the scatter around it."""
    coefficients = np.polynomial.polynomial.polyfit(_NODES, values, degree)
    residuals = values - np.polynomial.polynomial.polyval(_NODES, coefficients)
    return float(coefficients[1]), math.sqrt(residuals @ residuals / (len(_NODES) - degree - 1))


def _narrowed(
    line: Line, mode: str, suspect: Suspect, rtol: float, floor: float
) -> tuple[Line, float]:
    """Halve the moving elements for as long as one half shows the fault."""
    output, element = suspect
    weights = line.pick(*suspect)
    row = line.gradient(weights) if mode == REVERSE else None
    centre = wide(line.values[output])[element : element + 1]

    def claimed(part: Line) -> float:
        return part.claimed(mode, weights) if row is None else dot(part.direction, row)

    def restricted(elements: torch.Tensor) -> Line:
        direction = torch.zeros_like(line.direction)
        return line.towards(direction.index_put_((elements,), line.direction[elements]))

    def excess(part: Line, steps: list[float]) -> float:
        slope, error, *_ = ladder.estimate(
            lambda t: part.at(t)[output][element : element + 1], centre, steps, line.precision
        )
        allowed = ladder.ALARM * float(error) + rtol * largest(slope) + floor
        return abs(claimed(part) - float(slope)) / allowed

    steps = line.short_ladder
    if not (whole := excess(line, steps)) > 1:
        steps = line.long_ladder
    elif whole > 10 * _PLAIN:
        steps = steps[:3] if excess(line, steps[:3]) > _PLAIN else steps
    elements, narrow = line.direction.nonzero()[:, 0], line
    if len(line.direction) == line.values[output].numel():  # Most often it is elementwise.
        same = restricted(torch.tensor([element], device="cpu"))
        if same.direction.any() and excess(same, steps) > 2:
            return same, claimed(same)
    while len(elements) > 1:
        halves = [(restricted(half), half) for half in elements.tensor_split(2)]
        first = excess(halves[0][0], steps)
        second = 0.0 if first > _PLAIN else excess(halves[1][0], steps)
        if not max(first, second) > 2:
            break
        narrow, elements = halves[second > first]
    return narrow, claimed(narrow)
