"""Tridiagonal systems by cyclic reduction, in ordinary operations that nest to any order."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def solve_tridiagonal(lower: Tensor, diagonal: Tensor, upper: Tensor, b: Tensor) -> Tensor:
    """Solve lower[i] x[i−1] + diagonal[i] x[i] + upper[i] x[i+1] = b[i] along the last axis.

    `lower[0]` and `upper[-1]` are zero, and the batch of `b` covers the matrix's. Each step halves
    the system, so the work is linear. There is no pivoting: scaling its rows and columns must
    make the matrix positive definite or diagonally dominant.
    """
    length = b.shape[-1]
    if length == 1:
        return b / diagonal
    if length % 2 == 0:  # With one more row, x = 0, every odd row has two neighbours.
        lower, upper, b = (pad(tensor, (0, 1)) for tensor in (lower, upper, b))
        diagonal = pad(diagonal, (0, 1), value=1.0)
    # An even row says x[i] = free − before · x[i−1] − after · x[i+1]. Put that in the odd rows.
    pivot = diagonal[..., ::2]
    before, after, free = lower[..., ::2] / pivot, upper[..., ::2] / pivot, b[..., ::2] / pivot
    left, right = lower[..., 1::2], upper[..., 1::2]
    odd = solve_tridiagonal(
        -left * before[..., :-1],
        diagonal[..., 1::2] - left * after[..., :-1] - right * before[..., 1:],
        -right * after[..., 1:],
        b[..., 1::2] - left * free[..., :-1] - right * free[..., 1:],
    )
    following = pad(odd, (0, 1))
    even = free - before * pad(odd, (1, 0)) - after * following
    pairs = torch.stack((even, following), -1)
    return pairs.reshape(*even.shape[:-1], 2 * even.shape[-1])[..., :length]
