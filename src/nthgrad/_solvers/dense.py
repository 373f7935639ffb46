"""Dense linear solves that notice a singular matrix."""

import torch
from torch import Tensor

from nthgrad._solvers.vectors import largest, probe


def solve(matrix: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return matrix⁻¹ b, and whether each matrix is singular. Works under `vmap`.

    Rounding hides most zero pivots, so a matrix counts as singular when its factors cannot
    recover one digit of a known solution. Scaling rows or columns does not change that.
    """
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)
    magnitudes = matrix.abs()
    columns = (magnitudes / magnitudes.amax(-1, keepdim=True)).amax(-2)
    known = probe(matrix.shape[-1:], matrix)
    found = torch.linalg.lu_solve(factors, pivots, matrix @ (known / columns).unsqueeze(-1))
    error = largest(found.squeeze(-1) * columns - known).squeeze(-1)
    # A pivot that is all cancellation can still give the right answer by luck.
    cancelled = (factors.tril(-1).abs() * factors.mT.abs()).sum(-1)
    lost = factors.diagonal(0, -2, -1).abs() <= 4 * torch.finfo(matrix.dtype).eps * cancelled
    return torch.linalg.lu_solve(factors, pivots, b), ~(error < 0.05) | lost.any(-1)
