"""Differentiating by nested autograd, where jets cannot be carried through a function."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, entrances, internals, transforms
from nthgrad._implicit.calculus import ONCE_DIFFERENTIABLE, alias
from nthgrad._taylor.algebra import Monomial
from nthgrad._taylor.tape import lost

MOST_ORDER = 6


class Nesting:
    """From its making until `close`, `autograd.grad` reaches `leaves`, under any transform."""

    def __init__(self, values: Sequence[Tensor], is_recording: bool) -> None:
        self._is_recording = is_recording
        self._written: dict[int, tuple[Tensor, Tensor]] = {}
        one = torch.ones((), dtype=values[0].dtype, device=values[0].device)
        with torch.set_grad_enabled(is_recording):
            self._level = entrances.GradientLevel() if transforms.active() else None
        with torch.enable_grad():
            self._one, *self.leaves = map(self._leaf, (one, *values))

    def _leaf(self, value: Tensor) -> Tensor:
        if self._level:
            return self._level.leaf(value)
        leaf = alias(value)  # So that only the function's argument moves.
        return leaf if leaf.requires_grad else leaf.requires_grad_()

    def allow_writes(self, targets: Iterable[Tensor]) -> None:
        """A level of `torch.func` would refuse writes to tensors that are older than itself."""
        for base in map(transforms.base_of, targets):
            if self._level and not self._level.holds(base):
                self._written.setdefault(id(base), (base, self._level.inside(base)))

    def current(self, tensor: Tensor) -> Tensor:
        """Return the tensor with the derivatives of what has been written into it."""
        for base, inside in self._written.values():
            assert self._level
            if not self._level.holds(tensor) and transforms.share_memory(tensor, base):
                if transforms.base_of(tensor) is not base:
                    raise lost("writes through one of two views of a tensor, under a transform")
                return inside if tensor is base else internals.viewed_like(tensor, inside)
        return tensor

    def close(self) -> None:
        if self._level:
            self._level.close()

    def pull(self, y: Tensor, cotangent: Tensor) -> Tensor:
        """Return the first leaf's gradient, for its values alone."""
        return _gradient(y, self.leaves[0], cotangent, False)

    @torch.enable_grad()
    def derivatives(
        self, y: Tensor, direction: Callable[[int], Tensor], monomials: Sequence[Monomial]
    ) -> list[Tensor]:
        """Return the derivative in the first leaf, along each monomial's directions."""
        x, one = self.leaves[0], self._one

        @functools.cache
        def pulled(monomial: Monomial) -> tuple[Tensor, Tensor]:
            seed = torch.ones_like(y := derivative(monomial)) * one
            return _gradient(y, x, seed), seed

        @functools.cache
        def derivative(monomial: Monomial) -> Tensor:
            """A gradient is linear in its cotangent, and its transpose is forward mode."""
            if not monomial:
                return y
            return _gradient(*pulled(monomial[:-1]), direction(monomial[-1]).expand_as(x))

        found = [*map(derivative, monomials)]
        # Autograd would skip such a node, as no path leads through it to the leaves.
        # A compiler puts one behind its inputs.
        nodes = () if dispatcher.is_symbolic(x) else transforms.graph_nodes(found, [x, one])
        if any(map(transforms.refuses_derivative, nodes)):
            raise NotImplementedError(ONCE_DIFFERENTIABLE)
        return found

    def outside(self, result: Tensor) -> Tensor:
        """Return a result for use after `close`."""
        result = self._level.outside(result) if self._level else result
        return result if self._is_recording else result.detach()


def _gradient(y: Tensor, x: Tensor, cotangent: Tensor, goes_on: bool = True) -> Tensor:
    if not y.requires_grad:
        return torch.zeros_like(x)
    (found,) = torch.autograd.grad(
        y, x, cotangent, retain_graph=True, create_graph=goes_on, allow_unused=True
    )
    return torch.zeros_like(x) if found is None else found
