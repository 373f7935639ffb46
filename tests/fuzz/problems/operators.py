"""Functions of one number, built from drawn operators, and the areas under them."""

import numpy as np
import torch
import torch.nn.functional as F

_POINTS = 2**19  # Of a midpoint sum. Each jump costs it up to 1e-6 of its height.


def _pair(x):
    return torch.stack([x, 0.1 - x / 2], -1)


SMOOTH = [
    *(torch.sin, torch.cos, torch.tanh, torch.atan, torch.erf, torch.sigmoid, torch.asinh),
    *(F.softplus, F.gelu, F.silu, F.tanhshrink),
    lambda x: _pair(x).logsumexp(-1),
    lambda x: _pair(x).softmax(-1)[..., 0],
    lambda x: _pair(x).prod(-1),
    lambda x: torch.hypot(x, torch.ones_like(x)),
]
PIECEWISE = [
    *(torch.abs, torch.relu, torch.sign, torch.floor, torch.ceil, torch.round, torch.frac),
    *(F.elu, F.selu, F.leaky_relu, F.hardtanh, F.softsign, F.hardshrink, F.softshrink),
    lambda x: F.hardswish(4 * x) / 4,
    lambda x: F.threshold(x, 0.2, -0.3),
    lambda x: x.clamp(-0.3, 0.4),
    lambda x: x % 0.7,
    lambda x: x.fmod(0.6),
    lambda x: (2 * x).long().to(x.dtype),
    lambda x: x.masked_fill(x > 0.1, -0.5),
    lambda x: x.fmax(x * x),
    lambda x: torch.ones_like(x).copysign(x),
    lambda x: _pair(x).amax(-1),
    lambda x: _pair(x).argmin(-1).to(x.dtype),
    lambda x: _pair(x).sort(-1).values[..., 0],
    lambda x: _pair(x).norm(1, -1),
    lambda x: F.normalize(x[..., None], dim=-1)[..., 0],
    lambda x: F.smooth_l1_loss(x, torch.zeros_like(x), reduction="none", beta=0.3),
    lambda x: F.margin_ranking_loss(x, -x, torch.ones_like(x), 0.2, reduction="none"),
    lambda x: F.max_pool1d(_pair(x).reshape(-1, 1, 2), 2).reshape(x.shape),
    lambda x: _pair(x).cummax(-1).values[..., 1],
]


def drawn(rng, depth=2):
    """Return an operator of an affine map of x, or of a sum or product of such functions."""
    operator = rng.choice(rng.choice([SMOOTH, PIECEWISE]))
    scale, offset = rng.uniform(0.7, 1.6) * rng.choice([-1, 1]), rng.uniform(-0.4, 0.4)
    if depth == 0 or rng.random() < 0.4:
        return lambda x: operator(scale * x + offset)
    left, right = drawn(rng, depth - 1), drawn(rng, 0)
    join = rng.choice([torch.add, torch.sub, torch.mul])
    return lambda x: operator(scale * join(left(x), right(x)) / 2 + offset)


def area(function, shift):
    """Return the integral of function(x − shift) over (0, 1), with its derivatives in `shift`.

    Moving the function only trades area at the two ends, however it jumps in between.
    """
    start = torch.func.debug_unwrap(shift).detach().item()
    value = function((torch.arange(_POINTS, dtype=shift.dtype) + 0.5) / _POINTS - start).mean()
    move = shift - start
    for node, weight in zip(*np.polynomial.legendre.leggauss(2), strict=True):
        s = start + move * (1 + node) / 2
        value = move * weight / 2 * (function(-s) - function(1 - s)) + value
    return value
