"""The lowest eigenpairs of A x = λ M x from products alone: block Davidson, and LOBPCG.

Both extend an M-orthonormal basis by preconditioned residuals, and restart from the current
and the previous Ritz vectors. LOBPCG restarts at every step. Vectors are rows here.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.control import Control, Outcome
from nthgrad._solvers.linear import conjugate
from nthgrad._solvers.options import Methods
from nthgrad._solvers.vectors import Product, epsilon, largest, length, probe, quotient

_OPTIONS = ("rtol", "atol", "maxiter", "block_size")
METHODS: Methods = {None: _OPTIONS, "dense": (), "lobpcg": _OPTIONS, "davidson": _OPTIONS}
_GUARDS = 2  # Vectors beyond the wanted ones, which show where a cluster ends.
_EXTRA_MEMBERS = 64  # How far beyond them a cluster is followed.
_FEW_DIGITS = 0.01
_DEFINITE_STEPS = 200


class Pairs(NamedTuple):
    values: Tensor
    errors: Tensor  # The norms of their residuals.
    scale: Tensor  # An estimate of the largest eigenvalue's size.
    is_whole: Tensor  # Whether the last wanted value's cluster is all here.
    outcome: Outcome  # Its solution holds the vectors.


def cluster_labels(values: Tensor, gap: Tensor) -> Tensor:
    """Number the runs of sorted values that lie within `gap` of a neighbour."""
    return (values.diff(prepend=values[..., :1]).abs() > gap).cumsum(-1)


def widest_cluster(scale: Tensor) -> Tensor:
    """Return a gap that rounding does not explain, however it comes about."""
    return scale * float(epsilon(scale) ** (2 / 3))


def cluster_gap(tolerance: float | None, scale: Tensor, errors: Tensor) -> Tensor:
    """Return how close each iterated value must be to the one before to count as repeated."""
    if tolerance is not None:
        return tolerance * scale
    return (16 * epsilon(scale) * scale + errors + errors.roll(1, -1)).minimum(
        widest_cluster(scale)
    )


def cut_cluster(labels: Tensor, count: int, is_whole: Tensor) -> Tensor:
    """Mark the members of the last wanted value's cluster, where some of it was not found."""
    return (labels == labels[..., count - 1 : count]) & ~is_whole.unsqueeze(-1)


def fits(size: int, count: int) -> bool:
    """Whether a basis for `count` pairs is smaller than the whole space."""
    return 3 * (count + _GUARDS) <= size


def require_definite(caller: str, info: Tensor) -> None:
    if info.any():
        raise ValueError(f"{caller}: M must be positive definite, but xᴴ M x ≤ 0 for some x.")


class _Space:
    """An M-orthonormal basis, with its images under A and M."""

    def __init__(self, caller: str, times_A: Product, times_M: Product | None) -> None:
        self._caller, self._times_A, self._times_M = caller, times_A, times_M
        self.parts: list[Tensor] = []  # The basis, then its images. For M = 1 there is no third.

    @property
    def weighted(self) -> Tensor:
        return self.parts[0 if self._times_M is None else 2]

    def extend(self, rows: Tensor) -> None:
        for is_last in (False, True):
            if self.parts:
                rows = rows - rows @ self.weighted.mH @ self.parts[0]
            if not is_last:  # Householder's method gives new directions even for dependent rows.
                rows = torch.linalg.qr(rows.mT).Q.mT
        weighted = rows if self._times_M is None else self._times_M(rows)
        factor, info = torch.linalg.cholesky_ex(rows @ weighted.mH)
        if info.any() and self._times_M is not None:
            require_definite(self._caller, info)
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        rows = inverse @ rows
        new = [rows, self._times_A(rows)]
        if self._times_M is not None:
            new.append(inverse @ weighted)
        if self.parts:
            new = [torch.cat(pair, -2) for pair in zip(self.parts, new, strict=True)]
        self.parts = new

    def reset(self, rows: Tensor) -> None:
        """Start again from `rows`, which sheds the rounding that the images have gathered."""
        self.parts = []
        self.extend(rows)


def _is_drowned(
    times_A: Product, x: Tensor, values: Tensor, errors: Tensor, scale: Tensor
) -> Tensor:
    """Mark problems with a value that has no digits yet, although its vector could give them.

    Beside a wall of 1e16 in a potential, a residual of 10 is small for the operator, but not for a
    level near 1. A value of zero has no digits either, so it must be told from such a level.
    """
    is_drowned = errors > _FEW_DIGITS * values.abs()
    if is_drowned.any():
        image = times_A(x)
        value, errors = (x.conj() * image).sum(-1).abs() / scale, errors / scale
        rounding = length(times_A(0.7 * x) / 0.7 - image).squeeze(-1) / scale
        # A zero's own error is its residual squared over the gap to the next value.
        is_drowned &= value > errors * errors / epsilon(x) ** 0.5
        is_drowned &= value.minimum(errors) * _FEW_DIGITS > 10 * rounding
    return is_drowned.any(-1, keepdim=True)


def lowest(
    times_A: Product,
    times_M: Product | None,
    precondition: Product,
    like: Tensor,
    count: int,
    cluster_tol: float | None,
    control: Control,
) -> Pairs:
    """Find `count` pairs, and the rest of the last one's cluster. `like` is `(*batch, 1, size)`."""
    *batch, _, size = like.shape
    widest = min(size // 3, count + _EXTRA_MEMBERS + control.get("block_size", 0))
    width = min(widest, max(count + 1, control.get("block_size", count + _GUARDS)))
    depth = 8 if control.method == "davidson" else 3
    # An eigenvector's error is the residual over a gap, which is far below the operator's size.
    default = epsilon(like) * (100 if epsilon(like) < 1e-10 else 10)
    rtol, limit = control.get("rtol", default), control.get("maxiter", max(2000, 5 * size))

    def fresh(rows: int, seed: int) -> Tensor:
        return probe((rows, size), like, seed).expand(*batch, rows, size)

    if times_M is not None:  # The basis may never meet a direction in which M is not definite.
        _, falling = conjugate.descend(times_M, fresh(1, 1), 1e-3 / size**0.5, _DEFINITE_STEPS)
        require_definite(control.caller, falling)
    space = _Space(control.caller, times_A, times_M)
    space.reset(fresh(width, 0))
    scale = like.real.new_zeros(*batch, 1)
    previous, is_exact, iteration = None, True, 0
    record, idle = torch.inf, 0
    while True:
        projected = space.parts[0].conj() @ space.parts[1].mT
        if not projected.isfinite().all():
            raise ValueError(f"{control.caller}: the operator's product has a NaN or an infinity.")
        ritz, mix = torch.linalg.eigh(projected)
        scale = scale.maximum(largest(ritz))
        values, kept = ritz[..., :width], mix[..., :width]
        if mix.shape[-1] + width > min(depth * width, size) and previous is not None:
            # What the previous vectors add, found in coordinates, where nothing cancels.
            others = mix[..., width:]
            overlap = others[..., : previous.shape[-2], :].mH @ previous
            restart = torch.cat([kept, others @ torch.linalg.qr(overlap).Q], -1).mT
            space.parts = [restart @ part for part in space.parts]
            x, image, *weighted = (part[..., :width, :] for part in space.parts)
            kept = torch.eye(width, dtype=like.dtype, device=like.device)
        else:
            x, image, *weighted = (kept.mT @ part for part in space.parts)
        previous, Mx = kept, weighted[0] if weighted else x
        residual = torch.addcmul(image, values.unsqueeze(-1), Mx, value=-1)
        errors = (length(residual) / length(Mx) if weighted else length(residual)).squeeze(-1)

        labels = cluster_labels(values, cluster_gap(cluster_tol, scale, errors))
        needed = int((labels <= labels[..., count - 1 : count]).sum(-1).max())
        worst = errors[..., :needed].amax(-1, keepdim=True)
        control.report(iteration, worst)
        relative = quotient(worst, scale).max().item()
        record, idle = (relative, 0) if relative < 0.9 * record else (record, idle + 1)
        is_stuck = idle >= 40 and "rtol" not in control.options
        bound = ((30 if is_stuck else 1) * rtol * scale).clamp(min=control.get("atol", 0.0))
        converged = worst <= bound
        if control.options.keys().isdisjoint(("rtol", "atol")) and converged.all():
            wanted = x[..., :count, :], values[..., :count], errors[..., :count]
            converged = ~_is_drowned(times_A, *wanted, scale)
            limit = iteration if is_stuck and not converged.all() else limit
        if (is_done := bool(converged.all())) and needed < width:
            # The next value must be known well enough to be sure that it is no member.
            gap = values[..., needed : needed + 1] - values[..., count - 1 : count]
            is_done = bool((errors[..., needed : needed + 1] <= (0.05 * gap).maximum(bound)).all())
        if is_done and needed == width < widest:
            extra = min(width, widest - width)
            space.reset(torch.cat([x, fresh(extra, width)], -2))
            width, previous, record = width + extra, None, torch.inf
        elif iteration >= limit or (is_done and is_exact):
            is_whole = labels[..., -1] > labels[..., count - 1]
            outcome = Outcome(x[..., :needed, :], converged[..., 0], iteration, worst[..., 0])
            return Pairs(values[..., :needed], errors[..., :needed], scale, is_whole, outcome)
        elif is_done or (iteration % 100 == 99 and idle >= 10 and not is_exact):
            space.reset(x)
            previous, is_exact = None, True
        else:
            # A residual of exactly zero would bring back a vector that the basis already has.
            direction = precondition(residual)
            if not errors.all():
                direction = torch.where(
                    errors.unsqueeze(-1) == 0, fresh(width, iteration + 1), direction
                )
            space.extend(direction)
            is_exact, iteration = False, iteration + 1
