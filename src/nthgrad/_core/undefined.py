"""A term that is zero, and whose derivative raises where the true one is not known."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core.batching import batch_first
from nthgrad._core.private import internals, transforms


def undefined(x: Tensor, mask: Tensor | None, order: int, message: str) -> Tensor:
    """Return zeros. Their derivative of this `order` in a marked element of `x` raises.

    It does so only if that element's tangent or cotangent is not zero, or if there is no mask.
    """
    result: Tensor
    if has_torch_function((x, mask)):
        result = handle_torch_function(undefined, (x, mask), x, mask, order, message)
    else:
        result = transforms.apply(_Undefined, x, mask, order, message)
    return result


def _times_derivative(ctx: Any, seed: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    if ctx.order > 1:
        return seed * undefined(x, mask, ctx.order - 1, ctx.message)
    if mask is None:
        raise RuntimeError(ctx.message)
    stack = seed
    while transforms.is_legacy_batched(stack):
        stack = internals.unbatch_legacy([stack])[0][0]
    if transforms.in_any_batch(mask & (stack != 0)).any():
        raise RuntimeError(ctx.message)
    return seed * 0 if transforms.is_legacy_batched(seed) else undefined(seed, mask, 1, ctx.message)


class _Undefined(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, mask: Tensor | None, order: int, message: str) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, mask, ctx.order, ctx.message = inputs
        ctx.save_for_backward(x, mask)
        ctx.save_for_forward(x, mask)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return _times_derivative(ctx, cotangent, *ctx.saved_tensors), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        with internals.nested_forward_mode():
            x, mask = ctx.saved_tensors
            return _times_derivative(ctx, tangent, internals.primal(x), mask)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], x: Tensor, mask: Any, *rest: Any) -> Any:
        mask = None if mask is None else batch_first(mask, axes[1], info.batch_size)
        return undefined(batch_first(x, axes[0], info.batch_size), mask, *rest), 0
