"""Finding a function's jumps from its values alone, where its operations do not show them.

Cut a bracket into parts, and go on with the part whose change stands out from the others'. For a
smooth function that excess soon fades. Across a jump it lasts.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.vectors import or_one, probe

_PARTS = 16
LARGE_NUDGE = 0.01

# Takes the numbers of some lines, and points `(points, lines, batch)` on them. Returns the values,
# with one more axis, in units of the least change that counts.
Along = Callable[[Tensor, Tensor], Tensor]


class Jumps(NamedTuple):
    lines: Tensor
    sides: Tensor  # `(2, lines, batch)`: close together, with the jump between them.
    heights: Tensor  # `(lines, batch)`, with 0 where an entry has none.


def find(along: Along, sides: Tensor, rounds: int, first_parts: int = 4) -> Jumps | None:
    """Search a bracket on each line. Each round narrows it 16 times."""
    lines = torch.arange(sides.shape[1], device=sides.device)
    previous, parts = sides.new_zeros(()), first_parts
    for _ in range(rounds):
        shares = torch.linspace(0, 1, parts + 1, dtype=sides.dtype, device=sides.device)
        x = sides[0].lerp(sides[1], shares[:, None, None])
        height, place = _excess(along(lines, x)).max(0)
        lasts = (height > 1) & (height > previous / 3)
        if not (kept := lasts.any(1)).any():
            return None
        lines, sides = lines[kept], x.gather(0, torch.stack([place, place + 1]))[:, kept]
        previous, parts = height[kept], _PARTS
    return Jumps(lines, sides, torch.where(lasts[kept], previous, 0))


def fronts_and_jumps(
    search: Callable[[int], Jumps | None], rounds: tuple[int, int], slight: float
) -> Iterator[tuple[Jumps, float]]:
    """Yield what lasts each number of `rounds`, with the size of nudge that shows if it moves.

    A front that lies between a method's points acts as a jump, but needs a large nudge to leave
    its bracket. A true jump can be placed so well that a `slight` one will do.
    """
    for count, size in zip(rounds, (LARGE_NUDGE, slight), strict=True):
        if not (found := search(count)):
            return
        yield found, size


def nudge(x: Tensor, seed: int) -> Tensor:
    """Return a change with no pattern, in each element's own units."""
    return probe(x.shape, x, seed) * or_one(x)


def moving(jumps: Jumps, nudged: Iterable[Along]) -> Tensor:
    """Mark the jumps that are gone from their places in each of the `nudged` functions."""
    moves = jumps.heights > 0
    for along in nudged:
        moves &= _excess(along(jumps.lines, jumps.sides))[0] < jumps.heights / 4
    return moves


def _excess(values: Tensor) -> Tensor:
    changes = values.diff(dim=0).nan_to_num(0, 0, 0)
    if len(changes) > 2:
        changes = changes - changes.median(0).values
    return changes.abs().amax(-1)
