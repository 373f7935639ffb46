"""Saying which part of a tensor is wrong."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_RANGES = 3


class Ranges(NamedTuple):
    """The indices along one axis that have wrong elements."""

    axis: int
    length: int
    spans: list[tuple[int, int]]  # The first and the last of each.

    def __str__(self) -> str:
        listed = ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in self.spans)
        is_one = len(self.spans) == 1 and self.spans[0][0] == self.spans[0][1]
        return f"{'row' if is_one else 'rows'} {listed} of axis {self.axis}"

    @property
    def is_tail(self) -> bool:
        return self.spans[0][0] >= self.length / 2 and self.spans[-1][1] == self.length - 1


def ranges(wrong: Tensor) -> list[Ranges]:
    """Return the axes along which the marks keep to a few ranges, and not just by chance."""
    found, count = [], int(wrong.sum())
    for axis, length in enumerate(wrong.shape):
        marked = wrong.movedim(axis, 0).reshape(length, -1).any(1).nonzero()[:, 0].tolist()
        if not marked:
            continue
        # Among scattered marks, a gap that would hold fewer than five of them means nothing.
        gap = 5 * len(marked) / count if count > _MOST_RANGES else 1
        cuts = [n for n, (a, b) in enumerate(itertools.pairwise(marked), 1) if b - a - 1 >= gap]
        spans = [(marked[a], marked[b - 1]) for a, b in itertools.pairwise([0, *cuts, len(marked)])]
        spared = length - sum(last - first + 1 for first, last in spans)
        if len(spans) <= _MOST_RANGES and spared >= max(length / 4, 2 * gap - 1):
            found.append(Ranges(axis, length, spans))
    return found


def mask(found: list[Ranges], shape: torch.Size) -> Tensor:
    """Mark the elements that lie within all these ranges."""
    inside = torch.ones(shape, dtype=torch.bool, device="cpu")
    for axis, length, spans in found:
        along = [any(a <= index <= b for a, b in spans) for index in range(length)]
        inside.movedim(axis, -1).logical_and_(inside.new_tensor(along))
    return inside


def describe(found: list[Ranges]) -> str:
    return " and ".join(map(str, found))


def short_name(name: str) -> str:
    """Call a first gradient what kernels do: "dq" for "grad(q)"."""
    inner = name.removeprefix("grad(").removesuffix(")")
    return f"d{inner}" if name.startswith("grad(") and inner.isidentifier() else name
