"""Which neighbouring eigenvalues or singular values count as one repeated value.

By default they do only if rounding cannot tell them apart. In diag(1, 2, 1e8), single precision
knows 1 and 2 exactly. In a full matrix with those eigenvalues, it knows neither.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._solvers.linear.eigen import cluster_labels, widest_cluster
from nthgrad._solvers.vectors import epsilon, largest

_ROUNDINGS = 8  # Of each element, as a few products of matrices leave.


def dense_labels(
    values: Tensor, tolerance: float | None, uncertainty: Callable[[], Tensor]
) -> Tensor:
    """Number the clusters of sorted values. `uncertainty` is asked only if some are close."""
    if tolerance is not None:
        return cluster_labels(values, tolerance * largest(values))
    widest = widest_cluster(largest(values))
    if not (values.diff().abs() <= widest).any():
        return cluster_labels(values, widest)
    errors = uncertainty()
    return cluster_labels(values, (errors + errors.roll(1, -1)).minimum(widest))


def dense_uncertainty(
    A: Tensor, M: Tensor | None, left: Tensor, values: Tensor, right: Tensor
) -> Tensor:
    """Return how far each value of A `right` = M `left` diag(`values`) may be off.

    That is what rounding A's elements can do to it, and what the decomposition visibly did.
    """
    values = values.unsqueeze(-2)
    terms = A.abs() @ right.abs()
    if M is not None:
        terms = terms + M.abs() @ right.abs() * values.abs()
    sensitivity, top = (left.abs() * terms).sum(-2), largest(values[..., 0, :])
    if M is None:
        # Noise in place of zeros couples the small values to the large, whose error they share.
        off_diagonal = (terms - left.abs() * values.abs()).abs().amax(-2)
        sensitivity = sensitivity.maximum((100 / epsilon(A) * off_diagonal).minimum(top / 4))
        sensitivity = sensitivity.minimum(top)
    residual = A @ right - (left if M is None else M @ left) * values
    near = [(left.roll(shift, -1).conj() * residual).sum(-2).abs() for shift in (-1, 0, 1)]
    return _ROUNDINGS * epsilon(A) * sensitivity + torch.stack(near).sum(0)
