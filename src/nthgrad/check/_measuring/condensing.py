"""Letting many tensors move as one small input, so that a check's cost does not grow with them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nthgrad.check._calling.maps import ArgumentSlot, Map, Tensors
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._comparing.rounding import coarsest_dtype

WEIGHTS = "weights"


def condensed(map: Map, places: Sequence[int], stream: Stream) -> Map:
    """Replace these inputs by a last one, `t`. Input k becomes x + (t[k] − 1) · |x| · noise."""
    if not places:
        return map
    kept = [place for place in range(len(map.point)) if place not in places]
    directions = [_direction(map.point[place], stream) for place in places]

    def call(tensors: Tensors, functional: bool) -> list[Tensor]:
        given = dict(zip(kept, tensors, strict=False))
        for place, direction, step in zip(places, directions, tensors[-1] - 1, strict=True):
            start = map.point[place]
            # As a product with a matrix, its backward makes no temporary of the tensor's size.
            moved = torch.addmv(start.reshape(-1), direction[:, None], step.to(start)[None])
            given[place] = moved.view(start.shape)
        return map.call([given[place] for place in range(len(map.point))], functional)

    dtype = coarsest_dtype(map.point[place] for place in places)
    return Map(
        call,
        [*(map.point[place] for place in kept), directions[0].new_ones(len(places), dtype=dtype)],
        [*(map.inputs[place] for place in kept), ArgumentSlot(WEIGHTS)],
        map.outputs,
        pinned={kept.index(place): tensor for place, tensor in map.pinned.items()},
        is_large=True,
    )


def _direction(tensor: Tensor, stream: Stream) -> Tensor:
    """Zeros move too, as a bias that starts at zero must."""
    sizes = tensor.abs().reshape(-1).nan_to_num_(0.0, 0.0)
    sizes.masked_fill_(sizes == 0, min(float(sizes.max()), 1.0) or 1.0)
    return sizes.mul_(stream.like(sizes))
