"""Differentiating a whole function by nested autograd, where jets cannot be carried through it."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._implicit.calculus import pullback
from nthgrad._taylor.algebra import Monomial

MOST_ORDER = 6

Pull = Callable[[Tensor], Tensor]


def derivatives(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    direction: Callable[[int], Tensor],
    monomials: Sequence[Monomial],
    check: Callable[[Tensor, Pull], None],
) -> list[Tensor]:
    """Return the derivative along each monomial's directions, from one call of the function."""

    def differentiate(x: Tensor, one: Tensor) -> tuple[Tensor, ...]:
        def pull(y: Tensor, cotangent: Tensor) -> Tensor:
            return _gradient(y, x, cotangent)

        @functools.cache
        def pulled(monomial: Monomial) -> tuple[Tensor, Tensor]:
            seed = torch.ones_like(y := derivative(monomial)) * one
            return pull(y, seed), seed

        @functools.cache
        def derivative(monomial: Monomial) -> Tensor:
            """A gradient is linear in its cotangent, and its transpose is forward mode."""
            if not monomial:
                return function(x.clone())
            return _gradient(*pulled(monomial[:-1]), direction(monomial[-1]).expand_as(x))

        check(y := derivative(()), functools.partial(pull, y))
        return (*map(derivative, monomials),)

    found, _ = pullback(differentiate, x, x.new_ones(()))
    return [each if torch.is_grad_enabled() else each.detach() for each in found]


def _gradient(y: Tensor, x: Tensor, cotangent: Tensor) -> Tensor:
    if not y.requires_grad:
        return torch.zeros_like(x)
    (found,) = torch.autograd.grad(y, x, cotangent, create_graph=True, allow_unused=True)
    return torch.zeros_like(x) if found is None else found
