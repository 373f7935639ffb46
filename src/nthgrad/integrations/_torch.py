"""Routing PyTorch's sampling functions, and torchvision's deformable convolution, to nthgrad.

Each stand-in gives the original's strides, and hands over to it whatever nthgrad refuses.
"""

import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from nthgrad._core.arguments import check_usable
from nthgrad._core.private import internals, scripting
from nthgrad.deformable._convolution.function import deform_conv2d
from nthgrad.sampling import _affine
from nthgrad.sampling._as_pytorch import in_planes, sample_by_code
from nthgrad.sampling._sample import function as sampling

_F = torch.nn.functional
_NATIVE_MODES = ("bilinear", "nearest", "bicubic")
_NATIVE_PADDINGS = ("zeros", "border", "reflection")
_pytorchs_sampler, _pytorchs_grid = _F.grid_sample, _F.affine_grid


def _or_else(ours: Callable[..., Tensor], theirs: Callable[..., Tensor], *given: Any) -> Tensor:
    try:
        return ours(*given)
    except (TypeError, ValueError):
        for value in given:
            if type(value) is Tensor and value.layout == torch.strided and not value.is_quantized:
                check_usable("nthgrad", "each tensor", value)
    return theirs(*given)


def _sample(input: Tensor, grid: Tensor, *options: Any) -> Tensor:
    return sampling.grid_sample(in_planes(input, grid), grid, *options)


def _make_grid(theta: Tensor, *options: Any) -> Tensor:
    if (grid := _affine.small_grid(theta, *options)) is not None:
        return grid
    if isinstance(theta, Tensor) and theta.ndim == 3 and theta.requires_grad:
        theta = theta.mT.flatten(1).view(theta.mT.shape).mT  # PyTorch's gradient lies transposed.
    return _affine.affine_grid(theta, *options)


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    given = input, grid, mode, padding_mode, align_corners or False
    is_native = mode in _NATIVE_MODES and padding_mode in _NATIVE_PADDINGS
    if is_native and has_torch_function_variadic(input, grid) and input.ndim > 3:
        return _pytorchs_sampler(*given)  # A subclass knows it by name. It ends in a stand-in.
    return _or_else(_sample, _pytorchs_sampler, *given)


def affine_grid(theta: Tensor, size: list[int], align_corners: bool | None = None) -> Tensor:
    return _or_else(_make_grid, _pytorchs_grid, theta, size, align_corners or False)


def _low_level_sampler(name: str, axes: tuple[int, ...]) -> Callable[..., Tensor]:
    theirs = getattr(torch, name)

    def sampler(
        input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
    ) -> Tensor:
        ours = sample_by_code if getattr(input, "ndim", 0) in axes else theirs
        return _or_else(ours, theirs, input, grid, interpolation_mode, padding_mode, align_corners)

    return sampler


def _low_level_grid() -> Callable[..., Tensor]:
    theirs = torch.affine_grid_generator
    return lambda theta, size, align_corners: _or_else(
        _make_grid, theirs, theta, size, align_corners
    )


class _DeformConv:
    """Stands where all of torchvision's ways end, even if torchvision is imported later."""

    def __call__(self, *given: Any, **named: Any) -> Any:
        if named:
            return self._theirs()(*given, **named)
        return _or_else(self._convolve, lambda *given: self._theirs()(*given), *given)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs(), name)

    @staticmethod
    def _theirs() -> Any:
        return type(torch.ops.torchvision)("torchvision").deform_conv2d

    @staticmethod
    def _convolve(
        input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
    ) -> Tensor:
        steps = options[0:2], options[2:4], options[4:6]
        return deform_conv2d(input, offset, weight, bias, *steps, mask if options[8] else None)


_STAND_INS: dict[tuple[Any, str], Any] = {
    (_F, "grid_sample"): grid_sample,
    (_F, "affine_grid"): affine_grid,
    # The first two end in these, which catches code that imported them by name earlier.
    (torch, "grid_sampler"): _low_level_sampler("grid_sampler", (4, 5)),
    (torch, "affine_grid_generator"): _low_level_grid(),
    (torch, "grid_sampler_2d"): _low_level_sampler("grid_sampler_2d", (4,)),
    (torch, "grid_sampler_3d"): _low_level_sampler("grid_sampler_3d", (5,)),
    (torch.ops.torchvision, "deform_conv2d"): _DeformConv(),
}

_lock = threading.Lock()
_originals: dict[tuple[Any, str], object] = {}
_active: set["Patch"] = set()


class Patch:
    """A patch in force. PyTorch's functions return when every patch has been undone."""

    def __enter__(self) -> Self:
        with _lock:
            if not _active:
                for (module, name), stand_in in _STAND_INS.items():
                    _originals[module, name] = vars(module).get(name)
                    scripting.compile_as(stand_in, module, name)
                    setattr(module, name, stand_in)
            _active.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        """End this patch. A second call does nothing."""
        with _lock:
            if _active == {self}:
                for (module, name), original in _originals.items():
                    if original is None:  # An operator, which PyTorch looks up on first use.
                        delattr(module, name)
                    else:
                        setattr(module, name, original)
                internals.forget_compilers_view_of_torch()
            _active.discard(self)


def patch() -> Patch:
    """Route PyTorch's samplers and torchvision's `deform_conv2d` to nthgrad.

    Those are `F.grid_sample`, `F.affine_grid` and `torch.grid_sampler_2d` and `_3d`. They become
    quicker and gain every derivative, and their results keep PyTorch's strides. What nthgrad does
    not take, such as a quantized image, goes to the original.

    The patch holds for the whole process, until the `with` block ends or the result's `undo()`
    is called. C++, `torch.ops.aten` and TorchScript keep the originals.

    >>> import torch.nn.functional as F
    >>> image, grid = torch.tensor([[[[0.0, 4.0]]]]), torch.zeros(1, 1, 1, 2)
    >>> with nthgrad.patch():
    ...     torch.func.jacfwd(F.grid_sample, 1)(image, grid).flatten()[0]
    tensor(4.)
    """
    return Patch().__enter__()
