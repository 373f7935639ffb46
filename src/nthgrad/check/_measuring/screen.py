"""Comparing the operator's slopes along a line with measured ones, to find suspects."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import largest, typical, wide
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._measuring import ladder
from nthgrad.check._measuring.lines import Line


@dataclass
class Measured:
    """One output's measured slopes along a line."""

    slope: Tensor
    noise: Tensor  # How far from `slope` the truth may be.
    floor: float  # The rounding that any formula for this derivative may have.
    kinked: Tensor

    def allowed(self, rtol: float) -> Tensor:
        sizes = self.slope.abs().add_(0.1 * typical(self.slope))
        return sizes.mul_(rtol).add_(self.noise).add_(self.floor)


class Suspect(NamedTuple):
    output: int
    element: int


def measure(line: Line, steps: Sequence[float], *, climbs_stairs: bool = True) -> list[Measured]:
    centres = [wide(value) for value in line.values]
    joined = ladder.estimate(
        lambda t: _join(line.at(t)),
        _join(centres),
        steps,
        line.precision,
        climbs_stairs=climbs_stairs,
    )
    lengths = [len(centre) for centre in centres]
    reach = typical(line.direction)
    results = []
    for value, slope, error, kinked, flat in zip(
        line.values, *(part.split(lengths) for part in joined), strict=True
    ):
        # An output that looks constant may be moving by less than a larger number's last bit.
        hidden = line.precision.hidden * max(largest(wide(value)), reach) / steps[-1]
        noise = error.mul_(ladder.ALARM).add_(flat, alpha=hidden)
        underflow = torch.finfo(value.dtype).tiny * (1.0 if line.precision.is_half else 1e4)
        floor = line.precision.formula * largest(slope.where(noise < slope.abs(), 0.0)) + underflow
        results.append(Measured(slope, noise, floor, kinked))
    return results


def _join(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors)


def find_suspect(
    line: Line, mode: str, measured: list[Measured], allowed: list[Tensor], stream: Stream
) -> Suspect | None:
    """Return an output element whose claimed slope is further off than allowed."""
    if mode == REVERSE:
        return _reverse_suspect(line, measured, allowed, stream)
    worst, suspect = 1.0, None
    for output, tangent in enumerate(line.tangents()):
        excess = (tangent - measured[output].slope).abs_().div_(allowed[output])
        value, element = excess.nan_to_num_(0.0, 0.0).max(0)
        if value > worst:
            worst, suspect = float(value), Suspect(output, int(element))
    return suspect


def sum_threshold(measured: Measured, allowed: Tensor) -> float:
    """Bound Σ ±error / allowed, in which independent errors add in quadrature."""
    shares = (measured.noise / allowed).nan_to_num_(0.0, 0.0)
    return 1 + 0.75 * float(shares.norm()) + 0.02 * math.sqrt(len(shares))


def _reverse_suspect(
    line: Line, measured: list[Measured], allowed: list[Tensor], stream: Stream
) -> Suspect | None:
    """Weigh each output by ±1 / allowed, so that kinked and noisy ones fade out."""

    def excess(weights: dict[int, Tensor]) -> float:
        return weighted_error(line, REVERSE, weights, measured)

    still: dict[int, Tensor] = {}
    for output, (entry, limit) in enumerate(zip(measured, allowed, strict=True)):
        scattered = stream.signs(limit.shape).div_(limit)
        moving = entry.slope.abs() > limit
        if not moving.any():
            still[output] = scattered
            continue
        # Aligned signs add up a shared factor; random ones catch everything else.
        aligned = entry.slope.sign().mul_(moving).div_(limit)
        for weights, threshold in (
            (scattered, sum_threshold(entry, limit)),
            (aligned, float(moving.sum())),
        ):
            if excess({output: weights}) > threshold and (
                suspect := _bisect(output, weights, excess)
            ):
                return suspect
    if still and excess(still) > 1:
        for output, weights in still.items():
            if excess({output: weights}) > 1 and (suspect := _bisect(output, weights, excess)):
                return suspect
    return None


def weighted_error(
    line: Line, mode: str, weights: dict[int, Tensor], measured: list[Measured]
) -> float:
    """Return |Σ weights · (claimed − measured)|, or 0 if it is not finite."""
    size = max(map(largest, weights.values()))
    if not size:
        return 0.0
    # The operator sees weights of ordinary size, rounded to its dtype.
    rounded = {
        output: (weight / size).to(line.values[output].dtype).double()
        for output, weight in weights.items()
    }
    expected = sum(float(weight @ measured[output].slope) for output, weight in rounded.items())
    error = abs(line.claimed(mode, rounded) - expected) * size
    return 0.0 if math.isnan(error) else error


def _bisect(
    output: int, weights: Tensor, excess: Callable[[dict[int, Tensor]], float]
) -> Suspect | None:
    elements = weights.nonzero()[:, 0]
    score = math.inf

    def score_of(part: Tensor) -> float:
        return excess({output: torch.zeros_like(weights).index_put_((part,), weights[part])})

    while len(elements) > 1:
        score, elements = max(
            ((score_of(half), half) for half in elements.tensor_split(2)), key=lambda pair: pair[0]
        )
    return Suspect(output, int(elements[0])) if score > 1 else None
