"""The sum over taps in PyTorch, with only such operators as ONNX has.

Every tensor has a last axis for the channels. Each axis's taps are stacked in front of the rest.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nthgrad._stencils.axis import Axis

# Points are taken in pieces, so that no temporary holds many more elements than this.
_PIECE_ELEMENTS = 1 << 23


def pieces(count: int, taps: int, channels: int) -> Iterator[slice]:
    """Cut up `count` items, each of which reads `taps` taps."""
    step = max(1, _PIECE_ELEMENTS // (taps * (channels + 4)))
    return (slice(start, start + step) for start in range(0, count, step))


class _Sum:
    value: Tensor

    def add(self, term: Tensor) -> None:
        self.value = term.sum(0)


class Tensors:
    def pixels(self, axis: Axis[Tensor], first: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(index.long(), counts) for index, counts in axis.pixels(first)]

    def each(
        self, taps: Sequence[Sequence[Tensor]], depth: int, dims: int
    ) -> Iterator[Sequence[Tensor]]:
        yield [torch.stack(each)[:, *[None] * depth] for each in zip(*taps, strict=True)]

    def sum(self) -> _Sum:
        return _Sum()

    def sum_channels(self, data: Tensor) -> Tensor:
        return data.sum(-1, keepdim=True)


def load(table: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
    """Read some `rows` of a table `(pixel, channel)`."""
    found = table[rows.squeeze(-1)]
    return (found if found.is_floating_point() else found.long()).where(mask, 0)


def add(table: Tensor, rows: Tensor, terms: Tensor, mask: Tensor) -> None:
    terms = terms.where(mask, 0).flatten(0, terms.ndim - 2)
    table.scatter_add_(0, rows.reshape(-1, 1).expand_as(terms), terms)
