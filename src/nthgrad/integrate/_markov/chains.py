"""Drawing Markov chains, and judging whether they have forgotten their start."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import for_each
from nthgrad._implicit.values import Values, compute
from nthgrad._solvers.control import ConvergenceError, failed_status
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN, epsilon

_ACCEPTANCE = 0.35  # Between the best rates in one dimension, 0.44, and in many, 0.23.
_DRAWS_AT_ONCE = 2**16
_ENOUGH = 32  # Steps of a chain, or chains, from which chance can be ruled out.
_STRETCHES = 8  # At least so many parts of the chains are compared.
_SPREAD = 3  # The variance of their means may be so many times that within each.
_DRIFT = 6  # In standard errors.

Stacked = Callable[[Tensor], Tensor]  # Of points along a first axis.


def where_defined(function: Callable[[Tensor], Tensor], like: Tensor, points: Tensor) -> Tensor:
    """A point at which the function raises, as `math.exp` does far out, has NaN."""
    try:
        return for_each(function, points).detach()
    except (*OUTSIDE_DOMAIN, LookupError):
        if len(points) == 1:
            return torch.full_like(like, math.nan)[None]
        return torch.cat([where_defined(function, like, part) for part in points.chunk(16)])


def _draws(
    x: Tensor, count: int, generator: torch.Generator | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each step's normal draws, and the logarithms of its uniform ones.

    They are drawn below every transform: a Jacobian's columns, or a batch, then share them.
    """
    shape, dtype, device = x.shape, x.dtype, (generator or x).device
    block = max(1, _DRAWS_AT_ONCE // max(1, x.numel()))
    for done in range(0, count, block):

        def job(_: Values, steps: int = min(block, count - done)) -> list[Tensor]:
            normal = torch.randn(steps, *shape, dtype=dtype, device=device, generator=generator)
            real = dtype.to_real()
            uniform = torch.rand(steps, shape[0], dtype=real, device=device, generator=generator)
            return [normal.to(x.device), uniform.log().to(x.device)]

        with transforms.outside_legacy_vmap():
            drawn = compute(job, torch.empty(0))
        yield from zip(*drawn, strict=True)


def metropolis(
    log_p: Callable[[Tensor], Tensor],
    x0: Tensor,
    chains: int,
    burn_in: int,
    count: int,
    step: Tensor | float | None,
    generator: torch.Generator | None,
) -> Iterator[Tensor]:
    """Without a `step`, the first half of the burn-in finds each coordinate's own.

    There each chain moves one coordinate at a time. The second half tunes a factor for them all.
    """
    x, size = x0.expand(chains, *x0.shape), max(1, x0.numel())
    current = for_each(log_p, x).detach()
    scale = 1.0 if step is None else step.detach().to(x0) if isinstance(step, Tensor) else step
    alone = burn_in // 2 if step is None else 0
    # A step that keeps changing one way has far to go. Each turn makes the changes smaller.
    turns = excess = torch.zeros(size, dtype=x0.real.dtype, device=x0.device)
    places, numbers = torch.arange(size, device=x0.device), torch.arange(chains, device=x0.device)
    for index, (normal, threshold) in enumerate(_draws(x, count, generator)):
        if index < alone:
            moves = (((numbers + index * (chains + 1)) % size)[:, None] == places).to(turns.dtype)
            normal = normal * moves[:, : x0.numel()].view_as(normal)
        elif index == alone > 0:
            scale = scale / math.sqrt(size)
        proposal = x + scale * normal
        proposed = for_each(log_p, proposal).detach()
        accepted = threshold < proposed - current
        x = torch.where(accepted.reshape(-1, *[1] * x0.ndim), proposal, x)
        current = torch.where(accepted, proposed, current)
        if index < alone:
            new = (accepted.to(turns.dtype) - _ACCEPTANCE) @ moves / moves.sum(0).clamp(min=1)
            turns, excess = turns + (new * excess < 0), torch.where(new == 0, excess, new)
            scale = scale * (3 * new / (1 + turns).sqrt()).exp()[: x0.numel()].view_as(x0)
        elif step is None and index < burn_in:
            rate = accepted.to(threshold.dtype).mean()
            scale = scale * ((rate - _ACCEPTANCE) * 3 / math.sqrt(1 + index)).exp()
        yield x


def repeat(
    transition: Callable[[Tensor], Tensor], x0: Tensor, chains: int, count: int
) -> Iterator[Tensor]:
    states = [x0] * chains
    for _ in range(count):
        states = [transition(x.clone()) for x in states]  # It may work in place.
        for x in states:
            if not isinstance(x, Tensor) or x.shape != x0.shape:
                got = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
                raise ValueError(
                    f"mcquad: transition must return a tensor of x0's shape, {tuple(x0.shape)}, "
                    f"got {got}."
                )
        yield torch.stack(states).detach()


def require_mixed(is_metropolis: bool, values: Values) -> None:
    """Take samples of shape `(chains, length, *x0.shape)`."""
    for (x,) in values.singles():
        _require_mixed(is_metropolis, x)


def require_resolved(values: Values) -> None:
    """Take the log density at the samples, whose differences of about 1 decide each step."""
    (logs,) = values.tensors
    if logs.is_floating_point() and (epsilon(logs) * logs.nan_to_num(0, 0, 0).abs() > 1).any():
        raise failure("log_density is lost in its own rounding. Drop its constant, or use float64.")


def _require_mixed(is_metropolis: bool, x: Tensor) -> None:
    chains, length = x.shape[:2]
    x = (torch.view_as_real(x) if x.is_complex() else x).reshape(chains, length, -1)
    x = x if x.is_floating_point() else x.float()
    if is_metropolis and chains * (length - 1) >= _ENOUGH and x.numel() and (x == x[:, :1]).all():
        raise failure("no chain accepted a proposal. Use a smaller step, or a longer burn_in.")
    cuts = max(2, math.ceil(_STRETCHES / chains))
    if 2 * length < cuts * _ENOUGH:
        return
    x = x - x.mean((0, 1))
    x = x / x.abs().amax((0, 1))  # Its squares must stay in range.
    parts = x[:, length % cuts :].unflatten(1, (cuts, -1))
    means = parts.mean(2)
    is_stuck = means.flatten(0, 1).var(0) > _SPREAD * parts.var(2).mean((0, 1))
    if chains >= _ENOUGH:
        drifts = means[:, -1] - means[:, 0]
        is_stuck |= drifts.mean(0).abs() > _DRIFT * drifts.std(0) / math.sqrt(chains)
    if is_stuck.any():
        raise failure(
            f"the chains have not mixed: in coordinate {int(is_stuck.nonzero()[0])}, they still "
            "differ from each other or are on their way. Start nearer to the density's peak, "
            "raise burn_in and samples, or use coordinates that are less correlated."
        )


def failure(reason: str) -> ConvergenceError:
    return ConvergenceError(f"mcquad: {reason}", failed_status(0, math.inf))
