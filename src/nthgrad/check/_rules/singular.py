"""Derivatives that are NaN or infinite: right where the slope is unbounded, and wrong elsewhere."""

import math

import torch
from torch import Tensor

from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import Map, wide
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._measuring.lines import Line, one_hot, own_scale
from nthgrad.check._reports import causes

_DETAIL = "The outputs and their differences are finite here, but the derivative is not."


def examine(map: Map, mode: str, stream: Stream) -> tuple[list[Tensor], causes.Finding | None]:
    """Return masks of the input elements that cannot be checked, and any fault among them."""
    vectors = [wide(tensor) for tensor in map.point]
    frozen = [~vector.isfinite() for vector in vectors]
    finite = [wide(value).isfinite() for value in map.values]
    if mode == REVERSE:
        cotangents = {i: stream.like(v) * v.isfinite() for i, v in enumerate(map.values)}
        for input, gradient in enumerate(map.pull(map.point, cotangents)):
            broken = ~wide(gradient).isfinite() & ~frozen[input]
            frozen[input] |= broken
            # NaN may spread from an output that is not finite, or from a jump one order below.
            excused = not all(mask.all() for mask in finite) or (
                map.chain and broken.any() and _is_singular(map, stream)
            )
            for element in () if excused else _some(broken):
                direction = one_hot(len(broken), element) * own_scale(vectors[input])
                slopes = _bounded_slopes(Line(map, map.point, map.values, input, direction))
                if all(slope.isfinite().all() for slope in slopes):
                    slope = sum(float(s @ wide(cotangents[i])) for i, s in enumerate(slopes))
                    return frozen, causes.Finding(
                        causes.NON_FINITE,
                        _DETAIL,
                        *map.inputs[input].element(gradient.shape, element),
                        actual=float(wide(gradient)[element]),
                        expected=slope / float(direction[element]),
                    )
        return frozen, None
    for input, vector in enumerate(vectors):
        direction = stream.signed(vector.shape) * own_scale(vector)
        line = Line(map, map.point, map.values, input, direction)
        tangents = line.tangents()
        masks = [~tangent.isfinite() & mask for tangent, mask in zip(tangents, finite, strict=True)]
        # Zero times an infinite slope is NaN, so a singularity in any input spreads.
        if any(mask.any() for mask in masks) and not _is_singular(map, stream):
            output = next(index for index, mask in enumerate(masks) if mask.any())
            element = _some(masks[output])[0]
            return frozen, causes.Finding(
                causes.NON_FINITE,
                _DETAIL,
                map.inputs[input].name,
                None,
                *map.outputs[output].element(map.values[output].shape, element),
                float(tangents[output][element]),
                float(_bounded_slopes(line)[output][element]),
            )
    return frozen, None


def _some(mask: Tensor) -> list[int]:
    places = mask.nonzero()[:, 0].tolist()
    return sorted({places[0], places[len(places) // 2], places[-1]}) if places else []


def _is_singular(map: Map, stream: Stream) -> bool:
    for input, tensor in enumerate(map.point):
        vector = wide(tensor)
        direction = stream.uniform(vector.shape, 0.5) * own_scale(vector)
        slopes = _bounded_slopes(Line(map, map.point, map.values, input, direction))
        if not all(values.isfinite().all() for values in (vector, *slopes)):
            return True
    return False


def _bounded_slopes(line: Line) -> list[Tensor]:
    """Return one-sided slopes; NaN where they grow as the step shrinks, or near overflow."""
    fine = line.precision.eps ** (1 / 3)
    steps = (fine, -fine, 16 * fine, -16 * fine)
    slopes = []
    for value, *moved in zip(line.values, *map(line.at, steps), strict=True):
        centre = wide(value)
        ahead, behind, far_ahead, far_behind = (
            (values - centre) / step for values, step in zip(moved, steps, strict=True)
        )
        near, far = (
            torch.fmax(ahead.abs(), behind.abs()),
            torch.fmax(far_ahead.abs(), far_behind.abs()),
        )
        rounding = (
            line.precision.formula / fine * (centre.abs() + float(line.direction.abs().max()))
        )
        bounded = (near <= 1.1 * far + rounding) & (near < torch.finfo(value.dtype).max ** 0.5)
        slopes.append(ahead.where(ahead.isfinite(), behind).where(bounded, math.nan))
    return slopes
