"""The operators that nthgrad makes: from a tensor, entries, a function or other operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.pickling import pickled_part
from nthgrad._implicit.calculus import for_each
from nthgrad._solvers.vectors import Product
from nthgrad.linalg._entries import Entries, scattered
from nthgrad.linalg._operator import LinearOperator, hermitian_part
from nthgrad.linalg._shapes import broadcast


def map_product(product: Product, stack: Tensor) -> Tensor:
    """Apply `product` to each entry along the first axis, of which there may be none."""
    return for_each(product, stack) if len(stack) else product(stack.sum(0)).unsqueeze(0)[:0]


@pickled_part
class Matrix(LinearOperator):
    """A dense tensor."""

    def __init__(self, matrix: Tensor, is_hermitian: bool) -> None:
        super().__init__(matrix.shape, is_hermitian, matrix.dtype, matrix.device)
        self._given = matrix

    @property
    def matrix(self) -> Tensor:
        # Not kept: an operator may outlive an optimiser's step or a backward pass.
        return hermitian_part(self._given) if self.is_hermitian else self._given

    def _is_own_adjoint(self) -> bool:
        return self.is_hermitian

    def _mv(self, x: Tensor) -> Tensor:
        return (x.unsqueeze(-2) @ self.matrix.mT).squeeze(-2)

    def _mm(self, x: Tensor) -> Tensor:
        return self.matrix @ x

    def _rmm(self, x: Tensor) -> Tensor:
        return self.matrix.mH @ x

    def _fullmatrix(self) -> Tensor:
        return self._given


@pickled_part
class _Sparse(LinearOperator):
    def __init__(
        self, indices: Tensor, values: Tensor, shape: Sequence[int], is_hermitian: bool
    ) -> None:
        super().__init__(shape, is_hermitian, values.dtype, values.device)
        (self._rows, self._columns), self._values = indices, values

    def _sparse_entries(self) -> Entries:
        return Entries(torch.stack([self._rows, self._columns]), self._values)

    def _mv(self, x: Tensor) -> Tensor:
        return scattered(x, self._columns, self._values, self._rows, self.shape[-2])

    def _rmv(self, x: Tensor) -> Tensor:
        return scattered(x, self._rows, self._values.conj(), self._columns, self.shape[-1])


@pickled_part
class _Function(LinearOperator):
    def __init__(self, mv: Product, rmv: Product | None, vectorized: bool, *rest: Any) -> None:
        super().__init__(*rest)
        self._forward, self._adjoint, self._vectorized = mv, rmv, vectorized

    def _mv(self, x: Tensor) -> Tensor:
        return self._each(self._forward, x)

    def _rmv(self, x: Tensor) -> Tensor:
        return super()._rmv(x) if self._adjoint is None else self._each(self._adjoint, x)

    def _each(self, product: Product, x: Tensor) -> Tensor:
        if self._vectorized:
            return product(x)
        own = self.shape[:-2]
        whole = broadcast("LinearOperator", A=own, x=x.shape[:-1])
        # Axes that the operator lacks, or has with length 1, go first and are mapped over.
        padded = (1,) * (len(whole) - len(own)) + own
        mapped = [axis for axis, length in enumerate(padded) if length == 1]
        front = list(range(len(mapped)))
        x = x.expand(*whole, x.shape[-1]).movedim(mapped, front)
        result = map_product(product, x.reshape(-1, *own, x.shape[-1]))
        return result.reshape(*x.shape[:-1], result.shape[-1]).movedim(front, mapped)


@pickled_part
class _Composite(LinearOperator):
    _recipe: tuple[Callable[..., Entries], Sequence[LinearOperator]] | None = None

    def __init__(self, mm: Product, rmm: Product, *rest: Any) -> None:
        super().__init__(*rest)
        self._forward, self._adjoint = mm, rmm

    def _mm(self, x: Tensor) -> Tensor:
        return self._forward(x)

    def _rmm(self, x: Tensor) -> Tensor:
        return self._adjoint(x)

    def made_by(self, combine: Callable[..., Entries], *parts: LinearOperator) -> "_Composite":
        """Say how its entries follow from those of its parts, if they are sparse."""
        self._recipe = combine, parts
        return self

    def _sparse_entries(self) -> Entries | None:
        if self._recipe is None:
            return None
        combine, parts = self._recipe
        entries = [part._sparse_entries() for part in parts]
        return combine(*entries) if all(entries) else None
