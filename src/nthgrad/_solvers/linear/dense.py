"""Dense linear solves that notice a singular matrix, whatever the units of its rows and columns."""

import math

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._solvers.linear.scaling import UNEVEN
from nthgrad._solvers.vectors import epsilon, largest, power_of_two, probe

DENSE_SIZE = 256  # Up to so many unknowns, a Jacobian is formed by default.
_SHAKES = 4  # Changes of the right-hand side that stand for the elements' errors.
_MENDINGS = 4  # The most further solves for a column that is still inexact.


def solve(matrix: Tensor, b: Tensor, noise: float = 0.25) -> tuple[Tensor, Tensor]:
    """Return matrix⁻¹ b, and whether each matrix is singular. Works under `vmap`.

    Rounding hides most zero pivots, so a matrix counts as singular when its factors cannot
    recover one digit of a known solution, or when the errors of its elements could spoil that
    digit. Those are `noise` machine epsilons each, by default what one rounding leaves.
    """
    magnitudes = matrix.abs()
    rows = magnitudes.amax(-1, keepdim=True)
    columns = (magnitudes / rows).amax(-2, keepdim=True)
    factors, error = _factorise(matrix, columns, noise * rows)
    x = _lu_solve(*factors, b)
    is_uneven = (rows.mT * columns.amin(-1, True)).amin(-1) * UNEVEN < rows.amax(-2)
    if transforms.in_any_batch(is_uneven).any():
        slack, misfit = 100 * epsilon(matrix), _misfit(matrix, x, b)
        if any(transforms.in_any_batch(~(each < slack)).any() for each in (misfit, error)):
            rows, columns = power_of_two(rows), power_of_two(columns)
            other, error = _solve_in_own_units(matrix, b, rows, columns, noise)
            x = torch.where(_misfit(matrix, other, b) < misfit, other, x)
            x = _mend(matrix / rows, x, b / rows, slack)
    return x, ~(error < 0.05)


def _misfit(matrix: Tensor, x: Tensor, b: Tensor) -> Tensor:
    """Return the largest share of its own terms by which an equation fails, for each column."""
    residual = (b - matrix @ x).abs()
    shares = (residual / (matrix.abs() @ x.abs() + b.abs())).masked_fill(residual == 0, 0)
    return shares.nan_to_num(math.inf, math.inf).amax(-2, keepdim=True)


def _mend(matrix: Tensor, x: Tensor, b: Tensor, slack: float) -> Tensor:
    """Solve again where an equation fails by over `slack` of its terms.

    The units that suit a matrix can be far from those of one solution. Pivoting is safe when each
    equation is divided by the size of its terms at that solution (Skeel, 1979).
    """
    for _ in range(_MENDINGS):
        if not transforms.in_any_batch(is_poor := _misfit(matrix, x, b) > slack).any():
            break
        terms = (matrix.abs() @ x.abs() + b.abs()) * is_poor
        terms = (terms / terms.amax(-2, keepdim=True)).nan_to_num(0).amax(-1, keepdim=True)
        rows = power_of_two(terms.clamp(min=epsilon(matrix) ** 3))
        factors, pivots, _ = torch.linalg.lu_factor_ex(scaled := matrix / rows)
        new = _refined_solve(factors, pivots, scaled, b / rows)
        x = torch.where(is_poor & new.isfinite().all(-2, keepdim=True), new, x)
    return x


def _factorise(
    matrix: Tensor, columns: Tensor, noise: Tensor | float
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return the factors, and their error on a solution that is 1 / `columns` in size."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)
    known = probe(matrix.shape[-1:], matrix)
    # A single change of b can miss the direction in which the matrix is singular.
    shakes = probe((len(known), _SHAKES), matrix, 1) * (noise * epsilon(matrix))
    found = _lu_solve(factors, pivots, matrix @ (known / columns).mT + shakes)
    error = largest(found.mT * columns - known).amax((-2, -1))
    # A pivot that is all cancellation can still give the right answer by luck.
    cancelled = (factors.tril(-1).abs() * factors.mT.abs()).sum(-1)
    lost = factors.diagonal(0, -2, -1).abs() <= 4 * epsilon(matrix) * cancelled
    return (factors, pivots), error + lost.any(-1)


def _lu_solve(factors: Tensor, pivots: Tensor, b: Tensor) -> Tensor:
    x: Tensor
    if factors.is_mps:  # It lacks the one operator, and has its parts.
        permutation, lower, upper = torch.lu_unpack(factors, pivots)
        x = torch.linalg.solve_triangular(lower, permutation.mT @ b, upper=False)
        x = torch.linalg.solve_triangular(upper, x, upper=True)
    else:
        x = torch.linalg.lu_solve(factors, pivots, b)
    return x


def _refined_solve(factors: Tensor, pivots: Tensor, matrix: Tensor, b: Tensor) -> Tensor:
    """Solve, and then solve for what that left of b."""
    x = _lu_solve(factors, pivots, b)
    return x + _lu_solve(factors, pivots, b - matrix @ x)


def _solve_in_own_units(
    matrix: Tensor, b: Tensor, rows: Tensor, columns: Tensor, noise: float
) -> tuple[Tensor, Tensor]:
    """The best units for the unknowns are the leading eigenvector of |A⁻¹| |A| (Bauer, 1963)."""
    for _ in range(2):
        scaled = matrix / rows / columns
        inverse, units = torch.linalg.inv_ex(scaled).inverse.abs(), torch.ones_like(rows)
        for _ in range(3):
            units = inverse @ (scaled.abs() @ units)
            units = units / units.amax(-2, keepdim=True)
        columns = columns / power_of_two(units.mT)
        rows = power_of_two((matrix.abs() / columns).sum(-1, keepdim=True))
    scaled, b = matrix / rows / columns, b / rows
    factors, error = _factorise(scaled, torch.ones_like(columns), noise)
    return _refined_solve(*factors, scaled, b) / columns.mT, error
