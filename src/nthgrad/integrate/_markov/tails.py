"""How much of a mean lies so far out that no sample gets there.

On a ray from the samples' centre, in d dimensions, log r has the density p · r^d. That gives the
mean along each ray by quadrature, however rare its far end is. The rays go through samples.
"""

import math

import torch
from torch import Tensor

from nthgrad._implicit.values import Values, examine
from nthgrad._solvers.vectors import epsilon
from nthgrad.integrate._markov.chains import Stacked, failure

_RAYS = 16
_RARE = 1e-3  # What fewer samples miss shows in their standard error.
_NEAREST, _FURTHEST, _RUNGS = -10, 50, 121  # Powers of 2, by which a sample's distance is scaled.


def require_reached(function: Stacked, log_p: Stacked, x: Tensor, f: Tensor) -> None:
    """Take the samples, and the function's real vector at each."""
    through, centre = x[:: -(-len(x) // _RAYS)], x.mean(0)
    powers = torch.linspace(_NEAREST, _FURTHEST, _RUNGS, dtype=x.real.dtype, device=x.device)
    points = centre + powers.exp2().view(-1, *[1] * x.ndim) * (through - centre)
    dimensions = centre.numel() * (1 + x.is_complex())
    logs = log_p(points.flatten(0, 1)).view(_RUNGS, -1)
    logs = logs + dimensions * math.log(2) * powers[:, None]
    weights = logs.nan_to_num(-math.inf, -math.inf, -math.inf).softmax(0).nan_to_num(0)
    is_rare = weights.flip(0).cumsum(0).flip(0) < min(1 / len(x), _RARE)
    weights = weights * (is_rare & (weights > epsilon(weights) ** 2))
    points = points.where((weights > 0).view(*weights.shape, *[1] * centre.ndim), through)
    sizes = function(points.flatten(0, 1)).abs().nan_to_num(0, 0)
    examine(_require_small, weights.flatten().to(f) @ sizes / len(through), f.abs().mean(0))


def _require_small(values: Values) -> None:
    if (2 * values.expanded(0) > values.expanded(1)).any():
        raise failure(
            "much of the mean lies further out than the chains go, or it does not exist. Sample "
            "from a density that covers those tails, and weigh fcn by the ratio."
        )
