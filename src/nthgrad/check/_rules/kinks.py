"""Derivatives exactly at kinks and ties.

There, any weighted mean of the gradients at neighbouring points is right (Clarke's generalised
gradient), and anything else is wrong. Gradients are compared through a few projections, of which
the first is along a shift of all inputs together: it adds up the shares of a tie.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import Map, Tensors, largest, shaped, typical, wide
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._comparing.rounding import precision
from nthgrad.check._measuring.lines import displaced, dot, jittered, one_hot
from nthgrad.check._measuring.screen import Suspect
from nthgrad.check._reports import causes
from nthgrad.check._reports.causes import Finding

_TOLERANCE = 0.02  # Of the largest slope in sight.
_DISTANCE = 1e-4  # Of the neighbours, relative.
_ROUNDS = (2, 6, 24, 96)  # Neighbours seen at the end of each round.


def find_kink_fault(
    map: Map, mode: str, suspects: Sequence[Suspect], stream: Stream
) -> Finding | None:
    moving = [index for index, slot in enumerate(map.inputs) if not slot.linear]
    vectors = {index: wide(map.point[index]) for index in moving}
    scale = max(typical(vector) for vector in vectors.values()) or 1.0
    directions = [{index: torch.full_like(v, scale) for index, v in vectors.items()}]
    directions += [
        {index: stream.signed(v.shape) * (typical(v) or scale) for index, v in vectors.items()}
        for _ in range(2)
    ]
    errors = precision([*map.point, *map.values])

    def project(point: Tensors, among: Sequence[Suspect]) -> np.ndarray:
        """Return the slope of each suspect along each direction."""
        point = [point[i] if i in vectors else held for i, held in enumerate(map.point)]
        try:
            if mode == REVERSE:
                rows = [_row(map, point, suspect) for suspect in among]
                return np.array(
                    [[sum(dot(d[i], row[i]) for i in d) for d in directions] for row in rows]
                )
            pushed = [map.push(point, {i: shaped(d[i], point[i]) for i in d}) for d in directions]
            return np.array([[float(t[o].flatten()[e]) for t in pushed] for o, e in among])
        except Exception:  # Outside the domain.
            return np.full((len(among), len(directions)), np.nan)

    claims = dict(zip(suspects, project(map.point, suspects), strict=True))
    seen: dict[Suspect, list[np.ndarray]] = {suspect: [] for suspect in claims}
    distance = max(_DISTANCE, errors.formula / 2)
    neighbours = _neighbours(map.point, stream, distance)
    for before, count in zip((0, *_ROUNDS), _ROUNDS, strict=False):
        for _ in range(count - before):
            for suspect, slopes in zip(seen, project(next(neighbours), [*seen]), strict=True):
                if np.isfinite(slopes).all():
                    seen[suspect].append(slopes)
        seen = {
            suspect: slopes
            for suspect, slopes in seen.items()
            if _is_outside(claims[suspect], np.array(slopes), count, errors.hidden * scale)
        }
        if not seen:
            return None
    for suspect, found in seen.items():
        # A smooth turn, narrower than `distance`, also looks like a kink.
        closest = np.array(
            [project(jittered(map.point, stream, errors.formula), [suspect]) for _ in range(8)]
        )
        if (
            np.abs(np.nan_to_num(closest - claims[suspect])).max()
            > _TOLERANCE * np.abs(claims[suspect]).max()
        ):
            finding = _describe(map, suspect, claims[suspect] / scale, np.array(found) / scale)
            return _with_input(map, finding, suspect, moving, next(neighbours))
    return None


def _describe(map: Map, suspect: Suspect, claim: np.ndarray, slopes: np.ndarray) -> Finding:
    lows, highs = slopes.min(0), slopes.max(0)
    axis = int(
        np.argmax(np.maximum(claim - highs, lows - claim) > _TOLERANCE * np.abs(claim).max())
    )
    direction = "a random direction" if axis else "a shift of all inputs"
    name, index = map.outputs[suspect.output].element(
        map.values[suspect.output].shape, suspect.element
    )
    return Finding(
        causes.KINK,
        "The derivative at this very point is no mean of those around it. Along "
        f"{direction}, their slopes run from {lows[axis]:.4g} to {highs[axis]:.4g}.",
        output=name,
        output_index=index,
        actual=float(claim[axis]),
        expected=float(np.clip(claim[axis], lows[axis], highs[axis])),
    )


def _row(map: Map, point: Tensors, suspect: Suspect) -> list[Tensor]:
    value = map.values[suspect.output]
    cotangent = shaped(one_hot(value.numel(), suspect.element), value)
    return [wide(gradient) for gradient in map.pull(point, {suspect.output: cotangent})]


def _with_input(
    map: Map, finding: Finding, suspect: Suspect, moving: list[int], neighbour: Tensors
) -> Finding:
    """Name an input element whose derivative jumps at the kink, if reverse mode can tell."""
    try:
        here, there = (_row(map, point, suspect) for point in (map.point, neighbour))
    except Exception:
        return finding
    jumps = {input: (there[input] - here[input]).abs() for input in moving}
    input = max(jumps, key=lambda key: largest(jumps[key]))
    name, index = map.inputs[input].element(map.point[input].shape, int(jumps[input].argmax()))
    return finding._replace(input=name, input_index=index)


def _neighbours(point: Tensors, stream: Stream, distance: float) -> Iterator[list[Tensor]]:
    # The first two lie on opposite sides of every elementwise kink, and order ties by index.
    ramps = [torch.linspace(0.5, 1, t.numel(), dtype=torch.float64, device="cpu") for t in point]
    ramps = [ramp / (1 + index) for index, ramp in enumerate(ramps)]
    yield displaced(point, ramps, distance)
    yield displaced(point, [-ramp for ramp in ramps], distance)
    while True:
        yield jittered(point, stream, distance)


def _is_outside(claim: np.ndarray, slopes: np.ndarray, count: int, floor: float) -> bool:
    """Whether `claim` may yet prove to lie outside the hull of the neighbours' slopes."""
    if not len(slopes) or not np.isfinite(claim).all():
        return count < _ROUNDS[1] and bool(np.isfinite(claim).all())
    tolerance = _TOLERANCE * max(np.abs(slopes).max(), np.abs(claim).max()) + floor
    if count >= _ROUNDS[2]:
        matches = (np.abs(slopes[:, None] - slopes).max(-1) < tolerance / 2).sum(1)
        if np.mean(matches[2:] < 3) > (0.25 if count < _ROUNDS[-1] else 0.0):
            # Too many sides to see them all. Only what they all share can be judged.
            low, high = slopes[:, 0].min(), slopes[:, 0].max()
            return bool(max(low - claim[0], claim[0] - high) > tolerance + 20 * (high - low))
    return bool(_separation(slopes - claim) > tolerance)


def _separation(points: np.ndarray) -> float:
    """Return a lower bound on the distance from 0 to the points' hull, by Gilbert's iteration."""
    nearest, bound = points.mean(0), 0.0
    for _ in range(64):
        length = np.linalg.norm(nearest)
        vertex = points[np.argmin(points @ nearest)]
        edge = nearest - vertex
        if length == 0:
            break
        bound = max(bound, float(vertex @ nearest / length))
        if not edge.any():
            break
        nearest = nearest - np.clip(nearest @ edge / (edge @ edge), 0, 1) * edge
    return bound
