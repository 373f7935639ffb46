"""Solving x − μ J x = r, for a Jacobian J and a few complex *shifts* μ, as implicit steps must."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nthgrad._solvers.control import Control
from nthgrad._solvers.linear import krylov
from nthgrad.integrate._ode.stepping import sparsity
from nthgrad.integrate._ode.stepping.method import Jacobian

# Takes a complex r for each shift, and the error that each element may have. None is a failure.
Solve = Callable[[Tensor, Tensor], Tensor | None]

_ITERATIONS = 200  # After so many, a shorter step is the cheaper way.


def shifted_solver(jacobian: Jacobian, shifts: Sequence[complex]) -> Solve:
    """The first shift is real."""
    n, matrix = jacobian.active, jacobian.matrix
    if jacobian.sparse is not None:
        solve = _by_factors(jacobian.sparse, shifts)
    else:
        solve = _by_krylov(jacobian, shifts) if matrix is None else _by_inverse(matrix, shifts)

    def solve_rows(r: Tensor, allowed: Tensor) -> Tensor | None:
        rows = r.view(-1, *jacobian.shape)
        if n == jacobian.shape[-1]:
            x = solve(rows, allowed)
        elif (x := solve(rows[..., :n], allowed)) is not None:
            x = torch.cat([x, rows[..., n:] + _times(jacobian, shifts, x)[..., n:]], -1)
        return None if x is None else x.reshape(r.shape)

    return solve_rows


def _by_inverse(matrix: Tensor, shifts: Sequence[complex]) -> Solve:
    """Newton's method corrects an inverse's rounding, and a product is the quickest solve."""
    # In double precision, pivoting also copes with unknowns of very different units.
    factors = [[[[-shift]]] for shift in shifts]
    shifted = torch.tensor(factors, dtype=torch.complex128, device=matrix.device) * matrix
    shifted.diagonal(0, -2, -1).add_(1)
    inverse = torch.linalg.inv_ex(shifted)[0].to(matrix.dtype.to_complex())
    return lambda rows, _: rows @ inverse


def _by_factors(matrix: sparsity.Matrix, shifts: Sequence[complex]) -> Solve:
    solvers = [sparsity.shifted_factors(matrix, shift) for shift in shifts]

    def solve(rows: Tensor, _: Tensor) -> Tensor | None:
        columns, found = rows.mT.flatten(1, 2).numpy(), []
        for solver, b in zip(solvers, columns, strict=True):
            if solver is None:
                return None
            found.append(solver(b))
        return torch.from_numpy(np.stack(found)).to(rows.dtype).reshape(rows.mT.shape).mT

    return solve


def _by_krylov(jacobian: Jacobian, shifts: Sequence[complex]) -> Solve:
    n, given = jacobian.active, jacobian.precondition

    def solve(rows: Tensor, allowed: Tensor) -> Tensor | None:
        unit = allowed.view(jacobian.shape)[..., :n]

        def product(x: Tensor) -> Tensor:
            return x - _times(jacobian, shifts, x * unit)[..., :n] / unit

        def precondition(x: Tensor) -> Tensor:
            # A real shift of the same size stands in well for a complex one.
            assert given is not None
            first, *others = (x * unit).unbind()
            parts = [given(shifts[0].real, first.real[None])[0].to(x.dtype)]
            for shift, row in zip(shifts[1:], others, strict=True):
                h = math.copysign(abs(shift), shift.real)
                parts.append(torch.complex(*given(h, torch.stack([row.real, row.imag]))))
            return torch.stack(parts) / unit

        rtol = torch.finfo(unit.dtype).eps ** 0.4
        options = {"rtol": rtol, "atol": n**0.25, "maxiter": _ITERATIONS}
        outcome, _ = krylov.solve(
            product,
            rows / unit,
            Control("solve_ivp", "gmres" if given else "bicgstab", options),
            precondition=precondition if given else None,
        )
        return outcome.solution * unit if outcome.converged.all() else None

    return solve


def _times(jacobian: Jacobian, shifts: Sequence[complex], x: Tensor) -> Tensor:
    return x.new_tensor(shifts).view(-1, 1, 1, 1) * _by_parts(jacobian.times, x)


def _by_parts(linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a real map to a complex stack whose first entry is real."""
    real, imaginary = linear(torch.cat([x.real, x.imag[1:]])).split(len(x))
    return torch.complex(real, torch.cat([torch.zeros_like(real[:1]), imaginary]))
