"""Sparse linear systems, by factors that the solve and all its derivatives share."""

import itertools
from typing import Any

import torch
from torch import Tensor

from nthgrad._implicit.linearization import Linearization, general_solver
from nthgrad._implicit.root import root, wants_derivatives
from nthgrad._implicit.values import Values, compute
from nthgrad._solvers.arguments import check_finite
from nthgrad._solvers.control import Control, Outcome, Status
from nthgrad._solvers.linear.sparse import Factors
from nthgrad._solvers.vectors import length
from nthgrad.linalg._entries import Entries
from nthgrad.linalg._operator import LinearOperator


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


def _residual(y: Tensor, b: Tensor, indices: Tensor, values: Tensor) -> Tensor:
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
        x, singular = (
            torch.empty(b.shape, dtype=b.dtype),
            torch.empty(b.shape[:-1], dtype=torch.bool),
        )
        choices: list[Any] = [
            [slice(None)] if s else range(n) for s, n in zip(is_shared, b.shape, strict=False)
        ]
        for place in itertools.product(*choices):
            own = values[(*(0 if s else i for s, i in zip(is_shared, place, strict=True)),)].numpy(
                force=True
            )
            if (key := own.tobytes()) not in self._factors:
                self._factors[key] = Factors(self.indices.numpy(force=True), own, b.shape[-1])
            rows, factors = b[place].reshape(-1, b.shape[-1]).numpy(force=True), self._factors[key]
            x[place] = torch.from_numpy(factors.solve(rows, is_adjoint)).view(x[place].shape)
            singular[place] = factors.is_singular
        return x.to(b.device), singular.to(b.device)


def solve(
    A: LinearOperator,
    rows: Tensor,
    shifts: Tensor | None,
    M: LinearOperator | None,
    control: Control,
    return_status: bool,
) -> tuple[Tensor, Status]:
    (indices, entries), solver, later = _system(A, shifts, M), _Solver(), control.derived
    name = "A" if shifts is None else "A − E M"
    tensors = [rows, indices, entries.to(rows.dtype)[(None,) * (rows.ndim - entries.ndim)]]

    def job(values: Values) -> list[Tensor]:
        if values.is_batched(1):
            raise ValueError("solve: method 'direct' needs the same indices throughout a vmap.")
        b, solver.indices = values.expanded(0), values.tensors[1]
        if not return_status:
            check_finite("solve", name, values.tensors[2])
            check_finite("solve", "B", values.tensors[0])
        if not b.numel():
            zero = b.real.new_zeros(b.shape[:-1])
            return [b.clone(), *Outcome(b, zero == 0, 0, zero).status]
        y, singular = solver.solve(values.expanded(2), b, False)
        converged = ~singular & y.isfinite().all(-1)
        if not return_status:
            control.require_regular(~converged, name)
        residual = length(values.lift(_residual)(y)).squeeze(-1)
        y = y.masked_fill(~converged.unsqueeze(-1), 0)
        return [y, *Outcome(y, converged, 1, residual).status]

    def linear(jacobian: Linearization, stack: Tensor, transposed: bool) -> Tensor:
        if later.method not in (None, "direct"):
            return general_solver(later)(jacobian, stack, transposed)
        return solver.solve(jacobian.expanded(2), stack, transposed)[0]

    y, *verdict = compute(job, *tensors)
    if wants_derivatives(y):
        y = root(_residual, y, tensors, converged=verdict[0], linear=linear, control=later)
    return y, Status(*verdict)
