"""Routing PyTorch's own sampling functions to nthgrad."""

import threading
from typing import Any, Self

import torch
from torch import Tensor

from nthgrad._core.private import internals
from nthgrad.compat.torch import grid_sampler_2d, grid_sampler_3d
from nthgrad.sampling._affine import affine_grid
from nthgrad.sampling._sample.function import grid_sample


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    sampler = grid_sampler_3d if input.ndim == 5 else grid_sampler_2d
    return sampler(input, grid, interpolation_mode, padding_mode, align_corners)


_REPLACEMENTS: dict[tuple[Any, str], object] = {
    (torch.nn.functional, "grid_sample"): grid_sample,
    (torch.nn.functional, "affine_grid"): affine_grid,
    (torch, "grid_sampler_2d"): grid_sampler_2d,
    (torch, "grid_sampler_3d"): grid_sampler_3d,
    # The first two end in these, which catches code that imported them by name earlier.
    (torch, "grid_sampler"): grid_sampler,
    (torch, "affine_grid_generator"): affine_grid,
}

_lock = threading.Lock()
_originals: dict[tuple[Any, str], object] = {}
_active: set["Patch"] = set()


class Patch:
    """A patch in force. PyTorch's functions return when every patch has been undone."""

    def __enter__(self) -> Self:
        with _lock:
            if not _active:
                for (module, name), replacement in _REPLACEMENTS.items():
                    _originals[module, name] = getattr(module, name)
                    setattr(module, name, replacement)
            _active.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        """End this patch. A second call does nothing."""
        with _lock:
            if _active == {self}:
                for (module, name), original in _originals.items():
                    setattr(module, name, original)
                internals.forget_compilers_view_of_torch()
            _active.discard(self)


def patch() -> Patch:
    """Route `F.grid_sample`, `F.affine_grid` and `torch.grid_sampler_2d` and `_3d` to nthgrad.

    The patch holds for the whole process, until the `with` block ends or the result's `undo()`
    is called. It does not reach C++ or `torch.ops.aten`, and TorchScript cannot compile
    calls to the patched functions.

    >>> with nthgrad.patch():
    ...     torch.nn.functional.grid_sample is nthgrad.grid_sample
    True
    """
    return Patch().__enter__()
