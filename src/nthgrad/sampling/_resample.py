"""Moving a volume from one grid in the world to another."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core import arguments, arrays
from nthgrad._core.memory import require_room
from nthgrad._core.private import dispatcher, internals, transforms
from nthgrad._jit.formulas import determinant
from nthgrad._stencils.modes import MODES
from nthgrad._stencils.rounding import working_for
from nthgrad.sampling import _outside
from nthgrad.sampling._band.form import Band
from nthgrad.sampling._band.function import along_axes
from nthgrad.sampling._extras import check_image
from nthgrad.sampling._gaussian import gaussian
from nthgrad.sampling._lookup.function import Rows, check_labels, warp
from nthgrad.sampling._lookup.query import Query
from nthgrad.sampling._prefilter import needs_prefilter, prefiltered
from nthgrad.sampling._resize import read_size

_NAME = "resample"
_HEADER = 2.0**-21  # How well a matrix is known, since files keep it in float32.
_SOLVED = 2.0**-44  # How well one matrix is divided by another, in float64.
_PARTS = 120  # Grids that are meant to meet do so at a multiple of this part of a voxel.


class Resampled(NamedTuple):
    """The result of `resample`.

    Attributes:
        volume: Shape `(N, C, *size)`, or just `size` if the input came so.
        affine: Its matrix from voxels to the world.
    """

    volume: Tensor
    affine: Tensor


def resample(
    input: Any,
    affine: Any,
    target: Any = None,
    size: Sequence[int] | None = None,
    *,
    spacing: Any = None,
    mode: str | Sequence[str] = "bilinear",
    fill: float | Tensor = 0.0,
    prefilter: bool = True,
    labels: bool = False,
    antialias: bool = False,
) -> Resampled:
    """Resample a volume onto the grid of another matrix, or to a new spacing, as ITK does.

    Differentiable to any order in the volume, both matrices, the spacing and the fill.

    Args:
        input: Shape `(N, C, *size)` or just `size`, with D = 1, 2 or 3 spatial axes. An array gives
            arrays. Integers give float32, except with "nearest" or `labels`.
        affine: A tensor or an array, `(D + 1, D + 1)` or with a batch axis before. It takes an
            index into the spatial axes, in their order, to a place in the world, as in NIfTI.
        target: The result's matrix. Give this or `spacing`.
        size: The result's spatial lengths. None keeps the input's, or with `spacing`, its extent
            to the nearest voxel. No voxel then gets the fill.
        spacing: The result's voxel size along each axis, in the world's units. The volume's
            first corner and its directions stay.
        mode: As in `grid_sample`, or one for each of the input's spatial axes. "nearest" takes the
            higher index at a tie.
        fill: For voxels whose centres lie outside the input: a number, or one for each channel.
        prefilter: Whether the B-spline modes pass through the voxels. `labels` turns it off.
        labels: As in `grid_sample`.
        antialias: Whether to blur first, along each axis on which a step passes s > 1 voxels, by
            a Gaussian with σ = (s − 1) / 2. The geometry must then be fixed, and one for the batch.

    >>> line, in_2_mm = torch.tensor([[[0.0, 4.0]]]), torch.tensor([[2.0, 0.0], [0.0, 1.0]])
    >>> volume, affine = nthgrad.resample(line, in_2_mm, spacing=1)
    >>> volume, affine[0]
    (tensor([[[0., 1., 3., 4.]]]), tensor([ 1.0000, -0.5000]))
    """
    data, affine = arrays.as_tensor(_NAME, "input", input), _as_matrix("affine", affine)
    is_bare = affine.ndim > 0 and data.ndim == affine.shape[-1] - 1
    check_image(_NAME, "input", data := data[None, None] if is_bare else data)
    dims = data.ndim - 2
    modes = [mode] * dims if isinstance(mode, str) or not isinstance(mode, Sequence) else [*mode]
    if len(modes) != dims:
        raise ValueError(f"{_NAME}: mode must be 1 or {dims} modes, got {mode}.")
    for each in modes:
        arguments.check_choice(_NAME, "mode", each, MODES)
    prefilter = arguments.as_flag(_NAME, "prefilter", prefilter)
    labels = arguments.as_flag(_NAME, "labels", labels)
    antialias = arguments.as_flag(_NAME, "antialias", antialias)
    if (target is None) == (spacing is None):
        got = "neither" if target is None else "both"
        raise TypeError(f"{_NAME}: expected one of target and spacing, got {got}.")
    _check_matrix("affine", affine, data)
    if spacing is None:
        _check_matrix("target", target := _as_matrix("target", target), data)
        wide = [arrays.stacked(each, affine) for each in (affine, target)]
        matrix, lengths = torch.linalg.inv_ex(wide[0]).inverse @ wide[1], data.shape[2:]
    else:
        matrix = _respacing(affine, spacing)
        target = (arrays.stacked(affine, affine) @ matrix).to(affine.dtype)
        lengths = _covering(matrix, data.shape[2:]) if size is None else ()  # type: ignore[assignment]
    new = read_size(_NAME, lengths if size is None else size, data)
    require_room(_NAME, (*data.shape[:2], *new), data)

    has_ties = [labels or each == "nearest" for each in modes]
    extent = max(*data.shape[2:], *new)
    rows = _snapped(matrix, has_ties, extent)
    edge = None if spacing is not None and size is None else 0.5 + _HEADER * extent
    modes = ["half-up" if each == "nearest" else each for each in modes]
    query = Query("affine", (*modes,), "by mode", True, labels=labels, edge=edge)
    found = _moved(query, data, rows, new, fill, prefilter and not labels, antialias)
    target = target.to(data.device, arrays.widest(data, target.dtype))
    return Resampled(
        arrays.like(found[0, 0] if is_bare else found, input), arrays.like(target, input)
    )


def _moved(
    query: Query,
    data: Tensor,
    matrix: Rows,
    size: Sequence[int],
    fill: Any,
    prefilter: bool,
    antialias: bool,
) -> Tensor:
    """`matrix` takes the result's voxels to the input's."""
    rows = None if isinstance(matrix, Tensor) else matrix
    keeps = query.labels or (max(query.sides) == 1 and not antialias)
    dtype = data.dtype if keeps or data.is_floating_point() else torch.float32
    real = torch.float32 if query.labels else working_for(dtype)
    fill = arguments.plain_number(fill)
    if query.labels or not (dtype.is_floating_point or isinstance(fill, Tensor)):
        fill = check_labels(_NAME, data, False, fill)
    elif isinstance(fill, Tensor):
        fill = _outside.read_fill(_NAME, fill, data.new_empty(0, data.shape[1], dtype=real))
    else:
        fill = arguments.as_real(_NAME, "fill", fill)
    if antialias:
        data = _blurred(data, rows, query.labels, real)

    axes = [*range(len(size))]
    is_parallel = rows and not any([rows[i][j] for i in axes for j in axes if i != j])  # noqa: C419
    if rows and is_parallel and not query.labels:
        passes = {}
        for axis, (row, mode, length) in enumerate(zip(rows, query.modes, size, strict=True)):
            is_still = (row[axis], row[-1], length) == (1, 0, data.shape[axis + 2])
            if not is_still or (needs_prefilter(mode) and not prefilter):
                boundary = "mirror" if needs_prefilter(mode) else "nearest"
                passes[axis + 2] = (
                    Band("interpolate", mode, boundary, 0.0, row[axis], row[-1]),
                    length,
                )
        if prefilter:
            data = prefiltered(
                data, [(a, band.mode) for a, (band, _) in passes.items()], "mirror", real
            )
        fill = fill.view(-1, *[1] * len(size)) if isinstance(fill, Tensor) else fill
        return along_axes(data, passes, dtype, real=real, fill=fill, edge=query.edge)
    if prefilter:
        data = prefiltered(data, enumerate(query.modes, 2), "mirror", real)
    return warp(query, data, rows or arrays.stacked(matrix, data), size, dtype, real, fill)


def _blurred(data: Tensor, rows: Any, labels: bool, real: torch.dtype) -> Tensor:
    if labels or rows is None:
        got = "labels" if labels else "matrices that are batched, differentiated or traced"
        raise ValueError(f"{_NAME}: antialias needs an image and one fixed geometry, got {got}.")
    passes = {}
    for axis, row in enumerate(rows, 2):
        sigma = min(math.hypot(*row[:-1]) - 1, 2 * data.shape[axis]) / 2
        if radius := max(0, int(4 * sigma + 0.5)):
            band = Band("correlate", "", "nearest", weights=gaussian(sigma, 0, radius))
            passes[axis] = band, data.shape[axis]
    return along_axes(data, passes, real, real=real) if passes else data


def _as_matrix(name: str, given: Any) -> Tensor:
    if isinstance(given, Tensor):
        return arguments.check_floating(_NAME, name, given)
    if isinstance(given, list | tuple):
        return torch.tensor(given, dtype=torch.float64, device="cpu")
    found = arrays.as_tensor(_NAME, name, given)
    return found if found.dtype == torch.float64 else found.double()


def _check_matrix(name: str, matrix: Tensor, data: Tensor) -> None:
    side = data.ndim - 1
    batch = () if matrix.ndim < 3 else (1,) if matrix.shape[0] == 1 else data.shape[:1]
    arguments.check_shape(_NAME, name, matrix, (*batch, side, side))
    is_one = matrix.ndim == 2 and arrays.is_fixed(matrix)
    rows: Any = matrix.tolist() if is_one else [r.unbind(-1) for r in _wide(matrix).unbind(-2)]
    linear, (*zeros, one) = [row[:-1] for row in rows[:-1]], rows[-1]
    squares = math.prod([sum(map(operator.mul, c, c)) for c in zip(*linear, strict=True)])
    for problem, is_met in (
        ("be finite", 0 * sum(map(sum, rows)) == 0),
        ("end with the row (0, …, 0, 1)", sum(map(abs, zeros)) + abs(one - 1) < 1e-5),
        ("not be singular", abs(determinant(linear)) > 1e-6 * squares**0.5),
    ):
        if not arrays.holds(is_met, demand := f"{_NAME}: {name} must {problem}"):
            raise ValueError(f"{demand}, got {transforms.every_entry(matrix, 2).tolist()}.")


def _wide(matrix: Tensor) -> Tensor:
    return arrays.stacked(matrix.detach(), matrix)


def _respacing(affine: Tensor, spacing: Any) -> Tensor:
    """Return the matrix from the new voxels to the old, with the same first corner."""
    steps = arrays.as_spacing(_NAME, spacing, dims := affine.shape[-1] - 1, affine)
    ratios = steps / arrays.stacked(affine, affine)[..., :-1].square().sum(-2).sqrt()
    diagonal = torch.nn.functional.pad(ratios, (0, 1), value=1.0)
    return diagonal.diag_embed() + torch.nn.functional.pad((diagonal[..., None] - 1) / 2, (dims, 0))


def _covering(matrix: Tensor, size: Sequence[int]) -> list[int]:
    """Return the lengths with the same extent. Half a voxel counts, however a header rounds it."""
    is_traced = torch.compiler.is_dynamo_compiling() or dispatcher.is_symbolic(matrix)
    entries = matrix.detach() if is_traced else transforms.every_entry(matrix, 2)
    ratios = entries.diagonal(0, -2, -1)[..., :-1].reshape(-1, len(size)).amin(0)
    counts = (torch.tensor(size, device=ratios.device) / ratios).clamp_max(2.0**62)
    lengths: list[int] = (counts * (1 + _HEADER) + 0.5).floor().clamp_min(1).long().tolist()
    for length in lengths if is_traced else ():
        internals.promise(length >= 1)
    return lengths


def _snapped(matrix: Tensor, has_ties: Sequence[bool], extent: int) -> Rows:
    """Remove the rounding that would shift a grid off itself, or decide a tie.

    A matrix that is only numbers becomes a list of rows.
    """
    errors, dims = [_HEADER if each else _SOLVED for each in has_ties], len(has_ties)
    slacks = [[4 * error] * dims + [error] for error in errors]
    nudges, units = [[0] * dims + [_SOLVED * each] for each in has_ties], [1] * dims + [extent]

    def snap(x: Any, fixed: Any, unit: Any, slack: Any, nudge: Any) -> Any:
        meant = (fixed * _PARTS + 0.5) // 1 / _PARTS
        return x + (meant - fixed) * (abs(meant - fixed) <= slack * unit) + nudge * unit

    if (matrix.ndim == 2 or matrix.shape[0] == 1) and arrays.is_fixed(matrix):
        rows = (matrix.tolist() if matrix.ndim == 2 else matrix.tolist()[0])[:dims]
        return [
            [*map(snap, row, row, units, *own)]
            for row, *own in zip(rows, slacks, nudges, strict=True)
        ]
    matrix = matrix.reshape(-1, dims + 1, dims + 1)[:, :dims]
    unit = torch.tensor(units, device=matrix.device).to(matrix.dtype)
    given = unit, matrix.new_tensor(slacks), matrix.new_tensor(nudges)
    return snap(matrix, matrix.detach(), *given)  # type: ignore[no-any-return]
