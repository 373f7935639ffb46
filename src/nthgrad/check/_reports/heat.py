"""Heat maps: a tensor's last two axes cut into tiles, with the other axes stacked behind."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad.check._reports.report import HeatMap

_CEILING = 1e12


def _as_sheets(vector: Tensor, shape: Sequence[int]) -> Tensor:
    """View a wide vector as (sheets, rows, columns, parts of a number)."""
    lengths = [length for length in shape if length > 1]
    rows, columns = [1, 1, *lengths][-2:]
    return vector.view(-1, rows, columns, len(vector) // torch.Size(shape).numel())


def _heat_map(title: str, cells: Tensor) -> HeatMap:
    rows = cells.nan_to_num(0.0).clamp(max=_CEILING).tolist()
    return HeatMap(title, tuple(tuple(float(f"{cell:.2g}") for cell in row) for row in rows))


def of_elements(title: str, excess: Tensor, shape: Sequence[int]) -> HeatMap:
    """Show the worst element of each tile."""
    plane = _as_sheets(excess.nan_to_num(0.0), shape).amax((0, 3))
    size = [min(length, 32) for length in plane.shape]
    return _heat_map(title, torch.nn.functional.adaptive_max_pool2d(plane[None], size)[0])


def of_tiles(
    title: str, excess: Callable[[Tensor], float], length: int, shape: Sequence[int]
) -> HeatMap:
    """Ask for each tile's error, given as a mask, where single elements would cost too much."""
    mask = torch.zeros(length, dtype=torch.float64, device="cpu")
    sheets = _as_sheets(mask, shape)
    most = 16 if length <= 1 << 14 else 6
    bands = sheets.tensor_split(min(sheets.shape[1], most), 1)
    tiles = [band.tensor_split(min(sheets.shape[2], most), 2) for band in bands]
    cells = []
    for tile in itertools.chain(*tiles):
        tile.fill_(1.0)
        cells.append(excess(mask))
        tile.fill_(0.0)
    return _heat_map(title, mask.new_tensor(cells).view(len(bands), -1))
