"""Finding a function's jumps from its values alone, where its operations do not show them.

Cut a bracket into parts, and go on with the part whose change stands out from the others'. For a
smooth function that excess soon fades. Across a jump it lasts.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._solvers.vectors import or_one, probe

_PARTS = 16
CURVED_PARTS = 8  # The fewest in which a jump stands out from a cubic.
LARGE_NUDGE = 0.01

# Takes the numbers of some lines, and points `(points, lines, batch)` on them. Returns the values,
# with one more axis, in units of the least change that counts.
Along = Callable[[Tensor, Tensor], Tensor]


class Jumps(NamedTuple):
    lines: Tensor
    sides: Tensor  # `(2, lines, batch)`: close together, with the jump between them.
    heights: Tensor  # `(lines, batch)`, with 0 where an entry has none.


def find(
    along: Along, sides: Tensor, rounds: int, first_parts: int = 4, is_curved: bool = False
) -> Jumps | None:
    """Search a bracket on each line. Each round narrows it 16 times.

    If the function `is_curved` by more than a low jump's height, a smooth fit is taken off.
    """
    lines = torch.arange(sides.shape[1], device=sides.device)
    previous, parts = sides.new_zeros(()), first_parts
    for _ in range(rounds):
        x = _divided(sides, parts)
        height, place = (_off_a_cubic if is_curved else _excess)(along(lines, x)).max(0)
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


def moving(jumps: Jumps, nudged: Iterable[Along], is_curved: bool = False) -> Tensor:
    """Mark the jumps that are gone from their places in each of the `nudged` functions."""
    moves, x = jumps.heights > 0, _divided(jumps.sides, CURVED_PARTS) if is_curved else jumps.sides
    for along in nudged:
        left = (_off_a_cubic if is_curved else _excess)(along(jumps.lines, x))
        moves &= left.amax(0) < jumps.heights / 4
    return moves


def _divided(sides: Tensor, parts: int) -> Tensor:
    shares = torch.linspace(0, 1, parts + 1, dtype=sides.dtype, device=sides.device)
    return sides[0].lerp(sides[1], shares[:, None, None])


def _off_a_cubic(values: Tensor) -> Tensor:
    """Return what is left of each change, once the best cubic is taken from the values."""
    changes = values.diff(dim=0).nan_to_num(0, 0, 0)
    powers = np.vander(np.linspace(-1, 1, len(changes)), 3)
    rest = np.eye(len(changes)) - powers @ np.linalg.pinv(powers)
    # Rows of length 1 make a jump stand out most in its own part.
    weights = changes.new_tensor(rest / np.sqrt(rest.diagonal())[:, None])
    left: Tensor = torch.tensordot(weights, changes, 1)
    return left.abs().amax(-1)


def _excess(values: Tensor) -> Tensor:
    changes = values.diff(dim=0).nan_to_num(0, 0, 0)
    if len(changes) > 2:
        changes = changes - changes.median(0).values
    return changes.abs().amax(-1)
