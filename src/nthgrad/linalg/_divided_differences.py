"""Divided differences f[λ_a, …, λ_z] of every order, accurate however close the λ are.

The usual recursion divides by λ_z − λ_a, and a bound on its rounding is carried along. Where
that bound is poor, the Hermite–Genocchi formula takes over: the difference of order k is the
mean of f⁽ᵏ⁾ / k! under a B-spline on the points, and f⁽ᵏ⁾ is interpolated between them.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import pullback
from nthgrad._solvers.vectors import epsilon, largest, or_one

Function = Callable[[Tensor], Tensor]


def tables(f: Function, points: Tensor, order: int) -> Iterator[Tensor]:
    """Yield the differences of orders 0 to `order`. That of order k has k + 1 axes of points.

    `points` rise along their last axis, and are constants. This works under `vmap`.
    """
    size, device = points.shape[-1], points.device
    differences = f(points)
    yield differences
    eps = epsilon(points)
    errors = (eps * largest(differences.detach())).expand(differences.shape)
    steps = torch.arange(size, device=device)
    # A difference is symmetric, so only rising tuples are worked out. `places` finds them.
    tuples, places = steps.unsqueeze(-1), steps
    for k in range(1, order + 1):
        head, last = (tuples[:, -1:] <= steps).nonzero().unbind(-1)
        tuples = torch.cat([tuples[head], last.unsqueeze(-1)], -1)
        tail = places[tuples[:, 1:].unbind(-1)]
        widths = points[..., last] - points[..., tuples[:, 0]]
        divisors = or_one(widths)
        differences = (differences[..., tail] - differences[..., head]) / divisors
        errors = torch.where(
            widths == 0, math.inf, (errors[..., tail] + errors[..., head]) / divisors
        )

        is_poor = ~(errors <= 30 * eps * differences.detach().abs())
        poor = transforms.in_any_batch(is_poor.reshape(-1, len(tuples)).any(0)).nonzero()[:, 0]
        rough, bounds = differences[..., poor], errors[..., poor]
        smooth, estimates = _by_interpolation(f, points[..., tuples[poor]])
        # A kink between the nodes shows only as disagreement. That must be wide, since f's own
        # rounding may be far above the bound, as that of exp(1000 x) is.
        agrees = (smooth - rough).detach().abs() * eps ** (1 / 3) <= bounds
        is_better = ((estimates < bounds) & agrees) | (bounds == math.inf)
        differences = differences.index_copy(-1, poor, torch.where(is_better, smooth, rough))
        errors = errors.index_copy(-1, poor, torch.where(is_better, estimates, bounds))

        places = torch.empty((size,) * (k + 1), dtype=torch.int64, device=device)
        for permuted in itertools.permutations(tuples.unbind(-1)):
            places[permuted] = torch.arange(len(tuples), device=device)
        yield differences[..., places]


def _derivative(f: Function, order: int, x: Tensor) -> Tensor:
    """Differentiate a real function that acts on each element."""
    if order == 0:
        return f(x)
    value, pull = pullback(lambda z: _derivative(f, order - 1, z), x)
    return pull(torch.ones_like(value))[0]


def _by_interpolation(f: Function, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the difference on each rising row of `points`, and an estimate of its error."""
    order, count = points.shape[-1] - 1, 10 if points.dtype == torch.float64 else 6
    low, high = points[..., :1], points[..., -1:]
    centre, radius = (low + high) / 2, (high - low) / 2
    angles = (torch.arange(count, dtype=points.dtype, device=points.device) + 0.5) * math.pi / count
    nodes = (centre + radius * angles.cos()).flatten(-2)
    if f(nodes[..., :1]).is_complex():
        real = _derivative(lambda x: f(x).real, order, nodes)
        samples = torch.complex(real, _derivative(lambda x: f(x).imag, order, nodes))
    else:
        samples = _derivative(f, order, nodes)
    samples = samples.unflatten(-1, (-1, count)) / math.factorial(order)

    # The spline's j-th moment is h_j(u) / C(j + k, k), with h_j the sum of all monomials.
    # u counts from an end, since the centre of two neighbouring numbers rounds to one of them.
    sums = [torch.ones_like(low)] + [torch.zeros_like(low)] * (count - 1)
    for u in ((points - low) / or_one(radius) - 1).split(1, -1):
        for j in range(1, count):
            sums[j] = sums[j] + u * sums[j - 1]
    moments = torch.cat([h / math.comb(j + order, order) for j, h in enumerate(sums)], -1)
    weights = moments @ torch.linalg.inv(torch.linalg.vander(angles.cos()))
    mean = samples.mean(-1, keepdim=True)
    result = mean.squeeze(-1) + (weights * (samples - mean)).sum(-1)

    varying = (samples - mean).detach()
    tail = sum(
        (varying * (degree * angles).cos()).mean(-1).abs() for degree in (count - 1, count - 2)
    )
    return result, 0.01 * tail + epsilon(points) * samples.detach().abs().amax(-1)
