"""Whether a pole of the function makes its mean infinite.

Near a pole, the share of values above v falls as v^(−1/k), and from k = 1 there is no mean. The
largest samples give a rough k (Hill, 1975), but a narrow peak looks the same to them. So walkers
climb on from there, in all such elements at once. Each round keeps the highest quarter, which
raises their level by 4^k.
"""

import math

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._solvers.vectors import probe
from nthgrad.integrate._markov.chains import Stacked, failure

_KEPT, _COPIES = 128, 4
_ROUNDS, _MEASURED, _MOVES = 9, 4, 8
_RANK = 2  # Each element counts in units of this sample, from the top.
_SUSPECT, _INFINITE = 0.45, 0.8  # Values of k. The walkers measure it to about 0.05.


def require_no_pole(function: Stacked, log_p: Stacked, x: Tensor, f: Tensor) -> None:
    """Take the samples, and the function's real vector at each."""
    if len(x) <= _KEPT * _COPIES or not (f.numel() and x.numel()):
        return
    centre = f.median(0).values
    logs = (f - centre).abs().topk(_KEPT + 1, 0).values.log()
    k = (logs[:-1] - logs[-1]).mean(0).nan_to_num(0, 0)
    if not transforms.in_any_batch(k.amax() > _SUSPECT):
        return
    units = logs[_RANK].exp().where(k > _SUSPECT, math.inf)

    def heights(f: Tensor) -> Tensor:
        return ((f - centre).abs() / units).nan_to_num(0).amax(-1)

    levels = _climb(lambda x: heights(function(x)), log_p, x, heights(f))
    # A pole's walkers take some rounds to crowd out those of peaks, and later meet rounding.
    logs = torch.stack(levels[2:]).log()
    k = (logs[_MEASURED:] - logs[:-_MEASURED]).amax() / (_MEASURED * math.log(_COPIES))
    if transforms.in_any_batch(k > _INFINITE):
        raise failure(
            "fcn has a pole that makes its mean infinite, or a peak that is far too narrow for the "
            "samples. For a peak, sample more densely there, and weigh fcn by the ratio."
        )


def _climb(height: Stacked, log_p: Stacked, x: Tensor, own: Tensor) -> list[Tensor]:
    """Return the level before each round and after the last. Metropolis's steps stay above it."""
    step, levels, axes = x.std(0) / 30, [], [1] * (x.ndim - 1)
    for turn in range(_ROUNDS):
        own, index = own.topk(_KEPT)
        levels.append(own[-1])
        x, own = torch.cat([x[index]] * _COPIES), torch.cat([own] * _COPIES)
        logs = log_p(x)
        for seed in range(turn * _MOVES, (turn + 1) * _MOVES):
            new = x + step * probe(x.shape, x, 2 * seed)
            gain = log_p(new) - logs
            is_taken = (probe(own.shape, own, 2 * seed + 1) + 1) / 2 < gain.exp()
            found = height(new.where(is_taken.view(-1, *axes), x))
            is_taken = is_taken & (found >= levels[-1])
            x, own = new.where(is_taken.view(-1, *axes), x), found.where(is_taken, own)
            logs = logs + gain.where(is_taken, 0)
            step = step * (2 * is_taken.to(own).mean() - 0.8).exp()
    return [*levels, own.topk(_KEPT).values[-1]]
