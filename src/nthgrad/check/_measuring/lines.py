"""Lines through a point, along which a map's slope is both measured and asked for."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import Map, Tensors, replaced, shaped, typical, wide
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._comparing.rounding import Precision, precision
from nthgrad.check._measuring import ladder


@dataclass
class Line:
    """The points `point + t · direction`, in which one input moves."""

    map: Map
    point: Tensors
    values: Tensors  # The outputs at `point`.
    input: int
    direction: Tensor  # A wide vector.

    @cached_property
    def origin(self) -> Tensor:
        return wide(self.point[self.input])

    @cached_property
    def precision(self) -> Precision:
        return precision([self.point[self.input], *self.values])

    @property
    def short_ladder(self) -> list[float]:
        return ladder.short_ladder(self.precision, self.map.is_large)

    @property
    def long_ladder(self) -> list[float]:
        return ladder.long_ladder(self.precision.last_bits, typical(self.direction))

    def towards(self, direction: Tensor) -> "Line":
        return dataclasses.replace(self, direction=direction)

    def at(self, step: float) -> list[Tensor]:
        """Return the outputs as wide vectors; NaN where the function refuses the point."""
        moved = shaped(torch.add(self.origin, self.direction, alpha=step), self.point[self.input])
        outputs = try_evaluate(self.map, replaced(self.point, {self.input: moved}))
        if outputs is None:
            return [wide(torch.full_like(value, math.nan)) for value in self.values]
        return [wide(output) for output in outputs]

    def tangents(self) -> list[Tensor]:
        tangent = shaped(self.direction, self.point[self.input])
        return [wide(output) for output in self.map.push(self.point, {self.input: tangent})]

    def gradient(self, weights: dict[int, Tensor]) -> Tensor:
        """Return the gradient of Σ weights · outputs in the moving input."""
        cotangents = {index: shaped(w, self.values[index]) for index, w in weights.items()}
        return wide(self.map.pull(self.point, cotangents)[self.input])

    def claimed(self, mode: str, weights: dict[int, Tensor]) -> float:
        """Return the operator's own slope of Σ weights · outputs along the line."""
        if mode == REVERSE:
            return dot(self.direction, self.gradient(weights))
        tangents = self.tangents()
        return sum(dot(weight, tangents[index]) for index, weight in weights.items())

    def pick(self, output: int, element: int) -> dict[int, Tensor]:
        """Return the weights that select one element of one output."""
        return {output: one_hot(self.values[output].numel(), element)}


def dot(weights: Tensor, values: Tensor) -> float:
    """Return Σ weights · values, to which a zero weight adds nothing, even beside a NaN."""
    total = float(weights @ values)
    return total if math.isfinite(total) else float(weights @ values.where(weights != 0, 0.0))


def one_hot(length: int, position: int) -> Tensor:
    vector = torch.zeros(length, dtype=torch.float64, device="cpu")
    vector[position] = 1.0
    return vector


def try_evaluate(map: Map, point: Tensors) -> list[Tensor] | None:
    """Evaluate at a point of the checker's choosing, which may lie outside the domain."""
    try:
        outputs = map.evaluate(point)
    except Exception:
        return None
    same = [output.shape for output in outputs] == [value.shape for value in map.values]
    return outputs if same else None


def own_scale(vector: Tensor) -> Tensor:
    """Return each element's size, so that no step crosses zero. Zeros take the typical size."""
    sizes = vector.abs()
    return sizes.masked_fill_(sizes == 0, typical(vector) or 1.0).nan_to_num_(0.0, 0.0)


def common_scale(vector: Tensor) -> Tensor:
    """Return sizes under which the small elements count as much as the typical one."""
    return vector.abs().clamp_(min=typical(vector) or 1.0).nan_to_num_(0.0, 0.0)


def displaced(point: Tensors, shifts: Sequence[Tensor], distance: float) -> list[Tensor]:
    """Move each element by `distance` times its size and its shift."""
    moved = []
    for tensor, shift in zip(point, shifts, strict=True):
        vector = wide(tensor)
        moved.append(shaped(vector.addcmul(own_scale(vector), shift, value=distance), tensor))
    return moved


def jittered(point: Tensors, stream: Stream, distance: float) -> list[Tensor]:
    lengths = [tensor.numel() * (1 + tensor.is_complex()) for tensor in point]
    return displaced(point, [stream.uniform([length], -1.0) for length in lengths], distance)


def nearby(map: Map, stream: Stream) -> tuple[list[Tensor], list[Tensor]] | None:
    """Return a point off every kink and tie, yet inside the domain, with the outputs there."""
    for point in _nearby_points(map.point, stream):
        outputs = try_evaluate(map, point)
        if outputs is not None and all(
            bool((new.isfinite() | ~old.isfinite()).all())
            for new, old in zip(outputs, map.values, strict=True)
        ):
            return point, outputs
    return None


def _nearby_points(point: Tensors, stream: Stream) -> Iterator[list[Tensor]]:
    vectors = [wide(tensor) for tensor in point]
    for distance in (0.04, 1e-3, 1e-6):
        shifts = [stream.signed(vector.shape) for vector in vectors]
        yield displaced(point, shifts, distance)
        for side in (-1.0, 1.0):  # Towards zero, then away from it. Zeros move up.
            signs = [(side * vector.sign()).masked_fill(vector == 0, 1.0) for vector in vectors]
            yield displaced(
                point, [a.abs() * b for a, b in zip(shifts, signs, strict=True)], distance
            )
