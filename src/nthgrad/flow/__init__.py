"""Operations on flows: the displacements, `(N, D, *size)`, that `warp_flow` takes.

A flow counts in pixels, and has x first. Everything here is differentiable to any order.
"""

from nthgrad.flow._inverse import invert
from nthgrad.flow._maps import compose, exponential, from_control_points, resize
from nthgrad.flow._measures import bending_energy, jacobian_determinant

__all__ = [
    "bending_energy",
    "compose",
    "exponential",
    "from_control_points",
    "invert",
    "jacobian_determinant",
    "resize",
]
