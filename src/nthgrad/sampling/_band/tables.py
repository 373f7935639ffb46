"""Banded matrices as tensors on the CPU, and their transposes."""

import torch
from torch import Tensor

from nthgrad._core.kept import kept
from nthgrad.sampling._band import formulas
from nthgrad.sampling._band.formulas import Matrix, Numbers, correlation


def _real(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _steps(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float64, device="cpu")


def _numbers(matrix: Matrix) -> Numbers[Tensor]:
    return Numbers(*_real([getattr(matrix, name) for name in Numbers._fields]))


def _pixels(matrix: Matrix, places: Tensor) -> Tensor:
    return formulas.source_at(matrix.boundary, _numbers(matrix), places).long()


def _rows(matrix: Matrix) -> tuple[Tensor, Tensor]:
    """Return the places and their weights, each (taps, target)."""
    taps = _steps(matrix.taps)[:, None]
    if matrix.rows:
        return matrix.rows[0] + taps, matrix.rows[1]
    first, weights = formulas.row(*matrix[:3], _numbers(matrix), _steps(matrix.target))
    if isinstance(weights, list):
        return first + taps, torch.stack(weights)
    found = weights(taps)
    return first + taps, found / (total := found.sum(0)).where(total != 0, 1)


def _reached(matrix: Matrix) -> Tensor:
    """Return all the places that a correlation reads."""
    return _steps(matrix.target + matrix.taps - 1) + (matrix.before - matrix.taps // 2)


@kept
def taps(matrix: Matrix, device: torch.device, real: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the pixels and their weights, each (taps, target). The pixel −1 does not count."""
    if matrix.kind != "correlate":
        places, weights = _rows(matrix)
        return _pixels(matrix, places).to(device), weights.to(real).to(device)
    pixels, weights = _pixels(matrix, _reached(matrix)).to(device), _real(matrix.weights).to(real)
    return pixels.unfold(0, matrix.target, 1), weights.to(device)[:, None].expand(-1, matrix.target)


def _listed(rows: Tensor, columns: Tensor, values: Tensor, target: int, source: int) -> Matrix:
    firsts = _firsts(rows, columns, target, source)
    slots = columns - firsts[rows]
    weights = values.new_zeros(int(slots.max()) + 1 if len(slots) else 1, target)
    weights.index_put_((slots, rows), values, accumulate=True)
    step = float(firsts.diff().max()) if target > 1 else 0.0
    numbers = 0.0, step, 0.0, (), source, target, len(weights)
    return Matrix("listed", "", "nearest", *numbers, (firsts.double(), weights))


def _firsts(rows: Tensor, columns: Tensor, target: int, source: int) -> Tensor:
    """Return the latest firsts that never fall."""
    least = rows.new_full((target,), source - 1).scatter_reduce(0, rows, columns, "amin")
    return least.flip(0).cummin(0).values.flip(0)


def _entries(matrix: Matrix) -> tuple[Tensor, Tensor, Tensor]:
    """Return the targets, places and weights that count."""
    places, weights = _rows(matrix)
    counts = (weights != 0) & (_pixels(matrix, places) >= 0)
    return counts.nonzero()[:, 1], places[counts], weights[counts]


@kept
def inverse(matrix: Matrix) -> Matrix:
    """Invert the matrix that samples a spline at its own pixels, along a short axis."""
    targets, places, weights = _entries(matrix._replace(kind="interpolate"))
    dense = weights.new_zeros(size := matrix.source, size)
    dense.index_put_((targets, _pixels(matrix, places)), weights, accumulate=True)
    rows, columns = torch.ones_like(dense).nonzero().T
    return _listed(rows, columns, torch.linalg.inv(dense).flatten(), size, size)


@kept
def transposed(matrix: Matrix) -> tuple[Matrix, Tensor | None]:
    """Return the transpose. Where that is no narrow band, its targets are places instead, and the
    tensor has the pixel that each is to be added to.
    """
    source, target, boundary = matrix.source, matrix.target, matrix.boundary
    if matrix.kind == "correlate":
        weights, is_square = matrix.weights[::-1], (source, matrix.before) == (target, 0)
        is_even = boundary == "reflect" and weights == matrix.weights
        if is_square and (is_even or boundary in ("grid-constant", "grid-wrap")):
            return matrix._replace(weights=weights), None
        places = _reached(matrix)
        spread = correlation(weights, "grid-constant", target, len(places), -(matrix.taps // 2))
        return spread, _pixels(matrix, places)
    targets, places, values = _entries(matrix)
    if not len(targets):
        return _listed(targets, targets, values, source, target), None
    sign, pixels = -1 if matrix.scale < 0 else 1, _pixels(matrix, places)
    used, rows = (sign * places).unique(return_inverse=True)
    folded, apart = (
        int((targets - _firsts(own, targets, count, target)[own]).max()) + 1
        for own, count in ((pixels, source), (rows, len(used)))
    )
    if folded <= 2 * apart + matrix.taps:  # Then it is quicker than adding afterwards.
        return _listed(pixels, targets, values, source, target), None
    return _listed(rows, targets, values, len(used), target), _pixels(matrix, sign * used)


def by_pixel(pixels: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixels of the places that count, and a column of places for each, padded by −1."""
    places = counts.nonzero()[:, 0]
    places = places[pixels[places].argsort(stable=True)]
    touched, columns, lengths = pixels[places].unique_consecutive(True, True)
    rows = torch.arange(len(places), device="cpu") - (lengths.cumsum(0) - lengths)[columns]
    table = places.new_full((int(lengths.max()) if len(places) else 0, len(touched)), -1)
    return touched, table.index_put_((rows, columns), places)
