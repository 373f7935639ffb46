"""`mcquad`: an expectation over Markov chains.

Samples x from p(·, θ₀) give the expectation at any θ as Σ w f / Σ w, with w = p(x, θ) / p(x, θ₀).
Every w is 1, but its derivatives are the density's, at every order and with no normalisation.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import as_flag, check_callable, check_count, check_dense, check_integer
from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import for_each
from nthgrad._implicit.roaming import RoamingClosure
from nthgrad._implicit.values import Values, compute
from nthgrad._solvers import arguments
from nthgrad._solvers.control import ConvergenceError, failed_status
from nthgrad._solvers.options import check_option
from nthgrad.integrate._results import Results

_ACCEPTANCE = 0.35  # Between the best rates in one dimension, 0.44, and in many, 0.23.
_BATCHES = 32  # At least so many means stand behind a standard error.
_DRAWS_AT_ONCE = 2**16


@transforms.isolated
def mcquad(
    fcn: Callable[..., Any],
    log_density: Callable[..., Tensor],
    x0: Tensor,
    params: Sequence[Any] = (),
    density_params: Sequence[Any] = (),
    *,
    samples: int = 10_000,
    chains: int = 32,
    burn_in: int = 500,
    step: Tensor | float | None = None,
    transition: Callable[..., Tensor] | None = None,
    generator: torch.Generator | None = None,
    return_error: bool = False,
) -> Any:
    """Estimate the mean of `fcn(x, *params)` under the density exp(`log_density(x)`).

    Differentiable to any order, in every tensor that either function uses. Derivatives are
    estimates from the same samples, and include the density's. They assume that its support
    does not move with those tensors.

    Args:
        fcn: A pure callable of one x, which returns a tensor or a tuple of tensors.
        log_density: Called as `log_density(x, *density_params)`, it returns one real value. The
            density need not be normalised, and is 0 where this is −∞.
        x0: Where every chain starts, of any shape. The result has no derivative in it.
        params: More arguments for `fcn`.
        density_params: More arguments for `log_density` and `transition`.
        samples: How many to keep in all, rounded up to a multiple of the chains.
        chains: How many run side by side.
        burn_in: The steps that each chain takes before its samples count.
        step: The standard deviation of Metropolis's proposals: a number, or a tensor that
            broadcasts to `x0`. By default it is tuned during the burn-in.
        transition: Replaces Metropolis's step: `transition(x, *density_params)` returns the
            chain's next x, and must leave the density invariant.
        generator: The source of Metropolis's random numbers. By default, PyTorch's own.
        return_error: Also return the standard error, which allows for autocorrelation. It has
            no derivatives.

    Returns:
        The mean, in the form of `fcn`'s result, or `(mean, error)`.

    >>> mu = torch.tensor(1.0, requires_grad=True)
    >>> mean = nthgrad.integrate.mcquad(torch.square, lambda x: -((x - mu) ** 2) / 2, 0 * mu)
    >>> round(mean.item()), round(torch.autograd.grad(mean, mu)[0].item())
    (2, 2)
    """
    check_callable("mcquad", "fcn", fcn)
    check_callable("mcquad", "log_density", log_density)
    arguments.check_params("mcquad", params)
    arguments.check_params("mcquad", density_params)
    samples = check_count("mcquad", "samples", samples)
    chains = min(check_count("mcquad", "chains", chains), samples)
    burn_in = check_integer("mcquad", "burn_in", burn_in, 0)
    return_error = as_flag("mcquad", "return_error", return_error)
    _check_sampler(x0, step, transition, generator)
    x0, length = x0.detach(), math.ceil(samples / chains)

    density = RoamingClosure("mcquad", log_density, density_params)
    first = _check_log_density(density.observe(x0))
    function = RoamingClosure("mcquad", fcn, params)
    results = Results("mcquad", "fcn's result", function.observe(x0), first)

    def log_p(x: Tensor) -> Tensor:
        value = density.directly(x)
        return value.reshape(()) if isinstance(value, Tensor) else torch.full_like(first, value)

    with torch.no_grad():
        if transition is None:
            walk = _metropolis(log_p, x0, chains, burn_in, burn_in + length, step, generator)
        else:
            walk = _repeat(lambda x: transition(x, *density_params), x0, chains, burn_in + length)
        x = torch.stack([state for index, state in enumerate(walk) if index >= burn_in], 1)
    if transition is None and chains * (length - 1) >= _BATCHES:  # Enough to rule out chance.
        compute(_require_movement, (x != x[:, :1]).any())
    x = x.flatten(0, 1)
    f = for_each(lambda x: results.pack(function.directly(x)), x)
    logs = for_each(log_p, x)
    weights = (logs - logs.detach()).exp().to(f.dtype)[:, None]
    # Centred, the terms of a derivative do not cancel.
    centre = f.detach().mean(0).nan_to_num(0, 0, 0)
    mean = results.unpack(centre + (weights * (f - centre)).sum(0) / weights.sum())
    if not return_error:
        return mean
    return mean, results.unpack(_standard_error(f.detach().unflatten(0, (chains, length))))


def _check_sampler(x0: Tensor, step: object, transition: object, generator: object) -> None:
    if transition is not None:
        check_callable("mcquad", "transition", transition)
        check_dense("mcquad", "x0", x0)
        if step is not None or generator is not None:
            raise TypeError("mcquad: step and generator belong to Metropolis, not to a transition.")
        return
    arguments.check_tensor("mcquad", "x0", x0)
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(
            f"mcquad: generator must be a torch.Generator, got {type(generator).__name__}."
        )
    if isinstance(step, Tensor):
        lengths = zip(step.shape[::-1], x0.shape[::-1], strict=False)
        if step.ndim > x0.ndim or any(mine not in (1, theirs) for mine, theirs in lengths):
            raise ValueError(
                f"mcquad: step must broadcast to x0's shape, {tuple(x0.shape)}, "
                f"got {tuple(step.shape)}."
            )
    elif step is not None:
        check_option("mcquad", "step", step)


def _check_log_density(value: object) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"mcquad: log_density must return a real tensor, got {kind}.")
    if value.numel() != 1:
        raise ValueError(
            f"mcquad: log_density must return one value, got shape {tuple(value.shape)}."
        )

    def job(values: Values) -> list[Tensor]:
        arguments.check_finite("mcquad", "log_density(x0)", values.tensors[0])
        return []

    compute(job, value)
    return value.detach().reshape(())


def _require_movement(values: Values) -> list[Tensor]:
    if not values.tensors[0].all():
        raise ConvergenceError(
            "mcquad: no chain accepted a proposal. Use a smaller step, or a longer burn_in.",
            failed_status(0, math.inf),
        )
    return []


def _draws(
    x: Tensor, count: int, generator: torch.Generator | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each step's normal draws, and the logarithms of its uniform ones.

    They are drawn below every transform: a Jacobian's columns, or a batch, then share them.
    """
    shape, dtype, device = x.shape, x.dtype, x.device
    block = max(1, _DRAWS_AT_ONCE // max(1, x.numel()))
    for done in range(0, count, block):

        def job(_: Values, steps: int = min(block, count - done)) -> list[Tensor]:
            normal = torch.randn(steps, *shape, dtype=dtype, device=device, generator=generator)
            real = dtype.to_real()
            uniform = torch.rand(steps, shape[0], dtype=real, device=device, generator=generator)
            return [normal, uniform.log()]

        with transforms.outside_legacy_vmap():
            drawn = compute(job, torch.empty(0))
        yield from zip(*drawn, strict=True)


def _metropolis(
    log_p: Callable[[Tensor], Tensor],
    x0: Tensor,
    chains: int,
    burn_in: int,
    count: int,
    step: Tensor | float | None,
    generator: torch.Generator | None,
) -> Iterator[Tensor]:
    x = x0.expand(chains, *x0.shape)
    current = for_each(log_p, x).detach()
    scale = 1.0 if step is None else step.detach().to(x0) if isinstance(step, Tensor) else step
    for index, (normal, threshold) in enumerate(_draws(x, count, generator)):
        proposal = x + scale * normal
        proposed = for_each(log_p, proposal).detach()
        accepted = threshold < proposed - current
        x = torch.where(accepted.reshape(-1, *[1] * x0.ndim), proposal, x)
        current = torch.where(accepted, proposed, current)
        if step is None and index < burn_in:
            rate = accepted.to(threshold.dtype).mean()
            scale = scale * ((rate - _ACCEPTANCE) * 3 / math.sqrt(1 + index)).exp()
        yield x


def _repeat(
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


def _standard_error(f: Tensor) -> Tensor:
    """From the spread of the chains' means. Few chains are first cut into long batches."""
    chains, length, size = f.shape
    cuts = min(math.ceil(_BATCHES / chains), length)
    if chains * cuts == 1:
        return torch.full_like(f[0, 0], math.inf)
    kept = length // cuts * cuts
    means = f[:, length - kept :].reshape(chains * cuts, kept // cuts, size).mean(1)
    return means.std(0) * math.sqrt(kept / length / len(means))
