"""Conjugate gradients, BiCGSTAB and restarted GMRES, on stacks of separate real or complex rows.

Each method is a cycle that improves a solution from its residual. Between cycles the residual
is recomputed, so a recurrence that has drifted cannot claim convergence.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nthgrad._solvers.control import Control, Outcome
from nthgrad._solvers.linear import conjugate
from nthgrad._solvers.options import Methods
from nthgrad._solvers.vectors import (
    FAST_RATE,
    Product,
    dot,
    epsilon,
    largest,
    norm,
    or_one,
    probe,
    quotient,
    steps_to_skip,
)

# Adds to x in place, and yields its estimate of the residual's norm after each iteration.
Cycle = Iterator[Tensor]

_OPTIONS = ("rtol", "atol", "maxiter")
METHODS: Methods = {
    None: (*_OPTIONS, "restart"),
    "dense": (),
    "cg": _OPTIONS,
    "bicgstab": _OPTIONS,
    "gmres": (*_OPTIONS, "restart"),
}
_RESTART = 40
_BASIS_ENTRIES = 2**25  # A stalling GMRES may grow its basis up to this.


def default_budget(size: int) -> int:
    return max(1000, 10 * size)


def solve(
    product: Product,
    b: Tensor,
    control: Control,
    *,
    hermitian: bool = False,
    contraction: Product | None = None,
    precondition: Product | None = None,
    rtol: float | None = None,
    gives_up: Callable[[], bool] = lambda: False,
) -> tuple[Outcome, Tensor]:
    """Solve product(x) = b, and also return the residual.

    By default GMRES takes over when another method gets nowhere.

    Args:
        contraction: G, for a product 1 − G that plain iteration may well solve.
        rtol: Replaces the default tolerance.
        gives_up: Is asked whenever progress is slow.
    """
    precondition = precondition or (lambda x: x)
    size = b.shape[-1]
    scale = largest(b)
    scale = or_one(scale)
    b = b / scale  # Squares of tiny cotangents would underflow.
    length = norm(b)
    target = (control.get("rtol", rtol or control.default_tolerance(b)) * length).maximum(
        control.get("atol", 0.0) / scale
    )
    budget = control.get("maxiter", default_budget(size))
    method = control.method or ("cg" if hermitian else "neumann" if contraction else "gmres")
    restart = min(size, control.get("restart", _RESTART))
    longest = restart if control.get("restart") else min(size, _BASIS_ENTRIES // max(b.numel(), 1))

    x, r, residual = torch.zeros_like(b), b, length
    iterations, stalls = 0, 0
    converged = residual <= target
    while iterations < budget and not converged.all():
        step, goal = torch.zeros_like(b), target.masked_fill(converged, math.inf)
        if method == "gmres":
            cycle = _gmres(product, precondition, r, step, goal, min(restart, budget - iterations))
        else:
            method_cycle = _CYCLES[method]
            count = min(budget - iterations, max(100, 4 * size))
            operator = contraction if contraction and method == "neumann" else product
            rest = r.clone()
            cycle = method_cycle(operator, precondition, rest, step, goal, count)
        for estimate in cycle:
            iterations += 1
            if control.get("progress"):
                control.report(iterations, estimate * scale)
        if method == "neumann" and (estimate <= target).all():  # This recurrence cannot drift.
            x, r, residual, converged = step, rest, estimate, estimate <= target
            break
        trial = b - product(x + step)
        if not (trial_residual := norm(trial)).isfinite().all() and not product(b).isfinite().all():
            residual = torch.where(trial_residual.isfinite(), residual, trial_residual)
            break
        better = trial_residual < residual
        slow = ~(trial_residual < 0.5 * residual)
        stuck = ~(trial_residual < 0.999 * residual)
        x, r = torch.where(better, x + step, x), torch.where(better, trial, r)
        residual = torch.where(better, trial_residual, residual)
        converged |= residual <= target
        if method == "neumann":
            method = "gmres"
            continue
        if not (slow & ~converged).any():
            continue
        if "rtol" not in control.options:
            converged |= slow & _is_rounding(product, x, residual, length)
        if not converged.all() and gives_up():
            break
        if method != "gmres" and control.method is None:
            method = "gmres"
        elif method == "gmres" and restart < longest:
            restart = min(2 * restart, longest)
        elif (stuck | converged).all() and (stalls := stalls + 1) == 2:
            break
    return Outcome(x * scale, converged[..., 0], iterations, (residual * scale)[..., 0]), r * scale


def _is_rounding(product: Product, x: Tensor, residual: Tensor, length: Tensor) -> Tensor:
    """Whether the residual is all that rounding x leaves, and still far below b."""
    noise = epsilon(x) * norm(product(x * probe(x.shape[-1:], x)))
    return residual <= torch.minimum(30 * noise, epsilon(x) ** 0.25 * length)


def _neumann(G: Product, _: Product, r: Tensor, x: Tensor, goal: Tensor, count: int) -> Cycle:
    """Sum the series for (1 − G)⁻¹ while its terms shrink fast. Leaves the residual in r."""
    estimate = norm(r)
    excess, term, skipped, steps = (estimate / goal).max().item(), r, 0, 0
    for remaining in reversed(range(count)):
        x += term
        term, steps = G(term), steps + 1
        if steps <= skipped and remaining:
            yield estimate
            continue
        estimate = norm(term)
        previous, excess = excess, (estimate / goal).max().item()
        rate = (excess / previous) ** (1 / steps)
        if is_last := excess > 1 >= excess * rate and rate < FAST_RATE:
            x += term  # This step is free, and leaves `rate` of the residual.
            term, estimate = rate * term, rate * estimate
        yield estimate
        if is_last or not (excess > 1 and rate < FAST_RATE):
            break
        skipped, steps = steps_to_skip(excess, rate), 0
    r.copy_(term)


def _bicgstab(
    product: Product, precondition: Product, r: Tensor, x: Tensor, goal: Tensor, count: int
) -> Cycle:
    # With r itself as the shadow, a skew or permutation matrix breaks down at once.
    shadow = r + norm(r) * probe(r.shape[-1:], r) / math.sqrt(r.shape[-1])
    direction, rho = r, dot(shadow, r)
    active = norm(r) > goal
    for _ in range(count):
        search = precondition(direction)
        image = product(search)
        alpha = quotient(rho, dot(shadow, image)) * active
        s = r - alpha * image
        smoothing = precondition(s)
        t = product(smoothing)
        # Minimising the residual gives ω ≈ 0 when t ⊥ s, and the next step divides by ω.
        overlap, sizes = dot(t, s), norm(t) * norm(s)
        overlap = torch.where(overlap.abs() < 0.1 * sizes, 0.1 * sizes, overlap)
        omega = quotient(overlap, dot(t, t)) * active
        x.addcmul_(alpha, search).addcmul_(omega, smoothing)
        r = s - omega * t
        yield (estimate := norm(r))
        active = (estimate > goal) & (alpha != 0)
        if not active.any():
            return
        previous, rho = rho, dot(shadow, r)
        direction = r + quotient(rho, previous) * quotient(alpha, omega) * (
            direction - omega * image
        )


def _gmres(
    product: Product, precondition: Product, r: Tensor, x: Tensor, goal: Tensor, count: int
) -> Cycle:
    """Preconditioned on the right, so that the residual it minimises is the true one."""
    stack, length = r.shape[:-1], norm(r)
    basis = r.new_empty(*stack, count + 1, r.shape[-1])
    hessenberg = r.new_zeros(*stack, count + 1, count)
    # With z H = 0 and z₀ = 1, the least residual is ‖r‖ / ‖z‖.
    z = r.new_zeros(*stack, count + 1)
    z[..., 0] = 1
    active = length > goal
    basis[..., 0, :] = r * quotient(active, length)
    for used in range(1, count + 1):
        known = basis[..., :used, :]
        w = product(precondition(basis[..., used - 1, :])).unsqueeze(-2)
        column = w @ known.mH
        w = w - column @ known
        correction = w @ known.mH
        w = (w - correction @ known).squeeze(-2)
        column, rest = (column + correction).squeeze(-2), norm(w)
        # A row that has finished, or whose image vanishes, gets a column that solves to zero.
        active = active & (norm(column) + rest > 0)
        below = torch.where(active, rest, 1)
        hessenberg[..., :used, used - 1] = column
        hessenberg[..., used, used - 1 : used] = below
        z[..., used : used + 1] = -(z[..., :used] * column).sum(-1, keepdim=True) / below
        yield (estimate := quotient(length, norm(z)))
        active = active & (estimate > goal) & (rest > epsilon(r) * norm(column))
        if not active.any():
            break
        torch.mul(w, quotient(active, rest), out=basis[..., used, :])
    q, triangle = torch.linalg.qr(hessenberg[..., : used + 1, :used])
    weights = torch.linalg.solve_triangular(triangle, q[..., :1, :].mH, upper=True)
    x += precondition((weights.mT @ basis[..., :used, :]).squeeze(-2) * length)


_CYCLES: dict[str, Callable[..., Cycle]] = {
    "cg": conjugate.iterate,
    "bicgstab": _bicgstab,
    "neumann": _neumann,
}
