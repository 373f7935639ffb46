"""How much the measurements of one input's derivative could have shown."""

import dataclasses
import math
from dataclasses import dataclass

from torch import Tensor

from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import largest, typical, wide
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._measuring.lines import Line, jittered
from nthgrad.check._measuring.screen import Measured, sum_threshold

LIMIT = 0.1  # A check that could miss a relative error of this size is inconclusive.


@dataclass
class Evidence:
    """For the derivative of one output in one input."""

    resolved: Tensor  # The elements whose slope was measured well enough, anywhere,
    resolved_here: Tensor  # and at the caller's own point.
    sensitivity: float = math.inf  # Infinite until a slope stands out from the noise.
    element_sensitivity: float = math.inf
    vanishes: bool = False

    @classmethod
    def none(cls, value: Tensor) -> "Evidence":
        exempt = ~wide(value).isfinite()
        return cls(exempt, exempt.clone())

    def add(self, entry: Measured, allowed: Tensor, mode: str, line: Line) -> None:
        sizes = entry.slope.abs()
        signal = sizes.where(sizes > allowed, 0.0)
        if not (size := typical(signal)):
            return
        blur = typical(allowed / signal)
        spread = sum_threshold(entry, allowed) if mode == REVERSE else 1.0
        self.sensitivity = min(self.sensitivity, 2 * blur)
        self.element_sensitivity = min(self.element_sensitivity, 2 * blur * spread)
        enough = (
            sizes.add_(size).mul_(LIMIT / 2).add_(line.precision.eps**0.5 * typical(line.direction))
        )
        self.mark(allowed <= enough, entry, line)

    def mark(self, resolved: Tensor, entry: Measured, line: Line) -> None:
        self.resolved |= resolved
        if line.point is line.map.point:
            self.resolved_here |= resolved | entry.kinked

    def suffices(self, share: float, *, here: bool = False) -> bool:
        resolved = self.resolved_here if here else self.resolved
        sharp = self.sensitivity <= LIMIT or self.vanishes
        return sharp and int(resolved.sum()) >= share * len(resolved)


def add_vanishing(
    line: Line,
    mode: str,
    evidence: list[Evidence],
    measured: list[Measured],
    allowed: list[Tensor],
    stream: Stream,
) -> None:
    """Tell a derivative that is zero from one that is lost in noise, where no slope stands out."""
    quiet, weights = {}, {}
    unit = min(typical(line.direction), 1.0)  # Tiny inputs barely move, whatever the slope.
    for output, (entry, limit) in enumerate(zip(measured, allowed, strict=True)):
        if not (entry.slope.abs() > limit + _negligible(line, output)).any():
            quiet[output] = limit <= LIMIT / 4 * max(largest(wide(line.values[output])), 1.0) * unit
            weights[output] = stream.signed(limit.shape) * quiet[output]
    if not quiet:
        return
    if _claims_zero(line, mode, weights, stream):
        zero = [*weights]
    else:
        zero = [key for key in weights if _claims_zero(line, mode, {key: weights[key]}, stream)]
    for output in zero:
        evidence[output].vanishes |= bool(quiet[output].any())
        evidence[output].mark(quiet[output], measured[output], line)


def _negligible(line: Line, output: int) -> float:
    """Return a slope that is lost beside the output's own rounding, as where it saturates."""
    size = largest(wide(line.values[output])) or 1.0
    return line.precision.formula * typical(line.direction) * min(size, 1.0)


def _claims_zero(line: Line, mode: str, weights: dict[int, Tensor], stream: Stream) -> bool:
    """Whether the operator's slope is negligible, or rounding that changes with the last bits."""
    claim = line.claimed(mode, weights)
    norms = [float(weight.norm()) for weight in weights.values()]
    sizes = [largest(wide(line.values[output])) or 1.0 for output in weights]
    if abs(claim) <= 4 * sum(
        n * _negligible(line, key) for n, key in zip(norms, weights, strict=True)
    ):
        return True
    for _ in range(3):
        factor = float(stream.uniform([1], 0.6, 0.9))
        other = dataclasses.replace(
            line,
            point=jittered(line.point, stream, line.precision.last_bits),
            direction=factor * line.direction,
        )
        try:
            again = other.claimed(mode, {key: factor * w for key, w in weights.items()})
        except Exception:  # Outside the domain.
            continue
        if abs(again / factor**2 - claim) > 0.2 * abs(claim):
            total = sum(n * max(size, 1.0) for n, size in zip(norms, sizes, strict=True))
            return abs(claim) < line.precision.cancelled * total
    return False
