"""Small jumps in a function's values, which betray an iteration that stops at a tolerance.

Such a function is smooth between the changes of its iteration count, and its slope there differs
from the exact solution's by a few times the height of the jumps.
"""

import numpy as np

from nthgrad.check._calling.randomness import Stream
from nthgrad.check._measuring.lines import Line
from nthgrad.check._measuring.screen import Suspect

_ORDER, _CENTRAL_BINOMIAL = 8, 35  # A jump of 1 makes eighth differences of up to 35.


def jump_height(line: Line, suspect: Suspect, least: float, stream: Stream) -> float:
    """Return the height of a jump above `least` on this line or on two that cross it, or 0."""
    radial = line.towards(line.origin.nan_to_num(0.0, 0.0, 0.0))
    wider = line.towards(4 * line.direction * stream.signed(line.direction.shape))
    return max(_along(each, suspect, least) for each in (line, radial, wider))


def _along(line: Line, suspect: Suspect, least: float) -> float:
    # High differences remove what is smooth. On zooming in, a kink fades and a jump stays.
    steps, heights = np.linspace(-0.8, 0.8, 65), []
    for _ in range(3):
        values = np.array([float(line.at(t)[suspect.output][suspect.element]) for t in steps])
        with np.errstate(invalid="ignore"):
            spikes = np.nan_to_num(np.abs(np.diff(values, _ORDER)), posinf=0.0)
        place = int(spikes.argmax())
        heights.append(float(spikes[place]) / _CENTRAL_BINOMIAL)
        if heights[-1] < least / 2:
            return 0.0
        steps = np.linspace(steps[place], steps[place + _ORDER], 49)
    rounding = 2 * line.precision.formula * np.abs(values[np.isfinite(values)]).max(initial=0.0)
    return heights[2] if heights[2] > max(0.6 * heights[1], rounding) else 0.0
