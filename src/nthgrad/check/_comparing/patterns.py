"""Rearrangements and regions of a wide vector that common mistakes involve."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

Rearrange = Callable[[Tensor], Tensor]


def conjugated(vector: Tensor) -> Tensor:
    return (vector.view(-1, 2) * vector.new_tensor([1.0, -1.0])).view(-1)


def swaps(shape: torch.Size) -> Iterator[tuple[str, Rearrange]]:
    def transposed(first: int, second: int, back: bool, vector: Tensor) -> Tensor:
        lengths = list(shape)
        if back:
            lengths[first], lengths[second] = lengths[second], lengths[first]
        return vector.view(*lengths, -1).transpose(first, second).reshape(-1)

    def flipped(axis: int, vector: Tensor) -> Tensor:
        return vector.view(*shape, -1).flip(axis).reshape(-1)

    long = [axis for axis, length in enumerate(shape) if length > 1]
    for first, second in itertools.combinations(long, 2):
        for back in (False, True)[: 1 + (shape[first] != shape[second])]:
            yield f"axes {first} and {second}", partial(transposed, first, second, back)
    for axis in long:  # Such as x for y.
        yield f"the two ends of axis {axis}", partial(flipped, axis)


def interiors(shape: torch.Size, paired: bool) -> Iterator[Tensor]:
    """Yield masks that are 0 at both ends of the last axis, of the last two, and so on."""
    for axes in range(1, len(shape) + 1):
        if shape[-axes] > 3:
            mask = torch.zeros(*shape, 1 + paired, dtype=torch.float64, device="cpu")
            inner = (slice(1, -1) if length > 3 else slice(None) for length in shape[-axes:])
            mask[(..., *inner, slice(None))] = 1.0
            if mask.sum() > 3:
                yield mask.view(-1)
