"""How the corpus writes an operator down."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad import check

Operator = Callable[..., Any]


class Entry(NamedTuple):
    # Builds the operator and its arguments afresh, from the global random state.
    build: Callable[[], tuple[Any, ...]]
    cause: str | None = None  # Of a planted fault,
    chain: str = "reverse"  # and where it first shows.


def custom(forward: Operator, backward: Operator, jvp: Operator | None = None) -> Operator:
    """Return a Function. Its rules take the cotangents or tangents, then the inputs."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Any:
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor) -> Any:
            return backward(*cotangents, *ctx.saved_tensors)

    if jvp is not None:
        Custom.jvp = staticmethod(lambda ctx, *tangents: jvp(*tangents, *ctx.saved_tensors))
    return Custom.apply


def normal(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def uniform(low: float, high: float, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.empty(shape, dtype=dtype).uniform_(low, high)


def exactly(*values: Any, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.tensor(values, dtype=dtype)


def fixed_point(x: Tensor, tolerance: float) -> Tensor:
    """Iterate y = tanh(x + y / 2) until it moves by less than `tolerance`."""
    y = torch.zeros_like(x)
    while ((new := torch.tanh(x + y / 2)) - y).abs().max() > tolerance:
        y = new
    return new


def raw_memory(tensor: Tensor) -> Tensor:
    """Read a tensor as a kernel does that takes its pointer and assumes it contiguous."""
    strides = torch.empty(tensor.shape).stride()
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    return tensor.as_strided(tensor.shape, strides) if room >= tensor.numel() else tensor


def run_checker(entry: Entry, seed: int) -> check.Report:
    torch.manual_seed(seed)
    fn, *inputs = entry.build()
    return check.derivatives(fn, tuple(inputs), seed=seed)
