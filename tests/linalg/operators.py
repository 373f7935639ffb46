"""Operators for the tests."""

import torch
import torch.nn.functional as F

from nthgrad.linalg import LinearOperator


class MatrixFree(LinearOperator):
    def __init__(self, matrix, is_hermitian=False):
        super().__init__(matrix.shape, is_hermitian, matrix.dtype)
        self.matrix = matrix

    def _mm(self, x):
        return self.matrix @ x


class Tridiagonal(LinearOperator):
    """Refuses to be made dense."""

    def __init__(self, diagonal):
        super().__init__((*diagonal.shape, diagonal.shape[-1]), True, diagonal.dtype)
        self.diagonal = diagonal

    def _mv(self, x):
        assert x.ndim == 1 or len(x) < self.shape[-1] / 3
        return self.diagonal * x - F.pad(x[..., 1:], (0, 1)) - F.pad(x[..., :-1], (1, 0))


def hermitian(matrix):
    return (matrix + matrix.mH) / 2


def with_spectrum(values, dtype=torch.float64):
    Q = torch.linalg.qr(torch.randn(len(values), len(values), dtype=dtype)).Q
    return hermitian(Q * torch.as_tensor(values, dtype=dtype) @ Q.mH)
