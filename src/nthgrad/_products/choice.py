"""Choosing between PyTorch's matrix product and ours, by the processor and the sizes alone.

PyTorch's goes to MKL, which leaves AMD's AVX-512 unused, and is slow on many tiny matrices.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from nthgrad._core import backends
from nthgrad._core.memory import dense_strides, empty_cpu
from nthgrad._core.operands import Layout
from nthgrad._core.private import internals
from nthgrad._jit.llvm import target
from nthgrad._jit.llvm.backend import CPU
from nthgrad._products import kernel
from nthgrad._products.kernel import Term

_ONE: tuple[Term, ...] = ((0, 0, 0, 1.0),)
_LEAST_WORK = 1 << 20  # Multiply-adds. PyTorch does fewer in the time that our launch takes.
_TINY = 32  # The longest side of a matrix for which MKL's call costs more than its sums.


@functools.cache
def _is_underused(processor: target.Target) -> bool:
    return processor.has_masks and "+sse4a" in processor.features.split(",")  # Only AMD has SSE4a.


def is_ours(a: Tensor, b: Tensor) -> bool:
    """Whether our kernel multiplies these, whose leading axes are alike or missing from `b`."""
    return (
        a.is_cpu
        and b.is_cpu
        and a.dtype == b.dtype
        and a.dtype in (torch.float32, torch.float64)
        and not has_torch_function((a, b))
        and internals.are_plain((a, b))
        and a.numel() * b.shape[-1] >= _LEAST_WORK
        and a.shape[-1] == b.shape[-2]
        and backends.resolve(backends.choice.name, a) == CPU.name
        and (_is_underused(target.host()) or max(*a.shape[-2:], b.shape[-1]) <= _TINY)
    )


def matmul(a: Tensor, b: Tensor, into: Tensor | None = None) -> Tensor:
    """Return a @ b, or add it to `into`. Autograd does not follow."""
    is_fit = into is None or (into.stride(-1) == 1 and into.ndim <= 4 and into.dtype == a.dtype)
    if not (is_fit and is_ours(a, b)):
        if into is None:
            return a @ b
        return into.baddbmm_(a, b) if a.ndim == b.ndim == 3 else into.add_(a @ b)
    batch = (
        torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if a.shape[:-2] != b.shape[:-2]
        else a.shape[:-2]
    )
    shape = *batch, a.shape[-2], b.shape[-1]
    if into is not None and into.shape != shape:
        raise ValueError(f"nthgrad: a product of shape {shape} cannot go into {(*into.shape,)}.")
    out = _empty(shape, a.dtype) if into is None else into
    factors = (t.expand(1, *batch, *t.shape[-2:]) for t in (a, b))
    _run(_ONE, into is not None, out[None], *factors)
    return out


def sums_of_products(terms: Sequence[Term], count: int, a: Tensor, b: Tensor) -> Tensor:
    """Return `count` sums of w · a[i] @ b[j], for which `is_ours` holds. Each has a term."""
    out = _empty((count, *a.shape[1:-1], b.shape[-1]), a.dtype)
    _run(terms, False, out, a, b)
    return out


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return empty_cpu(shape, dense_strides(shape, range(len(shape))), dtype)


def _run(terms: Sequence[Term], adds: bool, *tensors: Tensor) -> None:
    if (rank := tensors[0].ndim) > 5:
        tensors = (*(t.reshape(len(t), math.prod(t.shape[1:-3]), *t.shape[-3:]) for t in tensors),)
    ones = (1,) * (5 - rank)
    layouts = [
        Layout((len(t), *ones, *t.shape[1:]), (t.stride(0), *ones, *t.stride()[1:]), t.dtype)
        for t in tensors
    ]
    kernel.planned(terms, (*layouts,), adds, *CPU.settings())(*tensors)
