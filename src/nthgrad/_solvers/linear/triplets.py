"""Singular triplets to the rounding of A, from eigenvectors of AᴴA. Vectors are columns here.

AᴴA has only the rounding of the largest σ², which hides any σ below √ε of the largest. Products
with A and Aᴴ in turn do not lose those.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.linear import conjugate, krylov
from nthgrad._solvers.vectors import Product, epsilon, length, or_one, probe, quotient

_POWER_STEPS, _INVERSE_STEPS = 300, 3


class Triplets(NamedTuple):
    """With falling values."""

    U: Tensor
    sigma: Tensor
    V: Tensor


class Tall(NamedTuple):
    """A map with at least as many rows as columns."""

    times: Product
    back: Product  # Its adjoint.

    def on_span(self, basis: Tensor) -> Triplets:
        U, sigma, turn = torch.linalg.svd(self.times(basis), full_matrices=False)
        return Triplets(U, sigma, basis @ turn.mH)

    def errors(self, found: Triplets) -> Tensor:
        """Return the norms of Aᴴ u − σ v. That of A v − σ u is only rounding."""
        return length((self.back(found.U) - found.sigma.unsqueeze(-2) * found.V).mT).squeeze(-1)

    def refine(
        self, found: Triplets, count: int, is_lowest: bool, scale: Tensor, share: float
    ) -> tuple[Triplets, Tensor]:
        """Bring the errors of `count` triplets to `share` of each σ, or to the rounding of `scale`.

        Also marks the problems in which that succeeded.
        """
        wanted = slice(-count, None) if is_lowest else slice(count)
        for left in reversed(range(1 + (_INVERSE_STEPS if is_lowest else _POWER_STEPS))):
            allowed = share * found.sigma + 100 * epsilon(scale) * scale
            is_met = (self.errors(found) <= allowed)[..., wanted].all(-1)
            if not left or is_met.all():
                break
            if is_lowest:
                found = self._without_larger(found.V, scale)
            else:
                found = self.on_span(_orthonormal(self.back(found.U)))
        return found, is_met

    def _without_larger(self, V: Tensor, scale: Tensor) -> Triplets:
        """Take the parts along larger triplets out of v, and then out of u = A v / σ."""

        def outside(rows: Tensor) -> Tensor:
            return rows - rows @ V.conj() @ V.mT

        def divide(columns: Tensor) -> Tensor:
            """Solve with AᴴA, outside the span of V."""
            rows, limit = outside(outside(columns.mT)), krylov.default_budget(V.shape[-2])
            z, _ = conjugate.descend(
                lambda z: outside(self.back(self.times(z.mT)).mT), rows, epsilon(V) ** 0.5, limit
            )
            return z.mT

        U, sigma, V = self.on_span(_orthonormal(V - divide(self.back(self.times(V)))))
        # For σ = 0, A v may be exactly 0 outside A's range, where u lies. So add some rounding.
        noise = quotient(epsilon(V) * scale, sigma.maximum(epsilon(V) * scale)).unsqueeze(-2)
        U = U + noise * probe(U.shape[-2:], U) / U.shape[-2] ** 0.5
        for _ in range(3):
            U = _orthonormal(U - self.times(divide(self.back(U))))
        return Triplets(U, sigma, V)


def _orthonormal(columns: Tensor) -> Tensor:
    """Each column keeps its phase."""
    Q, R = torch.linalg.qr(columns)
    result: Tensor = Q * or_one(R.diagonal(0, -2, -1).sgn()).unsqueeze(-2)
    return result
