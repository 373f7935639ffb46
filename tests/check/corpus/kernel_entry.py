"""How the corpus writes a low-precision kernel down.

A kernel here is PyTorch code that does what a GPU kernel does: it loads tiles, computes in
float32, and rounds where it stores. One function gives every variant, correct or faulty.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from nthgrad import check

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Kernel(NamedTuple):
    build: Callable  # From a variant's name to the operator.
    reference: Callable
    inputs: Callable  # From a dtype to the arguments.
    correct: list[str]
    faulty: list[str]
    order: int = 1
    writes: bool = False  # To an argument, so that `upcasting` would lose the result.


def fused(forward, backward):
    """`forward` also returns what `backward` gets after the cotangent."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            output, *saved = forward(*inputs)
            ctx.save_for_backward(*saved)
            ctx.dtypes = [tensor.dtype for tensor in inputs]
            return output.to(inputs[0].dtype)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, cotangent):
            found = [*backward(cotangent, *ctx.saved_tensors), None, None]
            return (
                *(g if g is None else g.to(d) for g, d in zip(found, ctx.dtypes, strict=False)),
            )

    return Fused.apply


def running_sum(terms, dtype):
    """Add along the first axis, one term at a time, in `dtype`."""
    total = torch.zeros(terms.shape[1:], dtype=dtype)
    for term in terms:
        total = (total.float() + term).to(dtype)
    return total.float()


def without_tail(tensor, tile, axis=0):
    """Leave zeros in the last tile along an axis, if it is not whole."""
    whole = torch.arange(tensor.shape[axis]) < tensor.shape[axis] // tile * tile
    return (tensor.movedim(axis, -1) * whole).movedim(-1, axis)


def upcasting(reference):
    """The other usual way to write a reference: all in float32, with one rounding at the end."""

    def function(*inputs):
        widened = (t.float() if t.is_floating_point() else t for t in inputs)
        return reference(*widened).to(inputs[0].dtype)

    return function


def run_kernel(kernel, variant, dtype, seed):
    """Odd seeds take the upcasting reference."""
    torch.manual_seed(seed)
    reference = upcasting(kernel.reference) if seed % 2 and not kernel.writes else kernel.reference
    inputs = kernel.inputs(dtype)
    return check.kernel(kernel.build(variant), reference, inputs, order=kernel.order, seed=seed)
