"""Gaussian rules, and adaptive Gauss–Kronrod quadrature on plain tensors."""

import functools
import math

import numpy as np
import torch
from numpy.polynomial import legendre
from numpy.typing import NDArray
from torch import Tensor

from nthgrad._solvers.control import Outcome
from nthgrad.integrate._features.found import NONE
from nthgrad.integrate._quadrature.integrand import Accuracy, Integrand, decades, outcome
from nthgrad.integrate._quadrature.ladders import closing_in, halves, hidden_bulks
from nthgrad.integrate._quadrature.peaks import cut_around, narrow_features, overlooked
from nthgrad.integrate._quadrature.scan import between, overlaid, scan
from nthgrad.integrate._quadrature.suspects import MARGIN

Array = NDArray[np.float64]

_GAUSS_POINTS = 10
_MANY_PARTS = 8  # These have enough nodes between them with two pieces each.
_SECOND_OPINION = 50  # The bisections that coarse pieces get, to find what the scan has.


@functools.lru_cache(maxsize=32)
def gauss_legendre(n: int) -> tuple[Array, Array]:
    """Return nodes and weights on [−1, 1], by Newton's method on the three-term recurrence."""
    x = -np.cos(np.pi * (np.arange(n) + 0.75) / (n + 0.5))
    for _ in range(6):
        lower, value = np.ones(n), x
        for k in range(2, n + 1):
            lower, value = value, ((2 * k - 1) * x * value - (k - 1) * lower) / k
        slope = n * (lower - x * value) / ((1 - x) * (1 + x))
        x = x - value / slope
    return x, 2 / ((1 - x) * (1 + x) * slope**2)


@functools.cache
def _kronrod() -> tuple[Array, Array]:
    """Return 2n + 1 nodes, with the Kronrod weights and the Gauss weights as two rows."""
    n = _GAUSS_POINTS
    gauss_nodes, gauss_weights = gauss_legendre(n)
    # The new nodes are the roots of the polynomial that is orthogonal to Pₙ·Pₖ for all k ≤ n.
    x, w = gauss_legendre(2 * n)
    basis = legendre.legvander(x, n + 1)
    products = (basis[:, : n + 1].T * w * basis[:, n]) @ basis
    series = np.append(np.linalg.solve(products[:, :-1], -products[:, -1]), 1)
    roots = np.real(legendre.legroots(series))
    roots -= legendre.legval(roots, series) / legendre.legval(roots, legendre.legder(series))
    nodes, weights = np.sort(np.concatenate([gauss_nodes, roots])), np.zeros((2, 2 * n + 1))
    weights[0] = np.linalg.solve(legendre.legvander(nodes, 2 * n).T, 2 * np.eye(2 * n + 1)[0])
    weights[1, 1::2] = gauss_weights
    return nodes, weights


@functools.cache
def _to_ends() -> Array:
    """Return the weights that take values at the nodes to their polynomial's at −1 and 1."""
    degree = 2 * _GAUSS_POINTS
    at_nodes, at_ends = (legendre.legvander(x, degree) for x in (_kronrod()[0], [-1, 1]))
    return np.linalg.solve(at_nodes.T, at_ends.T).T.astype(float)


def _estimate(integrand: Integrand, pieces: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Integrate over pieces, given as rows of side, distance of the centre, and half width.

    Returns the integral, its error, ∫|f| and what the rounding of x does to it, as
    `(pieces, 4, batch, size)`, and whether a piece is too narrow to mean anything.
    """
    nodes, weights = (pieces.new_tensor(array) for array in _kronrod())
    side, centre, half = pieces.unsqueeze(-1).unbind(1)
    # A jump between the outermost node and the piece's end shows only in a look at that end.
    gap = half * (1 + nodes[0])
    inset = (MARGIN * torch.finfo(pieces.dtype).eps * (centre + half)).minimum(gap)
    is_inner = centre > half  # The range's own end is never looked at.
    start = torch.where(is_inner, centre - half + inset, centre)
    distance = torch.cat([centre + half * nodes, start, centre + half - inset], 1)
    sides = side.long().expand_as(distance).flatten()
    located = integrand.domain.locate(sides, distance.view(-1, 1))
    everywhere = integrand.on_unit_interval(located).reshape(*distance.shape, -1)
    f, at_ends = everywhere.split(len(nodes), 1)
    x, slope = (t.reshape(*distance.shape, -1)[:, : len(nodes)] for t in located[:2])
    shift = (epsilon * x / slope)[:, _GAUSS_POINTS].abs().nan_to_num(0, 0)  # From x's rounding.
    shift = shift.repeat_interleave(integrand.size, -1)

    kronrod, gauss = (weights @ f).unbind(1)
    magnitude, spread = weights[0] @ f.abs(), weights[0] @ (f - kronrod[:, None] / 2).abs()
    # QUADPACK's estimate: above the rules' difference on a rough piece, below it on a smooth one.
    roughness = 200 * (kronrod - gauss).abs()
    share = (roughness / spread).nan_to_num(0).clamp_max(1) ** 1.5
    misses = (at_ends - pieces.new_tensor(_to_ends()) @ f).abs().nan_to_num(0, 0)
    missed = (misses[:, 0] * is_inner + misses[:, 1] - roughness).clamp_min(0)
    error = half * torch.maximum(spread * share, epsilon * magnitude)
    error = error.maximum(missed * (gap - MARGIN * shift).clamp_min(0))
    jitter = f.diff(dim=1).abs().sum(1) * shift
    sums = torch.stack([kronrod * half, error, magnitude * half, jitter], 1)
    first, middle = x[:, 0], x[:, _GAUSS_POINTS]
    # An overflow inside x / (1 + x²) ends its tail with a jump, and so gives it a finite integral.
    is_far = (middle.abs() > 10.0 ** decades(x)) & integrand.domain.is_unbounded
    is_cliff = is_far & ((first - middle).abs() < epsilon ** (1 / 3) * middle.abs())
    is_lost = (first == middle).all(-1) | is_cliff.any(-1)
    return sums.unflatten(-1, (-1, integrand.size)), is_lost


def _estimates(integrand: Integrand, epsilon: float, pieces: Tensor) -> tuple[Tensor, Tensor]:
    groups = pieces.split(max(1, integrand.points_at_once // (2 * _GAUSS_POINTS + 1)))
    sums, merged = zip(*(_estimate(integrand, g, epsilon) for g in groups), strict=True)
    return torch.cat(sums), torch.cat(merged)


def gauss_kronrod(integrand: Integrand, accuracy: Accuracy, maxiter: int = 10_000) -> Outcome:
    """Start from the integrand's pieces, or else from a scan."""

    def estimate(pieces: Tensor) -> Tensor:
        return _estimates(integrand, accuracy.epsilon, pieces)[0]

    if (pieces := integrand.pieces) is not None:
        if integrand.may_have_new_peaks:
            pieces = overlaid(pieces, scan(integrand, accuracy, estimate)[0])
        is_searched = integrand.is_cheap and accuracy.is_fine
        if is_searched and (bulks := hidden_bulks(integrand, accuracy.resolution)):
            pieces = closing_in(integrand.domain, pieces, *bulks)  # The value may have had none.
        return _refine(integrand, accuracy, pieces, estimate(pieces), maxiter)
    pieces, sums = scan(integrand, accuracy, estimate)
    if accuracy.is_fine and (bulks := hidden_bulks(integrand, accuracy.resolution)):
        sums = estimate(pieces := closing_in(integrand.domain, pieces, *bulks))
    result = _refine(integrand, accuracy, pieces, sums, maxiter)
    features = narrow_features(integrand) if accuracy.is_fine else NONE
    assert integrand.pieces is not None
    if (pieces := cut_around(integrand.pieces, features)) is not integrand.pieces:
        sums = estimate(pieces)
        result = _refine(integrand, accuracy, pieces, sums, maxiter - result.iterations)
    if features.is_sample.any():
        error = overlooked(integrand, integrand.pieces, features)
        magnitude = sums[:, 2].sum(0).nan_to_num(0, 0)
        allowed = accuracy.allowed(result.solution, magnitude, integrand, error)
        if (error > allowed).any():
            return outcome(result.solution, error.expand_as(allowed), allowed, result.iterations)
    if not integrand.is_cheap and result.converged.all():
        # A derivative starts from the last pieces, so fewer are better if they do as well.
        fine, domain = integrand.pieces, integrand.domain
        cuts = [0, 0.25, 0.5] if domain.parts < _MANY_PARTS else [0, 0.5]
        pieces = torch.cat([between(domain.ends, side, cuts) for side in range(2 * domain.parts)])
        pieces = cut_around(pieces, features)
        other = _refine(integrand, accuracy, pieces, estimate(pieces), _SECOND_OPINION)
        gap, magnitude = (
            (other.solution - result.solution).abs(),
            sums[:, 2].sum(0).nan_to_num(0, 0),
        )
        allowed = accuracy.allowed(result.solution, magnitude, integrand, gap)
        if not (other.converged.all() and (gap <= 2 * allowed).all()):
            integrand.pieces = fine
    return result


def _refine(
    integrand: Integrand, accuracy: Accuracy, pieces: Tensor, sums: Tensor, maxiter: int
) -> Outcome:
    """Bisect, at each round, every piece with more than its share of some element's tolerance."""
    bisections = rounds_not_finite = 0
    while True:
        integrand.pieces = pieces
        value, error, magnitude, jitter = sums.sum(0)
        allowed = accuracy.allowed(value, magnitude, integrand, error)
        if accuracy.allows_noise:  # No more than a narrow peak has: a pole would excuse itself.
            allowed = allowed.fmax(
                jitter.minimum(magnitude * accuracy.epsilon / accuracy.resolution)
            )
        result = outcome(value, error, allowed, bisections)
        # A node on a removable singularity is gone after a bisection. Other NaNs stay.
        is_finite = sums.isfinite().flatten(1).all(1)
        rounds_not_finite = 0 if is_finite.all() else rounds_not_finite + 1
        if result.converged.all() or bisections >= maxiter or rounds_not_finite > 2:
            return result
        shares = torch.where(error > allowed, sums[:, 1] / allowed, 0).flatten(1).amax(1)
        shares = torch.where(is_finite, shares, math.inf)
        count = min(max(1, int((shares > 1 / len(pieces)).sum())), maxiter - bisections)
        chosen, others = shares.argsort(descending=True).tensor_split([count])
        refined, merged = _estimates(integrand, accuracy.epsilon, new := halves(pieces[chosen]))
        if merged.any():
            return result
        pieces, sums = torch.cat([pieces[others], new]), torch.cat([sums[others], refined])
        bisections += count
