"""Carlson's and Legendre's elliptic integrals, differentiable to any order in every argument.

Arguments are tensors or Python numbers, real or complex. They broadcast, and their dtypes are
promoted as in `torch.special`. Real input gives real output: NaN outside the domain, and an
infinity at a pole.
"""

from nthgrad.special._elliptic.function import (
    ellipd,
    ellipdinc,
    ellipe,
    ellipeinc,
    ellipk,
    ellipkinc,
    ellippi,
    ellippiinc,
    elliprc,
    elliprd,
    elliprf,
    elliprg,
    elliprj,
)

__all__ = [
    "ellipd",
    "ellipdinc",
    "ellipe",
    "ellipeinc",
    "ellipk",
    "ellipkinc",
    "ellippi",
    "ellippiinc",
    "elliprc",
    "elliprd",
    "elliprf",
    "elliprg",
    "elliprj",
]
