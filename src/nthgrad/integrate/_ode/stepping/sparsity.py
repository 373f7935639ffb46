"""A sparse Jacobian from a few of its products, with no pattern given.

Multiply by the sum of every p-th column. A row's nonzero results show its columns' remainders
modulo p. Two moduli whose product exceeds the size fix the columns, and a third drops most of the
false pairs. Columns that share no row then get one *colour*, and one product gives them all
(Curtis, Powell and Reid, 1974).
"""

import importlib.util
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nthgrad._solvers.vectors import signs

Matrix = Any  # SciPy's, in compressed columns.
Times = Callable[[Tensor], Tensor]  # On `(stack, problems, n)`.

_MOST_COLOURS = 64
_MOST_WORK = 1e10  # Size times bandwidth squared. Beyond it, factors fill in too much.
_MISFIT = 1e-3  # Newton's method corrects a Jacobian that is off by so much.


def is_available(like: Tensor) -> bool:
    return like.is_cpu and importlib.util.find_spec("scipy") is not None


class Sparsity:
    """The pattern of one solve's Jacobians. It grows if an entry that was zero turns up."""

    def __init__(self, is_required: bool) -> None:
        self._is_required, self._is_too_full = is_required, False
        self._pattern: Matrix = None

    def matrix(self, times: Times, like: Tensor) -> Matrix | None:
        """Return a block for each row of `like`, or None if factors as sparse would not pay."""
        if self._is_too_full:
            return None
        if self._pattern is not None:
            matrix, fits = self._filled(times, like)
            if fits:
                return matrix
        self._extend(times, like)
        return None if self._is_too_full else self._filled(times, like)[0]

    def _extend(self, times: Times, like: Tensor) -> None:
        from scipy import sparse
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        n, weights = like.shape[-1], signs(like)
        p = math.isqrt(n) + 1 | 1  # It is odd, so p, p + 1 and p + 2 share no factor.
        index = torch.arange(n, device=like.device)

        def remainders(modulus: int) -> Any:
            sums = (index % modulus == index.new_tensor(range(modulus))[:, None]) * weights
            return (times(sums[:, None].expand(-1, len(like), -1)) != 0).any(1).T.numpy()

        first, second, third = map(remainders, (p, p + 1, p + 2))
        if (
            not self._is_required
            and first.sum(1).max() * second.sum(1).max() > _MOST_COLOURS**2 / 4
        ):
            self._is_too_full = True
            return
        rows, a = first.nonzero()
        pairs, b = sparse.csr_array(second)[rows].nonzero()
        rows, columns = rows[pairs], a[pairs] + p * ((a[pairs] - b) % (p + 1))
        is_kept = (columns < n) & third[rows, columns % (p + 2)]
        found = sparse.csc_array((is_kept[is_kept], (rows[is_kept], columns[is_kept])), (n, n))
        known = sparse.identity(n, bool) if self._pattern is None else self._pattern
        self._pattern = pattern = sparse.csc_array(found + known)
        self._colours = _colours(pattern)
        place = reverse_cuthill_mckee(pattern).argsort()
        bandwidth = np.abs(np.subtract(*place[np.array(pattern.nonzero())])).max()
        is_full = (
            self._colours.max() >= min(_MOST_COLOURS, n / 4)
            or n * float(bandwidth) ** 2 > _MOST_WORK
        )
        self._is_too_full = is_full and not self._is_required

    def _filled(self, times: Times, like: Tensor) -> tuple[Matrix, bool]:
        """Also say whether the matrix gives a further product as `times` does."""
        from scipy import sparse

        (count, n), pattern, colours = like.shape, self._pattern, self._colours
        sums = like.new_tensor(colours == np.arange(colours.max() + 1)[:, None])
        trial = signs(like) * like.abs().where(like != 0, like.abs().amax().clamp(min=1))
        found = times(torch.cat([sums[:, None].expand(-1, count, -1), trial[None]])).numpy()
        values = found[colours.repeat(np.diff(pattern.indptr)), :, pattern.indices].T
        blocks = np.arange(count)[:, None]
        starts = np.append((pattern.indptr[:-1] + pattern.nnz * blocks), values.size)
        rows = (pattern.indices + n * blocks).ravel()
        matrix = sparse.csc_array((values.ravel().astype(float), rows, starts), (count * n,) * 2)
        v = trial.flatten().numpy()
        misfit = np.abs(matrix @ v - found[-1].ravel())
        return matrix, not (misfit > _MISFIT * (abs(matrix) @ np.abs(v))).any()


def _colours(pattern: Matrix) -> Any:
    """Give each column the lowest colour that none of its rows has yet."""
    used, colours = [0] * pattern.shape[0], []  # For each row, a bit for each colour.
    rows, starts = pattern.indices.tolist(), pattern.indptr.tolist()
    for start, stop in itertools.pairwise(starts):
        taken = 0
        for row in rows[start:stop]:
            taken |= used[row]
        bit = ~taken & (taken + 1)
        for row in rows[start:stop]:
            used[row] |= bit
        colours.append(bit.bit_length() - 1)
    return np.array(colours)


def shifted_factors(matrix: Matrix, shift: complex) -> Callable[[Any], Any] | None:
    """Return a solver for 1 − shift · matrix, or None if that is singular or not finite."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    scaled = matrix * (shift if shift.imag else shift.real)
    try:
        factors = splu(sparse.csc_array(sparse.identity(matrix.shape[0], format="csc") - scaled))
    except RuntimeError:
        return None
    return lambda b: factors.solve(b.astype(complex) if shift.imag else b.real.astype(float))
