"""`mcquad`: an expectation over Markov chains.

Samples x from p(·, θ₀) give the expectation at any θ as Σ w f / Σ w, with w = p(x, θ) / p(x, θ₀).
Every w is 1, but its derivatives are the density's, at every order and with no normalisation.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import as_flag, check_callable, check_count, check_dense, check_integer
from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import for_each
from nthgrad._implicit.roaming import RoamingClosure
from nthgrad._implicit.values import examine
from nthgrad._solvers import arguments
from nthgrad._solvers.options import check_option
from nthgrad.integrate._markov.chains import (
    metropolis,
    repeat,
    require_mixed,
    require_resolved,
    where_defined,
)
from nthgrad.integrate._markov.poles import require_no_pole
from nthgrad.integrate._markov.switches import refusal
from nthgrad.integrate._markov.tails import require_reached
from nthgrad.integrate._results import Results

_BATCHES = 32  # At least so many means stand behind a standard error.
_BEYOND = 3  # The edge of a support lies beyond the samples: lines go so many times as far.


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
    estimates from the same samples, and include the density's. One that would need the movement
    of a jump, a kink or the density's support raises. So do chains that have not mixed, or that
    do not reach the tails in which much of the mean lies, and a pole that makes it infinite.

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
            broadcasts to `x0`. By default each coordinate's is tuned during the burn-in.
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

    def packed(x: Tensor) -> Tensor:
        return results.pack(function.directly(x))

    with torch.no_grad():
        if transition is None:
            walk = metropolis(log_p, x0, chains, burn_in, burn_in + length, step, generator)
        else:
            walk = repeat(lambda x: transition(x, *density_params), x0, chains, burn_in + length)
        x = torch.stack([state for index, state in enumerate(walk) if index >= burn_in], 1)
    examine(functools.partial(require_mixed, transition is None), x)
    x = x.flatten(0, 1)
    f, logs = for_each(packed, x), for_each(log_p, x)
    examine(require_resolved, logs)
    if transition is None:  # A caller's own steps may keep to a lattice or a surface.
        with torch.no_grad():
            values_at = functools.partial(where_defined, packed, f[0])
            logs_at = functools.partial(where_defined, log_p, first)
            require_reached(values_at, logs_at, x.detach(), f.detach())
            require_no_pole(values_at, logs_at, x.detach(), f.detach())
    weights = (logs - logs.detach()).exp().to(f.dtype)[:, None]
    # Centred, the terms of a derivative do not cancel.
    centre = f.detach().mean(0).nan_to_num(0, 0, 0)

    def value(_typical: Tensor, x: Tensor, *tensors: Tensor) -> Tensor:
        return results.pack(function.evaluate([x], tensors))

    def relative_density(typical: Tensor, x: Tensor, *tensors: Tensor) -> Tensor:
        log = density.evaluate([x], tensors)
        log = log.reshape(1) if isinstance(log, Tensor) else x.real.new_full((1,), log)
        p: Tensor = (log - typical).exp()
        return p

    zero = refusal("fcn", function, value, x, f.detach(), 1)
    zero = zero + refusal(
        "log_density", density, relative_density, x, logs.detach()[:, None], _BEYOND
    )

    def odds(one: Tensor, *tensors: Tensor) -> Tensor:  # A normalising constant may well leak.
        other = transforms.first_entry(x[0])
        logs = (density.evaluate([point], tensors) for point in (one, other))
        return torch.as_tensor(operator.sub(*logs))

    zero = zero + function.leak_guard(x[-1]) + density.leak_guard(x[-1], through=odds)
    mean = results.unpack(centre + (weights * (f - centre)).sum(0) / weights.sum() + zero)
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

    examine(lambda v: arguments.check_finite("mcquad", "log_density(x0)", v.tensors[0]), value)
    return value.detach().reshape(())


def _standard_error(f: Tensor) -> Tensor:
    """From the spread of the chains' means. Few chains are first cut into long batches."""
    chains, length, size = f.shape
    cuts = min(math.ceil(_BATCHES / chains), length)
    if chains * cuts == 1:
        return torch.full_like(f[0, 0], math.inf)
    kept = length // cuts * cuts
    means = f[:, length - kept :].reshape(chains * cuts, kept // cuts, size).mean(1)
    return means.std(0) * math.sqrt(kept / length / len(means))
