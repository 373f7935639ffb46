"""Sparse linear systems, by factors that the solve and all its derivatives share."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._implicit.linearization import Linearization, LinearSolver, general_solver
from nthgrad._implicit.values import Values
from nthgrad._solvers.control import Control
from nthgrad._solvers.linear.sparse import Factors
from nthgrad.linalg._entries import Entries
from nthgrad.linalg._operator import LinearOperator


class Factored(NamedTuple):
    """A system that is solved through factors of its matrix."""

    tensors: list[Tensor]  # The first has the matrix's numbers.
    residual: Callable[..., Tensor]  # Of (y, b, *tensors).
    divide: Callable[[Values], tuple[Tensor, Tensor]]  # (b, *tensors) ↦ y, and where it is singular
    linear: LinearSolver


def _entries(name: str, operator: LinearOperator) -> Entries:
    if (entries := operator._sparse_entries()) is None:
        raise TypeError(
            f"solve: method 'direct' needs a sparse {name}: from LinearOperator.sparse or a sparse "
            f"tensor, or sums and multiples of those. Got {type(operator).__name__.strip('_')}."
        )
    return entries.plus(entries.adjoint()).times(0.5) if operator.is_hermitian else entries


def _system(A: LinearOperator, shifts: Tensor | None, M: LinearOperator | None) -> Entries:
    """The values get an axis for the columns of B, of length 1 if they share one matrix."""

    def for_columns(entries: Entries) -> Entries:
        return entries._replace(values=entries.values.unsqueeze(-2))

    system = for_columns(_entries("A", A))
    if shifts is None:
        return system
    diagonal = torch.arange(A.shape[-1], device=A.device).expand(2, -1)
    metric = Entries(diagonal, shifts.new_ones(A.shape[-1])) if M is None else _entries("M", M)
    return system.plus(for_columns(metric).times(-shifts))


def _residual(y: Tensor, b: Tensor, values: Tensor, indices: Tensor) -> Tensor:
    return Entries(indices, values).product(y, y.shape[-1]) - b


class _Solver:
    """Keeps each matrix's factors. It knows a matrix by its values, as `vmap` may reorder them."""

    def __init__(self) -> None:
        self._factors: dict[bytes, Factors] = {}
        self.indices = torch.empty(0)

    def solve(self, values: Tensor, b: Tensor, is_adjoint: bool) -> tuple[Tensor, Tensor]:
        """Return the solutions of the rows of `b`, and whether each one's matrix is singular."""
        values = values.expand(*b.shape[:-1], -1)
        is_shared = [stride == 0 for stride in values.stride()[:-1]]
        x = torch.empty(b.shape, dtype=b.dtype, device="cpu")
        singular = torch.empty(b.shape[:-1], dtype=torch.bool, device="cpu")
        choices: list[Any] = [
            [slice(None)] if s else range(n) for s, n in zip(is_shared, b.shape, strict=False)
        ]
        for place in itertools.product(*choices):
            index = tuple(0 if shared else i for shared, i in zip(is_shared, place, strict=True))
            own = values[index].numpy(force=True)
            if (key := own.tobytes()) not in self._factors:
                self._factors[key] = Factors(self.indices.numpy(force=True), own, b.shape[-1])
            rows, factors = b[place].reshape(-1, b.shape[-1]).numpy(force=True), self._factors[key]
            x[place] = torch.from_numpy(factors.solve(rows, is_adjoint)).view(x[place].shape)
            singular[place] = factors.is_singular
        return x.to(b.device), singular.to(b.device)


def factored(
    A: LinearOperator, rows: Tensor, shifts: Tensor | None, M: LinearOperator | None, later: Control
) -> Factored:
    (indices, entries), solver = _system(A, shifts, M), _Solver()

    def divide(values: Values) -> tuple[Tensor, Tensor]:
        if values.is_batched(2):
            raise ValueError("solve: method 'direct' needs the same indices throughout a vmap.")
        solver.indices = values.tensors[2]
        return solver.solve(values.expanded(1), values.expanded(0), False)

    def linear(jacobian: Linearization, stack: Tensor, transposed: bool) -> Tensor:
        if later.method not in (None, "direct"):
            return general_solver(later)(jacobian, stack, transposed)
        return solver.solve(jacobian.expanded(1), stack, transposed)[0]

    entries = entries.to(rows.dtype)[(None,) * (rows.ndim - entries.ndim)]
    return Factored([entries, indices], _residual, divide, linear)
