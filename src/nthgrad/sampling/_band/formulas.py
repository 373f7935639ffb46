"""The matrices that resample one axis. Each row lists the same number of taps."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nthgrad._core.calls import Call
from nthgrad._stencils.modes import ALL_MODES
from nthgrad.sampling._band.form import Form, Sizes

Array = NDArray[Any]

# For each degree, the factor by which a pixel's effect on the coefficients fades with each step.
_FADING = {2: 0.172, 3: 0.268, 4: 0.362, 5: 0.431}


class Taps(NamedTuple):
    """Both have the shape (target, taps). A tap that does not count has the weight 0."""

    indices: Array
    weights: Array


@functools.lru_cache(maxsize=32)
def taps(form: Form, source: int, target: int, dtype: torch.dtype = torch.float64) -> Taps:
    if form.kind == "prefilter":
        return _inverse(form, source, torch.finfo(dtype).eps)
    positions = (np.arange(target) + form.before) * form.scale + form.after
    if form.kind == "antialias":
        return _averages(form, positions, source)
    if form.kind == "correlate":
        first, weights = positions - len(form.weights) // 2, np.tile(form.weights, (target, 1))
        return _padded(first, weights, source, form.boundary)
    return _interpolation(form, positions, source)


def entries(call: Call[Form, Sizes], dtype: torch.dtype) -> tuple[Array, Array, Array]:
    """Return the rows, columns and values of W, or of its transpose if the input is wanted."""
    indices, weights = taps(call.form, call.sizes.source, call.sizes.target, dtype)
    rows, places = np.nonzero(weights)
    pair = rows, indices[rows, places]
    first, second = pair[::-1] if call.wanted == ("input",) else pair
    return first, second, weights[rows, places]


def mirrored(positions: Any, length: int, boundary: str) -> Any:
    """Fold them back as SciPy does, which decides the way a tie falls. It takes tensors too."""
    margin = 0.5 * (boundary == "reflect")
    span = length - 1 + 2 * margin
    folded = abs(positions + margin) % (2 * span or 1)
    is_back = (folded > span) & ((positions < 0) | (folded - margin >= length))
    inside = (positions >= 0) & (positions <= length - 1)
    moved = folded + is_back * 2 * (span - folded) - margin
    return (inside * positions + ~inside * moved) * (span > 0)


def wrapped(positions: Any, length: int) -> Any:
    """SciPy's "wrap", in which the first and the last pixel coincide. It takes tensors too."""
    period = max(length - 1, 1)
    fixed = positions.detach() if isinstance(positions, torch.Tensor) else positions
    turns = (fixed > period) * (fixed // period) - (fixed < 0) * (-fixed // period + 1)
    return (positions - turns * period) * (length > 1)


def _padded(first: Array, weights: Array, length: int, boundary: str) -> Taps:
    reached = first[:, None] + np.arange(weights.shape[1])
    if boundary == "grid-wrap":
        reached %= length
    elif boundary == "grid-constant":
        weights = weights * ((reached >= 0) & (reached < length))
    elif boundary not in ("nearest", "border"):
        reached = mirrored(reached, length, boundary)
    return Taps(reached.clip(0, length - 1).astype(np.int64), weights)


def _interpolation(form: Form, positions: Array, length: int) -> Taps:
    mode, boundary = ALL_MODES[form.mode], form.boundary
    counts = (boundary != "constant") | (positions >= 0) & (positions <= length - 1)
    if boundary == "wrap":
        positions = wrapped(positions, length)
    elif boundary in ("mirror", "reflect"):
        positions = mirrored(positions, length, boundary)
    positions = positions + 0.5 * (mode.taps % 2)
    cells: Any = np.floor(positions)
    weights = np.stack([w + 0 * cells for w in mode.weights(positions - cells, 0)], 1)
    return _padded(cells - mode.centre, weights * counts[:, None], length, boundary)


def _averages(form: Form, positions: Array, length: int) -> Taps:
    """Stretch the mode's curve over the pixels that become one, and leave out those outside."""
    mode, stretch = (
        ALL_MODES["catmull-rom" if form.mode == "bicubic" else form.mode],
        max(form.scale, 1),
    )
    reach = stretch * mode.taps / 2
    reached = np.floor(positions - reach)[:, None] + np.arange(math.ceil(2 * reach) + 2)
    along = (positions[:, None] - reached) / stretch + mode.taps / 2
    pieces: Any = np.floor(along)  # The last tap's polynomial is the curve's first piece.
    curves = mode.weights(along - pieces, 0)[::-1]
    weights: Any = sum(curve * (pieces == piece) for piece, curve in enumerate(curves))
    indices, weights = _padded(reached[:, 0], weights, length, "grid-constant")
    totals = weights.sum(1, keepdims=True)
    return Taps(indices, weights / np.where(totals == 0, 1, totals))


def _inverse(form: Form, length: int, epsilon: float) -> Taps:
    """Invert the matrix that samples a B-spline at its own pixels.

    Rounding hides all but a band of the inverse, so a short axis serves for any long one.
    """
    reach = math.ceil(math.log(epsilon / 4, _FADING[ALL_MODES[form.mode].degree])) - 1
    size = min(length, 4 * reach + 3)
    indices, weights = _interpolation(form, np.arange(float(size)), size)
    matrix = np.zeros((size, size))
    np.add.at(matrix, (np.arange(size)[:, None], indices), weights)
    inverse, rows = np.linalg.inv(matrix), np.arange(length)[:, None]
    if length <= 2 * reach + 1:
        return Taps(np.tile(rows.T, (length, 1)), inverse)
    # Each row copies the one at the same distance from the nearer end, or the middle one.
    models = np.minimum(rows, np.maximum(size // 2, rows - length + size))
    steps = np.arange(-reach, reach + 1)
    counts = (form.boundary == "grid-wrap") | (rows + steps >= 0) & (rows + steps < length)
    return Taps((rows + steps) % length, inverse[models, (models + steps) % size] * counts)
