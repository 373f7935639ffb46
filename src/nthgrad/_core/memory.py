"""Allocation of outputs, and what their strides allow."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from nthgrad._core.private.internals import empty_strided_cpu, is_known, wants_repeatable_results

_HUGE_PAGE = 2 << 20
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides that pack `shape` with its axes in this `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def _physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if hasattr(os, "sysconf") else 1 << 42


_MOST_BYTES = _physical_bytes()


def require_room(function: str, shape: Sequence[int], like: Tensor) -> None:
    """Refuse a result that the machine cannot hold. The system might grant it, and then fail."""
    if like.is_cpu and is_known((needed := math.prod(shape) * like.element_size()) > _MOST_BYTES):
        raise ValueError(
            f"{function}: the result must fit in this machine's {_MOST_BYTES / 2**30:.0f} GiB, "
            f"got shape {(*shape,)}, which needs {needed / 2**30:.3g} GiB."
        )


def is_channels_last(tensor: Tensor) -> bool:
    """Whether the channels are adjacent in memory, and the tensor is not also contiguous."""
    # The branch keeps the answer from being symbolic under `torch.compile`.
    if tensor.stride(1) != 1 or tensor.shape[1] <= 1:
        return False
    return not tensor.is_contiguous()


def with_sign(tensor: Tensor) -> Tensor:
    """View wide unsigned integers as signed ones, since PyTorch has few operators for them."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def nesting(tensor: Tensor) -> list[int]:
    """Return the axes as they lie in memory, outermost first. An expanded tensor has no order."""
    strides, order = tensor.stride(), [*range(tensor.ndim)]
    if tensor.is_contiguous() or 0 in strides:
        return order
    for end in range(1, len(order)):  # `torch.compile` cannot hand symbolic strides to `sorted`.
        for place in range(end, 0, -1):
            if strides[order[place - 1]] < strides[order[place]]:
                order[place - 1], order[place] = order[place], order[place - 1]
    return order


def laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Return a dense tensor whose axes lie in memory in this order."""
    return tensor.permute([*order]).contiguous().permute([*map(order.index, range(tensor.ndim))])


def flat_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """Return the one stride that walks these axes in order, or None where there is none."""
    axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length != 1]
    for (_, outer), (length, inner) in pairwise(axes):
        if outer != length * inner:
            return None
    return axes[-1][1] if axes else 1


if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    def _advise_huge_pages(address: int, length: int) -> None:
        skip = -address % mmap.PAGESIZE
        _madvise(address + skip, length - skip, mmap.MADV_HUGEPAGE)

else:

    def _advise_huge_pages(address: int, length: int) -> None:
        """Only Linux takes this advice."""


def empty_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate a dense tensor that a kernel is about to fill. `shape` is a plain tuple.

    Faulting in a large tensor by small pages costs more than most kernels do.
    """
    if wants_repeatable_results():
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    else:
        tensor = empty_strided_cpu(shape, strides, dtype)
    if tensor.nbytes >= 2 * _HUGE_PAGE:
        _advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
