"""What a search has found: the places and widths of features, in NumPy's arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nthgrad._implicit.values import examine
from nthgrad._switches.crossings import Array

_RUNG = 4.0  # Of a ladder.


class Features(NamedTuple):
    line: Array
    place: Array
    width: Array  # Over which u changes by its unit, or else by its own size.
    is_dip: Array
    stands_for: Array  # About how many, if it is a sample of some that were not looked for, or 0.

    @property
    def is_sample(self) -> Array:
        return self.stands_for > 0

    @staticmethod
    def of(
        line: Array, place: Array, width: Array, is_dip: Array = False, stands_for: Array = 0
    ) -> "Features":
        """Each may be one value for all."""
        line, is_dip = np.asarray(line, int), np.asarray(is_dip, bool)
        return Features(*np.broadcast_arrays(line, place, width, is_dip, stands_for))

    @staticmethod
    def joined(parts: Sequence["Features"]) -> "Features":
        return Features.of(*np.unique(np.concatenate([*map(np.stack, (NONE, *parts))], 1), axis=1))

    def at(self, index: Array) -> "Features":
        return Features(*(field[index] for field in self))

    def ladders(self, longest: Array) -> tuple[Array, Array]:
        """Return places that close in on each from both sides, and how far from it they are.

        They are multiples of powers of 2, so features that lie close together share most.
        """
        sizes = 2 ** np.ceil(np.log2(self.width[:, None])) * _RUNG ** np.arange(64)
        nearest, is_needed = np.round(self.place[:, None] / sizes), 2 * sizes < longest[:, None]
        rungs = [np.stack([(nearest + k) * sizes, sizes])[:, is_needed] for k in (-1, 1)]
        places, sizes = np.unique(np.concatenate(rungs, 1), axis=1)
        return places, sizes


NONE = Features.of(0, np.empty(0), np.empty(0))


def on_host(tensor: Tensor) -> Array:
    """A solve that autograd follows may search from inside a transform."""
    return examine(lambda values: values.tensors[0].cpu().numpy(), tensor)


def trait_of(tensor: Tensor) -> Array:
    """Return a vector of numbers by which elements may stand apart."""
    return on_host(tensor.detach().real.flatten().float())
