"""Whether a method finds a solution again, from a push aside.

Along a direction in which f hardly changes, a small residual goes with a large error, and a method
that forms no Jacobian cannot tell. The push has a part along every direction, of about 1 / √size
of it, and that part would stay.
"""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, Product, length, signs

_PUSH, _LEFT = 0.1, 0.03  # Of each unknown, and of the push along one direction.
_PLAIN_RATE = 0.8  # A push that fades more slowly is worth a method's bookkeeping.


def strays(
    y: Tensor,
    rows: Tensor,
    mapping: Product | None,
    solve: Callable[[Tensor, Tensor, float], Tensor],
) -> Tensor | None:
    """Mark those of `rows` that do not come back to y. None means that all do.

    A fixed point's `mapping` has the first turn. `solve` takes a start, rows and an `rtol`.
    """
    z = torch.addcmul(y, y, signs(y) * rows, value=_PUSH)
    distance, share, steps = length(z - y), _LEFT / math.sqrt(y.shape[-1]), 3
    near, is_away = share * distance, rows
    with contextlib.suppress(*OUTSIDE_DOMAIN):
        while mapping is not None:
            for _ in range(steps):
                z = mapping(z)
            before, distance = distance, length(z - y)
            is_away = rows & ~(distance <= near)
            shares = torch.cat([distance / near, distance / before], -1).where(is_away, 0)
            excess, rate = shares.amax(0).tolist()
            if not excess:
                return None
            if not (rate := rate ** (1 / steps)) < _PLAIN_RATE:
                break
            steps = math.ceil(math.log(excess) / -math.log(rate))
        rows = is_away & ~(length(solve(z, is_away, share * _PUSH / 10) - y) <= near)
    return rows
