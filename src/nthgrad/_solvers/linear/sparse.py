"""A sparse matrix's LU factors, from SciPy's SuperLU."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nthgrad._solvers.vectors import probe

Array = NDArray[Any]

_UNEVEN, _SWEEPS = 1e3, 20


class Factors:
    """They are in double precision. `is_singular` is judged in the precision of the values."""

    def __init__(self, indices: Array, values: Array, size: int) -> None:
        try:
            from scipy.sparse import csc_array
            from scipy.sparse.linalg import splu
        except ImportError as error:
            raise ImportError(
                "solve: method 'direct' needs SciPy. Run `pip install scipy`."
            ) from error
        self._dtype = np.promote_types(values.dtype, np.float64)
        matrix = csc_array((values.astype(self._dtype), (*indices,)), (size, size))
        matrix.eliminate_zeros()
        rows, columns = matrix.indices, np.repeat(np.arange(size), np.diff(matrix.indptr))
        # Even out the rows and the columns, so that their units do not decide what is singular.
        sizes, units = np.abs(matrix.data), np.ones(size)
        if sizes.max(initial=0) > _UNEVEN * sizes.min(initial=np.inf):
            units = _column_units(rows, columns, np.log2(sizes), size)
        self._rows = _inverse_scales(rows, sizes * units[columns], size)
        self._columns = _inverse_scales(columns, sizes * self._rows[rows], size)
        matrix.data *= self._rows[rows] * self._columns[columns]
        # Where the diagonal can serve as pivots, an ordering made for that fills in far less.
        sums = np.bincount(matrix.indices, np.abs(matrix.data), size)
        is_dominant = (2.001 * np.abs(matrix.diagonal()) >= sums).all()
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.01} if is_dominant else {}
        try:
            self._factors = splu(matrix, **options)
        except RuntimeError:  # A pivot is exactly zero.
            self.is_singular = True
            return
        # Part of a right-hand side with no pattern lies outside a singular matrix's range.
        b = probe((2, size), torch.empty(0, dtype=torch.float64, device="cpu")).numpy().T
        x = self._factors.solve(b.astype(self._dtype))
        growth = np.linalg.norm(x) * np.finfo(values.dtype).eps
        self.is_singular = not (np.linalg.norm(matrix @ x - b) < 0.01 and growth < 1)

    def solve(self, b: Array, is_adjoint: bool) -> Array:
        """Solve for each row of `b`. A singular matrix gives zeros."""
        if self.is_singular:
            return np.zeros_like(b)
        before, after = (self._columns, self._rows) if is_adjoint else (self._rows, self._columns)
        x: Array = self._factors.solve(
            (b * before).astype(self._dtype).T, "H" if is_adjoint else "N"
        )
        return (x.T * after).astype(b.dtype)


def _column_units(rows: Array, columns: Array, logs: Array, size: int) -> Array:
    """Bring the mean logarithm of each row and column towards 0 (Curtis and Reid, 1972)."""
    across, down = (np.bincount(places, None, size).clip(1) for places in (rows, columns))
    shifts: Array = np.zeros(size)
    for _ in range(_SWEEPS):
        means = np.bincount(rows, logs + shifts[columns], size) / across
        shifts = -np.bincount(columns, logs - means[rows], size) / down
    return 2.0**shifts


def _inverse_scales(places: Array, sizes: Array, count: int) -> Array:
    """Powers of two, which add no rounding error."""
    sums = np.bincount(places, sizes, count)
    scales: Array = np.ldexp(1.0, -np.frexp(sums)[1].clip(-1000, 1000))
    return scales
