"""Linear systems with a chosen solution, in any units."""

import torch

from nthgrad import linalg
from tests.fuzz.problems import drawing
from tests.fuzz.problems.verdicts import assert_right
from tests.linalg.operators import MatrixFree

# Both sides of GMRES's 40 vectors, and of the 64 rows up to which an operator is made dense.
SIZES = [1, 2, 3, 7, 39, 41, 64, 65, 150]


def as_sparse(matrix, is_hermitian):
    """Give each entry in two parts."""
    indices = torch.ones(matrix.shape).nonzero().T.repeat(1, 2)
    values = torch.cat([0.25 * matrix.flatten(), 0.75 * matrix.flatten()])
    return linalg.LinearOperator.sparse(indices, values, matrix.shape, is_hermitian=is_hermitian)


def case(rng):
    size, dtype = rng.choice(SIZES), drawing.dtype(rng)
    method = rng.choice([None, None, "dense", "gmres", "bicgstab", "cg"])
    is_hermitian = method == "cg" or rng.random() < 0.2
    C, columns = drawing.coupling(rng, size), 1 / drawing.units_of_many(rng, dtype, size)
    rows = (
        drawing.units(dtype) * columns if is_hermitian else drawing.units_of_many(rng, dtype, size)
    )
    if rng.random() < 0.2:
        C, dtype = C * torch.polar(torch.ones_like(C), 6 * torch.rand_like(C)), dtype.to_complex()
    C = (C + C.mH) / 2 if is_hermitian else C
    C, rows, columns = C.to(dtype), rows.to(dtype.to_real()), columns.to(dtype.to_real())
    wrap = rng.choice([linalg.LinearOperator.m, MatrixFree, MatrixFree])
    if rng.random() < 0.25:
        wrap, method = as_sparse, rng.choice(["direct", "direct", method])
    phases = torch.randn(size, 2, dtype=torch.float64)

    def answer(p, q):
        return 1 + 0.4 * (p[:, None] + phases.to(p)).sin() * q.cos()

    def solver(p, q):
        B = (1 + 0.2 * p.sin()).diag() + q.cos() * C
        b = rows[:, None] * (B @ answer(p, q).to(dtype))
        x = linalg.solve(wrap(rows[:, None] * B * columns, is_hermitian), b, method=method)
        return (columns[:, None] * x).real

    arguments = [torch.randn(shape).to(dtype.to_real()) for shape in (size, ())]
    tolerance = 2e-3 if dtype.to_real() == torch.float32 else 1e-6
    assert_right(solver, answer, arguments, drawing.modes(rng), tolerance)
