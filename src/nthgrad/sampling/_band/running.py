"""What the back ends share: a call's matrices, and its adjoint."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from nthgrad._core.calls import Call, Operands
from nthgrad.sampling._band import tables
from nthgrad.sampling._band.form import Band, Form, Sizes, bands
from nthgrad.sampling._band.formulas import Matrix, matrix_of

Matrices = Sequence[Matrix | None]  # One for each axis.
# Fills its second tensor, which is dense, from its first. The dtype is that of the sums.
Apply = Callable[[Tensor, Tensor, Matrices, torch.dtype], None]


def ready(band: Band, source: int, target: int) -> Matrix | None:
    matrix = matrix_of(band, source, target)
    return tables.inverse(matrix) if band.kind == "inverse" else matrix


def register(backend: str, apply: Apply) -> None:
    def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
        (data,), (result,), (stack, *lengths) = (
            operands.values(),
            bands.allocate(call, operands),
            call.sizes,
        )
        matrices: list[Matrix | None] = [None] * len(stack)
        for band, source, target in zip(call.form.bands, *lengths, strict=True):
            matrices.append(ready(Band(*band), source, target) if band else None)
        real = getattr(torch, call.form.dtypes[2])
        if call.wanted == ("output",):
            apply(data, result, matrices, real)
        else:
            _adjoint(apply, data, result, matrices, real)
        return [result]

    bands.register(backend, run)


def _adjoint(
    apply: Apply, data: Tensor, result: Tensor, matrices: Matrices, real: torch.dtype
) -> None:
    pairs = [tables.transposed(matrix) if matrix else (None, None) for matrix in matrices]
    transposes = [matrix for matrix, _ in pairs]
    if all(pixels is None for _, pixels in pairs):
        apply(data, result, transposes, real)
        return
    shape = [m.target if m else length for m, length in zip(transposes, data.shape, strict=True)]
    apply(data, spread := data.new_empty(shape, dtype=real), transposes, real)
    for axis, (matrix, (_, pixels)) in enumerate(zip(matrices, pairs, strict=True)):
        if matrix and pixels is not None:
            spread = _folded(spread, axis, pixels, matrix)
    result.copy_(spread)


def _folded(spread: Tensor, axis: int, pixels: Tensor, matrix: Matrix) -> Tensor:
    """Add each place to its pixel. A correlation's own pixels lie side by side among its places."""
    start, count = int(matrix.taps // 2 - matrix.before), matrix.source
    others = pixels >= 0
    if matrix.kind == "correlate" and 0 <= start <= len(pixels) - count:
        total, others[start : start + count] = spread.narrow(axis, start, count), False
    else:
        total = spread.new_zeros(*spread.shape[:axis], count, *spread.shape[axis + 1 :])
    touched, places = (each.to(spread.device) for each in tables.by_pixel(pixels, others))
    moved = spread.index_select(axis, places.clamp_min(0).flatten()).unflatten(axis, places.shape)
    moved.masked_fill_((places < 0).view(*places.shape, *[1] * (spread.ndim - axis - 1)), 0)
    # Each pixel is added to once, so that a GPU sums in the same order each time.
    return total.index_add_(axis, touched, moved.sum(axis))


def shrinking_first(matrices: Matrices) -> Iterator[tuple[int, Matrix]]:
    """Yield the axes in the order that leaves the later ones least to do."""
    given = [(axis, matrix) for axis, matrix in enumerate(matrices) if matrix]
    yield from sorted(given, key=lambda pair: pair[1].target / pair[1].source)


def only_picks(matrices: Matrices) -> bool:
    """Whether each result is a copy of one pixel, which any dtype holds as it is."""
    return all(m.kind == "interpolate" and m.taps == 1 for m in matrices if m)
