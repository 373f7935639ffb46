"""The scalar whose two gradients are resampling along one axis, and its adjoint:

    T = Σ output[o, j, i] · W[j, k] · input[o, k, i]

The form says which matrix W is, and `formulas.py` builds it.
"""

from typing import NamedTuple

from nthgrad._core.family import Family
from nthgrad._core.operands import Declaration, Operand


class Form(NamedTuple):
    """Target j reads the source at (j + before) · scale + after.

    Attributes:
        kind: "interpolate", "antialias", "prefilter" or "correlate".
        mode: Of the interpolation.
        boundary: One of SciPy's modes, or "border".
        weights: Of a correlation.
    """

    kind: str
    mode: str
    boundary: str
    before: float = 0.0
    scale: float = 1.0
    after: float = 0.0
    weights: tuple[float, ...] = ()


class Sizes(NamedTuple):
    outer: int
    source: int
    target: int
    inner: int


_DECLARED = Declaration(
    {
        "input": Operand("linear", ("outer", "source", "inner")),
        "output": Operand("linear", ("outer", "target", "inner")),
    },
    stacks=("outer",),
)
band = Family("band", Form, Sizes, lambda _: _DECLARED)
