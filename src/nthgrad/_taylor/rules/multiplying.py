"""Matrix products of stacks, through the shared kernel where that is the quicker.

Each gradient is again such a product. Transforms and forward mode get PyTorch's operators.
"""

from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, internals, transforms
from nthgrad._products import choice
from nthgrad._products.kernel import Term
from nthgrad._taylor.jet import by_terms, with_bias


def affine(a: Tensor, b: Tensor, bias: Tensor | None = None, biased: int = 0) -> Tensor:
    """Return a @ b for two matrices, with `bias` added to that many of the first rows."""
    if (
        not transforms.tangents_flow()
        and choice.is_ours(a, b)
        and (bias is None or internals.are_plain([bias]))
    ):
        if torch.is_grad_enabled():
            return _affine(a, b, bias, biased)  # type: ignore[return-value]
        return _unrecorded(a, b, bias, biased)
    with dispatcher.without_autocast():
        result = a @ b
    return result if bias is None else with_bias(result, bias, biased)


def _unrecorded(a: Tensor, b: Tensor, bias: Tensor | None, biased: int) -> Tensor:
    result = choice.by_kernel(a, b)
    if bias is not None:
        result[:biased].add_(bias)
    return result


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, biased: int) -> Tensor:
        needs, ctx.biased = ctx.needs_input_grad, biased
        ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)
        return _unrecorded(a, b, bias, biased)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        of_b = None if a is None else _long_sum(a, cotangent)
        of_a = None if b is None else affine(cotangent, b.T)
        of_bias = cotangent[: ctx.biased].sum(0) if ctx.needs_input_grad[2] else None
        return of_a, of_b, of_bias, None


def _long_sum(a: Tensor, b: Tensor) -> Tensor:
    """Return aᵀ b, laid out as a transposed weight is. The kernel's lanes take the longer side."""
    return (affine(b.T, a) if a.shape[1] >= b.shape[1] else affine(a.T, b).T.contiguous()).T


def tabled(terms: tuple[Term, ...], a: Tensor, b: Tensor) -> Tensor:
    """Return the product of two stacks of matrices, with a row k for each term (k, i, j, w)."""
    if not transforms.tangents_flow() and a.shape[:-2] == b.shape[:-2] and choice.is_ours(a, b, 1):
        return _tabled(terms, a, b)  # type: ignore[return-value]
    with dispatcher.without_autocast():
        return by_terms(torch.matmul, terms, a, b)


class _Tabled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: tuple[Term, ...], a: Tensor, b: Tensor) -> Tensor:
        ctx.terms = terms
        ctx.save_for_backward(a, b)
        return choice.sums_of_products(terms, a, b)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (_, needs_a, needs_b), terms = ctx.saved_tensors, ctx.needs_input_grad, ctx.terms
        of_a = (
            tabled((*((i, k, j, w) for k, i, j, w in terms),), cotangent, b.mT) if needs_a else None
        )
        of_b = (
            tabled((*((j, i, k, w) for k, i, j, w in terms),), a.mT, cotangent) if needs_b else None
        )
        return None, of_a, of_b


_affine, _tabled = internals.recorder(_Affine), internals.recorder(_Tabled)
