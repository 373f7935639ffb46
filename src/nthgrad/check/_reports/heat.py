"""Heat maps: two of a tensor's axes cut into tiles, with the other axes stacked behind."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad.check._reports.records import HeatMap

_CEILING = 1e12


def _last_long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length > 1][-2:]


def _as_sheets(vector: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    """View a wide vector as (rows, columns, the other axes and the parts of a number)."""
    sheets = vector.view(*shape, -1).movedim((*axes,), (*range(len(axes)),))
    return sheets[(None,) * (2 - len(axes))]


def _heat_map(title: str, cells: Tensor, shape: Sequence[int], axes: Sequence[int]) -> HeatMap:
    rows = cells.nan_to_num(0.0).clamp(max=_CEILING).tolist()
    rounded = tuple(tuple(float(f"{cell:.2g}") for cell in row) for row in rows)
    return HeatMap(title, rounded, (*shape,), (*axes,))


def of_elements(title: str, excess: Tensor, shape: Sequence[int]) -> HeatMap:
    """Show the worst element of each tile, along the axes that best confine what is wrong."""
    excess = excess.nan_to_num(0.0)
    wrong = (excess > 1).view(*shape, -1)

    def preference(axis: int) -> tuple[bool, int]:
        marked = wrong.movedim(axis, 0).flatten(1).any(1)
        return 0 < int(marked.sum()) <= len(marked) / 2, axis

    axes = sorted(sorted((a for a, n in enumerate(shape) if n > 1), key=preference)[-2:])
    plane = _as_sheets(excess, shape, axes).flatten(2).amax(2)
    rows = torch.stack([band.amax(0) for band in plane.tensor_split(min(len(plane), 32))])
    cells = torch.stack([part.amax(1) for part in rows.tensor_split(min(rows.shape[1], 32), 1)], 1)
    return _heat_map(title, cells, shape, axes)


def of_tiles(
    title: str, excess: Callable[[Tensor], float], length: int, shape: Sequence[int], most: int
) -> HeatMap:
    """Ask for each tile's error, given as a mask, where single elements would cost too much."""
    mask, axes = torch.zeros(length, dtype=torch.float64, device="cpu"), _last_long_axes(shape)
    sheets = _as_sheets(mask, shape, axes)
    bands = sheets.tensor_split(min(len(sheets), round(most**0.5)))
    tiles = [band.tensor_split(min(sheets.shape[1], most // len(bands)), 1) for band in bands]
    cells = []
    for tile in itertools.chain(*tiles):
        tile.fill_(1.0)
        cells.append(excess(mask))
        tile.fill_(0.0)
    return _heat_map(title, mask.new_tensor(cells).view(len(bands), -1), shape, axes)
