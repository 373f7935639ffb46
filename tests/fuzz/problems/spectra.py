"""Matrices with chosen eigenvalues or singular values: repeated, close, or far apart in size."""

import itertools

import torch

from nthgrad import linalg
from tests.fuzz.problems import drawing
from tests.fuzz.problems.verdicts import assert_right
from tests.linalg.operators import MatrixFree

SIZES = [2, 3, 6, 17, 18, 64, 65]  # Four pairs are found by iteration from 18 rows on.


def _turned(Q, K, t):
    """Return an orthogonal matrix that turns with t, by Cayley's formula."""
    identity, K = torch.eye(len(Q), dtype=t.dtype), t * K.to(t.dtype)
    return Q.to(t.dtype) @ (identity + K) @ torch.linalg.inv(identity - K)


def _frame(size):
    Q, K = torch.randn(2, size, size, dtype=torch.float64)
    return torch.linalg.qr(Q).Q, (K - K.T) / (4 * size**0.5)


def _built(rng, size, dtype, modes):
    """The lowest values form groups. A group's sum and its projector have known derivatives."""
    count, epsilon = min(size, 4), torch.finfo(dtype).eps
    # Rounding divided by a gap, once for each order and once for the vectors, must stay small.
    closest = min(0.3, (1e3 * epsilon / _tolerance(dtype)) ** (1 / (len(modes) + 1)))
    gaps = [rng.choice([0, 0.3, 0.3, closest]) for _ in range(count - 1)]
    values = torch.tensor([*itertools.accumulate([0.5, *gaps])], dtype=torch.float64)
    values = torch.cat([values, 2 + torch.rand(size - count, dtype=torch.float64)])
    starts = [0, *(i + 1 for i, gap in enumerate(gaps) if gap), count]
    groups = [slice(*pair) for pair in itertools.pairwise(starts)]
    drifts, unit = torch.randn(size, dtype=torch.float64) * closest, drawing.units(dtype).item()
    is_svd, method = rng.random() < 0.3, rng.choice([None, "dense", "lobpcg", "davidson"])
    frames = [_frame(size)]
    frames.append(_frame(size) if is_svd else frames[0])

    def parts(t):
        return _turned(*frames[0], t), (values + t * drifts).to(t.dtype), _turned(*frames[1], t)

    def losses(U, values, V):
        return *(values[g].sum() for g in groups), *(U[:, g] @ V[:, g].T for g in groups)

    def solver(t):
        U, values, V = parts(t)
        A = MatrixFree(unit * (U * values) @ V.T, not is_svd)
        if is_svd:
            U, values, Vh = linalg.svd(A, count, "smallest", method=method, return_blocks=True)
            return losses(U.flip(-1), values.diag().flip(-1) / unit, Vh.T.flip(-1))
        values, X = linalg.lsymeig(A, count, method=method, return_blocks=True)
        return losses(X, values.diag() / unit, X)

    return solver, lambda t: losses(*parts(t))


def _graded(rng, size, dtype, _modes):
    """A diagonal over twelve decades, perturbed in proportion. Rounding tells its values apart."""
    size = min(size, 6)
    diagonal = drawing.units(torch.float32, size).sort().values * 2.0 ** torch.arange(size)
    S = torch.randn(size, size, dtype=torch.float64)
    S = (S + S.T) / 4 * diagonal.minimum(diagonal[:, None])

    def solver(t):
        values, X = linalg.symeig(diagonal.to(t).diag() + t * S.to(t))
        return values / diagonal.to(t), X / X.diagonal()

    def answer(t):
        """Each round of the perturbation series gains an order."""
        identity = X = torch.eye(size, dtype=t.dtype)
        for _ in range(4):
            image = t * S @ X
            gaps = diagonal - diagonal[:, None] + identity
            X = identity + (1 - identity) * (image - X * image.diagonal()) / gaps
        return 1 + image.diagonal() / diagonal, X

    return solver, answer


def _tolerance(dtype):
    return 1e-2 if dtype == torch.float32 else 1e-5


def case(rng):
    size, dtype, modes = rng.choice(SIZES), drawing.dtype(rng), drawing.modes(rng)
    solver, answer = rng.choice([_built, _built, _built, _graded])(rng, size, dtype, modes)
    assert_right(solver, answer, [torch.zeros((), dtype=dtype)], modes, _tolerance(dtype))
