"""The scalar whose two gradients are resampling axis by axis, and its adjoint:

    T = Σ output[j₁, j₂, …] · W₁[j₁, k₁] · W₂[j₂, k₂] ⋯ input[k₁, k₂, …]

The form says which matrix each W is, and `formulas.py` gives its rows.
"""

from typing import Any, NamedTuple

import torch

from nthgrad._core.family import Family
from nthgrad._core.operands import Declaration, Operand


class Band(NamedTuple):
    """One axis's matrix. Target j reads the source at (j + before) · scale + after.

    Attributes:
        kind: "interpolate", "antialias", "area", "correlate", or "inverse", which undoes the
            sampling of a spline at its own pixels.
        mode: Of the interpolation, or of the spline whose prefilter a correlation is.
        boundary: One of SciPy's modes, except "constant".
        weights: Of a correlation, whose scale is 1.
        fit: Takes the scale from the lengths, so that their "edges" or "centres" meet.
        margin: So many pixels at each end of the source do not count in `fit` and `after`.
    """

    kind: str
    mode: str
    boundary: str
    before: float = 0.0
    scale: float = 1.0
    after: float = 0.0
    weights: tuple[float, ...] = ()
    fit: str = ""
    margin: int = 0


class Form(NamedTuple):
    bands: tuple[tuple[Any, ...] | None, ...]  # Each axis's `Band` as a plain tuple, if it has one.
    dtypes: tuple[str, str, str]  # Of the input, the output and the sums.


class Sizes(NamedTuple):
    stack: tuple[int, ...]  # The axes of `vmap`.
    source: tuple[int, ...]
    target: tuple[int, ...]

    @staticmethod
    def read(form: Form, lengths: tuple[int, ...]) -> "Sizes":
        count = len(form.bands)
        middle, end = len(lengths) - 2 * count, len(lengths) - count
        return Sizes(lengths[:middle], lengths[middle:end], lengths[end:])


def _declare(form: Form) -> Declaration:
    given, result, _ = (getattr(torch, name) for name in form.dtypes)
    operands = {
        "input": Operand("linear", ("stack", "source"), given),
        "output": Operand("linear", ("stack", "target"), result),
    }
    return Declaration(operands, stacks=("stack",))


bands = Family("bands", Form, Sizes, _declare)
