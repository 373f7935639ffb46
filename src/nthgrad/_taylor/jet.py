"""A tensor with its derivatives, and the arithmetic that the rules are written in."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._taylor._fused.function import apply
from nthgrad._taylor.algebra import Algebra, RowTerm, row_terms


class Unfollowable(Exception):
    """Jets cannot be carried through this, so the walk gives up, for nested autograd."""


GIVEN_UP: Any = object()  # In the place of a result.


class Jet:
    """`stack` has the rows of `algebra` on its first axis. It is never changed in place."""

    __slots__ = ("algebra", "dtype", "is_uniform", "ndim", "shape", "stack", "unbound")

    def __init__(self, stack: Tensor, algebra: Algebra, is_uniform: bool = False) -> None:
        """A uniform jet has rows after the value, which vary only along the last axis."""
        self.stack, self.algebra, self.is_uniform = stack, algebra, is_uniform
        self.shape, self.ndim, self.dtype = stack.shape[1:], stack.ndim - 1, stack.dtype
        self.unbound: dict[int, Sequence[Tensor]] = {}  # The stack's slices, by axis.

    @property
    def rows(self) -> int:
        return self.stack.shape[0]

    @property
    def value(self) -> Tensor:
        return self.stack[0]

    def of(self, stack: Tensor) -> "Jet":
        return Jet(stack, self.algebra)

    def spread(self, ndim: int) -> Tensor:
        """Return the stack, ready to broadcast with tensors of `ndim` axes."""
        if ndim <= self.ndim:
            return self.stack
        return self.stack[(slice(None), *[None] * (ndim - self.ndim))]

    def stack_for(self, other: "Operand", ndim: int = 0) -> Tensor:
        """Return the rows of another jet or of a constant, as `spread` does."""
        if isinstance(other, Jet):
            return other.spread(ndim)
        if not isinstance(other, Tensor):
            other = self.stack.new_full((), other)
        other = other.to(self.stack.device)
        zeros = other.new_zeros(()).expand(self.rows - 1, *other.shape)
        return self.of(torch.cat([other[None], zeros])).spread(ndim)

    def change(self) -> "Jet":
        """Return this jet less its value."""
        return self.with_value(self.stack.new_zeros(()))

    def with_value(self, value: Tensor) -> "Jet":
        return self.of(torch.cat([value.expand(1, *self.shape), self.stack[1:]]))

    def fused(self, function: str, *numbers: float, length: int = 1) -> "Jet":
        return self.of(apply(function, self.algebra.text, numbers, length, self.stack))


Operand = Jet | Tensor | float


def value_of(operand: Any) -> Any:
    return operand.value if isinstance(operand, Jet) else operand


def jet_among(*operands: Any) -> Jet:
    return next(each for each in operands if isinstance(each, Jet))


def rank(*operands: Any) -> int:
    return max(getattr(each, "ndim", 0) for each in operands)


def by_terms(
    times: Callable[[Tensor, Tensor], Tensor], terms: Sequence[RowTerm], a: Tensor, b: Tensor
) -> Tensor:
    """Apply Leibniz's rule to two stacks, for a product that broadcasts over leading axes."""
    *places, weights = zip(*terms, strict=True)
    k, i, j = (torch.tensor(each, device=a.device) for each in places)
    found = times(a.index_select(0, i), b.index_select(0, j))
    if any(weight != 1 for weight in weights):
        scales = torch.tensor(weights, dtype=found.dtype, device=found.device)
        found = found * scales.view(-1, *[1] * (found.ndim - 1))
    return found.new_zeros(len(a), *found.shape[1:]).index_add(0, k, found)


def product(a: Operand, b: Operand) -> Jet:
    jet, ndim = jet_among(a, b), rank(a, b)
    stacks: list[Any] = [x.spread(ndim) if isinstance(x, Jet) else x for x in (a, b)]
    if not (isinstance(a, Jet) and isinstance(b, Jet)):
        return jet.of(stacks[0] * stacks[1])
    if a.dtype != b.dtype or a.dtype.is_complex:
        return a.of(by_terms(torch.mul, row_terms(a.algebra, a.rows), *stacks))
    if a.stack is b.stack:
        return a.fused("2")
    return a.of(apply("product", a.algebra.text, (), 1, *torch.broadcast_tensors(*stacks)))


def with_bias(fresh: Tensor, bias: Tensor, rows: int = 1) -> Tensor:
    """Add to the first rows of a tensor that nothing else holds."""
    if transforms.active():  # The bias alone may be batched.
        return torch.cat([fresh[:rows] + bias, fresh[rows:]])
    # Writing to a slice would copy the whole gradient.
    index = torch.arange(rows, device=fresh.device)
    return fresh.index_add_(0, index, bias.to(fresh.dtype).expand(rows, *fresh.shape[1:]))


def total(a: Operand, b: Operand, alpha: float = 1) -> Jet:
    jet, ndim = jet_among(a, b), rank(a, b)
    return jet.of(torch.add(jet.stack_for(a, ndim), jet.stack_for(b, ndim), alpha=alpha))
