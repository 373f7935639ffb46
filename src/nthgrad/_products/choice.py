"""Choosing between PyTorch's matrix product and ours, by the processor and the sizes alone.

PyTorch's goes to MKL, which leaves AMD's AVX-512 unused, and is slow on many tiny matrices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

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

_Shape = tuple[int, ...]
_LEAST_WORK = 1 << 17  # Multiply-adds. PyTorch does fewer in the time that our launch takes.
_TINY = 32  # The longest side of a matrix for which MKL's call costs more than its sums.


@functools.cache
def _is_underused(processor: target.Target) -> bool:
    return processor.has_masks and "+sse4a" in processor.features.split(",")  # Only AMD has SSE4a.


def is_ours(a: Tensor, b: Tensor, stacked: int = 0) -> bool:
    """Whether our kernel multiplies these. Their first `stacked` axes are not a batch's."""
    return (
        2 <= min(a.ndim, b.ndim) <= max(a.ndim, b.ndim) <= 4 + stacked
        and serves((a, b))
        and a.numel() * b.shape[-1] >= _LEAST_WORK
        and a.shape[-1] == b.shape[-2]
        and (_is_underused(target.host()) or max(*a.shape[-2:], b.shape[-1]) <= _TINY)
    )


def serves(tensors: Sequence[Tensor]) -> bool:
    """Whether our kernel can read these tensors, and its back end is the chosen one."""
    dtype = tensors[0].dtype
    return (
        dtype in (torch.float32, torch.float64)
        and not has_torch_function(tensors)
        and all(tensor.is_cpu and tensor.dtype == dtype for tensor in tensors)
        and internals.are_plain(tensors)
        and backends.resolve(backends.choice.name, tensors[0]) == CPU.name
    )


def suits_blocks(widths: Sequence[int]) -> bool:
    """Whether staying in the cache gains more, for such layers, than PyTorch's product could."""
    processor = target.host()
    return _is_underused(processor) or max(widths) <= processor.vector_bits


def matmul(a: Tensor, b: Tensor, into: Tensor | None = None) -> Tensor:
    """Return a @ b, or add it to `into`. Autograd does not follow."""
    is_fit = into is None or (into.stride(-1) == 1 and into.dtype == a.dtype)
    if not (is_fit and is_ours(a, b)):
        if into is None:
            return a @ b
        return into.baddbmm_(a, b) if a.ndim == b.ndim == 3 else into.add_(a @ b)
    return by_kernel(a, b, into)


def by_kernel(a: Tensor, b: Tensor, into: Tensor | None = None) -> Tensor:
    """Do as `matmul` does, for tensors of which `is_ours` holds."""
    if a.shape[-2] > kernel.BLOCK_ROWS and 1 not in b.stride()[-2:]:
        b = b.contiguous()  # Each block would gather it again.
    layouts = a.shape, a.stride(), b.shape, b.stride(), a.dtype
    target = None if into is None else (into.shape, into.stride())
    shape, strides, run = _plain(*layouts, target, CPU.settings())
    out = empty_cpu(shape, strides, a.dtype) if into is None else into
    run(out, a, b)
    return out


@functools.lru_cache(maxsize=512)
def _plain(
    a: _Shape,
    a_strides: _Shape,
    b: _Shape,
    b_strides: _Shape,
    dtype: torch.dtype,
    into: Any,
    settings: Any,
) -> tuple[_Shape, _Shape, Callable[..., None]]:
    batch = torch.broadcast_shapes(a[:-2], b[:-2])
    shape = *batch, a[-2], b[-1]
    if into and into[0] != shape:
        raise ValueError(f"nthgrad: a product of shape {shape} cannot go into {(*into[0],)}.")
    strides = into[1] if into else dense_strides(shape, range(len(shape)))

    def layout(own: _Shape, steps: _Shape) -> Layout:
        spread = [0] * (5 - len(own)) + [step * (n > 1) for n, step in zip(own, steps, strict=True)]
        return Layout((*[1] * (3 - len(batch)), *batch, *own[-2:]), (*spread,), dtype)

    layouts = layout(shape, strides), layout(a, a_strides), layout(b, b_strides)
    return shape, strides, kernel.planned(kernel.ONE, layouts, bool(into), *settings)


def sums_of_products(terms: Sequence[Term], a: Tensor, b: Tensor) -> Tensor:
    """Return a stack as long as these two, with w · a[i] @ b[j] in row k for each term.

    They have the same leading axes, and `is_ours` holds of their rows.
    """
    shape = *a.shape[:-1], b.shape[-1]
    out = empty_cpu(shape, dense_strides(shape, range(len(shape))), a.dtype)
    ones = (1,) * (5 - a.ndim)
    layouts = [
        Layout((len(t), *ones, *t.shape[1:]), (t.stride(0), *ones, *t.stride()[1:]), t.dtype)
        for t in (out, a, b)
    ]
    kernel.planned(terms, (*layouts,), False, *CPU.settings())(out, a, b)
    return out
